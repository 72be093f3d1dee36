"""Train a small Llama-style decoder on the bytes of a text, sharded and checkpointed.

    python examples/train.py [--text book.txt] [--config examples/config.yaml]

On its own it starts two ranks on this machine through torchrun. It also runs under a torchrun of yours.
"""

import argparse
import os
import resource
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.run import main as torchrun

from hsdp_runtime import Config, HSDPError, clip_grad_norm_, has_native_copies

BYTES, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 256, 128, 4, 4, 8, 64
DEFAULTS = {"activation_checkpoint": "full", "optimizer": {"target": "AdamW", "lr": 2e-3}}


def rotate(x: Tensor) -> Tensor:
    """Rotary position embedding of a (batch, heads, length, features) tensor."""
    first, second = x.chunk(2, dim=-1)
    length, half = first.shape[-2:]
    rates = 10_000 ** (-torch.arange(half, device=x.device) / half)
    angles = torch.arange(length, device=x.device)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.gate_and_up = nn.Linear(WIDTH, 6 * WIDTH, bias=False)
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_and_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTES, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm = nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, BYTES, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.layers(self.embed(tokens))))


def train(text: bytes, config: Config, steps: int) -> None:
    torch.manual_seed(0)
    # With no mesh, this starts the process group and picks the device. `hsdp(Decoder())` does the same.
    model = config.shard(Decoder())
    optimizer = config.build_optimizer(model)

    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = torch.device(model.get_parameter("head.weight").device_mesh.device_type)  # type: ignore[attr-defined]
    if rank == 0:
        copies = "C++" if has_native_copies() and device.type == "cpu" else "ATen"
        size = sum(param.numel() for param in model.parameters())
        print(f"{size:,} parameters, {len(text):,} bytes of text, {ranks} x {device}, {copies} copies")

    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, LENGTH + 1, 1)
    torch.manual_seed(rank)
    start = time.perf_counter()
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].long().to(device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1).float(), batch[:, 1:].flatten())
        loss.backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step in (1, steps) or step % 20 == 0):
            progress = f"step {step:4}/{steps}  loss {loss.item():.3f}"
            speed = step * ranks * BATCH * LENGTH / (time.perf_counter() - start)
            print(f"{progress}  {speed:7,.0f} tokens/s  peak memory {peak_mib(device):,.0f} MiB", flush=True)
    dist.barrier()
    dist.destroy_process_group()


def peak_mib(device: torch.device) -> float:
    """Of this rank: tensors on a device, or the whole process on a CPU."""
    if device.type != "cpu":
        return torch.get_device_module(device.type).max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def start_ranks() -> None:
    """Two ranks that meet on a free loopback port, or one where there is a single NPU or GPU."""
    found = torch.accelerator.current_accelerator(check_available=True)
    ranks = min(2, torch.accelerator.device_count()) if found and found.type != "mps" else 2
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun([f"--nproc-per-node={ranks}", *meeting, "--", *sys.argv])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
    parser.add_argument("--config", type=Path, help="by default, level 3, full recompute and AdamW")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    try:
        text = args.text.expanduser().read_bytes() if args.text else "\n".join(topics.values()).encode()
        config = Config.from_yaml(args.config) if args.config else Config.from_dict(DEFAULTS)
    except OSError as error:
        parser.error(f"cannot read '{error.filename}': {error.strerror}")
    except HSDPError as error:
        parser.error(str(error))
    if len(text) <= LENGTH:
        parser.error(f"'{args.text}' is too short: it has {len(text)} bytes, and training needs {LENGTH + 1}")
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    if "RANK" in os.environ:
        train(text, config, args.steps)
    else:
        start_ranks()


if __name__ == "__main__":
    main()
