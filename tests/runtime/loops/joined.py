"""Ranks that take different paths inside `join()`."""

import copy

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint
from training import data, loss_of, sgd, weights

from .registry import loop


def joined_fit(t, model, body):
    def backward(step):
        with t.join(model):
            body(step)

    return t.fit(model, backward)


@loop
def join_with_random_paths(t):
    path = []

    def run(layers, x):
        for index in path:
            x = checkpoint(layers[index], x, use_reentrant=bool(index % 2)) / 2
        return x

    model = t.net(run=run)

    def body(step):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        path[:] = torch.randint(3, ((step + dist.get_rank()) % 4,), generator=generator).tolist()
        loss_of(model(data(step))).backward()

    trained = joined_fit(t, model, body)
    path[:] = [0, 1, 2]
    return {"joined": trained, "afterwards": t.fit(model)}


@loop
def join_with_uneven_accumulation(t):
    model = t.net()

    def body(step):
        count = (dist.get_rank() + step) % 3
        for micro in range(count - 1):
            with t.no_sync(model):
                loss_of(model(data(10 * step + micro))).backward()
        if count:
            loss_of(model(data(step + 50))).backward()

    return joined_fit(t, model, body)


@loop
def join_whose_backwards_are_all_in_no_sync(t):
    model = t.net()

    def body(step):
        with t.no_sync(model):
            for micro in range(1 + dist.get_rank() % 2):
                loss_of(model(data(10 * step + micro))).backward()

    return joined_fit(t, model, body)


@loop
def join_with_freezing_that_differs(t):
    model = t.net()

    def body(step):
        for micro in range(1 + dist.get_rank() % 2):
            layer = model.layers[1]
            frozen = (layer.norm.weight, layer.norm.bias, layer.expand.weight)[(dist.get_rank() + micro) % 3]
            frozen.requires_grad_(False)
            loss_of(model(data(10 * step + micro))).backward()
            frozen.requires_grad_(True)

    return joined_fit(t, model, body)


@loop
def join_inside_no_sync(t):
    model = t.net()

    def backward(step):
        with t.no_sync(model), t.join(model):
            for micro in range(dist.get_rank() % 2 * 2):
                loss_of(model(data(10 * step + micro))).backward()
        loss_of(model.layers[0](data(step))).backward()

    return t.fit(model, backward)


@loop
def join_for_rollouts_with_two_models(t):
    policy = t.net()
    reference = copy.deepcopy(policy).requires_grad_(False)

    def body(step):
        x = data(step)
        with torch.no_grad():
            for _ in range(1 + 2 * dist.get_rank()):
                x = policy(x)
        loss_of(policy(x) - reference(x)).backward()

    return joined_fit(t, policy, body)


@loop
def join_around_whole_steps(t):
    model = t.net(run=lambda layers, x: layers[dist.get_rank() % 2](x))
    with t.join(model):
        optimizer = sgd(model)
        for step in range(2):
            loss_of(model(data(step))).backward()
            t.average(model)
            t.clip(model, 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model)
