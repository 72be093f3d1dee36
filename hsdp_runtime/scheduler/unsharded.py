"""`model.unsharded()`: every weight gathered at once, in the shards' own precision."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from .join import meet
from .post_backward import connect
from .scheduler import HSDPScheduler


@contextmanager
def unsharded(schedulers: Sequence[HSDPScheduler], writeback: bool) -> Iterator[None]:
    for turns in dict.fromkeys(scheduler.runtime.turns for scheduler in schedulers):
        meet(turns)
    with ExitStack() as stack:
        for scheduler in schedulers:
            if scheduler.unit.params:
                stack.enter_context(_pinned(scheduler, writeback))
        yield


@contextmanager
def _pinned(scheduler: HSDPScheduler, writeback: bool) -> Iterator[None]:
    unit, runtime = scheduler.unit, scheduler.runtime
    residency, outer = runtime.residency, unit.pinned
    runtime.catch_up()
    if outer is None:
        residency.release(unit)
        unit.notice_edits()
    buffers = unit.pinned = outer or unit.gather_full_precision()
    weights = connect(runtime.backward, runtime.new_call(unit, True), unit.stand_ins(buffers))
    residency.hold(unit)
    scheduler.surface.show(weights, False)
    try:
        yield
        if writeback:
            meet(runtime.turns)
            for buffer in buffers:  # replicas must stay equal, even after an edit that drew random numbers
                unit.topology.broadcast(buffer, f"the edited weights of '{unit.name}'")
            for param, weight in zip(unit.params, unit.stand_ins(buffers), strict=True):
                param.local.copy_(weight[param.rows])
                param.blank = False
    finally:
        scheduler.surface.hide(weights, False)
        residency.let_go(unit)
        residency.release(unit)
        unit.pinned = outer
