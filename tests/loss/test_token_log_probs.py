"""`token_log_probs` against the softmax of whole logits."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks, rank_device
from torch import nn
from training import WIDTH, Net, compare, data, make_mesh

from hsdp_runtime import HSDPError, hsdp, stats, token_log_probs
from hsdp_runtime.loss.softmax import Softmax

VOCAB = 13


def whole(head, hidden, targets, temperature=1.0, ignore_index=-100):
    logits = head(hidden).float() / temperature
    return -F.cross_entropy(logits.movedim(-1, 1), targets, ignore_index=ignore_index, reduction="none")


def targets_for(hidden):
    targets = torch.arange(hidden.shape[:-1].numel()) * 5 % VOCAB
    targets[1::4] = -100
    return targets.view(hidden.shape[:-1]).to(hidden.device)


def gradients_of(log_probs, inputs, **options):
    weights = torch.linspace(-1, 2, log_probs.numel()).view_as(log_probs)
    return torch.autograd.grad((log_probs * weights).sum(), inputs, **options)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7}])
def test_values_and_two_orders_of_gradients(options):
    linear, hidden = nn.Linear(WIDTH, VOCAB), torch.randn(2, 7, WIDTH, requires_grad=True)
    log_cap = torch.tensor(0.5, requires_grad=True)
    inputs, results = [hidden, log_cap, *linear.parameters()], []
    for function in (token_log_probs, whole):
        cap = log_cap.exp()
        values = function(
            lambda x, cap=cap: (linear(x) / cap).tanh() * cap, hidden, targets_for(hidden), **options
        )
        first = gradients_of(values, inputs, retain_graph=True)
        again = gradients_of(values, inputs, create_graph=True)
        results.append((values, first, torch.autograd.grad(again[0].square().sum(), inputs)))
    torch.testing.assert_close(*results)


def test_another_ignore_index_and_narrow_targets():
    head, hidden, targets = nn.Linear(WIDTH, VOCAB), torch.randn(8, WIDTH), torch.arange(8)
    with torch.no_grad():
        values = token_log_probs(head, hidden, targets.to(torch.uint8), ignore_index=2)
    torch.testing.assert_close(values, whole(head, hidden, targets, ignore_index=2))


def test_targets_whose_probability_is_too_small_for_fp32():
    logits = torch.tensor([[0, -300, -torch.inf], [500, 0, 1]], requires_grad=True)
    softmax, upstream = Softmax(torch.tensor([[1], [2]]), 0.5), torch.tensor([[2.0], [-1.0]])
    expected = (logits * 2).log_softmax(1).gather(1, softmax.targets)
    (gradient,) = torch.autograd.grad(expected, logits, upstream)
    torch.testing.assert_close(softmax.with_gradient(logits.detach(), upstream), (expected, gradient))


def test_backward_repeats_the_dropout_of_a_head():
    linear, hidden = nn.Linear(WIDTH, VOCAB), torch.randn(10, WIDTH, requires_grad=True)
    head, targets = nn.Sequential(nn.Dropout(), linear), targets_for(hidden)
    results = []
    for function, run in ((token_log_probs, head), (whole, lambda x: torch.cat([*map(head, x.split(3))]))):
        torch.manual_seed(0)
        results.append(gradients_of(function(run, hidden, targets), [hidden, linear.weight]))
    torch.testing.assert_close(*results)


def test_many_chunks_in_half_precision_are_as_exact_as_one():
    head, hidden = nn.Linear(WIDTH, VOCAB).bfloat16(), (1 + torch.rand(900, WIDTH)).bfloat16()
    values = [function(head, hidden, targets_for(hidden)) for function in (token_log_probs, whole)]
    assert values[0].dtype is torch.float32
    ours, expected = (torch.autograd.grad(each.sum(), head.weight)[0].float() for each in values)
    assert (ours - expected).norm() < 0.004 * expected.norm()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head": torch.ones(VOCAB, WIDTH)}, "a module or a function"),
        ({"head": lambda x: (x,)}, "into a tuple"),
        ({"head": lambda x: x.T}, r"turned \[2, 5\] into \[5, 2\]"),
        ({"hidden": (torch.ones(4, WIDTH),)}, "last_hidden_state"),
        ({"targets": torch.zeros(3, dtype=torch.long)}, r"targets of shape \[4\]"),
        ({"targets": torch.zeros(4)}, "integer targets"),
        ({"temperature": 0}, "above 0"),
        ({"ignore_index": None}, "an integer"),
    ],
)
def test_bad_arguments(change, message):
    good = {"head": nn.Linear(WIDTH, VOCAB), "hidden": torch.ones(4, WIDTH), "targets": torch.arange(4)}
    with pytest.raises(HSDPError, match=message):
        token_log_probs(**good | change)


class Headed(Net):
    def __init__(self):
        super().__init__(depth=2)
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCAB)

    def forward(self, x, loss=None):
        hidden = super().forward(x)
        return loss(hidden) if loss else hidden


HEADS = {
    "module": lambda model: model.head,
    "two units": lambda model: lambda x: model.head(model.norm(x)).tanh(),
    "reads weights": lambda model: lambda x: F.linear(x * model.norm.weight, model.head.weight),
    "keeps a parameter": lambda model: partial(F.linear, weight=model.head.weight),
}


def loss_of(model, head, rows, step=0, inside=False, function=token_log_probs):
    def loss(hidden):
        return function(head, hidden, targets_for(hidden)).square().sum() / 50

    return model(data(step, rows), loss) if inside else loss(model(data(step, rows)))


def uneven_training(kind, inside, in_root=False, joined=False):
    def loop(t):
        model = Headed()
        model = t.shard(model, units=[*model.layers, *(() if in_root else (model.norm, model.head))])
        head, function = HEADS[kind](model), token_log_probs if t.sharded else whole

        def backward(step):
            rows = [(2, 11), (7, 0)][step][dist.get_rank()]
            with t.join(model) if joined else torch.enable_grad():
                loss_of(model, head, rows, step, inside, function).backward()

        return t.fit(model, backward, steps=2)

    return loop


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[] if each == "two units" else pytest.mark.slow) for each in HEADS]
)
@on_ranks(2, backend_timeout=30)
def test_ranks_with_different_numbers_of_tokens_train_as_unsharded(kind):
    mesh = make_mesh()
    for inside in (False, True):
        compare(uneven_training(kind, inside), mesh, [1, 3] if inside else [2, 3])
        compare(uneven_training(kind, inside, in_root=True), mesh, [3])
    compare(uneven_training(kind, False, joined=True), mesh, [3])
    compare(uneven_training(kind, False), mesh, [3], atol=0.01, param_dtype=torch.bfloat16)


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_the_head_is_gathered_once_and_reduced_once(device):
    @on_ranks(2, backend_timeout=30, device=device)
    def check():
        mesh, rows = make_mesh(), 2 + 9 * dist.get_rank()
        for kind in HEADS:
            model = Headed()
            hsdp(model, mesh, units=[*model.layers, model.head], param_dtype=torch.bfloat16)
            head = HEADS[kind](model)
            loss_of(model, head, rows).backward()
            unit = stats(model).units["head"]
            assert (unit.gathers, unit.reductions) == (1, 1), kind
            hidden = data(0, rows)  # in fp32, as a model with an fp32 residual stream has it
            with torch.no_grad():
                assert token_log_probs(head, hidden, targets_for(hidden)).device.type == rank_device()
            assert stats(model).units["head"].gathers == 2, kind

    check()
