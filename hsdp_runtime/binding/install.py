"""The changes that `hsdp()` makes to a model's modules, parameters and buffers."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..comm.mesh import Topology
from ..compat.modules import CONVERT, buffer_table, parameter_table, set_parameter_table
from ..compat.subclasses import is_wrapper, take_apart
from ..errors import HSDPError
from ..params.encoding import PLAIN
from ..params.param import Link, ShardedParam, find_sharded
from ..params.tensor import check_owner
from .convert import Converter
from .weights import ParameterTable, UnitBinding, WeakModule

SUCCESSOR = "_hsdp_successor"


def table_of(module: nn.Module) -> ParameterTable:
    table = parameter_table(module)
    if not isinstance(table, ParameterTable):
        table = ParameterTable(table)
        set_parameter_table(module, table)
    return table


def install_parameter(binding: UnitBinding, param: ShardedParam, module: nn.Module, name: str) -> None:
    table, index = table_of(module), binding.scheduler.unit.params.index(param)
    if not table.owners:
        module.register_load_state_dict_pre_hook(_check_loaded_state)
        vars(module)[CONVERT] = Converter(module)
        if isinstance(module, nn.RNNBase):
            binding.recurrent.append(WeakModule(module))
    setattr(module, name, param.param)
    param.encoding.adopt(module)
    table.owners[name] = (binding, index)
    binding.attributes.append((WeakModule(module), name, index))


def _check_loaded_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """`load_state_dict` always copies into the shards, even with `assign`. It would reword our refusals."""
    metadata["assign_to_params_buffers"] = False
    for name, param in parameter_table(module).items():
        key, sharded = prefix + name, find_sharded(param)
        if sharded is None:
            continue
        value, encoding = state.get(key), sharded.encoding
        if isinstance(value, DTensor) and value.device_mesh == param.device_mesh:
            check_owner(value, param)
        elif isinstance(value, torch.Tensor) and encoding.can_quantise(value):
            state[key] = encoding.quantise(value)
        elif encoding is not PLAIN and is_wrapper(value) and not isinstance(value, DTensor):
            state[key] = take_apart(value)[0][0]
        if extra := [each for each in encoding.extra_state() if f"{key}.{each}" in state]:
            encoding.load_extra_state({each: state.pop(f"{key}.{each}") for each in extra})


def retire(original: torch.Tensor, sharded: ShardedParam) -> None:
    """Mark a parameter that `hsdp()` replaced, for whoever still holds it."""
    setattr(original, SUCCESSOR, Link(sharded))
    if original.requires_grad and original.is_leaf:
        torch.utils.hooks.unserializable_hook(hook := partial(_refuse_gradient, sharded.name))
        original.register_hook(hook)


def successor_of(original: torch.Tensor) -> ShardedParam | None:
    successor = getattr(original, SUCCESSOR, None)
    return successor and successor.follow()


def _refuse_gradient(name: str, grad: torch.Tensor) -> None:
    raise HSDPError(
        f"The loss depends on the tensor that '{name}' was before hsdp(), which is no longer trained. "
        "Read parameters from their module when they are used; do not keep them in lists or closures."
    )


def broadcast_buffers(
    modules: dict[nn.Module, tuple[str, UnitBinding]], on_meta: set[str], topology: Topology
) -> None:
    """Move the modules' buffers to the device with the first rank's values, or note that they have none."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module, (prefix, binding) in modules.items():
        table = buffer_table(module)
        for name, buffer in table.items():
            if buffer is None or isinstance(buffer, DTensor):
                continue
            full_name = f"{prefix}.{name}" if prefix else name
            if full_name not in on_meta and buffer not in moved:
                moved[buffer] = _broadcast(buffer, full_name, topology)
            table[name] = moved.get(buffer, buffer)
            if moved.get(buffer, buffer).is_meta:
                binding.meta_buffers.append((WeakModule(module), name, full_name))


def _broadcast(buffer: torch.Tensor, name: str, topology: Topology) -> torch.Tensor:
    value = torch.empty(buffer.shape, dtype=buffer.dtype, device=topology.device)
    if not buffer.is_meta:
        value.copy_(buffer.detach().to_dense())
    topology.broadcast(value, f"the first value of '{name}'")
    if buffer.layout != torch.strided:
        value = value.to_sparse(layout=buffer.layout)
    elif buffer.device == value.device:  # others may hold the same tensor
        if not torch.equal(buffer, value):
            buffer.detach().copy_(value)
        return buffer
    return value.requires_grad_(buffer.requires_grad)
