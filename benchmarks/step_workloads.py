"""The decoder that step.py trains, its sizes, and the runtimes that train it."""

import os
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.utils.checkpoint import checkpoint

from hsdp_runtime import hsdp
from hsdp_runtime.comm.mesh import current_device

VOCABULARY, HEADS = 1024, 4
UNSHARDED, FSDP2, FSDP1 = "unsharded", "FSDP2", "FSDP1"
OURS, STANDARD, JOINED = "hsdp", "hsdp, standard collectives", "hsdp in join()"


@dataclass(frozen=True)
class Workload:
    width: int
    layers: int
    batch: int
    length: int
    rounds: int


WORKLOADS = {
    "host": Workload(width=32, layers=32, batch=1, length=8, rounds=25),  # next to no arithmetic
    "deep": Workload(width=64, layers=32, batch=1, length=32, rounds=15),  # many small messages
    "wide": Workload(width=512, layers=8, batch=1, length=64, rounds=7),  # large messages, few tokens
    "busy": Workload(width=256, layers=4, batch=4, length=256, rounds=7),  # mostly arithmetic
    "large": Workload(width=512, layers=16, batch=1, length=64, rounds=1),  # for memory
}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(width) for _ in range(2))
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.out = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, 3 * width, bias=False)
        self.up = nn.Linear(width, 3 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norms[0](x)
        q, k, v = (project(normed).view(*x.shape[:2], HEADS, -1).transpose(1, 2) for project in self.qkv)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(x.shape))
        normed = self.norms[1](x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class Decoder(nn.Module):
    """It uses torch's own checkpoint, so that all runtimes recompute alike."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, workload.width)
        self.blocks = nn.ModuleList(Block(workload.width) for _ in range(workload.layers))
        self.norm = nn.RMSNorm(workload.width)
        self.head = nn.Linear(workload.width, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embed(tokens)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        return self.head(self.norm(hidden))


class Trainer:
    def __init__(self, runtime: str, workload: Workload, level: int, mesh: DeviceMesh) -> None:
        torch.manual_seed(0)
        self.model = _shard(Decoder(workload), runtime, level, mesh)
        # Not every NPU release has a fused kernel.
        fused = True if mesh.device_type != "npu" else None
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=fused)
        self._joins = runtime == JOINED

    def compute_gradients(self, tokens: Tensor) -> Tensor:
        with self.model.join() if self._joins else nullcontext():
            loss = F.cross_entropy(self.model(tokens).view(-1, VOCABULARY), tokens.view(-1))
            loss.backward()
        return loss.detach()


def _shard(model: Decoder, runtime: str, level: int, mesh: DeviceMesh) -> Any:
    """FSDP has no level 1. In a step without accumulation, its nearest setting is that of level 2."""
    device = current_device(mesh.device_type)
    if runtime == UNSHARDED:
        return model.to(device)
    if runtime == FSDP2:
        for block in model.blocks:
            fully_shard(block, mesh=mesh, reshard_after_forward=level == 3)
        return fully_shard(model, mesh=mesh, reshard_after_forward=False)  # its default for the root
    if runtime == FSDP1:
        keeping, freeing = (
            (ShardingStrategy.SHARD_GRAD_OP, ShardingStrategy.FULL_SHARD)
            if mesh.ndim == 1
            else (ShardingStrategy._HYBRID_SHARD_ZERO2, ShardingStrategy.HYBRID_SHARD)
        )
        return FullyShardedDataParallel(
            model,
            process_group=mesh.get_group() if mesh.ndim == 1 else (mesh.get_group(1), mesh.get_group(0)),
            sharding_strategy=freeing if level == 3 else keeping,
            auto_wrap_policy=ModuleWrapPolicy([Block]),
            device_id=device,
            use_orig_params=True,
        )
    # hsdp() reads the variable once, so models with and without the shortcut can take turns.
    with patch.dict(os.environ, HSDP_STANDARD_COLLECTIVES=str(int(runtime == STANDARD))):
        return hsdp(model, mesh, level, units=Block)
