"""What a selective checkpoint saves, and that its replay sees the same values."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from ranks import on_ranks
from recompute_models import (
    Block,
    Config,
    Decoder,
    Watcher,
    assert_same_gradients,
    aten,
    held,
    loss_of,
    pair,
    swap_products,
    train_both,
    watch_step,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils import checkpoint as torch_checkpoint

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import (
    CheckpointPolicy,
    apply_activation_checkpointing,
    checkpoint_wrapper,
    ignore_sac_ops,
    make_selective_checkpoint_context_fn,
    operators,
    policy,
)

ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default


def save_all(*args, **kwargs):
    return CheckpointPolicy.MUST_SAVE


def replayed(op_policy):
    model, plain = pair(Decoder(1), Config("selective", op_policy=op_policy))
    counts = watch_step(model)[1].counts - watch_step(plain)[1].counts
    assert_same_gradients(model, plain)
    return counts[aten.addmm.default], counts[ATTENTION], counts[aten.gelu.default]


@pytest.mark.parametrize(
    ("op_policy", "expected"),
    [
        (None, (1, 0, 1)),
        ([], (3, 1, 1)),
        ([aten.addmm.default, None], (0, 1, 1)),
        ([aten.gelu], (3, 1, 0)),
        (save_all, (0, 0, 0)),
        (swap_products, (0, 1, 1)),
        (lambda _, op, *args, **kwargs: op is ATTENTION, (3, 0, 1)),
        (lambda *args, **kwargs: torch_checkpoint.CheckpointPolicy.PREFER_SAVE, (0, 0, 0)),
        (lambda *args, **kwargs: CheckpointPolicy.MUST_RECOMPUTE, (3, 1, 1)),
    ],
)
def test_policy_decides_what_runs_again(op_policy, expected):
    assert replayed(op_policy) == expected


class Projections(nn.Module):
    """`F.linear` runs other operators for each of these inputs. Products of other kinds lie between."""

    def __init__(self, bias):
        super().__init__()
        self.linears = nn.ModuleList(nn.Linear(16, 16, bias=bias) for _ in range(9))
        self.linears[4].weight.requires_grad_(False)

    def forward(self, x):
        strided, _, matrix, _, frozen, vector, *others = self.linears
        x = self.linears[1](strided(x.transpose(0, 1)).sin()).transpose(0, 1).sin()
        x = self.linears[3](matrix(x.flatten(0, 1)).mul_(2).sin()).view_as(x).sin()
        x = frozen(x.transpose(0, 1)).transpose(0, 1).sin()
        x = x + vector(x[0, 0]).sin() + (x @ x.mT @ x).sin()
        for linear in others:
            x = linear(x).sin()
        return x


def default_as_a_function():
    products = itertools.count()
    kinds = (aten.mm, aten.addmm, aten.bmm)
    return lambda _, op, *args, **kwargs: op.overloadpacket in kinds and next(products) % 2 == 0


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_the_default_policy_saves_what_it_would_if_it_saw_every_operator(bias, autocast):
    plain, figures = Decoder(1, lambda: Projections(bias)), []
    for op_policy in (None, default_as_a_function()):
        model, twin = pair(copy.deepcopy(plain), Config("selective", op_policy=op_policy))
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            losses = loss_of(model), loss_of(twin)
        with Watcher() as backward:
            losses[0].backward()
        losses[1].backward()
        if op_policy is None:
            assert_same_gradients(model, twin)
        figures.append((held(model), backward.products, backward.counts[aten.bmm.default]))
    assert figures[0] == figures[1]


def test_saved_tensor_hooks_inside_a_layer_may_compute():
    class Shifting(Block):
        def forward(self, x):
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x + 1, lambda x: x - 1):
                x = self.attn.qkv(x)[..., :16]
            return super().forward(x)

    train_both(*pair(Decoder(2, Shifting), "selective"))


@pytest.mark.parametrize(
    ("replayed", "message"), [(torch.neg, "saved 1 tensors"), (lambda x: x[0].sin(), "Size")]
)
def test_a_replay_that_saves_other_tensors_is_refused(replayed, message):
    class Changing(nn.Module):
        steps = (step for step in (torch.sin, replayed))  # a generator cannot be set back

        def forward(self, x):
            return next(self.steps)(x.cos())

    output = checkpoint_wrapper(Changing(), "selective")(torch.ones(2, 2, requires_grad=True))
    with pytest.raises(torch_checkpoint.CheckpointError, match=message):
        output.sum().backward()


def test_a_replay_may_run_to_the_end():
    with torch_checkpoint.set_checkpoint_early_stop(False):
        train_both(*pair(Decoder(2), "selective"))


def test_a_policy_must_answer_with_a_decision():
    model = apply_activation_checkpointing(Decoder(), Config("selective", op_policy=lambda *a, **k: None))
    with pytest.raises(HSDPError, match="must return a CheckpointPolicy"):
        loss_of(model)


def test_ignored_operators_are_neither_counted_nor_saved(monkeypatch):
    monkeypatch.setattr(policy, "_ignored", set(policy._ignored))

    class Logging(nn.Linear):
        def forward(self, x):
            if next(self.is_first):
                x.detach().sin()
            return super().forward(x).sin().exp()

    def gradient():
        layer = checkpoint_wrapper(Logging(4, 4), op_policy=save_all)
        layer.is_first = (call == 0 for call in itertools.count())  # a generator cannot be set back
        return torch.autograd.grad(layer(torch.ones(2, 4)).sum(), layer.bias)[0]

    with pytest.raises(HSDPError, match="ignore_sac_ops"):
        gradient()
    ignore_sac_ops([None, aten.sin.default])
    assert gradient().isfinite().all()
    ignore_sac_ops(op for op in [aten.gelu])
    assert replayed(save_all) == (0, 0, 1)
    for bad in (aten.sin.default, aten.sin, ["sin"]):
        with pytest.raises(HSDPError, match="operators"):
            ignore_sac_ops(bad)


@pytest.mark.parametrize("product", [torch.mm, F.linear])
def test_a_cached_product_is_never_taken_for_another(product):
    class Caching(nn.Linear):
        def forward(self, x):
            return product(x + self.table(), self.weight).sin()

    def gradient(rows, mode):
        torch.manual_seed(0)
        layer = checkpoint_wrapper(Caching(4, 4), mode)
        layer.table = functools.cache(lambda: product(torch.ones(rows, 4), torch.eye(4)))  # forward fills it
        return torch.autograd.grad(layer(torch.ones(2, 4)).sum(), layer.weight)

    torch.testing.assert_close(gradient(1, "selective"), gradient(1, "off"))
    with pytest.raises(HSDPError, match=r"replay of Caching called .* ignore_sac_ops"):
        gradient(2, "selective")


def test_the_profiler_may_start_between_forward_and_backward():
    class Labelled(Block):
        def forward(self, x):
            with torch.profiler.record_function("block"):
                return super().forward(x)

    model, plain = pair(Decoder(2, Labelled), Config("selective", op_policy=save_all))
    losses = loss_of(model), loss_of(plain)
    with torch.autograd.profiler.profile():
        sum(losses).backward()
    assert_same_gradients(model, plain)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.values = nn.Linear(16, 4), nn.Embedding(8, 16)

    def forward(self, x):
        scores = self.gate(x).sigmoid()
        weights, indices = scores.topk(2).values, scores.detach().topk(2).indices
        weights /= weights.detach().sum(-1, keepdim=True) + 1
        indices += 4
        return x + (self.values(indices) * weights[..., None]).sum(-2)


def test_a_router_edits_topk_in_place_and_is_not_asked_again():
    model, plain = pair(Decoder(2, Router), "selective")
    for each in (model, plain):
        loss = loss_of(each)
        with Watcher() as backward:
            loss.backward(retain_graph=True)
            loss.backward()
        assert backward.counts[aten.topk.default] == 0
    assert_same_gradients(model, plain)


def test_the_caller_may_edit_a_saved_output():
    class Leaky(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return y, (y * 2).sin()

    gradients = []
    for mode in ("off", "selective"):
        torch.manual_seed(0)
        layer = checkpoint_wrapper(Leaky(4, 4, bias=False), mode)
        y, z = layer(torch.randn(2, 3, 4))
        (y.mul_(3) + z).sum().backward()
        gradients.append(layer.weight.grad)
    torch.testing.assert_close(*gradients)


def test_skipping_a_random_operator_leaves_later_dropout_the_same():
    class Noisy(Block):
        def forward(self, x):
            return super().forward(x * torch.rand_like(x))

    train_both(*pair(Decoder(2, Noisy), Config("selective", op_policy=[aten.rand_like])))


@pytest.mark.parametrize("op_policy", [None, swap_products])
def test_context_fn_serves_the_users_own_checkpoint(op_policy):
    context_fn = make_selective_checkpoint_context_fn(op_policy)
    block, x = Block(dropout=0), torch.randn(2, 8, 16)
    expected = torch.autograd.grad(block(x).sum(), list(block.parameters()))
    loss = torch_checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=context_fn).sum()
    for _ in range(2):
        with Watcher() as backward:
            gradients = torch.autograd.grad(loss, list(block.parameters()), retain_graph=True)
        torch.testing.assert_close(gradients, expected)
        assert backward.counts[aten.addmm.default] == (0 if op_policy else 1)


def test_npu_operators_are_saved_by_name_with_their_plain_outputs():
    runs = []

    def attention(query, key, layout):
        runs.append(layout)
        return query * key, 7

    library = torch.library.Library("npu", "FRAGMENT")
    library.define("npu_fusion_attention_v3(Tensor query, Tensor key, str layout) -> (Tensor, int)")
    library.impl("npu_fusion_attention_v3", attention, "CPU")
    op = torch.ops.npu.npu_fusion_attention_v3.default

    class Layer(nn.Linear):
        def forward(self, x):
            scores, seed = op(x, x, "BNSD")
            return super().forward(scores).sin() * seed

    try:
        layer, x = checkpoint_wrapper(Layer(4, 4), "selective"), torch.ones(1, 2, 3, 4)
        layer(x).sum().backward()
        assert runs == ["BNSD"] and held(layer) == 3 * x.nbytes
        assert operators.count_flops(op, (x, x, "BNSD"), x) == 4 * x.numel() * 3
    finally:
        library._destroy()


class AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, kind):
        if kind == "functional":
            return functional.all_reduce(x, "sum", dist.group.WORLD).wait()
        x = x.clone()
        work = dist.all_reduce(x, async_op=kind == "asynchronous")
        if work is not None:
            work.wait()
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


@on_ranks(2)
def test_collectives_are_not_sent_again():
    class Talking(nn.Linear):
        def forward(self, x):
            for kind in ("functional", "blocking", "asynchronous"):
                x = AllReduce.apply(super().forward(x) * (dist.get_rank() + 1), kind).mul_(0.5).sin()
            return x

    for mode, expected in (("selective", 0), ("full", 6)):
        model, plain = pair(Decoder(2, lambda: Talking(16, 16)), mode)
        counts = watch_step(model)[1].counts
        loss_of(plain).backward()
        assert sum(count for op, count in counts.items() if "reduce" in str(op)) == expected
        assert_same_gradients(model, plain)


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(2, device="npu")
def test_a_saved_collective_is_waited_for_once(async_op):
    class Exchanging(nn.Linear):
        def forward(self, x):
            sent, received = x.detach() * (dist.get_rank() + 1), torch.empty_like(x)
            work = dist.all_to_all_single(received, sent, async_op=async_op)
            if async_op:
                work.wait()
            return super().forward(x + received).sin()

    train_both(*pair(Decoder(2, lambda: Exchanging(16, 16)).npu(), "selective"))


@on_ranks(2)
def test_after_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2,))

    def parallel(mode):
        torch.manual_seed(0)
        model = Decoder(2, lambda: nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16), nn.Tanh()))
        for layer in model.layers:
            parallelize_module(layer, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        loss = loss_of(apply_activation_checkpointing(model, mode))
        with torch.autograd.profiler.profile() as profile:
            loss.backward()
        return model.embed.weight.grad, sum(
            event.name == "c10d::allreduce_" for event in profile.function_events
        )

    selective, full, off = map(parallel, ("selective", "full", "off"))
    torch.testing.assert_close([selective[0], full[0]], [off[0], off[0]])
    assert selective[1] == off[1] == full[1] - 2
