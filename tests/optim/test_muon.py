"""Under `build_optimizer`, Muon gives each matrix one owner, and torch's own weights."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank_device, run_ranks
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.flop_counter import FlopCounterMode
from training import EXACT, compare, full, make_mesh, plain_backward, train, weights
from virtual_npu.timeline import watch

from hsdp_runtime import build_optimizer, hsdp, load, save
from hsdp_runtime.optim import owners

#: Tall, wide, uneven, with fewer rows than ranks, and one that dwarfs the rest.
SHAPES = [(8, 12), (12, 8), (7, 5), (1, 6), (3, 40), (2, 1), (33, 21), (8, 12)]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def matrices(shapes=SHAPES, dtype=torch.float32):
    return nn.ParameterList(torch.randn(shape, dtype=dtype).to(rank_device()) for shape in shapes)


def give_gradients(params, step):
    """The same on all ranks and for any layout. Each step leaves another matrix without."""
    generator = torch.Generator().manual_seed(step)
    for index, param in enumerate(params):
        whole = torch.randn(param.shape, generator=generator).to(param.dtype).to(param.device)
        if hasattr(param, "placements") and not hasattr(param, "origin"):
            grad = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
        else:
            grad = torch.zeros_like(param).copy_(whole)
        param.grad = None if index == step else grad


def stock(groups, optimizer_class, **options):
    return optimizer_class(groups, **options)


def assert_steps_like_torch(params, plain, **options):
    """In two groups with different settings."""
    results = []
    for each, build in ((params, build_optimizer), (plain, stock)):
        groups = [{"params": each[:3], "ns_steps": 3, "momentum": 0.5}, {"params": each[3:]}]
        optimizer = build(groups, optim.Muon, **{"lr": 1.0} | options)
        for step in range(3):
            give_gradients(each, step)
            optimizer.step()
        results.append([(full(param), full(optimizer.state[param]["momentum_buffer"])) for param in each])
    # A CPU's bf16 kernels round the last few elements of a tensor in another way than the rest.
    torch.testing.assert_close(*results, rtol=0, atol=0.04 if plain[0].dtype is torch.bfloat16 else 1e-6)


def check_sharded(mesh, dtype=torch.float32, sharding=None, **options):
    plain = matrices(dtype=dtype)
    model = hsdp(copy.deepcopy(plain), mesh, units=(), **sharding or {})
    assert_steps_like_torch(list(model), list(plain), **options)


@pytest.mark.parametrize("shape", [(3,), slow((2, 2)), slow((1,)), slow((3, 1))], ids=str)
def test_the_weights_are_torchs(shape, monkeypatch):
    def check():
        mesh = make_mesh(*shape)
        check_sharded(mesh, nesterov=False, adjust_lr_fn="match_rms_adamw")
        check_sharded(mesh, lr=torch.tensor([0.1]))
        check_sharded(mesh, torch.bfloat16)
        check_sharded(mesh, torch.bfloat16, nesterov=False)
        monkeypatch.setattr(owners, "ROUND_NUMEL", 1)
        check_sharded(mesh)

    run_ranks(check, torch.Size(shape).numel())


@pytest.mark.slow
@on_ranks(4)
def test_any_placements_on_several_meshes(monkeypatch):
    square, line = make_mesh(2, 2), make_mesh(4)
    choices = [Replicate(), Shard(0), Shard(1)]
    layouts = [(square, each) for each in itertools.product(choices, choices)]
    layouts += [(line, [each]) for each in choices] + [(square["shard"], [Shard(1)])]
    for numel in (1, owners.ROUND_NUMEL):
        monkeypatch.setattr(owners, "ROUND_NUMEL", numel)
        plain = list(matrices([(7, 5), (2, 9), (1, 3)] * len(layouts)))
        params = [
            nn.Parameter(distribute_tensor(whole.detach().clone(), *layouts[index // 3], src_data_rank=None))
            for index, whole in enumerate(plain)
        ]
        assert_steps_like_torch(params, plain)


@on_ranks(4)
def test_tensor_parallel_weights():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("shard", "tensor"))
    plain = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in [(6, 12), (12, 6), (6, 4), (4, 5)]))
    styles = {"0": ColwiseParallel(), "1": RowwiseParallel(), "2": ColwiseParallel()}
    model = hsdp(parallelize_module(copy.deepcopy(plain), mesh["tensor"], styles), mesh["shard"], units=())
    assert_steps_like_torch(list(model.parameters()), list(plain.parameters()))


@pytest.mark.parametrize("shape", [slow((4,)), (2, 2)], ids=str)
@on_ranks(4)
def test_the_ranks_share_one_steps_arithmetic_evenly(shape):
    def flops(params, optimizer):
        give_gradients(params, step=99)
        with FlopCounterMode(display=False) as counter:
            optimizer.step()
        return counter.get_total_flops()

    # Dealt out in turn, all the large ones would go to one rank.
    plain = matrices([(32, 64), (16, 16), (16, 8), (8, 16)] * 4)
    model = hsdp(copy.deepcopy(plain), make_mesh(*shape), units=())
    everyones = torch.zeros(4, dtype=torch.int64)
    everyones[dist.get_rank()] = flops(model, build_optimizer(model, optim.Muon))
    dist.all_reduce(everyones)
    assert everyones.tolist() == [flops(plain, optim.Muon(plain.parameters())) / 4] * 4


def collectives_of_a_step(shape, shapes):
    model = hsdp(matrices(shapes), make_mesh(*shape), units=())
    optimizer = build_optimizer(model, optim.Muon)
    give_gradients(model, step=99)
    with watch() as watched:
        optimizer.step()
    assert not watched.host_waits
    return [entry.kind for entry in watched.trace if entry.action == "issue"]


@on_ranks(16, device="npu", fake=True)
def test_many_matrices_travel_in_few_collectives(monkeypatch):
    there_and_back = ["all_to_all"] * 2
    assert collectives_of_a_step((16,), [(16, 8)] * 32) == there_and_back
    assert collectives_of_a_step((4, 4), [(16, 64)] * 32) == [*there_and_back, "all_gather"]
    assert collectives_of_a_step((8, 2), [(16, 64)] * 2) == [*there_and_back, "all_reduce"]
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")
    assert "all_to_all" not in collectives_of_a_step((16,), [(16, 8)])


@on_ranks(4, device="npu", fake=True)
def test_temporary_memory_does_not_grow_with_the_model(monkeypatch):
    def temporaries(count):
        model = hsdp(matrices([(64, 64)] * count), make_mesh(), units=())
        optimizer = build_optimizer(model, optim.Muon, ns_steps=1)
        give_gradients(model, step=99)
        torch.npu.reset_peak_memory_stats()
        optimizer.step()
        return torch.npu.max_memory_allocated() - torch.npu.memory_allocated()

    monkeypatch.setattr(owners, "ROUND_NUMEL", 64 * 64)
    assert 0 < temporaries(48) <= temporaries(16)


@pytest.mark.slow
@on_ranks(4, device="npu")
def test_on_a_device_with_overlapping_rounds_and_with_offload(monkeypatch):
    monkeypatch.setattr(owners, "ROUND_NUMEL", 1)
    mesh = make_mesh(2, 2)
    check_sharded(mesh)
    check_sharded(mesh, sharding={"cpu_offload": True})


def muon_and_sgd(model, sharded):
    params = {dim: [param for param in model.parameters() if param.dim() == dim] for dim in (1, 2)}
    muon = build_optimizer(params[2], optim.Muon, lr=0.01) if sharded else optim.Muon(params[2], lr=0.01)
    return [muon, optim.SGD(params[1], lr=0.05)]


@pytest.mark.parametrize(("shape", "recompute"), [((2,), "off"), slow((2, 2), "selective")], ids=str)
def test_training_with_clipping_at_every_level(shape, recompute):
    def loop(t):
        def backward(model, step):
            plain_backward(model, step)
            t.average(model)
            t.clip(model, 0.1)

        model = t.net()
        train(model, muon_and_sgd(model, t.sharded), range(3), backward)
        return weights(model)

    # Muon orthogonalises in bf16, which can magnify the last bit of a gradient.
    run_ranks(
        lambda: compare(loop, make_mesh(*shape), atol=5e-4, activation_checkpoint=recompute),
        torch.Size(shape).numel(),
    )


@on_ranks(4)
def test_a_checkpoint_resumes_on_another_mesh_with_other_owners(tmp_path):
    def build(*shape):
        model = hsdp(matrices(), make_mesh(*shape), units=())
        return model, build_optimizer(model, optim.Muon, lr=0.1)

    def step(model, optimizer, number):
        give_gradients(model, number)
        optimizer.step()
        optimizer.zero_grad()
        return weights(model)

    first, second = build(4), build(2, 2)
    step(*first, 99)
    save(tmp_path, *first)
    load(tmp_path, *second)
    torch.testing.assert_close(step(*second, 1), step(*first, 1), **EXACT)


@pytest.mark.slow
@on_ranks(4)
def test_matrices_with_a_mesh_of_their_own_or_sharded_by_columns():
    plain = nn.Sequential(matrices([(2, 2**19 + 1), (7, 5)]), matrices([(5, 9), (6, 3)]))
    own = {"1": make_mesh(2, 2)}
    model = hsdp(copy.deepcopy(plain), make_mesh(), units=(), param_meshes=own)
    assert model[0][0].placements == (Shard(1),) and model[1][0].device_mesh.ndim == 2
    assert_steps_like_torch(list(model.parameters()), list(plain.parameters()))
