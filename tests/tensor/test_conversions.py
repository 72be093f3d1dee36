"""Sharded models that move to another device, or hold more than one dtype."""

import copy

import torch
from ranks import on_ranks
from torch import nn
from training import WIDTH, Net, compare, data, loss_of, make_mesh

from hsdp_runtime import hsdp


@on_ranks(2, device="npu")
def test_moving_to_the_host_frees_the_device():
    before = torch.npu.memory_allocated()
    model = hsdp(nn.Linear(512, 512), make_mesh())
    calls = []
    model.weight.register_hook(lambda grad: calls.append(grad.shape))
    model.to("cpu")
    assert torch.npu.memory_allocated() == before and model.weight.is_cpu
    model.to("npu")(torch.ones(512, device="npu")).sum().backward()
    assert calls == [(512, 512)] and model.weight.grad.device.type == "npu"


@on_ranks(2)
def test_a_head_may_keep_another_dtype():
    model = hsdp(Net().bfloat16(), make_mesh())
    model.last.float().register_forward_pre_hook(lambda _, args: args[0].float())
    loss_of(model(data(0).bfloat16())).backward()
    assert (model.last.weight.grad.dtype, model.first.weight.grad.dtype) == (torch.float32, torch.bfloat16)


@on_ranks(2)
def test_batch_norm_keeps_the_dtype_of_its_statistics():
    plain = nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model = hsdp(copy.deepcopy(plain), param_dtype=torch.bfloat16)
    output = model(data(0))
    loss_of(output).backward()
    torch.testing.assert_close(output.float(), plain(data(0)), atol=0.05, rtol=0.05)
    torch.testing.assert_close(model[1].running_mean, plain[1].running_mean, atol=0.01, rtol=0.05)
    assert output.dtype is torch.bfloat16 and model[1].weight.grad is not None


@on_ranks(2)
def test_assigned_values_bring_their_dtype():
    def loop(t):
        build = lambda: nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4))  # noqa: E731
        model = t.shard(build())
        model.load_state_dict(build().double().state_dict(), assign=True)
        return t.fit(model, lambda step: loss_of(model(data(step).double())).backward()), model[1].running_var

    compare(loop, make_mesh())
