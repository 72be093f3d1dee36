"""Held activations against step time, for every checkpointing mode and a sweep of budgets.

python benchmarks/recompute.py           # the picture of recompute in docs/performance.md, and its table
python benchmarks/recompute.py --host    # the host time that each mode adds, on layers too small to compute

It runs on one CPU thread and takes the CPU time of the process, so other programs disturb it little.
"""

import argparse
import statistics
import time
import weakref
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from hsdp_runtime import ActivationCheckpointConfig as Config
from hsdp_runtime import apply_activation_checkpointing, hsdp

LAYERS, WIDTH, HEADS, BATCH, TOKENS = 8, 256, 4, 2, 256
TINY_LAYERS, TINY_WIDTH, TINY_TOKENS = 32, 32, 8
PERCENTS = (15, 25, 50, 75, 100)
PICTURE = Path(__file__).parent.parent / "docs" / "activation-checkpointing.png"
MIB = 2**20


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        hidden = self.norm2(x)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class TinyBlock(nn.Module):
    """The operators of a Llama layer, on tensors so small that nearly all the time is the host's."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(TINY_WIDTH), nn.RMSNorm(TINY_WIDTH)
        self.q, self.k, self.v, self.out = (nn.Linear(TINY_WIDTH, TINY_WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(TINY_WIDTH, 3 * TINY_WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * TINY_WIDTH, TINY_WIDTH, bias=False)

    def forward(self, x):
        hidden = self.norm1(x)
        heads = (part(hidden).unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        hidden = self.norm2(x)
        return x + self.down(F.silu(self.gate(hidden)) * self.up(hidden))


class Decoder(nn.Module):
    def __init__(self, torch_checkpoint=False, block=Block, width=WIDTH, layers=LAYERS):
        super().__init__()
        self.torch_checkpoint = torch_checkpoint
        self.embed = nn.Embedding(256, width)
        self.layers = nn.ModuleList(block() for _ in range(layers))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.torch_checkpoint else layer(x)
        return x.mean()


class Allocations(TorchDispatchMode):
    """Follows the memory that operators allocate, so that no figure comes from the library itself."""

    def __init__(self):
        super().__init__()
        self.alive = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        output = op(*args, **kwargs or {})
        self.alive.update(storages(output) - storages(args))
        return output


def storages(tree):
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def held_bytes(model, tokens):
    model(tokens).backward()  # "auto" measures, and swapping fills its pool of host buffers
    with Allocations() as allocations:
        loss = model(tokens)
    held = sum(storage.nbytes() for storage in allocations.alive) - loss.nbytes
    loss.backward()
    return held


def step_seconds(model, tokens):
    model.zero_grad()
    start = time.process_time()
    model(tokens).backward()
    return time.process_time() - start


def print_host_time(rounds):
    """Unsharded, and as rank 0 of 8 with collectives that do nothing."""
    dist.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh, tokens = init_device_mesh("cpu", (8,)), torch.randint(256, (1, TINY_TOKENS))
    modes, models = ("off", "full", "selective"), {}
    for mode in modes:
        plain, sharded = (Decoder(block=TinyBlock, width=TINY_WIDTH, layers=TINY_LAYERS) for _ in range(2))
        models["unsharded", mode] = apply_activation_checkpointing(plain, mode)
        models["hsdp()", mode] = hsdp(sharded, mesh, units=list(sharded.layers), activation_checkpoint=mode)
    steps = [{key: step_seconds(model, tokens) for key, model in models.items()} for _ in range(rounds + 2)][
        2:
    ]

    print('| Model | "off" (ms a layer) | "full" adds | "selective" adds |\n|---|--:|--:|--:|')
    for name in ("unsharded", "hsdp()"):
        off = statistics.median(each[name, "off"] for each in steps)
        added = [
            statistics.median(each[name, mode] - each[name, "off"] for each in steps) for mode in modes[1:]
        ]
        print(f"| {name} |", *(f"{1000 * seconds / TINY_LAYERS:.1f} |" for seconds in (off, *added)))
    dist.destroy_process_group()


def draw(rows, path):
    figure, axes = plt.subplots(figsize=(7.5, 4.5), layout="constrained")
    sweep = {name: point for name, point in rows.items() if name.startswith("auto")}
    axes.plot(*zip(*sweep.values(), strict=True), "o-", color="tab:blue", label="auto, by budget")
    for name, point in sweep.items():
        axes.annotate(name.split()[-1], point, (6, 6), textcoords="offset points", color="tab:blue")
    fixed = [name for name in rows if name not in sweep]
    for index, (name, marker) in enumerate(zip(fixed, "sxD^vP", strict=True), start=1):
        axes.plot(*rows[name], marker, color=f"C{index}", markersize=14 if marker == "x" else 8, label=name)
    axes.set_xlabel("Activations held between forward and backward (MiB)")
    axes.set_ylabel("Forward and backward (ms of CPU time)")
    axes.set_title(f"{LAYERS} blocks of width {WIDTH}, {BATCH} x {TOKENS} tokens, fp32, one CPU thread")
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15, help="timed steps for each variant")
    parser.add_argument("--picture", type=Path, default=PICTURE)
    parser.add_argument("--host", action="store_true", help="measure the host time that each mode adds")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if arguments.host:
        print_host_time(arguments.rounds)
        return
    tokens = torch.randint(256, (BATCH, TOKENS))

    models = {"off": Decoder(), "torch.utils.checkpoint": Decoder(torch_checkpoint=True)}
    unchecked = held_bytes(models["off"], tokens)
    configs = {
        "full": Config("full"),
        "full, swap_inputs": Config("full", swap_inputs=True),
        "full, layers=sqrt": Config("full", layers="sqrt"),
        "selective": Config("selective"),
    } | {f"auto {percent}%": Config("auto", memory_budget=unchecked * percent // 100) for percent in PERCENTS}
    models |= {name: apply_activation_checkpointing(Decoder(), config) for name, config in configs.items()}
    held = {name: held_bytes(model, tokens) for name, model in models.items()}
    # In turns, so that a busy spell of the machine slows all variants alike.
    rounds = [
        {name: step_seconds(model, tokens) for name, model in models.items()} for _ in range(arguments.rounds)
    ]
    rows = {
        name: (held[name] / MIB, 1000 * statistics.median(each[name] for each in rounds)) for name in models
    }

    print("| Variant | Held (MiB) | Of unchecked | Step (ms) | Against off |\n|---|--:|--:|--:|--:|")
    for name, (mebibytes, milliseconds) in rows.items():
        share, slowdown = held[name] / unchecked, milliseconds / rows["off"][1]
        print(f"| {name} | {mebibytes:.1f} | {share:.0%} | {milliseconds:.0f} | {slowdown:.2f} |")
    draw(rows, arguments.picture)


if __name__ == "__main__":
    main()
