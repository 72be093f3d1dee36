"""Which units are unsharded. Anyone may ask for a unit at any time; asking twice is free."""

from collections.abc import Callable, Collection, Iterable
from enum import IntEnum
from functools import partial

from ..params.weights import FULL_PRECISION, GATHERING, SHARDED
from .coordinator import Lockstep
from .step import Step
from .unit import Unit

#: A route's first hop crosses the network, so it starts this many units before the one that needs it.
FIRST_HOPS_AHEAD = 4


class Phase(IntEnum):
    """The part of a step that a call belongs to, or that weights are needed for."""

    FORWARD = 0
    IDLE = 1  # a forward that trains, but left no graph on this rank
    REPLAY = 2  # a forward that a checkpoint runs again during backward
    BACKWARD = 3


# These are much quicker to read than the attributes of an enum.
FORWARD, IDLE, REPLAY, BACKWARD = Phase


class ResidencyManager:
    """A unit that reshards after forward stays while it is held or expected, and goes when another comes.

    The others stay until the last of their calls has had its backward.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        #: The units expected next.
        self.ahead: list[Unit] = []
        #: The resident units that may be resharded as soon as nothing holds or expects them.
        self.evictable: dict[Unit, None] = {}
        self._resident: dict[Unit, None] = {}
        self._holds: dict[Unit, int] = {}
        #: The units whose route has two hops, each with its place among them, and those on their first.
        self._two_hops: dict[Unit, int] = {}
        self._in_order: list[Unit] = []
        self._on_first_hop: set[Unit] = set()

    def register(self, unit: Unit) -> None:
        if unit.node_copies and unit not in self._two_hops:
            self._two_hops[unit] = len(self._in_order)
            self._in_order.append(unit)

    def hold(self, unit: Unit) -> None:
        self._holds[unit] = self._holds.get(unit, 0) + 1

    def let_go(self, unit: Unit) -> None:
        self._holds[unit] -= 1
        if not self._holds[unit]:
            del self._holds[unit]

    def is_held(self, unit: Unit) -> bool:
        return unit in self._holds

    def stays(self, unit: Unit) -> bool:
        """Whether the unit is gathered, and would still be so in the next micro-batch."""
        return bool(unit.weights.buffers) and not (unit in self.evictable or unit.weights.is_lacking)

    def unshard(self, unit: Unit, phase: Phase, prefetch: bool = False) -> None:
        """Have the unit's buffers ready on the current stream. With `prefetch`, start on those ahead too."""
        self.evict(unit)
        weights, forward, sync = unit.weights, phase is FORWARD, self._step.sync
        if weights.residency is FULL_PRECISION:
            weights.refresh_full_precision()
            if forward or not weights.buffers:
                weights.cast_full_precision()
        elif (phase is not BACKWARD or unit.structure.backward_reads_weights) and weights.is_lacking:
            unit.coordinator.mode.admit_gather(unit, forward, sync)
            self._start(unit)
        # The next gathers are issued before the wait for this one, so that the link never stands idle.
        for other in self.ahead if prefetch else ():
            if other.weights.is_lacking and other.coordinator.mode.admit_prefetch(other, forward, sync):
                self._start(other)
        if weights.residency is GATHERING:
            weights.finish_gather()

    def _start(self, unit: Unit) -> None:
        self._issue(unit, unit.weights.start_gather)
        self._resident[unit] = None
        if unit.policy.reshards_after_forward:
            self.evictable[unit] = None

    def serve(self, unit: Unit) -> None:
        """Inside `join()`, take part in a gather that others asked for, and keep it if it is needed soon."""
        if unit in self.ahead and unit.weights.residency is SHARDED:
            self._start(unit)
        else:
            self._issue(unit, unit.weights.serve_gather)
            self._finish_first_hops()

    def _issue(self, unit: Unit, gather: Callable[[], None]) -> None:
        unit.weights.require_values()
        try:
            for other in self.with_following(unit) if self._two_hops else ():
                self._on_first_hop.add(other)
                other.weights.start_first_hops()
            gather()
        except Exception:
            unit.coordinator.mode.note_interrupted(partial(self.serve, unit))
            raise

    def with_following(self, unit: Unit) -> Iterable[Unit]:
        """The units whose first hops go with this one's gather. They are the same on all ranks."""
        place, units = self._two_hops.get(unit), self._in_order
        count = 0 if place is None else min(1 + FIRST_HOPS_AHEAD, len(units))
        return (units[((place or 0) + step) % len(units)] for step in range(count))

    def _finish_first_hops(self) -> None:
        for unit in list(self._on_first_hop):
            unit.weights.finish_first_hops()
            self._on_first_hop.remove(unit)

    def reshard(self, unit: Unit) -> None:
        self._resident.pop(unit, None)
        self.evictable.pop(unit, None)
        unit.weights.reshard()

    def allow_eviction(self, unit: Unit) -> None:
        if unit in self._resident:
            self.evictable[unit] = None

    def set_kept(self, unit: Unit, stays: bool) -> None:
        """Change whether the unit stays gathered after its forward. It goes at the next eviction."""
        unit.policy.reshards_after_forward = not stays
        self.evictable.pop(unit, None) if stays else self.allow_eviction(unit)

    def evict(self, *spared: Unit) -> None:
        """Reshard the units that may go and that nothing holds or expects."""
        for unit in list(self.evictable):
            if not (unit in self._holds or unit in self.ahead or unit in spared):
                self.reshard(unit)

    @property
    def outlasting(self) -> set[Unit]:
        """The resident units that stay after a forward which has no backward."""
        return {unit for unit in self._resident if unit.policy.is_kept_by_program}

    def reshard_idle(self, spared: Collection[Unit] = ()) -> None:
        """Reshard every unit that nothing holds."""
        self.ahead = []
        for unit in [unit for unit in self._resident if unit not in self._holds and unit not in spared]:
            self.reshard(unit)
        self._finish_first_hops()

    def finish_prefetches(self) -> None:
        for unit in self.ahead:
            if unit in self.evictable and unit not in self._holds:
                self.reshard(unit)
            elif unit.weights.residency is GATHERING:
                unit.weights.finish_gather()
        self.ahead = []
        self._finish_first_hops()

    def revalidate(self, mode: Lockstep, doing: str, all_ranks_come: bool = False) -> None:
        """Raise the epoch of each shard that any rank may have written through its local tensor."""
        units = self._resident | self._two_hops
        copied = {
            (unit.id, index): (unit, group)
            for unit in units
            for index, group in unit.weights.copied_groups(
                all_ranks_come and bool(unit.weights.full_precision)
            )
        }
        if not copied:
            return
        doubts = [key for key, (_, group) in copied.items() if group.shard.is_in_doubt]
        # Level 1 does not communicate inside `no_sync()`, so ranks may differ in their micro-batch counts.
        is_silent = not (self._step.sync or all_ranks_come) and bool(self._step.placeholders.params)
        is_silent &= mode.finishes_gradients and not any(unit.policy.reduces_each_backward for unit in units)
        shared = None if is_silent else mode.share_doubts(doubts, doing)
        for key in doubts if shared is None else copied.keys() & shared:
            unit, group = copied[key]
            # Inside `join()`, the others serve a gather that only this rank wants, but not a first hop.
            if is_silent or (shared is None and group.node_copy):
                unit.weights.require_current(key[1])
            else:
                group.shard.epoch.value += 1

    def refresh(self) -> None:
        """The shards have changed: reshard what is idle, and bring the weights in use up to date."""
        self.reshard_idle()
        for unit in list(self._holds):
            if unit.weights.residency is FULL_PRECISION:
                unit.weights.refresh_full_precision()
            elif unit.weights.buffers:
                self.unshard(unit, FORWARD)

    def start_afresh(self) -> None:
        """The ranks have issued different collectives, so no copy of the shards can be trusted."""
        self.reshard_idle()
        for group in (group for unit in self._two_hops for group in unit.groups):
            group.shard.epoch.value += 1
