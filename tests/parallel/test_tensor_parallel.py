"""Tensor parallelism inside data parallelism, against the unsharded model on the whole batch."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.testing import assert_close
from training import full, train, weights

from hsdp_runtime import HSDPError, build_optimizer, clip_grad_norm_, hsdp, load, save

WIDTH, WORDS = 6, 12


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class LanguageModel(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(hidden) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1).float(), (tokens.flatten() + 1) % WORDS)


def mlp_plan():
    """Norms, embedding and head stay plain parameters."""
    return {"blocks.*.up": ColwiseParallel(use_local_output=False), "blocks.*.down": RowwiseParallel()}


def sequence_plan():
    """Every parameter is a DTensor, and so are the blocks' inputs and outputs."""
    return {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1), use_local_output=False),
        "blocks.*.norm": SequenceParallel(),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }


def net(seed=0, hidden=8):
    torch.manual_seed(seed)
    return LanguageModel(hidden)


def parallel(model, plan, shape=(2, 2), **options):
    names = ("replicate", "shard", "tp")[-len(shape) :]
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    parallelize_module(model, mesh["tp"], plan())
    return hsdp(model, mesh[names[:-1]], **options)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4)


def batch(step, tp=None):
    """With `tp`, the share of this rank's tensor-parallel group."""
    tokens = torch.randint(WORDS, (4, 4), generator=torch.Generator().manual_seed(step))
    return tokens if tp is None else tokens.chunk(dist.get_world_size() // tp)[dist.get_rank() // tp]


def clipped_steps(model, optimizer, steps, tp=None):
    """Returns the norms of the gradients."""

    def backward(model, step):
        model(batch(step, tp)).backward()
        return (clip_grad_norm_ if tp else nn.utils.clip_grad_norm_)(model.parameters(), 0.1)

    return train(model, optimizer, steps, backward)


def check_training(plan, make_optimizer=adam, **options):
    reference, model = net(), parallel(net(), plan, **options)
    norms = clipped_steps(model, make_optimizer(model), range(2), 2)
    assert_close(norms, clipped_steps(reference, adam(reference), range(2)))
    assert min(norms) > 0.1
    assert_close(weights(model), weights(reference))


@pytest.mark.parametrize("plan", [mlp_plan, sequence_plan])
@on_ranks(4)
def test_training_matches_the_unsharded_model(plan):
    check_training(plan)
    check_training(plan, shard_level=1, activation_checkpoint="selective")
    check_training(plan, shard_level=2, cpu_offload=True)
    check_training(plan, activation_checkpoint="full", units=nn.Linear)
    check_training(
        plan, make_optimizer=partial(build_optimizer, optimizer_class=torch.optim.AdamW, lr=0.02, eps=1e-4)
    )


@on_ranks(4)
def test_uneven_and_empty_shards(tmp_path):
    for hidden in (3, 6):
        try:
            model, expected = parallel(net(1, hidden), mlp_plan), net(hidden=hidden)
        except HSDPError as error:
            assert torch.__version__ < "2.13" and f"'blocks.0.up.weight' has {hidden} rows" in str(error)
            continue
        model.load_state_dict(expected.state_dict())
        assert_close(clipped_steps(model, adam(model), [0], 2), clipped_steps(expected, adam(expected), [0]))
        assert_close(weights(model), weights(expected))
        save(tmp_path, model)
        load(tmp_path, plain := net(2, hidden))
        assert_close(weights(plain), weights(model), rtol=0, atol=0)


@on_ranks(8)
def test_a_mesh_that_replicates_too(tmp_path):
    reference, model = net(), parallel(net(), mlp_plan, (2, 2, 2))
    norms = clipped_steps(model, adam(model), [0], 2)
    assert_close(norms, clipped_steps(reference, adam(reference), [0]))
    save(tmp_path, model)
    load(tmp_path, plain := net(1))
    assert_close(weights(plain), weights(reference))


@on_ranks(4)
def test_accumulation_and_whole_weights():
    reference, model = net(), parallel(net(), sequence_plan, shard_level=1)
    with model.no_sync():
        model(batch(0, 2)).backward()
    model(batch(1, 2)).backward()
    (reference(batch(0)) + reference(batch(1))).backward()
    for param, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert param.grad.placements == param.placements
        assert_close(full(param.grad), expected.grad)

    with model.unsharded():
        weight = model.blocks[0].up.weight
        assert weight.placements == (Shard(0),)
        assert_close(full(weight), reference.blocks[0].up.weight)


@on_ranks(4)
def test_mixed_precision():
    reference, half = net(), parallel(net(), sequence_plan, param_dtype=torch.bfloat16)
    half(batch(0, 2)).backward()
    reference(batch(0)).backward()
    for param, expected in zip(half.parameters(), reference.parameters(), strict=True):
        assert_close(full(param.grad), expected.grad, atol=0.01, rtol=0)


@on_ranks(4)
def test_a_dtensor_input_gets_its_gradient():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tp"))
    reference, model = net().blocks[0], net()
    parallelize_module(model, mesh["tp"], sequence_plan())
    block = hsdp(model.blocks[0], mesh["shard"])
    plain = torch.randn(2, 4, WIDTH, requires_grad=True)
    x = DTensor.from_local(
        plain.detach().chunk(2, 1)[dist.get_rank() % 2], mesh["tp"], [Shard(1)]
    ).requires_grad_()
    block(x).full_tensor().square().sum().backward()
    reference(plain).square().sum().backward()
    assert_close(full(x.grad), plain.grad)


@on_ranks(4)
def test_resuming_is_bit_for_bit(tmp_path):
    def start(model):
        model = parallel(model.bfloat16(), mlp_plan, activation_checkpoint="full")
        return model, build_optimizer(model, torch.optim.AdamW, fp32_main_params=True, swap=True)

    first = start(net())
    clipped_steps(*first, [0], 2)
    save(tmp_path, *first)
    with torch.device("meta"):
        blank = net()
    second = start(blank)
    load(tmp_path, *second)
    assert_close(clipped_steps(*second, [1], 2), clipped_steps(*first, [1], 2), rtol=0, atol=0)
    assert_close(weights(second[0]), weights(first[0]), rtol=0, atol=0)


@on_ranks(4)
def test_plain_parameters_are_saved_twice_only_where_peers_differ(tmp_path):
    model = parallel(net(), mlp_plan)
    with torch.no_grad():
        model.head.bias += dist.get_rank() % 2
    save(tmp_path, model)
    load(tmp_path, other := parallel(net(1), mlp_plan))
    assert_close(weights(other), weights(model), rtol=0, atol=0)
    stored = FileSystemReader(next(tmp_path.glob("*/.metadata")).parent).read_metadata().state_dict_metadata
    assert [key for key in stored if ".model." in key] == ["rank1.model.head.bias"]


def test_a_run_moves_between_layouts(tmp_path):
    def leg(step, make_model, tp):
        model = make_model()
        optimizer = adam(model)
        cursor = load(tmp_path, model, optimizer) if step else None
        clipped_steps(model, optimizer, [step], tp)
        save(tmp_path, model, optimizer, extra=dist.get_rank() // tp)
        return cursor, weights(model)

    def legs():
        leg(0, lambda: parallel(net(), mlp_plan), 2)
        return (
            leg(1, lambda: hsdp(net(1)), 1)[0],
            *leg(2, lambda: parallel(net(2), sequence_plan), 2),
        )

    without_tp, with_tp, actual = zip(*run_ranks(legs, 4), strict=True)
    # Per-rank values follow the data-parallel position, so tensor-parallel peers get the same.
    assert (without_tp, with_tp) == ((0, 1, 0, 0), (0, 0, 1, 1))
    reference = net()
    clipped_steps(reference, adam(reference), range(3))
    assert_close(actual[0], weights(reference))


@on_ranks(2)
def test_meshes_that_overlap_or_are_unrelated_are_refused():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("shard", "tp"))
    model = parallelize_module(net(), mesh["tp"], mlp_plan())
    for wrong in (None, mesh["tp"], mesh):
        with pytest.raises(HSDPError, match=r"blocks\.0\.up\.weight"):
            hsdp(model, wrong)


@on_ranks(4)
def test_torchs_own_clipping_sees_whole_gradients():
    reference, model = net(), parallel(net(), sequence_plan)
    reference(batch(0)).backward()
    model(batch(0, 2)).backward()
    norm, expected = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, reference))
    assert norm.item() == pytest.approx(expected.item())
    assert_close([full(p.grad) for p in model.parameters()], [p.grad for p in reference.parameters()])
