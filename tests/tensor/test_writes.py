"""Writes to parameters between calls, whole or through `to_local()`."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tensor_support import through_a_file
from torch import nn
from training import WIDTH, Net, compare, data, full, loss_of, make_mesh, weights, with_gradients

from hsdp_runtime import HSDPError, hsdp, stats


@pytest.mark.parametrize(
    "initialise", [nn.init.eye_, nn.init.orthogonal_, nn.init.trunc_normal_, nn.init.uniform_]
)
@on_ranks(3)
def test_initialisers_give_what_they_give_unsharded(initialise):
    plain, model = with_gradients()
    for each in (plain, model):
        torch.manual_seed(1)
        initialise(each.first.weight)
    torch.testing.assert_close(weights(model), weights(plain))
    torch.testing.assert_close(model(data(0)), plain(data(0)))


@on_ranks(4)
def test_random_rows_differ_and_replicas_agree_whatever_the_seeds():
    model = hsdp(nn.Linear(3, 8), make_mesh(2, 2))
    torch.manual_seed(dist.get_rank() // 2)
    model.reset_parameters()
    for tensor in (model.weight, torch.randn_like(model.weight)):
        everyones = [None] * 4
        dist.all_gather_object(everyones, full(tensor))
        assert len(everyones[0].unique()) == 24 and all(torch.equal(each, everyones[0]) for each in everyones)


def a_raw_write_to_a_local_tensor_taken_earlier(t):
    model = t.shard(Net(), keep_gathered="1GiB")
    weight = model.layers[0].expand.weight.detach()

    def backward(step):
        held = (weight.to_local() if t.sharded else weight).data  # `.data` has a version counter of its own
        with t.no_sync(model):
            loss_of(model(data(step + 9))).backward()
        held.mul_(0.5)
        del held
        loss_of(model(data(step))).backward()

    return t.fit(model, backward)


@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2, device="npu")
def test_only_a_local_tensor_that_is_still_held_costs_a_gather(offload):
    compare(a_raw_write_to_a_local_tensor_taken_earlier, make_mesh(), [2, 3], cpu_offload=offload)
    model = hsdp(Net(), make_mesh(), 2, cpu_offload=offload)

    def gathers_in_a_step():
        before = stats(model).units["layers.0"].gathers
        with model.no_sync():
            loss_of(model(data(0))).backward()
        loss_of(model(data(1))).backward()
        return stats(model).units["layers.0"].gathers - before

    with torch.no_grad():
        held = [param.to_local() for param in model.parameters()]
    assert gathers_in_a_step() == 2
    held.clear()
    assert gathers_in_a_step() == 1


@pytest.mark.parametrize("taken_earlier", [False, True])
@on_ranks(2)
def test_a_local_write_that_level_1_cannot_pass_on_is_refused(taken_earlier):
    model = hsdp(Net(), make_mesh(), 1)
    held = model.last.weight.data.to_local() if taken_earlier else None
    with model.no_sync():
        loss_of(model(data(0))).backward()
        (held if taken_earlier else model.last.weight.data.to_local()).data.mul_(2)
        with pytest.raises(HSDPError, match=r"'last\.weight' was written through to_local"):
            model(data(1))


@on_ranks(2, device="npu")
def test_offloaded_shards_may_be_written_as_soon_as_a_call_returns():
    plain = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 4).bfloat16())
    model, x = (
        hsdp(nn.Sequential(*copy.deepcopy(plain)[:1], Net().last), cpu_offload=True, units=nn.Linear),
        data(0),
    )
    with model.unsharded():
        pass
    model[0].weight.data.add_(1)
    torch.autograd.grad(model[0](x.requires_grad_()).sum(), x)
    model[0].weight.data.add_(1)
    torch.npu.synchronize()  # which reports a write to memory that a copy was still reading
    torch.testing.assert_close(full(model[0].weight).cpu(), plain[0].weight.detach() + 2)
    assert through_a_file(hsdp(plain, cpu_offload=True).state_dict())["1.bias"].dtype is torch.bfloat16
