"""Reads and writes the full values of a model's parameters and buffers, whether or not they are sharded."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from ..compat.modules import buffer_table, parameter_table, without_compile_wrapper
from ..compat.tensors import spec_of
from ..errors import HSDPError
from ..model import (
    as_parameter,
    find_sharded,
    full_tensors,
    is_unsharded,
    local_part,
    part_of,
    topologies_in,
    uninitialised_tensors,
    weights_changed,
    with_values,
)
from ..provenance import note_base
from .ranks import ModelRanks


class TensorEntry:
    """One parameter or buffer. `places` lists every module and attribute name that holds it."""

    def __init__(self, name: str, tensor: torch.Tensor, device: torch.device) -> None:
        self.name, self.tensor, self._device = name, tensor, device
        self.places: list[tuple[nn.Module, str]] = []
        self.sharded = find_sharded(tensor)
        self.uninitialised = tensor.is_meta
        self._value = tensor

    @property
    def is_packed(self) -> bool:
        return self.sharded is not None and self.sharded.encoding.is_packed

    def can_quantise(self, full: torch.Tensor) -> bool:
        return self.sharded is not None and self.sharded.encoding.can_quantise(full)

    def write(self, full: torch.Tensor) -> None:
        """Keep this rank's shard of `full`. An uninitialised tensor counts as such until `commit`."""
        if self.sharded:
            if self.can_quantise(full):
                full = self.sharded.encoding.quantise(full)
            self.sharded.local.copy_(part_of(full, self.sharded.spec))
        elif self.uninitialised:
            local = self._own_part(full).detach().to(self._device, self.tensor.dtype, copy=True).contiguous()
            self._value = with_values(self.tensor, local)
        else:
            local_part(self.tensor).copy_(self._own_part(full))

    def _own_part(self, full: torch.Tensor) -> torch.Tensor:
        return part_of(full, spec_of(self.tensor)) if isinstance(self.tensor, DTensor) else full

    def read(self) -> torch.Tensor:
        """An unsharded copy on the host. For a sharded tensor, this is a collective."""
        return on_host(next(full_tensors([self.sharded]))[1] if self.sharded else self._value)

    def commit(self) -> None:
        if self.sharded:
            self.sharded.uninitialised = False
            increment_version(self.tensor)
        elif self._value is not self.tensor:
            for module, name in self.places:
                (parameter_table if name in parameter_table(module) else buffer_table)(module)[name] = (
                    self._value
                )
            self.tensor = self._value
        self.uninitialised = False
        if isinstance(self.tensor, nn.Parameter):
            note_base(self.tensor, local_part(self.tensor))


def _full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return _full_tensor(tensor.detach()).to("cpu", copy=True)


class ModelTensors:
    """All parameters and buffers of a model, and the ranks that hold it. Making one is a collective."""

    def __init__(self, model: nn.Module, action: str) -> None:
        self.model: nn.Module = without_compile_wrapper(model)
        self.action, self.ranks = action, ModelRanks(self.model, action)
        topologies = topologies_in(self.model)
        firsts = self.ranks.all_gather(topologies[0].first_rank if topologies else self.ranks.global_ranks[0])
        #: Whether this is the mesh's first rank; under tensor parallelism there are several such meshes.
        self.is_first = self.ranks.global_ranks[self.ranks.index] == min(firsts)

        self._entries: dict[int, TensorEntry] = {}
        for prefix, module in self.model.named_modules():
            for name, tensor in (*dict.items(parameter_table(module)), *buffer_table(module).items()):
                if tensor is not None:
                    if id(tensor) not in self._entries:
                        self._entries[id(tensor)] = TensorEntry(
                            f"{prefix}.{name}" if prefix else name, tensor, self.ranks.device
                        )
                    self._entries[id(tensor)].places.append((module, name))
        for tensor in uninitialised_tensors(self.model):
            if id(tensor) in self._entries:
                self._entries[id(tensor)].uninitialised = True
        # A rank with no rows of a parameter cannot see whether the user's own code has written it.
        uninitialised = set().union(
            *self.ranks.all_gather([entry.name for entry in self if entry.uninitialised])
        )
        for entry in self:
            entry.uninitialised = entry.name in uninitialised

    def __iter__(self) -> Iterator[TensorEntry]:
        return iter(self._entries.values())

    def entry_of(self, tensor: Any) -> TensorEntry | None:
        return self._entries.get(id(as_parameter(tensor)))

    def require_shards(self) -> None:
        if is_unsharded(self.model):
            raise HSDPError("It writes the shards, so it cannot run inside unsharded().")

    def commit(self, entries: Iterable[TensorEntry]) -> None:
        """Make the values that were written to `entries` the model's, and mark them as initialised."""
        for entry in entries:
            entry.commit()
        weights_changed(entry.tensor for entry in self)

    def broadcast(self, data: Any) -> Any:
        """The JSON-ready `data` that the first rank passed."""
        return next(value for is_first, value in self.ranks.all_gather([self.is_first, data]) if is_first)


def listed(names: Iterable[str], limit: int = 6) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")
