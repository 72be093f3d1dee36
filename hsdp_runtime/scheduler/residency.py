"""Which units are gathered. Anyone may ask for a unit at any time; asking twice costs nothing."""

from ..sharding.unit import Unit
from .turns import Need, Turns


class Residency:
    """At level 3 a unit stays while it is held or predicted, and goes when another needs room."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        #: The units expected next.
        self.ahead: list[Unit] = []
        # Version counters miss writes through `.data`, so a new forward trusts only its own epoch's gathers.
        self._epoch = 0
        self._gathered_in: dict[Unit, int] = {}
        self._evictable: dict[Unit, None] = {}
        self._holds: dict[Unit, int] = {}

    def hold(self, unit: Unit) -> None:
        self._holds[unit] = self._holds.get(unit, 0) + 1

    def let_go(self, unit: Unit) -> None:
        self._holds[unit] -= 1
        if not self._holds[unit]:
            del self._holds[unit]

    def need(self, unit: Unit, forward: bool) -> None:
        """Have `unit.buffers` ready on the current stream."""
        self.evict(unit)
        if not unit.params:
            return
        if unit.pinned is not None:
            if unit.notice_edits():
                unit.gather_full_precision(unit.pinned)
            if forward or not unit.buffers:
                unit.use_pinned()
                self._note(unit)
        elif not (unit.incoming and self._gathered_in[unit] == self._epoch) and self._is_missing(
            unit, forward
        ):
            self._turns.take(Need.FORWARD if forward else Need.BACKWARD, unit)
            self._start(unit)
        if unit.incoming:
            unit.finish_gather()

    def prefetch(self, forward: bool) -> None:
        for unit in self.ahead:
            wanted = unit.params and unit.pinned is None and self._is_missing(unit, forward)
            if wanted and self._turns.take(Need.PREFETCH, unit):
                self._start(unit)

    def _start(self, unit: Unit) -> None:
        unit.start_gather()
        self._note(unit)

    def _is_missing(self, unit: Unit, forward: bool) -> bool:
        if forward:
            unit.check()
        if unit.notice_edits() and unit in self._gathered_in:
            self._gathered_in[unit] = -1
        epoch = self._gathered_in.get(unit, -1)
        return epoch == -1 or (forward and epoch != self._epoch)

    def _note(self, unit: Unit) -> None:
        self._gathered_in[unit] = self._epoch
        if unit.frees_early:
            self._evictable[unit] = None

    def evict(self, *spared: Unit) -> None:
        """Free the level-3 units that nothing holds or expects."""
        for unit in list(self._evictable):
            if not (unit in self._holds or unit in self.ahead or unit in spared):
                self.release(unit)

    def release_idle(self) -> None:
        """Free every unit that nothing holds, at any level."""
        self.ahead = []
        for unit in [unit for unit in self._gathered_in if unit not in self._holds]:
            self.release(unit)

    def release(self, unit: Unit) -> None:
        self._gathered_in.pop(unit, None)
        self._evictable.pop(unit, None)
        unit.release()

    def finish_prefetches(self) -> None:
        for unit in self.ahead:
            if unit.frees_early and unit not in self._holds:
                self.release(unit)
            elif unit.incoming:
                unit.finish_gather()
        self.ahead = []

    def distrust(self) -> None:
        """The shards may have changed unseen: the next forward gathers anew."""
        self._epoch += 1

    def refresh(self) -> None:
        """The shards have changed: free what is idle, and gather what is in use again, in place."""
        self.release_idle()
        for unit in self._holds:
            if unit.pinned is not None:
                unit.notice_edits()
                unit.gather_full_precision(unit.pinned)
            elif unit.buffers:
                self._gathered_in[unit] = -1
                self.need(unit, True)
