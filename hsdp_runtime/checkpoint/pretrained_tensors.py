"""A model's parameters and buffers, read and written whole, whether or not they are sharded."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import increment_version
from torch.distributed.tensor import DTensor

from ..compat.modules import buffer_table, parameter_table, without_compile_wrapper
from ..errors import HSDPError
from ..scheduler.entrances import schedulers_in
from ..scheduler.join import meet
from ..scheduler.optimizer_guard import weights_changed
from ..sharding.param import ShardedParam, find_sharded, own_part
from ..sharding.unit import Unit
from .team import Team


class Slot:
    """One parameter or buffer, with all the places where it is tied."""

    def __init__(self, name: str, tensor: torch.Tensor, device: torch.device) -> None:
        self.name, self.tensor, self._device = name, tensor, device
        self.places: list[tuple[nn.Module, str]] = []
        self.sharded = find_sharded(tensor)
        self.blank = self.sharded.blank if self.sharded else tensor.is_meta
        self._value = tensor

    def write(self, whole: torch.Tensor) -> None:
        """Keep this rank's part of `whole`. A blank tensor stays blank until `commit`."""
        if self.sharded:
            part = (
                own_part(self.sharded.shard_of(whole))
                if self.sharded.parallel_spec
                else whole[self.sharded.rows]
            )
            self.sharded.local.copy_(part)
        elif self.blank:
            self._value = whole.detach().to(self._device, self.tensor.dtype, copy=True).contiguous()
        else:
            self.tensor.copy_(whole)

    def read(self) -> torch.Tensor:
        """A whole copy on the host. For a sharded tensor, this is a collective."""
        unit = self.sharded.unit() if self.sharded else None
        if unit is None:
            return on_host(self._value)
        return on_host(next(whole for param, whole in gathered(unit) if param is self.sharded))

    def commit(self) -> None:
        if self.sharded:
            self.sharded.blank = False
            increment_version(self.tensor)
        elif self._value is not self.tensor:
            value = self._value
            if isinstance(self.tensor, nn.Parameter):
                value = nn.Parameter(value, self.tensor.requires_grad)
            for module, name in self.places:
                (parameter_table if name in parameter_table(module) else buffer_table)(module)[name] = value
            self.tensor = self._value = value
        self.blank = False


def gathered(unit: Unit) -> Iterator[tuple[ShardedParam, torch.Tensor]]:
    """Each parameter of a unit, whole. They share their memory. A collective."""
    for param, weight in zip(unit.params, unit.stand_ins(unit.gather_full_precision()), strict=True):
        yield param, _whole(param.as_parallel(weight)) if param.parallel_spec else weight


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    return _whole(tensor.detach()).to("cpu", copy=True)


class ModelTensors:
    """All slots of a model, and the ranks that hold it. Making one is a collective."""

    def __init__(self, model: nn.Module, action: str) -> None:
        self.model: nn.Module = without_compile_wrapper(model)
        self.action, self.team = action, Team(self.model, action)
        schedulers = schedulers_in(self.model)
        for turns in dict.fromkeys(scheduler.runtime.turns for scheduler in schedulers):
            meet(turns)
        self.units = [scheduler.unit for scheduler in schedulers]
        for unit in self.units:
            unit.check()
        firsts = self.team.share(self.units[0].topology.first_rank if self.units else self.team.ranks[0])
        #: Whether this is the mesh's first rank; under tensor parallelism there are several such meshes.
        self.is_first = self.team.ranks[self.team.index] == min(firsts)
        for scheduler in schedulers:
            if scheduler.unit.notice_edits():  # we took the notice that was meant for the scheduler
                scheduler.runtime.residency.distrust()

        self._slots: dict[int, Slot] = {}
        for prefix, module in self.model.named_modules():
            for name, tensor in (*dict.items(parameter_table(module)), *buffer_table(module).items()):
                if tensor is not None:
                    if id(tensor) not in self._slots:
                        self._slots[id(tensor)] = Slot(
                            f"{prefix}.{name}" if prefix else name, tensor, self.team.device
                        )
                    self._slots[id(tensor)].places.append((module, name))
        for scheduler in schedulers:
            for buffer, _ in scheduler.blank_buffers.remaining():
                if id(buffer) in self._slots:
                    self._slots[id(buffer)].blank = True
        # A rank with no rows of a parameter cannot see whether the user's own code has written it.
        blank = set().union(*self.team.share([slot.name for slot in self if slot.blank]))
        for slot in self:
            slot.blank = slot.name in blank

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._slots.values())

    def slot_of(self, tensor: Any) -> Slot | None:
        sharded = getattr(tensor, "sharded", None)  # inside `unsharded()`
        return self._slots.get(id(sharded.param if sharded else tensor))

    def require_shards(self) -> None:
        if any(unit.pinned is not None for unit in self.units):
            raise HSDPError("It writes the shards, so it cannot run inside unsharded().")

    def commit(self, slots: Iterable[Slot]) -> None:
        """Declare what was written to `slots` the model's values."""
        for slot in slots:
            slot.commit()
        weights_changed(slot.tensor for slot in self)

    def from_first(self, data: Any) -> Any:
        """The JSON-ready `data` that the first rank passed."""
        return next(value for is_first, value in self.team.share([self.is_first, data]) if is_first)


def listed(names: Iterable[str], limit: int = 6) -> str:
    quoted = [f"'{name}'" for name in names]
    return ", ".join(quoted[:limit]) + (f" and {len(quoted) - limit} more" if len(quoted) > limit else "")
