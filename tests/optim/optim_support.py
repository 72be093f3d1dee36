"""A small model with awkward shapes, and the unsharded training that results are compared with."""

import copy

import torch
import torch.distributed as dist
import training
from ranks import rank_device
from torch import nn
from torch.distributed.tensor import DTensor

from hsdp_runtime import hsdp


class OddShapes(nn.Module):
    """A scalar first, uneven rows, a one-row matrix that leaves shards empty, a tie and an unused layer."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 7)) for _ in range(2)
        )
        self.first, self.last = nn.Linear(7, 7), nn.Linear(7, 7)
        self.last.weight = self.first.weight
        self.head = nn.Linear(7, 1)
        self.spare = nn.Linear(7, 7)

    def forward(self, x, use_spare=False):
        x = self.first(x.to(self.first.bias.dtype))
        for block in self.blocks:
            x = x + block(x)
        x = self.spare(x) if use_spare else x
        return (self.head(self.last(x)) * self.gain).float().square().mean()


def pair(dtype=torch.float32, **options):
    """An unsharded model and a sharded copy of it."""
    torch.manual_seed(0)
    plain = OddShapes().to(rank_device(), dtype)
    return plain, hsdp(copy.deepcopy(plain), **options)


def sharded(dtype=torch.float32, **options):
    return pair(dtype, **options)[1]


def batch(step, rank=None):
    seed = 100 * step + (dist.get_rank() if rank is None else rank)
    return torch.randn(4, 7, generator=torch.Generator().manual_seed(seed)).to(rank_device())


def backward(model, step):
    """The spare layer gets its first gradient in step 2, and none in step 3."""
    world = dist.get_world_size() if dist.is_initialized() else 1
    ranks = [None] if isinstance(model.gain, DTensor) else range(world)
    for rank in ranks:
        (model(batch(step, rank), use_spare=step in (2, 4)) / len(ranks)).backward()


def train(model, optimizer, steps=range(5)):
    training.train(model, optimizer, steps, backward)


def local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same_weights(model, reference, **tolerance):
    torch.testing.assert_close(training.weights(model), training.weights(reference), **tolerance)


def local_state(optimizer):
    """A copy of this rank's part of the state."""
    states = optimizer.state_dict()["state"]
    return {(index, key): local(value).clone() for index in states for key, value in states[index].items()}
