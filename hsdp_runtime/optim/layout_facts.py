"""Describes how tensors are sharded, as JSON-ready data. Nothing here communicates or reads values."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement
from torch.optim import Optimizer

from ..errors import HSDPError
from ..model import local_part
from .optimizer import ShardedOptimizer

SCHEMA_VERSION = 1

Layout = dict[str, Any]
_FIELDS = {"is_dtensor", "shape", "local_shape", "dtype", "device", "mesh", "placements"}


def tensor_layout(tensor: torch.Tensor) -> Layout:
    """The global and local shape, dtype, device, mesh and placements of a tensor or DTensor."""
    if not isinstance(tensor, torch.Tensor):
        raise HSDPError(f"tensor_layout() takes a tensor, not {type(tensor).__name__}.")
    local = local_part(tensor)
    layout: Layout = {
        "is_dtensor": isinstance(tensor, DTensor),
        "shape": list(tensor.shape),
        "local_shape": list(local.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "device": str(local.device),
        "mesh": None,
        "placements": None,
    }
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        layout["mesh"] = {
            "device_type": mesh.device_type,
            "shape": list(mesh.shape),
            "dim_names": mesh.mesh_dim_names and list(mesh.mesh_dim_names),
            "ranks": mesh.mesh.flatten().tolist(),
        }
        layout["placements"] = [_placement_name(placement) for placement in tensor.placements]
    return layout


def _placement_name(placement: Placement) -> str:
    """A placement as text. torch's own `repr` changes between releases, so it is not used."""
    if isinstance(placement, Partial):
        return f"Partial({placement.reduce_op})"
    details = [str(getattr(placement, name)) for name in ("dim", "split_factor") if hasattr(placement, name)]
    return f"{type(placement).__name__.lstrip('_')}({', '.join(details)})"


def flatten_tensor_layouts(payload: Any) -> dict[str, Layout]:
    """The layout of each tensor in nested dicts and lists, by its dotted path. Takes snapshots too."""
    return dict(_walk(payload, (), ()))


def _walk(value: Any, path: tuple[str, ...], ancestors: tuple[int, ...]) -> Iterator[tuple[str, Layout]]:
    if isinstance(value, torch.Tensor):
        yield ".".join(path), tensor_layout(value)
    elif isinstance(value, dict) and value.keys() == _FIELDS:
        yield ".".join(path), value
    elif isinstance(value, Mapping | list | tuple) and id(value) not in ancestors:
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        for index, (key, item) in enumerate(items):
            name = index if isinstance(key, torch.Tensor) else key  # as in `optimizer.state`
            yield from _walk(item, (*path, str(name)), (*ancestors, id(value)))


def snapshot_training_layout(model: nn.Module, optimizer: Any) -> dict[str, Any]:
    """For every parameter name: the layouts of the parameter, its main copy, gradients and state."""
    if not isinstance(model, nn.Module):
        raise HSDPError(f"The first argument must be the model, not {type(model).__name__}.")
    optimizers = optimizers_in(optimizer)
    parameters = {}
    for name, param in model.named_parameters(remove_duplicate=False):
        tensors = {role: getattr(param, role, None) for role in ("main_param", "grad", "main_grad")}
        parameters[name] = {
            "parameter": tensor_layout(param),
            **{role: None if tensor is None else tensor_layout(tensor) for role, tensor in tensors.items()},
            "state": _state_layouts(optimizers, [param, tensors["main_param"]]),
        }
    return {"schema_version": SCHEMA_VERSION, "parameters": parameters}


def _state_layouts(optimizers: list[Any], keys: list[torch.Tensor | None]) -> dict[str, Layout]:
    states = {id(state): state for each in optimizers for key in keys if (state := each.state.get(key))}
    layouts: dict[str, Layout] = {}
    for index, state in enumerate(states.values()):
        for key, layout in flatten_tensor_layouts(state).items():
            layouts[f"{index}.{key}" if key in layouts else key] = layout
    return layouts


def optimizers_in(root: Any) -> list[Any]:
    """Everything that holds optimizer state in `root`, which may wrap, chain or list optimizers."""
    found, seen, queue = [], {}, [root]
    for item in queue:
        if id(item) in seen or isinstance(item, torch.Tensor | type):
            continue
        seen[id(item)] = item
        if isinstance(item, Mapping | list | tuple):
            queue.extend(item.values() if isinstance(item, Mapping) else item)
        elif hasattr(item, "__dict__"):
            if isinstance(vars(item).get("state"), Mapping) and hasattr(item, "param_groups"):
                found.append(item)
            if not isinstance(item, ShardedOptimizer):
                queue.extend(value for name, value in vars(item).items() if _may_hold_optimizer(name, value))
    if not found and root is not None:
        raise HSDPError(
            f"Found no optimizer in {type(root).__name__}. Pass one, a list of them, or an object that "
            "has them as attributes."
        )
    return found


def _may_hold_optimizer(name: str, value: Any) -> bool:
    members = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return "opt" in name.lower() or any(
        isinstance(member, Optimizer) or hasattr(member, "step") for member in members
    )
