"""What programs do with their parameters between calls gives the unsharded result."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank_device, run_ranks
from torch import nn
from training import WIDTH, Net, compare, data, full, loss_of, make_mesh, sgd, weights
from transformers.optimization import Adafactor

from hsdp_runtime import build_optimizer


def swapping_in_an_average(t):
    model, seen = t.net(), []
    optimizer = sgd(model)
    averages = [param.detach().clone() for param in model.parameters()]
    for step in range(3):
        loss_of(model(data(step))).backward()
        t.step(model, optimizer)
        backups = [param.data for param in model.parameters()]
        for average, param in zip(averages, model.parameters(), strict=True):
            average.data = 0.5 * average.data + 0.5 * param.data
            param.data = average
        seen.append(model(data(9)).detach())
        for backup, param in zip(backups, model.parameters(), strict=True):
            param.data = backup
    return weights(model), seen


def flattening_all_weights(t):
    model = t.net()
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach().flip(0) / 2, model.parameters())
    optimizer = (
        partial(build_optimizer, model, torch.optim.SGD)
        if t.sharded
        else partial(torch.optim.SGD, model.parameters())
    )(lr=0.1)
    t.fit(model, optimizer=optimizer, steps=1)
    model.last.weight.data = model.last.weight.data * 2
    return t.fit(model, optimizer=optimizer)


def adafactor(t):
    model = t.net()
    return t.fit(model, optimizer=Adafactor(model.parameters(), lr=0.01, beta1=0.9, relative_step=False))


def lbfgs(t):
    model = t.net()
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model(data(0)))
        loss.backward()
        t.average(model)
        dist.all_reduce(loss := loss.detach())
        return loss

    optimizer.step(closure)
    return weights(model)


def bulk_writes_during_an_accumulation(t):
    model = t.net()
    optimizer = sgd(model, foreach=True)

    def backward(step):
        for micro in range(2):
            with t.no_sync(model):
                loss_of(model(data(10 * step + micro))).backward()
            with torch.no_grad():
                torch._foreach_mul_(list(model.parameters()), 0.9)
            if not micro:
                optimizer.zero_grad(set_to_none=False) if step else model.last.weight.grad.data.zero_()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward, optimizer)


def a_write_through_to_local_on_one_rank(t):
    model = t.shard(Net(), keep_gathered="1GiB")

    def backward(step):
        with t.no_sync(model):
            loss_of(model(data(step + 9))).backward()
        weight = model.layers[0].expand.weight
        if not t.sharded:
            weight.data[0] = step
        elif dist.get_rank() == 0:
            weight.data.to_local().data[0] = step
        loss_of(model(data(step))).backward()

    return t.fit(model, backward)


def converting_after_sharding(t):
    model = t.net()
    optimizer, params = sgd(model), list(model.parameters())
    loss_of(model(data(0))).backward()
    t.average(model)
    model.to(torch.bfloat16).float()
    t.step(model, optimizer)
    model.layers[1].expand.half().float()
    model.to("cpu").to(rank_device())
    assert all(old is new for old, new in zip(params, model.parameters(), strict=True))
    return t.fit(copy.deepcopy(model)), t.fit(model, optimizer=optimizer)


def a_jacobian_vector_product(t):
    model = t.net()

    def backward(step):
        output, slope = torch.func.jvp(model, (data(step),), (data(step + 9),))
        loss_of(output + slope).backward()

    return t.fit(model, backward)


def reading_in_inference_mode(t):
    weight = t.net().last.weight
    with torch.inference_mode():
        weight[1:3].mul_(2)
        return [full(each) for each in (weight.reshape(-1), weight.to(torch.float16), weight.T @ weight)]


def a_compiled_step(t):
    model = t.net(depth=1)
    optimizer = sgd(model)
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    square = torch.compile(lambda weight: (weight @ weight.T).tanh(), backend="aot_eager")
    return t.fit(model, optimizer=optimizer, steps=2), full(square(model.last.weight.detach()))


def unequal_numbers_of_micro_batches(t):
    model = t.net()

    def backward(step):
        with t.no_sync(model):
            for micro in range(1 + dist.get_rank()):
                loss_of(model(data(10 * step + micro))).backward()
                if t.sharded:
                    model.last.weight.to_local().norm()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward)


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "level"), [(a_compiled_step, 3), (unequal_numbers_of_micro_batches, 1)])
@on_ranks(2, backend_timeout=60)
def test_habits_at_one_level(loop, level):
    compare(loop, make_mesh(), [level])


def temporaries_made_from_weights(t):
    model = t.net()
    weight = model.last.weight

    def backward(step):
        batch = weight.new_zeros(4, WIDTH).copy_(data(step))
        scale = weight.detach().norm(dim=0).unsqueeze_(0).t_()
        (loss_of(batch @ (weight * scale).T) + loss_of(model(data(step)))).backward()

    model.first.weight.data = weight
    model.first.weight.data = model.first.weight.data.clone()
    return t.fit(model, backward)


def results_keep_their_strides(t):
    model = t.shard(nn.Conv2d(3, 5, 2))
    weight, seen = model.weight.detach(), []
    for view in (weight.transpose(0, 3), weight.transpose(1, 2)[:, 1], weight.flatten(1).T[::2]):
        results = [view * 2, view.clone(), view.half(), torch.zeros_like(view), view.new_ones(view.shape)]
        results += [view.contiguous(), *torch._foreach_neg([view]), torch.rand_like(view).mul_(0)]
        seen += [(result.stride(), full(result), full(result[1:, 1].neg())) for result in results]
    doubled = weight.transpose(0, 3) * 2
    doubled.transpose(0, 3).flatten()[7:40].zero_()  # a view only if the product is transposed too
    last = weight.contiguous(memory_format=torch.channels_last)
    model.weight.data = last * 2
    return seen, full(doubled), last.stride(), full(last.permute(0, 2, 3, 1).view(5, -1)), full(model.weight)


HABITS = [
    results_keep_their_strides,
    temporaries_made_from_weights,
    swapping_in_an_average,
    flattening_all_weights,
    adafactor,
    lbfgs,
    bulk_writes_during_an_accumulation,
    a_write_through_to_local_on_one_rank,
    converting_after_sharding,
    a_jacobian_vector_product,
    reading_in_inference_mode,
]


@pytest.mark.parametrize(
    ("device", "levels"),
    [("cpu", [1, 2, 3]), pytest.param("npu", [3], marks=pytest.mark.slow)],
    ids=["cpu", "npu"],
)
@pytest.mark.parametrize("loop", HABITS)
def test_habits_give_the_unsharded_result(loop, device, levels):
    run_ranks(lambda: compare(loop, make_mesh(), levels, atol=1e-5), backend_timeout=30, device=device)
