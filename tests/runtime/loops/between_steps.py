"""What a program does to a model between its steps."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import rank_device
from torch.utils.checkpoint import checkpoint
from training import Layer, Net, data, each, full, loss_of, sgd, weights

from .registry import loop


@loop
def edits_between_forwards(t):
    model, seen = t.net(), {}

    def backward(step):
        seen[f"graph {step}"] = model(data(9)).detach()
        for param in model.parameters():
            param.data *= 0.9
        with torch.inference_mode():
            seen[f"inference {step}"] = model(data(9))
        model.layers[step].requires_grad_(False)
        loss_of(model(data(step))).backward()
        model.layers[step].requires_grad_(True)

    return t.fit(model, backward) | seen


@loop
def state_loaded_from_an_unsharded_model(t):
    state = Net().state_dict()
    model = t.net()
    model(data(9))
    model.load_state_dict(state)
    model.layers[0].load_state_dict(model.layers[1].state_dict(), assign=t.sharded)
    model.to(rank_device()).float().layers[2].to(rank_device())
    return t.fit(model)


@loop
def second_model_of_the_first_ones_class(t):
    return t.fit(t.shard(type(t.net())().double().float()))


@loop
def moving_average_in_a_copy(t):
    model = t.net()
    optimizer = sgd(model)
    t.fit(model, optimizer=optimizer, steps=1)
    average, layer = copy.deepcopy(model).requires_grad_(False), copy.deepcopy(model.layers[0])
    t.fit(model, optimizer=optimizer)
    for mean, param in zip(average.parameters(), model.parameters(), strict=True):
        mean.lerp_(param.detach(), 0.3)
    return {"model": weights(model), "average": average(data(9)), "layer": t.fit(layer)}


@loop
def work_inside_unsharded(t):
    model = t.net()
    optimizer = sgd(model)
    with t.unsharded(model), torch.no_grad():
        model.layers[0].expand.weight[7].fill_(0.3)
    with t.unsharded(model):
        for step in range(2):
            (loss_of(model(data(step))) + model.last.weight.norm()).backward()
            t.step(model, optimizer)
        seen = {"norm": model.last.weight.detach().norm()}
    return t.fit(model, optimizer=optimizer) | seen


@loop
def penalty_on_the_dtensors(t):
    model = t.net()

    def backward(step):
        weight = model.layers[0].expand.weight
        whole = weight.full_tensor() if t.sharded else weight
        (loss_of(model(data(step))) + whole.square().sum()).backward()

    return t.fit(model, backward)


@loop
def failures_on_all_ranks(t):
    failure = {}

    def fail_in(stage):
        if stage in failure:
            raise failure[stage]

    class Fragile(Layer):
        def forward(self, x):
            y = self.expand(x)
            if self is model.layers[1]:
                fail_in("replay" if torch.is_grad_enabled() else "forward")
                if y.requires_grad:
                    y.register_hook(lambda grad: fail_in("backward"))
            return x + self.shrink(y.tanh())

    model = t.net(Fragile, each(partial(checkpoint, use_reentrant=True)))
    optimizer = sgd(model)
    cases = [("forward", KeyboardInterrupt), ("replay", MemoryError), ("backward", MemoryError)]

    def backward(step):
        with t.no_sync(model):
            loss_of(model(data(step + 20))).backward()
        failure.update([cases[step]])
        with pytest.raises(cases[step][1]):
            loss_of(model(data(step + 9))).backward()
        failure.clear()
        optimizer.zero_grad()
        loss_of(model(data(step))).backward()

    return t.fit(model, backward, optimizer)


@loop
def autocast_and_grad_scaler(t):
    model = t.net()
    optimizer, scaler = sgd(model), torch.amp.GradScaler(rank_device(), init_scale=64.0)
    for step in range(3):
        with torch.autocast(rank_device(), torch.bfloat16):
            loss = loss_of(model(data(step))) * (float("inf") if (step, dist.get_rank()) == (1, 1) else 1)
        scaler.scale(loss).backward()
        t.average(model)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if step == 0:  # later steps round to bf16 from weights that differ in the last bit
            trained = weights(model)
    return trained | {"scale": torch.tensor(scaler.get_scale())}


@loop
def clipping(t):
    model, norms = t.net(), {}
    optimizer = sgd(model)
    for step, order in enumerate((2, 1, 3.5, float("inf"))):
        loss_of(model(data(step))).backward()
        t.average(model)
        norms[f"norm {order}"] = full(t.clip(model, 0.05, order))
        optimizer.step()
        optimizer.zero_grad()
    return weights(model) | norms
