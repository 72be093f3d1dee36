"""A unit's policy, the epoch of its shards, and the state of a step."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import Layer, Net, compare, data, loss_of, make_mesh, sgd
from virtual_npu import timeline

from hsdp_runtime import HSDPError, hsdp, stats
from hsdp_runtime.comm.accelerator import Accelerator, BufferPool
from hsdp_runtime.join.forecast import Collective, Forecast
from hsdp_runtime.model import scheduler_of, units_in


@on_ranks(2)
def test_a_policy_may_change_between_steps():
    def loop(t):
        model = t.net()

        def backward(step):
            scale = 1 + step
            for index, unit in enumerate(units_in(model)):
                unit.policy.reshards_after_forward = bool((step + index) % 2)
                unit.policy.reduces_each_backward = bool((step + index) % 3)
                unit.policy.prefetch, unit.policy.grad_scale, scale = step, 1 + step, 1
            with t.no_sync(model):
                (scale * loss_of(model(data(9)))).backward()
            (scale * loss_of(model(data(step)))).backward()

        return t.fit(model, backward)

    compare(loop, make_mesh())


@on_ranks(2)
def test_a_local_tensor_costs_a_gather_of_its_own_unit_only():
    models = [hsdp(Net(), make_mesh(), 2) for _ in range(2)]
    for micro in range(2):
        for model in models:
            with model.no_sync():
                loss_of(model(data(micro))).backward()
        if dist.get_rank():
            models[0].layers[1].expand.weight.detach().to_local()
    gathers = [[unit.gathers for unit in stats(model).units.values()] for model in models]
    assert gathers == [[1, 1, 2, 1], [1, 1, 1, 1]]


@on_ranks(1)
def test_the_states_of_a_step():
    model, seen = hsdp(Net()), []
    step, optimizer = scheduler_of(units_in(model)[0].params[0]).runtime.step, sgd(model)

    def look(*_):
        seen.append(step.state)

    model.first.register_forward_hook(look)
    model.first.weight.register_hook(look)
    optimizer.register_step_pre_hook(look)
    with model.no_sync():
        loss_of(model(data(0))).backward()
    look()
    loss_of(model(data(0))).backward()
    optimizer.step()
    look()
    assert [
        state.name for state in seen
    ] == "FORWARD BACKWARD ACCUMULATING FORWARD BACKWARD STEPPING IDLE".split()  # noqa: SIM905


class Tiles(torch.autograd.Function):
    """It keeps the weights of the first forward, and runs a backward for each tile."""

    @staticmethod
    def forward(ctx, compute, count, x, *weights):
        ctx.compute, ctx.count, ctx.weights, ctx.x = compute, count, weights, x.detach()
        return compute(x)

    @staticmethod
    def backward(ctx, grad):
        tiles = [tile.detach().requires_grad_() for tile in ctx.x.chunk(ctx.count)]
        total = 0  # the first weight's gradient is summed by hand
        for tile, part in zip(tiles, grad.chunk(ctx.count), strict=True):
            with torch.enable_grad():
                ctx.compute(tile).backward(part)
            total, ctx.weights[0].grad = total + ctx.weights[0].grad, None
        ctx.weights[0].grad = total
        return None, None, torch.cat([tile.grad for tile in tiles]), *[None] * len(ctx.weights)


@on_ranks(2, backend_timeout=30)
def test_a_tiled_mlp_is_gathered_and_reduced_once_however_many_tiles_a_rank_has():
    class Tiled(Layer):
        def forward(self, x):
            return x + Tiles.apply(self.branch, 2 + 2 * dist.get_rank(), x, *self.parameters())

    def loop(t):
        loss_of((model := t.net(Tiled))(data(0))).backward()
        assert all(unit.gathers <= 2 and unit.reductions == 1 for unit in stats(model).units.values())
        return t.fit(model, steps=1)

    compare(loop, make_mesh())


@on_ranks(2)
def test_shards_are_flat_again_after_a_conversion_and_aliases_follow():
    model = hsdp(Net(), make_mesh()).double().float()
    alias = model.state_dict()["last.bias"]
    model(data(0))
    assert all(group.shard.flat is not None for unit in units_in(model) for group in unit.groups)
    alias.fill_(3)
    assert model.last.bias.tolist() == [3] * len(alias)


@on_ranks(2)
def test_errors_use_the_whole_name_when_children_are_sharded_first():
    model = Net()
    for layer in model.layers:
        hsdp(layer)
    with hsdp(model).no_sync():
        loss_of(model(data(0))).backward()
    with pytest.raises(HSDPError, match=r"'layers\.1\.expand\.weight'"):
        model.layers[1].expand.weight.grad.norm()


def test_the_forecast_comes_back_soon_however_often_it_was_wrong():
    forecast, collectives = Forecast(), [Collective(unit, None, True, True) for unit in range(3)]

    def blocks_until_it_is_used():
        for count in range(1000):
            forecast.note(collectives[0])
            if list(forecast.following()):
                return count
            for each in collectives[1:]:
                forecast.note(each)
            forecast.end_block(True, False)

    for _ in range(20):
        assert blocks_until_it_is_used() <= 32
        forecast.end_block(False, True)
    for _ in range(200):
        forecast.end_block(True, False)
    forecast.end_block(False, True)
    assert blocks_until_it_is_used() == 2


@on_ranks(8, device="npu", fake=True)
def test_a_later_micro_batch_adds_to_the_shards_of_the_first_in_place():
    timeline.state.compute_up_to = 0
    with torch.device("meta"):
        blocks = [nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(4))) for _ in range(4)]
    model = nn.Sequential(*blocks).to_empty(device="npu")
    hsdp(model, make_mesh(), units=blocks, param_dtype=torch.bfloat16)
    growth = []
    with model.no_sync():
        for _ in range(2):
            before = torch.npu.memory_allocated()
            torch.npu.reset_peak_memory_stats()
            model(torch.empty(8, 4096, device="npu", dtype=torch.bfloat16)).sum().backward()
            growth.append(torch.npu.max_memory_allocated() - before)
    shard_of_a_block = 4 * 4096**2 * 4 // 8
    assert growth[1] < growth[0] - shard_of_a_block


@on_ranks(1)
def test_an_absent_parameter_can_be_filled_or_removed():
    model = hsdp(nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)), make_mesh())
    twin, x = copy.deepcopy(model), torch.ones(2)
    before = twin(x)
    twin[1].register_parameter("bias", nn.Parameter(torch.ones(2), requires_grad=False))
    torch.testing.assert_close(twin(x), before + 1)
    torch.testing.assert_close(model(x), before)
    del model[0].bias
    assert not hasattr(model[0], "bias") and model[1].bias is None


@on_ranks(2)
def test_a_scale_keeps_its_precision_whatever_the_dtype_of_the_gradients():
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        model = hsdp(nn.Linear(64, 2, bias=False).to(dtype), make_mesh(), grad_scale=1 / 3)
        inputs = torch.arange(1, 65, dtype=dtype)
        model(inputs).sum().backward()
        assert torch.equal(model.weight.grad.to_local()[0], inputs * (1 / 3))


def test_the_pool_frees_a_displaced_buffer_before_it_allocates(monkeypatch):
    accelerator = Accelerator(torch.device("cpu"))
    pool, empty, alive = BufferPool(accelerator), accelerator.empty, []
    small = pool.take(1024, torch.float32)
    link = weakref.ref(small)
    assert pool.give_back(small)
    del small
    monkeypatch.setattr(accelerator, "empty", lambda *args: alive.append(link() is not None) or empty(*args))
    assert len(pool.take(4096, torch.float32)) == 4096
    assert alive == [False]
