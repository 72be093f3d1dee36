"""Check what `hsdp()` was asked to tune, and start the planner once the model is sharded."""

import torch
from torch import nn

from ..errors import HSDPError
from ..model import runtimes_in
from ..recompute import ActivationCheckpointConfig
from ..recompute.budget import Budget, FixedBudget
from ..sizes import parse_limit
from .planner import Planner

_DEFAULT_SHARE = 0.9


def check_limit(
    model: nn.Module, limit: object, recompute: ActivationCheckpointConfig, keeps: bool, device: torch.device
) -> int | float | None:
    """What "auto" may fill, in bytes or as a share of the device. None if nothing is left to it."""
    if any(runtime.planner for runtime in runtimes_in(model)):
        raise HSDPError(
            'A part of this model was sharded with "auto", which plans for a whole model. Give "auto" only '
            "to the last call of hsdp(), on the outermost module."
        )
    parsed = _DEFAULT_SHARE if limit is None else parse_limit(limit)
    if not (keeps or (recompute.mode == "auto" and recompute.memory_budget is None)):
        return None
    if device.type == "cpu" and isinstance(parsed, float):
        raise HSDPError(
            'CPU ranks share their memory, so "auto" must be told what each may fill. Pass a size, such as '
            'memory_limit="8GiB".'
        )
    return parsed


def start_planning(model: nn.Module, limit: int | float | None, budget: Budget | None, keeps: bool) -> None:
    runtime = runtimes_in(model)[0]
    if isinstance(budget, FixedBudget):
        runtime.listeners.append(budget)
    if limit is not None:
        runtime.planner = planner = Planner(runtime, limit, budget, keeps)
        runtime.listeners.append(planner)
