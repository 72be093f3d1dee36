"""A model's part of a checkpoint: its `state_dict()`, and the buffers that this leaves out."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compat.dcp import EXTRA_STATE, WRAPPER_NAMES, transient_buffer_names
from ..compat.modules import buffer_table
from ..errors import HSDPError
from ..model import find_sharded, is_unsharded, uninitialised_tensors, weights_changed
from .reader import Reader
from .values import Node, is_tensor
from .writer import Writer, json_tensor

_KEY = "structure.model"


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def listed(names: Iterable[str]) -> str:
    first, *others = names
    return f"'{first}'" + (f" and {len(others)} more" if others else "")


class ModelState:
    """A model under the names that it has without any wrappers."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model.module if isinstance(model, DistributedDataParallel) else model
        if is_unsharded(model):
            raise HSDPError("It works on the shards. Call it outside `with model.unsharded():`.")
        self._uninitialised = set(map(id, uninitialised_tensors(model)))
        named = self._model.named_parameters(remove_duplicate=False)
        self.params = {_plain_name(name): param for name, param in named}
        self._state = self._model.state_dict(keep_vars=True)
        self._keys = {_plain_name(key): key for key in self._state}
        self._transient = {
            _plain_name(f"{prefix}.{name}".lstrip(".")): buffer
            for prefix, module in self._model.named_modules(remove_duplicate=False)
            for name, buffer in buffer_table(module).items()
            if name in transient_buffer_names(module) and buffer is not None
        }

    def save(self, writer: Writer) -> None:
        for name, key in self._keys.items():
            if id(self._state[key]) in self._uninitialised:
                raise HSDPError(f"'{name}' was built on the meta device and has no values to save yet.")
        state = {name: writer.encode(self._state[key], f"model.{name}") for name, key in self._keys.items()}
        transient = {
            name: writer.add(buffer, f"model.{name}")
            for name, buffer in self._transient.items()
            if not (buffer.is_meta or id(buffer) in self._uninitialised)
        }
        writer.add(json_tensor({"state": state, "transient": transient}), _KEY)

    def stage(self, reader: Reader, device: torch.device) -> Callable[[], None]:
        """Check and read everything, and return the function that puts it into the model."""
        saved = reader.json(_KEY)
        if missing := [name for name in self._keys if name not in saved["state"]]:
            raise HSDPError(f"The checkpoint is of a different model: it lacks {listed(missing)}.")
        if unknown := [name for name in saved["state"] if name not in self._keys]:
            raise HSDPError(f"The checkpoint is of a different model: this one lacks {listed(unknown)}.")
        staged: dict[int, tuple[str, Node, torch.Tensor]] = {}

        def read(name: str, node: Node, current: torch.Tensor) -> torch.Tensor:
            if id(current) not in staged:
                _check_fit(name, node, current, reader)
                staged[id(current)] = name, node, reader.tensor(node, current)
            first, first_node, value = staged[id(current)]
            if first_node != node:
                raise HSDPError(f"'{name}' is tied to '{first}' in this model, but not in the checkpoint.")
            return value

        state = self._state.copy()
        vars(state).update(vars(self._state))  # the modules' versions
        for name, key in self._keys.items():
            node, current = saved["state"][name], self._state[key]
            is_free_form = name.endswith(EXTRA_STATE) or not isinstance(current, torch.Tensor)
            state[key] = reader.decode(node) if is_free_form else read(name, node, current)
        transient = []
        for name, buffer in self._transient.items():
            node = saved["transient"].get(name)
            if node and reader.describe(node, buffer) == (buffer.dtype, buffer.shape):
                transient.append((name, reader.tensor(node, buffer)))
            elif node and buffer.is_meta:
                transient.append((name, read(name, node, buffer)))
            elif buffer.is_meta:
                raise HSDPError(f"The buffer '{name}' is on the meta device, and the checkpoint lacks it.")
        return lambda: self._apply(state, transient, device)

    @torch.no_grad()
    def _apply(self, state: Any, transient: list[tuple[str, torch.Tensor]], device: torch.device) -> None:
        for param in self._model.parameters():
            # Swap the contents, so that tied weights stay tied and an optimizer keeps its parameters.
            if param.is_meta:
                real = nn.Parameter(torch.empty_like(param, device=device), param.requires_grad)
                vars(real).update(vars(param))
                torch.utils.swap_tensors(param, real)
        values = {id(self._state[key]): value for key, value in state.items()}
        values |= {id(self._transient[name]): value for name, value in transient}
        replaced: dict[int, torch.Tensor] = {}
        for module in self._model.modules():
            table = buffer_table(module)
            for name, buffer in table.items():
                if buffer is not None and id(buffer) in values:
                    if id(buffer) not in replaced:
                        replaced[id(buffer)] = _filled(buffer, values[id(buffer)], device)
                    table[name] = replaced[id(buffer)]
        self._model.load_state_dict(state)
        for sharded in filter(None, map(find_sharded, self.params.values())):
            sharded.uninitialised = False
        weights_changed(self.params.values())


def _filled(buffer: torch.Tensor, value: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `value` into `buffer` and return that, or return a new tensor if `buffer` cannot take it."""
    if buffer.is_meta or buffer.shape != value.shape or buffer.is_inference():
        return value.to(device if buffer.is_meta else buffer.device, buffer.dtype)
    if buffer.layout == torch.strided and 0 in buffer.stride():  # expanded, as position ids are
        return value.to(buffer.device, buffer.dtype)
    return buffer.copy_(value)


def _check_fit(name: str, node: Node, current: torch.Tensor, reader: Reader) -> None:
    if not is_tensor(node):
        raise HSDPError(f"The checkpoint is of a different model: its '{name}' is not a tensor.")
    dtype, shape = reader.describe(node, current)
    grows = not isinstance(current, nn.Parameter) and current.shape == (0,)  # a buffer yet to be sized
    grows |= ".quant_state." in name  # bitsandbytes keeps a weight's settings there, as text
    # One-byte dtypes and packed weights hold quantised values, which a cast would not convert.
    casts = all(each.is_floating_point and each.itemsize > 1 for each in (dtype, current.dtype))
    casts &= not ((sharded := find_sharded(current)) and sharded.encoding.is_packed)
    if (shape != current.shape and not grows) or (dtype != current.dtype and not casts):
        raise HSDPError(
            f"The checkpoint is of a different model: its '{name}' is {dtype} of shape {list(shape)}, "
            f"but this model's is {current.dtype} of shape {list(current.shape)}."
        )
