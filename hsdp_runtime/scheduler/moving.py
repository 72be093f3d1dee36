"""Moves shards between the device and pinned memory, with their gradients and main copies.

No other rank is involved. A model whose shards are on the host computes as it does under `cpu_offload`.
"""

from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor

from ..comm.mover import Mover
from ..compat.autograd import internal
from ..compat.moving import point_at
from ..compat.tensors import get_grad, local_of
from ..errors import HSDPError
from ..params.param import ShardedParam
from .runtime import Runtime
from .scheduler import HSDPScheduler, scheduler_of

#: Called after each move. Optimizers let go of the old memory there.
after_moves: list[Callable[[], None]] = []
#: Shards, gradients and main copies live for different times, so they share no block of pinned memory.
_movers: WeakKeyDictionary[Runtime, tuple[Mover, ...]] = WeakKeyDictionary()


def require_idle(schedulers: Iterable[HSDPScheduler], action: str) -> None:
    for scheduler in schedulers:
        scheduler.runtime.require_final_gradients(action)
        if scheduler.runtime.residency.is_held(scheduler.unit):
            raise HSDPError(
                f"{action} was called while '{scheduler.name}' is unsharded. Do it between calls, and "
                "before or after an unsharded() block."
            )


def release(schedulers: Sequence[HSDPScheduler]) -> None:
    """Free all that the units can make again from their shards. They must be idle."""
    for runtime in dict.fromkeys(scheduler.runtime for scheduler in schedulers):
        runtime.reducer.start_afresh()
    for scheduler in schedulers:
        unit, runtime = scheduler.unit, scheduler.runtime
        runtime.residency.reshard(unit)
        unit.gradients.forget_plan()
        for group in unit.groups:
            group.free_copies()
        runtime.pool.release_idle()
        runtime.coordinator.mode.peers.drop_wholes()


@internal()
def move(params: Iterable[ShardedParam], to_host: bool, action: str) -> None:
    """Those that are there already stay, and so do those of a model with `cpu_offload`."""
    due: dict[Runtime, dict[HSDPScheduler, set[ShardedParam]]] = {}
    for param in params:
        if param.can_move(to_host) and (scheduler := scheduler_of(param)):
            due.setdefault(scheduler.runtime, {}).setdefault(scheduler, set()).add(param)
    require_idle([scheduler for units in due.values() for scheduler in units], action)
    for runtime, units in due.items():
        release(list(units))
        try:
            _move_units(runtime, units, to_host)
        finally:
            runtime.pool.accelerator.finish_host_copies()
        for notice in after_moves:
            notice()


def _move_units(runtime: Runtime, units: dict[HSDPScheduler, set[ShardedParam]], to_host: bool) -> None:
    """All copies are made first, so nothing has changed if memory runs out."""
    params = [param for scheduler, own in units.items() for param in scheduler.unit.params if param in own]
    #: The groups that move whole, in one copy each.
    flats = {
        tuple(group.params): group.shard.flat
        for scheduler, own in units.items()
        for group in scheduler.unit.groups
        if group.shard.flat is not None and own.issuperset(group.params)
    }
    in_flats = {param for group in flats for param in group}
    loose = [param for param in params if param not in in_flats]
    grads = [grad for param in params if (grad := get_grad(param.param)) is not None]
    mains = [param.attributes["main_param"] for param in params if "main_param" in param.attributes]
    sources = (
        [*flats.values(), *(param.local for param in loose)],
        [*map(local_of, grads)],
        [*map(local_of, mains)],
    )
    movers = _movers.setdefault(runtime, tuple(Mover(runtime.pool.accelerator) for _ in sources))
    shards, *others = (mover.copies_of(each, to_host) for mover, each in zip(movers, sources, strict=True))

    moved = dict(zip([*map(id, grads), *map(id, mains)], [*others[0], *others[1]], strict=True))
    for main in mains:
        point_at(main, moved[id(main)])
    flats = dict(zip(flats, shards, strict=False))
    locals_ = dict(zip(loose, shards[len(flats) :], strict=True))
    for scheduler, own in units.items():
        _rebind(scheduler, own, flats, locals_, moved)


def _rebind(
    scheduler: HSDPScheduler,
    params: set[ShardedParam],
    flats: dict[tuple[ShardedParam, ...], Tensor],
    locals_: dict[ShardedParam, Tensor],
    grads: dict[int, Tensor],
) -> None:
    unit = scheduler.unit
    unit.weights.count_writes()
    before = [group.params for group in unit.groups]
    for group in unit.groups:
        if (flat := flats.get(tuple(group.params))) is not None:
            parts = group.shard.layout.parts(flat, [param.local_shape for param in group.params])
            locals_.update(zip(group.params, parts, strict=True))
    for param in params:
        param.move_to(locals_[param], grads.get(id(get_grad(param.param))))
    staying = {tuple(each.params): each.shard.flat for each in unit.groups if params.isdisjoint(each.params)}
    scheduler.after_rebind(unit.params[0], converts=True)
    for group in unit.groups:
        group.shard.flat = flats.get(tuple(group.params), staying.get(tuple(group.params)))
    if before != [group.params for group in unit.groups]:
        unit.weights.edits.outdate(unit.params)  # a graph knows a weight by its place in a group
