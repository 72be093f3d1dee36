"""The order in which units run, recorded to predict which to gather next."""

from math import inf

from ..sharding.unit import Unit


class Call:
    """One use of a unit's weights. Several can be alive at once, so state lives here and not on the unit.

    `start` and `end` are ticks of the runtime's clock. Autograd runs nodes latest first, so once backward
    is at some tick, every call that started later is done.
    """

    __slots__ = (
        "begun_in",
        "borrowed",
        "end",
        "is_idle",
        "is_replay",
        "previous",
        "replayed_in",
        "start",
        "unit",
    )

    def __init__(self, unit: Unit, start: float, replayed_in: int, borrowed: bool) -> None:
        self.unit, self.start, self.end = unit, start, inf
        #: The id of the backward that replays this call, or -1 in a first forward.
        self.replayed_in, self.is_replay = replayed_in, replayed_in != -1
        #: The weights were read from outside the unit's own call.
        self.borrowed = borrowed
        #: The unit trains, but on this rank its outputs have no history.
        self.is_idle = False
        #: The call that ended before this one, among those that backward will visit.
        self.previous: Call | None = None
        self.begun_in = -1

    def next_in_backward(self, count: int) -> list[Unit]:
        units: list[Unit] = []
        call = self.previous
        while call is not None and len(units) < count:
            if call.unit.params:
                units.append(call.unit)
            call = call.previous
        return units

    def find(self, unit: Unit) -> "Call | None":
        """The latest call of `unit` up to this one."""
        call: Call | None = self
        while call is not None and call.unit is not unit:
            call = call.previous
        return call


class ForwardOrder:
    """What followed each pair of units last time. A pair tells apart the uses of a unit that runs often."""

    def __init__(self) -> None:
        self._after: dict[tuple[object, object], Unit | None] = {}
        self._recent: tuple[object, object] = (None, None)

    def restart(self, entrance: object) -> None:
        self._after.pop(self._recent, None)
        self._recent = (None, entrance)

    def advance(self, unit: Unit, count: int) -> list[Unit]:
        """Record that `unit` runs now, and predict up to `count` units."""
        self._after[self._recent] = unit
        pair = self._recent = (self._recent[1], unit)
        units: list[Unit] = []
        while len(units) < count and (following := self._after.get(pair)) is not None:
            units.append(following)
            pair = (pair[1], following)
        return units
