"""One model's passage through a backward: which calls are open, and what is left to do at the end."""

from collections.abc import Callable
from weakref import ref

from ..compat.autograd import after_backward, backward_id, backward_serves_all_leaves
from ..errors import HSDPError
from ..sharding.unit import Unit
from .order import Call
from .reducer import Reducer
from .residency import Residency
from .turns import Turns


class Backward:
    """A call opens at the first sign that backward has reached it, and closes at its `PostBackwardFunction`.

    That node never runs if the unit is frozen or this rank used none of its weights. The call then closes
    when an earlier one opens, which keeps the order of collectives the same on every rank.
    """

    def __init__(self, residency: Residency, reducer: Reducer, turns: Turns) -> None:
        self._residency, self._reducer, self._turns = residency, reducer, turns
        #: The last call of the latest forward, from which a replay finds the call that it repeats.
        self.last_call: Call | None = None
        self._cursor: Call | None = None
        #: The call that this backward has moved on to last.
        self._reached: Call | None = None
        self._open: dict[Call, int] = {}
        self._on_close: dict[Call, Callable[[], None]] = {}
        self._owing: set[Unit] = set()
        self._trains = False
        self._serial = 0
        self._running: set[int] = set()
        # The engine drops its callbacks when a backward fails, which is how a failure shows here.
        self._outermost: ref[Callable[[], None]] | None = None

    def enter(self) -> None:
        """Make sure that the running backward tells us when it ends."""
        task = backward_id()
        if task in self._running:
            return
        if self._outermost is not None and self._outermost() is None:
            self.recover()
        outermost = not self._running

        def ended() -> None:
            if outermost:
                self._visit_idle_calls(-1)
            self._running -= self._running if outermost else {task}  # a nested one may have failed
            self._close([call for call, opened_in in self._open.items() if outermost or opened_in == task])
            if outermost:
                self._finish()

        if outermost:
            self._serial += 1
            self._outermost, self._cursor, self._reached = ref(ended), self.last_call, None
            # A plain backward ends an accumulation even if it reaches no trainable weight.
            self._trains = backward_serves_all_leaves()
            self._reducer.notice_zero_grad()
        self._running.add(task)
        after_backward(ended)

    def is_open(self, unit: Unit) -> bool:
        return unit in [call.unit for call in self._open]

    @property
    def is_lending(self) -> bool:
        """Whether a replay inside some unit has borrowed its weights."""
        return bool(self._on_close)

    def reach_output(self, call: Call) -> None:
        """An output may be an older tensor passed through, whose turn comes long after the call is done."""
        if backward_id() != call.replayed_in:  # only a backward nested in the replay runs the replay's nodes
            self.enter()
            if call.begun_in != self._serial:
                self.begin(call)

    def begin(self, call: Call, on_close: Callable[[], None] | None = None) -> None:
        if self._open.get(call) == backward_id():
            return
        self.enter()
        if call in self._open:
            return
        unit, residency = call.unit, self._residency
        moves_on = not call.borrowed and not (call.is_replay and self.is_open(unit))
        place = (self._original(call) if call.is_replay else call) if moves_on else None
        if place is not None:
            self._visit_idle_calls(place.end)
            later = (other for other in self._open if other.start > place.end)
            self._close([other for other in later if not (other.borrowed and other.unit is unit)])
            self._reached, self._cursor = place, place.previous
            residency.ahead = place.next_in_backward(unit.options.prefetch)
        call.begun_in, self._open[call] = self._serial, backward_id()
        residency.hold(unit)
        if on_close:
            self._on_close[call] = on_close
        if not call.borrowed:
            if backward_serves_all_leaves():
                self._owing.add(unit)
            residency.need(unit, False)
            residency.prefetch(False)

    def _visit_idle_calls(self, after: float) -> None:
        """A call that left no node on this rank may have left some on others, which gather and reduce."""
        call = self._reached and self._reached.previous
        while call is not None and call.end > after:
            if call.is_idle and call.begun_in != self._serial and backward_serves_all_leaves():
                self.begin(call)
            call = call.previous

    def _original(self, replay: Call) -> Call | None:
        starts = (start for start in (self._cursor, self.last_call) if start is not None)
        original = next(filter(None, (start.find(replay.unit) for start in starts)), None)
        if original is not None:
            replay.start, replay.end = original.start + 0.5, original.end
        return original

    def end(self, call: Call) -> None:
        self._visit_idle_calls(call.start)
        self._close([other for other in self._open if other.start > call.start or other is call])

    def _close(self, calls: list[Call]) -> None:
        for call in sorted(calls, key=lambda call: -call.start):
            unit = call.unit
            self._forget(call)
            if not self.is_open(unit):
                self._residency.evict()
                if unit.gradients.arrived or unit in self._owing:
                    self._owing.discard(unit)
                    self._trains = True
                    self._reducer.reduce(unit)

    def _forget(self, call: Call) -> None:
        del self._open[call]
        self._residency.let_go(call.unit)
        if call in self._on_close:
            self._on_close.pop(call)()

    def _finish(self) -> None:
        self._outermost = None
        self._residency.finish_prefetches()
        written = self._reducer.placeholders.first_written()
        if written is not None:
            self._residency.release_idle()
            self._reducer.discard_all()
            raise HSDPError(
                f"A loss term on the DTensor '{written.name}' cannot add to a gradient that is pending from "
                "no_sync() or join(); this step's gradients were discarded. Compute the term inside "
                "forward or unsharded()."
            )
        if not (self._trains and self._reducer.sync):
            self._residency.evict()
            self._reducer.pause()
            return
        self._residency.release_idle()
        if self._turns.active:
            self._reducer.pause()
        else:
            self._reducer.synchronise()

    def recover(self) -> None:
        """Clean up if the last backward failed. Call only when none of ours is running."""
        if self._outermost is None:
            return
        for call in list(self._open):
            call.unit.gradients.arrived.clear()
            self._forget(call)
        self._running.clear()
        self._owing.clear()
        self._outermost = None
        self._residency.release_idle()
        self._reducer.recover()
