"""torch's optimizers on sharded parameters, without `build_optimizer`."""

import copy

import pytest
import torch
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor
from training import Net, compare, data, loss_of, make_mesh, with_gradients

from hsdp_runtime import HSDPError, hsdp


@on_ranks(2, device="npu")
def test_a_fused_optimizer_with_a_scaler_is_refused_on_an_npu():
    model, scaler = hsdp(Net(), make_mesh()), torch.amp.GradScaler("npu")
    scaler.scale(loss_of(model(data(0)))).backward()
    with pytest.raises(HSDPError, match="ignores GradScaler"):
        scaler.step(torch.optim.AdamW(model.parameters(), fused=True))


@on_ranks(2)
def test_a_stock_optimizer_keeps_its_settings():
    _, model = with_gradients()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    assert optimizer.param_groups[0]["foreach"] is None
    assert isinstance(optimizer.state[model.last.weight]["exp_avg"], DTensor)


class Slow(nn.Parameter):
    def rate(self):
        return 0.001


@on_ranks(2)
def test_a_parameter_stays_an_instance_of_its_class():
    def loop(t):
        model = Net()
        model.last.weight = Slow(model.last.weight.data)
        model.last.register_forward_pre_hook(lambda module, args: args[0] * (1 + module.weight.rate()))
        model = copy.deepcopy(t.shard(model))
        groups = [
            {"params": each, "lr": each.rate() if isinstance(each, Slow) else 0.1}
            for each in model.parameters()
        ]
        return t.fit(model, optimizer=torch.optim.SGD(groups, foreach=True))

    compare(loop, make_mesh())
