"""Random operators between calls against the unsharded result. HSDP_TEST_OPERATORS=10000 makes a long run."""

import math
import os
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from meddling import loss_term, meddle, snapshot
from ranks import rank_device, run_ranks
from torch import nn
from training import compare, make_mesh, sgd

PROGRAMS = int(os.environ.get("HSDP_TEST_OPERATORS", 240))
# Even, uneven and empty shards, and a scalar, which is replicated.
SHAPES = [(6, 2), (5, 3), (1, 4), (2, 3, 2), (7,), (4, 4), ()]


class Bag(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(torch.randn(shape) / 2) for shape in shapes)

    def forward(self, own):
        return sum((weight * own).sin().sum() for weight in self.weights)


def program(seed, t):
    draw = random.Random(seed)
    model = t.shard(Bag(draw.sample(SHAPES, 2)), units=())
    params, optimizer, seen = list(model.parameters()), sgd(model, draw.choice([True, False])), []
    own = torch.tensor(0.5 + dist.get_rank() / 4, device=rank_device())
    for defers in draw.choice([[False], [False], [True, False]]):
        with t.no_sync(model) if defers else nullcontext():
            terms = [loss_term(draw, params, own) for _ in range(draw.randrange(3))]
            sum(terms, model(own)).backward()
        if defers:  # a write between micro-batches must reach weights that have stayed unsharded
            draw.choice(params).data.mul_(0.9)
    t.average(model)
    seen += meddle(draw, params, 6)
    optimizer.step()
    return seen, snapshot(params), model(own).detach()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "device", "share"),
    [
        ((2,), "cpu", range(0, 9)),
        ((3,), "cpu", range(9, 15)),
        ((2, 2), "cpu", range(15, 19)),
        ((2,), "npu", [19]),
    ],
    ids=["2", "3", "2x2", "npu"],
)
def test_random_operators(shape, device, share):
    def check():
        mesh = make_mesh(*shape)
        for seed in (seed for seed in range(PROGRAMS) if seed % 20 in share):
            try:
                compare(partial(program, seed), mesh, [1 + seed // 20 % 3], atol=5e-5)
            except Exception as error:
                raise AssertionError(f"seed {seed}: {error}") from error

    run_ranks(check, math.prod(shape), limit=120 + PROGRAMS // 5, backend_timeout=30, device=device)
