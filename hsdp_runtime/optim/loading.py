"""Checks a saved optimizer state against the parameters, before anything is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..errors import HSDPError
from ..model import ShardedTensor, check_owner
from .elementwise import COUNTERS, swappable_keys
from .main_param import layout_of
from .param_entry import ParamEntry, State

MAIN_KEY = "main_param"


def match_states(saved: Any, groups: Sequence[Sequence[ParamEntry]], elementwise: bool) -> dict[Any, State]:
    """Each parameter's saved state, by its saved index. Unsharded tensors are cut to this rank's shard."""
    if not (isinstance(saved, Mapping) and "state" in saved and "param_groups" in saved):
        raise HSDPError(
            "load_state_dict() needs an optimizer's state_dict(), with 'state' and 'param_groups'."
        )
    theirs, ours = (
        [len(group["params"]) for group in saved["param_groups"]],
        [len(entries) for entries in groups],
    )
    if theirs != ours:
        raise HSDPError(
            f"The saved optimizer has groups of {theirs} parameters, but this one has {ours}. "
            "Build it with the same parameter groups."
        )
    return {
        index: {
            key: _fit(entry, key, value, elementwise) for key, value in saved["state"].get(index, {}).items()
        }
        for group, entries in zip(saved["param_groups"], groups, strict=True)
        for index, entry in zip(group["params"], entries, strict=True)
    }


def check_kind(saved: Any, optimizer_class: type[Optimizer], groups: Sequence[Mapping[str, Any]]) -> None:
    """Refuse the state of another kind of optimizer. torch would load it, and fail in the next step."""
    for ours, theirs in zip(groups, saved["param_groups"], strict=True):
        needed = set(swappable_keys(optimizer_class, {**ours, **theirs}))
        for index in theirs["params"]:
            present = saved["state"].get(index, {}).keys() - {MAIN_KEY}
            if present and not needed <= present:
                raise HSDPError(
                    f"The saved state has {sorted(present)}, but {optimizer_class.__name__} needs "
                    f"{sorted(needed)}. Build the kind of optimizer that was saved."
                )


def _fit(entry: ParamEntry, key: object, value: Any, elementwise: bool) -> Any:
    param = entry.param
    if not isinstance(value, torch.Tensor):
        return value
    if key in COUNTERS:
        return value.clone()
    if value.shape != param.shape and not (elementwise or key == MAIN_KEY):
        # The state is factored, or has some other form that only its optimizer knows.
        return value
    if value.shape == param.shape and isinstance(param, DTensor) and not isinstance(value, DTensor):
        value = entry.shard_of(value.detach())
    if layout_of(value) != layout_of(param):
        raise HSDPError(
            f"The saved '{key}' of '{entry.name}' is {_describe(value)}, but the parameter is "
            f"{_describe(param)}. Check that this is the same model; load() converts between meshes."
        )
    if isinstance(param, ShardedTensor):
        check_owner(value, param)
    return value


def _describe(tensor: torch.Tensor) -> str:
    split = f" as {tensor.placements} on {tensor.device_mesh}" if isinstance(tensor, DTensor) else ""
    return f"{list(tensor.shape)}{split}"
