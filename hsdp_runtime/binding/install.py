"""The changes that `hsdp()` makes to a model's modules, parameters and buffers."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..comm.mesh import Topology
from ..compat.modules import CALL, CONVERT, buffer_table, parameter_table, set_parameter_table
from ..compat.subclasses import is_wrapper, take_apart
from ..errors import HSDPError
from ..params.encoding import PLAIN
from ..params.param import ParamRef, ShardedParam
from ..params.uninitialised import with_values
from ..scheduler.unit import Unit
from ..tensor.sharded import check_owner
from .convert import Converter
from .precision import cast_recurrent_input
from .weights import ParameterTable, UnitBinding, WeakModule

SUCCESSOR = "_hsdp_successor"
#: The attribute that DDP gives the parameters which a model asks it to leave alone.
_MARKED_FOR_DDP = "_ddp_ignored"
#: For each module: its name, and the binding of the unit that it lies in.
Owners = dict[nn.Module, tuple[str, UnitBinding]]


def table_of(module: nn.Module) -> ParameterTable:
    table = parameter_table(module)
    if not isinstance(table, ParameterTable):
        # An absent parameter, such as a layer's bias, is read in each call and needs no look at the table.
        vars(module).update({name: None for name, param in table.items() if param is None})
        table = ParameterTable(WeakModule(module), table)
        set_parameter_table(module, table)
    return table


def leave_unit(module: nn.Module, name: str = "weight") -> Unit:
    """Take `module` out of the unit that holds its tied parameter `name`, and return that unit."""
    binding, _ = table_of(module).owners.pop(name)
    binding.attributes = [each for each in binding.attributes if each[0]() is not module or each[1] != name]
    caller = vars(module).pop(CALL).binding
    caller.submodules = [each for each in caller.submodules if each() is not module]
    return binding.scheduler.unit


def install_parameter(binding: UnitBinding, param: ShardedParam, module: nn.Module, name: str) -> None:
    table, index = table_of(module), binding.scheduler.unit.params.index(param)
    if not table.owners:
        module.register_load_state_dict_pre_hook(_check_loaded_state)
        vars(module)[CONVERT] = Converter(module)
        if isinstance(module, nn.RNNBase):
            binding.recurrent.append(WeakModule(module))
            if param.param_dtype and binding.scheduler.unit.options.cast_inputs is None:
                module.register_forward_pre_hook(cast_recurrent_input, with_kwargs=True)
    setattr(module, name, param.param)
    param.encoding.adopt(module)
    table.owners[name] = (binding, index)
    binding.attributes.append((WeakModule(module), name, index))


def ignore_parameter(
    param: torch.Tensor, holders: list[tuple[nn.Module, str]], owners: Owners, is_marked: bool
) -> None:
    """One that the model has marked for DDP moves to the device with the others, but keeps its values."""
    device = owners[holders[0][0]][1].topology.device
    if is_marked and not param.is_meta and param.device != device:
        param = with_values(param, param.detach().to(device))
    if is_marked:
        setattr(param, _MARKED_FOR_DDP, True)
    for module, name in holders:
        table, (prefix, binding) = table_of(module), owners[module]
        table[name] = param
        table.ignored.add(name)
        if param.is_meta:
            binding.meta_tensors.append((WeakModule(module), name, f"{prefix}.{name}".removeprefix(".")))


def is_marked_for_ddp(param: torch.Tensor) -> bool:
    return getattr(param, _MARKED_FOR_DDP, False)


def _check_loaded_state(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Prepare the values for the shards. It raises here, as `load_state_dict` would reword our refusals."""
    table = table_of(module)
    for name, (binding, index) in table.owners.items():
        key, sharded = prefix + name, binding.scheduler.unit.params[index]
        param = sharded.param
        value, encoding = state.get(key), sharded.encoding
        if isinstance(value, DTensor) and value.device_mesh == param.device_mesh:
            check_owner(value, param)
        elif isinstance(value, torch.Tensor) and encoding.can_quantise(value):
            state[key] = encoding.quantise(value)
        elif encoding is not PLAIN and is_wrapper(value) and not isinstance(value, DTensor):
            state[key] = take_apart(value)[0][0]
        if extra := [each for each in encoding.extra_state() if f"{key}.{each}" in state]:
            encoding.load_extra_state({each: state.pop(f"{key}.{each}") for each in extra})
        value = state.get(key)
        if (
            metadata.get("assign_to_params_buffers")
            and isinstance(value, torch.Tensor)
            and value.shape == param.shape
        ):
            # The parameter must stay the object that it is, so it takes the value's dtype and a copy.
            sharded.convert(partial(torch.Tensor.to, dtype=value.dtype))
            with torch.no_grad():
                table[name].copy_(value)
            state[key] = param


def retire(original: torch.Tensor, sharded: ShardedParam) -> None:
    """Mark a parameter that `hsdp()` replaced, for whoever still holds it."""
    if original is sharded.param:
        return
    setattr(original, SUCCESSOR, ParamRef(sharded))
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


def broadcast_buffers(modules: Owners, on_meta: set[str], left_alone: set[str], topology: Topology) -> None:
    """Move the modules' buffers to the device with the first rank's values, or note that they have none."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module, (prefix, binding) in modules.items():
        table = buffer_table(module)
        for name, buffer in table.items():
            if buffer is None:
                continue
            full_name = f"{prefix}.{name}" if prefix else name
            if full_name not in on_meta and buffer not in moved and not isinstance(buffer, DTensor):
                if full_name not in left_alone:
                    moved[buffer] = _broadcast(buffer, full_name, topology)
                elif not buffer.is_meta:
                    moved[buffer] = buffer.to(topology.device)
            table[name] = moved.get(buffer, buffer)
            if moved.get(buffer, buffer).is_meta:
                binding.meta_tensors.append((WeakModule(module), name, full_name))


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
