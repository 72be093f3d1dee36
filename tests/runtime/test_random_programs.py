"""Seeded random models and loops against the unsharded result. HSDP_TEST_PROGRAMS=5000 makes a long run."""

import math
import os
import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from meddling import meddle
from production import compare_in_production
from ranks import on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, compare, data, loss_of, make_mesh, sgd, weights

from hsdp_runtime import checkpoint_wrapper

PROGRAMS = int(os.environ.get("HSDP_TEST_PROGRAMS", 90))
BATCH = 30
CHECKPOINTS = [None, None, None, False, False, True]  # the value of use_reentrant


def maybe_checkpoint(reentrant, function, x):
    if reentrant is None or (reentrant and not x.requires_grad):
        return function(x)
    return checkpoint(function, x, use_reentrant=reentrant)


class Node(nn.Module):
    """Some layers and child nodes, run in a drawn order. `paths` is drawn anew for each micro-batch."""

    def __init__(self, draw, depth, paths, allow_reentrant):
        super().__init__()
        leaf = depth == 0 or draw.random() < 0.2
        self.parts = nn.ModuleList(
            draw.choice([nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False), nn.LayerNorm(WIDTH)])
            if leaf or draw.random() < 0.3
            else Node(draw, depth - 1, paths, allow_reentrant)
            for _ in range(draw.randint(1, 3))
        )
        self.gain = nn.Parameter(torch.full(draw.choice([(), (1,), (WIDTH,)]), 0.9))
        self.order = [draw.randrange(len(self.parts)) for _ in range(draw.randint(1, 3))]
        modes = [mode for mode in CHECKPOINTS if allow_reentrant or not mode]
        self.around = [draw.choice(modes) for _ in self.order]
        self.inside = draw.choice(modes)
        self.ending = draw.choice(["plain", "plain", "view", "closure", "in place", "borrow"])
        self.key, self.paths = draw.random(), paths

    def body(self, x, skips):
        for position, (index, reentrant) in enumerate(zip(self.order, self.around, strict=True)):
            if not skips or random.Random(skips + self.key + position).random() > 0.3:
                x = (x + maybe_checkpoint(reentrant, partial(run, self.parts[index]), x).tanh()) / 1.5
        return x * self.gain

    def forward(self, x):
        y = maybe_checkpoint(self.inside, partial(self.body, skips=self.paths[0]), x)
        if self.ending == "borrow":
            y = y + list(self.parts.parameters())[-1].mean()
        return {"view": y.t(), "closure": lambda: y}.get(self.ending, y)


def run(module, x):
    y = module(x)
    ending = getattr(module, "ending", None)
    if ending == "view":
        return y.mul_(0.9).t()
    return y() if ending == "closure" else y.add_(0.1) if ending == "in place" else y


def recompute_somewhere(draw, module):
    """Our own checkpoints, which do not nest in one another."""
    for part in getattr(module, "parts", ()):
        if draw.random() < 0.6:
            recompute_somewhere(draw, part)
        elif (mode := draw.choice(["full", "selective", "auto"])) == "auto":
            checkpoint_wrapper(part, mode, memory_budget="1MiB")
        else:
            checkpoint_wrapper(part, mode, swap_inputs=draw.random() < 0.3)


def program(seed, t):
    draw, paths = random.Random(seed), [0]
    second_order, joined = draw.random() < 0.2, draw.random() < 0.3
    model = Node(draw, 2, paths, allow_reentrant=not second_order)
    linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if len(linears) > 1 and draw.random() < 0.4:
        first, second = draw.sample(linears, 2)
        second.weight = first.weight
    callable_modules = [module for module in model.modules() if not isinstance(module, nn.ModuleList)][1:]
    units = [module for module in callable_modules if draw.random() < 0.5]
    options = {
        "prefetch": draw.randrange(3),
        "comm_async": draw.random() < 0.8,
        "cpu_offload": draw.random() < 0.15,
        "shard_over_replicas": t.sharded and t.mesh.ndim == 2 and seed % 4 < 2,
    }
    if t.sharded and seed % 3 == 0:
        recompute_somewhere(random.Random(seed), model)
    t.shard(model, units=units, **options)
    optimizer, seen = sgd(model), []

    def loss(micro):
        x = data(micro).requires_grad_()
        y = run(model, x)
        if second_order:
            return loss_of(y) + loss_of(torch.autograd.grad(y.sum(), x, create_graph=True)[0])
        return loss_of(y)

    for step in range(3):
        frozen = draw.choice([0, 0, 0.3, 0.8])
        for param in model.parameters():
            param.requires_grad_(draw.random() >= frozen)
        own = random.Random(draw.random() + (dist.get_rank() if joined else 0))
        with t.join(model) if joined else nullcontext():
            count = own.randint(0 if joined else 1, 3)
            for micro in range(count):
                paths[0] = own.choice([0, own.random()])
                with t.no_sync(model) if micro < count - 1 and own.random() < 0.7 else nullcontext():
                    backward(own, partial(loss, 10 * step + micro))
        t.average(model)
        if seed % 2:
            seen += meddle(random.Random(draw.random()), list(model.parameters()), 4)
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), seen


def backward(draw, loss):
    style = draw.choice(["plain", "plain", "retained", "two graphs", "dropped"])
    total = loss()
    if style == "retained":
        total.backward(retain_graph=True)
    elif style == "two graphs":
        total = total + loss()
    elif style == "dropped":
        loss()
    total.backward()


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("start", range(0, PROGRAMS, BATCH))
def test_random_programs(start, device):
    """Every fifth program runs on the virtual NPU, and every second one on the production path."""
    seeds = [seed for seed in range(start, start + BATCH) if (seed % 5 == 0) == (device == "npu")]
    shape = [(2,), (3,), (2, 2)][start // BATCH % 3]

    @on_ranks(math.prod(shape), limit=600, backend_timeout=30, device=device)
    def check():
        mesh = make_mesh(*shape)
        for seed in seeds:
            level = random.Random(-seed).choice([1, 2, 3, 3])
            try:
                if seed % 2:
                    compare(partial(program, seed), mesh, [level], atol=2e-5)
                else:
                    compare_in_production(partial(program, seed), mesh, level, atol=2e-5)
            except Exception as error:
                raise AssertionError(f"seed {seed}, level {level}, mesh {shape}: {error}") from error

    check()
