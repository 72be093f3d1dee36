"""Moves an optimizer that was built before `hsdp()` over to the sharded parameters."""

import torch
from torch.optim import Optimizer

from ..errors import HSDPError
from ..model import successor_of
from .elementwise import COUNTERS
from .optimizer import ShardedOptimizer


@torch.no_grad()
def rebind(optimizer: Optimizer) -> None:
    """Replace each parameter that has been sharded since, and shard its state. Nothing else changes."""
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            if (sharded := successor_of(old)) is None:
                continue
            if isinstance(optimizer, ShardedOptimizer):
                raise HSDPError(
                    "build_optimizer() lays its state out for the parameters that it is given, so it cannot "
                    "move to their shards. Prepare the model first, and build the optimizer then."
                )
            new = group["params"][index] = sharded.param
            for key, value in optimizer.state.pop(old, {}).items():
                if isinstance(value, torch.Tensor) and key not in COUNTERS:
                    value = value.to(new.device)
                    if value.shape == new.shape:
                        value = torch.empty_like(new, dtype=value.dtype).copy_(value)
                optimizer.state[new][key] = value
