"""A small model with everything that makes saving hard, and ways to train and compare it."""

from functools import partial

import torch
import torch.distributed as dist
import training
from ranks import rank_device
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

BATCH = 12


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(width, 7), nn.Linear(7, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).tanh()))


class StatefulNet(nn.Module):
    """Tied, scalar, one-row, frozen and unused parameters, both kinds of buffer, and extra state."""

    def __init__(self, width=5, depth=2, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.rand(()) + 0.5)
        self.shift = nn.Parameter(torch.randn(1, width))
        self.frozen = nn.Parameter(torch.randn(width), requires_grad=False)
        self.unused = nn.Parameter(torch.randn(3))
        self.register_buffer("seen", torch.zeros(11, dtype=torch.long))
        self.register_buffer("table", torch.linspace(0, 1, width), persistent=False)
        self.calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]

    def forward(self, tokens):
        self.calls += 1
        self.seen += tokens.bincount(minlength=11)
        x = self.embed(tokens) + self.shift + self.frozen + self.table
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x * self.gain).float(), (tokens + 1) % 11)


def net(seed=0, **options):
    torch.manual_seed(seed)
    return StatefulNet(**options)


def backward(model, step):
    """Each rank takes its share of a batch that depends only on the step."""
    tokens = torch.randint(11, (BATCH,), generator=torch.Generator().manual_seed(step))
    if dist.is_initialized():
        tokens = tokens.chunk(dist.get_world_size())[dist.get_rank()]
    model(tokens.to(rank_device())).backward()


train = partial(training.train, backward=backward)


def snapshot(model, optimizer):
    """This rank's part of all training state."""
    state = {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict()}
    state = tree_map_only(DTensor, DTensor.to_local, state | {"random": torch.get_rng_state()})
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), state)


def assert_same(actual, expected):
    """Equal bit for bit, and in type."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected
