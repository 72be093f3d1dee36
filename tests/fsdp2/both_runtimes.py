"""Run one program that uses `fully_shard` on FSDP2 and on our runtime, and compare what it returns."""

from types import SimpleNamespace

import torch
from torch.distributed import fsdp
from training import Net, data, loss_of, sgd, weights

from hsdp_runtime.integrations import fsdp2
from hsdp_runtime.model import units_in

THEIRS = SimpleNamespace(fully_shard=fsdp.fully_shard, register=fsdp.register_fsdp_forward_method)
OURS = SimpleNamespace(fully_shard=fsdp2.fully_shard, register=fsdp2.register_fsdp_forward_method)


def run(program, runtime):
    torch.manual_seed(0)
    return program(runtime)


def same_on_both(program, rtol=1e-4, atol=2e-6):
    """Call on every rank. Returns our result."""
    expected, actual = run(program, THEIRS), run(program, OURS)
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, msg=f"{program.__name__}: ".__add__)
    return actual


def shard_by_layer(runtime, mesh, model=None, **options):
    model = Net() if model is None else model
    for module in (*model.layers, model):
        runtime.fully_shard(module, mesh=mesh, **options)
    return model


def fit(model, backward=None, optimizer=None, steps=range(3)):
    optimizer = optimizer or sgd(model)
    for step in steps:
        backward(step) if backward else loss_of(model(data(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def unit_names(model):
    return [unit.name for unit in units_in(model)]


def resident(model):
    return [unit.name for unit in units_in(model) if unit.weights.buffers]
