"""`model.unsharded()`: whole weights for the length of a block, and the way of edits back to the shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Protocol

import torch
import torch.distributed as dist

from ..compat.autograd import internal
from ..errors import HSDPError
from ..params.param import ShardedParam
from .scheduler import HSDPScheduler, Show
from .unit import Unit


class Snapshot(Protocol):
    """Of state that changes together with an edit to the weights, and so must share the edit's fate."""

    def has_changed(self) -> bool: ...

    def keep(self) -> None:
        """The edits have reached the shards, so take the snapshot again."""

    def restore(self) -> None:
        """The whole weights are gone, with any edits that were not kept."""


#: For each unit that is inside a block, the snapshots that fit its shards. Nested blocks share them.
_snapshots: dict[Unit, list[Snapshot]] = {}


@contextmanager
def unsharded_block(
    units: Sequence[tuple[HSDPScheduler, Show]],
    writeback: bool,
    readonly: bool,
    take_snapshots: Callable[[Unit], list[Snapshot]],
) -> Iterator[None]:
    for scheduler, _ in units:
        if scheduler.unit.weights.is_readonly and not readonly:
            raise HSDPError(
                f"Inside unsharded(readonly=True), '{scheduler.name}' has only weights in the compute dtype, "
                "which can be neither edited nor saved. Leave that block first."
            )
    # The edits inside an enclosing block are that block's business.
    checked = [
        each.unit for each, _ in units if readonly and writeback and not each.unit.weights.full_precision
    ]
    writeback = writeback and not readonly
    coordinators = list(dict.fromkeys(scheduler.unit.coordinator for scheduler, _ in units))
    for coordinator in coordinators:
        coordinator.mode.meet("entering unsharded()")
    with ExitStack() as stack:
        shown = [
            stack.enter_context(_show(*each, writeback, readonly)) for each in units if each[0].unit.params
        ]
        for unit in (each.unit for each in shown if each.unit not in _snapshots):
            _snapshots[unit] = take_snapshots(unit)
            stack.callback(_restore, unit)
        for scheduler, _ in units:
            scheduler.runtime.pool.release_idle()
        yield
        for unit in checked:
            for param in (*unit.weights.edited_wholes, *unit.weights.edits.take()):
                raise HSDPError(
                    f"'{param.name}' was edited inside unsharded(readonly=True), and the edit is lost. To "
                    "keep edits, leave readonly out. To drop them on purpose, pass writeback=False too."
                )
        for coordinator in coordinators if writeback else ():
            coordinator.mode.meet("leaving unsharded()")
            _write_back([each for each in shown if each.unit.coordinator is coordinator])


def _restore(unit: Unit) -> None:
    for snapshot in _snapshots.pop(unit):
        snapshot.restore()


class _Wholes:
    """One unit's weights inside the block."""

    def __init__(self, scheduler: HSDPScheduler, writeback: bool) -> None:
        self.unit = unit = scheduler.unit
        self.weights = dict(
            zip(unit.params, unit.weights.views(unit.weights.full_precision, as_stored=True), strict=True)
        )
        if writeback:
            self._checksums = self._take_checksums()

    @internal()
    def _take_checksums(self) -> torch.Tensor:
        """A kernel or numpy can write a weight and move no counter."""
        bytes_of = (weight.reshape(-1).view(torch.uint8) for weight in self.weights.values())
        words = (
            each if len(each) % 4 or each.storage_offset() % 4 else each.view(torch.int32)
            for each in bytes_of
        )
        return torch.stack([each.sum(dtype=torch.int32) for each in words])

    def edited(self) -> list[bool]:
        """For each parameter, whether this rank has written its weight."""
        unit = self.unit
        unit.weights.refresh_full_precision()
        counted = unit.weights.edited_wholes.union(unit.weights.edits.take())
        differs = (self._take_checksums() != self._checksums).tolist()
        return [param in counted or flag for param, flag in zip(unit.params, differs, strict=True)]


@contextmanager
def _show(scheduler: HSDPScheduler, show: Show, writeback: bool, readonly: bool) -> Iterator[_Wholes]:
    unit, runtime = scheduler.unit, scheduler.runtime
    runtime.catch_up()
    unit.weights.edits.require_none_lost()
    is_outermost = not unit.weights.full_precision
    if is_outermost:
        runtime.residency.reshard(unit)
        unit.weights.enter_full_precision(readonly)
    hide = show(
        runtime.backward.connect(
            runtime.new_call(unit, True), unit.weights.views(unit.weights.full_precision)
        )
    )
    runtime.residency.hold(unit)
    unit.weights.edits.shows += 1
    try:
        yield _Wholes(scheduler, writeback)
    finally:
        hide()
        unit.weights.edits.shows -= 1
        runtime.residency.let_go(unit)
        unit.weights.reshard()
        if is_outermost:
            unit.weights.leave_full_precision()


@torch.no_grad()
def _write_back(units: list[_Wholes]) -> None:
    """Keep the first rank's edits. Replicas must stay equal, even after an edit that drew random numbers."""
    if not units:
        return
    weights: dict[ShardedParam, torch.Tensor] = {
        param: w for each in units for param, w in each.weights.items()
    }
    mine = [flag for each in units for flag in each.edited()]
    marks = [
        flag * (1 + (dist.get_rank() == param.topology.first_rank))
        for param, flag in zip(weights, mine, strict=True)
    ]
    changed = [int(any(snapshot.has_changed() for snapshot in _snapshots[each.unit])) for each in units]
    marks += [*changed, *(1 - flag for flag in changed)]
    marks = units[0].unit.coordinator.channel.maximum(marks, "leaving unsharded()")
    edited = {param: mark for param, mark in zip(weights, marks, strict=False) if mark}
    on_some, not_on_all = marks[len(weights) : -len(units)], marks[-len(units) :]
    for each in (each for each, *flags in zip(units, on_some, not_on_all, strict=True) if all(flags)):
        raise HSDPError(
            f"Inside unsharded(), only some ranks merged or unmerged an adapter in '{each.unit.name}', or "
            "replaced a quantised weight there. The others would misread the new weights, so do it on all."
        )
    for param in (param for param, mark in edited.items() if mark == 1):
        raise HSDPError(
            f"Inside unsharded(), '{param.name}' was edited on some ranks but not on the first, whose edits "
            "are the ones that are kept. Edit it there too, or drop edits with unsharded(writeback=False)."
        )
    for param in edited:
        param.topology.broadcast(weights[param], f"the edited weight '{param.name}'")
        param.origin.note_write()
        param.local.copy_(weights[param][param.rows])
        param.uninitialised = False
    for each in units:
        each.unit.weights.edits.take()
        each.unit.weights.edited_wholes.clear()
        for snapshot in _snapshots[each.unit]:
            snapshot.keep()
