"""Computing with parameters and gradients between calls. test_random_operators.py tries each operator."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from tensor_support import as_stock
from torch import nn
from training import WIDTH, compare, data, loss_of, make_mesh, with_gradients
from virtual_npu.timeline import watch

from hsdp_runtime import HSDPError, hsdp


@on_ranks(2)
def test_code_that_was_written_for_stock_dtensors():
    plain, model = with_gradients()
    weight, expected = model.last.weight.detach(), plain.last.weight.detach()
    dist.all_reduce(total := weight.square().sum().to_local())
    torch.testing.assert_close(total, expected.square().sum())
    rows = weight.norm(dim=1, keepdim=True).to_local()
    torch.testing.assert_close(rows, weight.to_local().norm(dim=1, keepdim=True))
    average = as_stock(weight)
    average.mul_(2).add_(weight)
    torch._foreach_add_([average], [weight])
    average.addmm_(weight, torch.eye(WIDTH))
    torch.testing.assert_close(average.full_tensor(), 5 * expected)
    torch.testing.assert_close(
        torch.tensor([weight.norm(), weight[3, 1]]), torch.tensor([expected.norm(), expected[3, 1]])
    )
    with pytest.raises(HSDPError, match="averages the gradients already"):
        dist.all_reduce(model.last.weight.grad)


@on_ranks(2, device="npu")
def test_elementwise_work_and_row_edits_do_not_communicate():
    _, model = with_gradients()
    weight, mask = model.last.weight, torch.ones(WIDTH, 1, device="npu")
    with watch() as device, torch.no_grad():
        weight[3].zero_()
        weight[:2] = 1
        weight.grad.mul_(mask).add_(weight.t().t())
        torch.optim.AdamW(model.parameters()).step()
    assert not [entry for entry in device.trace if entry.action == "issue"]


@on_ranks(2, device="npu")
def test_a_penalty_on_the_weights_gathers_none_of_them():
    model = hsdp(nn.Linear(256, 256), make_mesh())
    with watch() as device:
        (data(0).sum() * sum(param.square().sum() for param in model.parameters())).backward()
    assert 0 < max(entry.numel for entry in device.trace if entry.action == "issue") <= 2


@on_ranks(2, backend_timeout=20)
def test_a_hook_on_one_rank_sees_a_penalty_whole():
    def loop(t):
        model, seen = t.net(), []
        if dist.get_rank() == 0:
            model.last.weight.register_hook(seen.append)
        penalties = lambda: sum(param.square().sum() for param in model.parameters()) / 20  # noqa: E731
        return t.fit(model, lambda step: (loss_of(model(data(step))) + penalties()).backward()), seen[-1:]

    compare(loop, make_mesh())
