"""Custom autograd Functions that are given a parameter, inside the model's forward and outside it."""

import pytest
import torch
from ranks import on_ranks
from torch import nn
from training import WIDTH, Net, compare, data, loss_of, make_mesh


class EarlyGradient(torch.autograd.Function):
    """It works out the weight's gradient in forward, a row at a time, as chunked losses do."""

    @staticmethod
    def forward(ctx, hidden, weight, differentiate):
        ctx.grads, total = (torch.zeros_like(hidden), torch.zeros_like(weight)), 0
        for at, row in enumerate(hidden):
            (of_row, of_weight), loss = differentiate(row, weight)
            ctx.grads[0][at], total = of_row, total + loss
            ctx.grads[1].add_(of_weight)
        return total

    @staticmethod
    def backward(ctx, grad):
        return ctx.grads[0] * grad, ctx.grads[1] * grad, None


def by_formula(row, weight):
    output = row @ weight.T
    return (output @ weight, output[:, None] * row), output.square().sum() / 2


def by_autograd(row, weight):
    with torch.enable_grad():
        leaves = [each.detach().requires_grad_() for each in (row, weight)]
        loss = loss_of(leaves[0] @ leaves[1].T)
    return torch.autograd.grad(loss, leaves), loss.detach()


by_func = torch.func.grad_and_value(lambda row, weight: loss_of(row @ weight.T), argnums=(0, 1))


def own_loss(differentiate):
    return lambda hidden, head: EarlyGradient.apply(hidden, head.weight, differentiate) / 10


def liger_loss(name):
    from liger_kernel import chunked_loss

    def loss(hidden, head):
        targets = torch.arange(4).view(2, 2) % WIDTH
        if name == "JSD":
            fused = chunked_loss.LigerFusedLinearJSDLoss(compiled=False, chunk_size=2)
            return fused(hidden, head.weight, data(7), torch.eye(WIDTH), targets.flatten())
        options = {"use_ref_model": False} if name == "DPO" else {}
        fused = getattr(chunked_loss, f"LigerFusedLinear{name}Loss")(compiled=False, **options)
        return fused(head.weight, hidden.view(2, 2, -1), targets, head.bias)[0]

    return loss


class Headed(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, loss=None):
        hidden = super().forward(x)
        return loss(hidden, self.head) if loss else hidden


@pytest.mark.parametrize("inside", [False, True], ids=["outside", "inside"])
@pytest.mark.parametrize("kind", [by_formula, by_autograd, by_func, "DPO", "JSD", "SimPO"])
def test_a_fused_loss_trains_the_head_as_unsharded(kind, inside):
    loss = liger_loss(kind) if isinstance(kind, str) else own_loss(kind)

    def loop(t):
        model = t.shard(Headed())
        run = (lambda x: model(x, loss)) if inside else (lambda x: loss(model(x), model.head))
        return t.fit(model, lambda step: run(data(step)).backward(), steps=2)

    @on_ranks(2, backend_timeout=30)
    def check():
        compare(loop, make_mesh(), [1, 3])
        compare(loop, make_mesh(), [3], atol=0.01, param_dtype=torch.bfloat16)

    check()


@on_ranks(2, backend_timeout=30)
def test_ranks_may_have_different_numbers_of_chunks():
    def loop(t):
        model, rows = t.shard(Headed()), 2 + 3 * torch.distributed.get_rank()
        return t.fit(model, lambda step: own_loss(by_formula)(model(data(step, rows)), model.head).backward())

    compare(loop, make_mesh())
