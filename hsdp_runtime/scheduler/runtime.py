"""The state of one model's step, shared by the schedulers of its units, and its way through forward."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, Protocol

import torch

from ..comm.accelerator import BufferPool
from ..compat.autograd import in_backward, in_custom_function
from ..errors import HSDPError
from ..host.figures import Figures
from ..params.weights import Residency
from .backward import Backward, Call
from .coordinator import Coordinator, Lockstep
from .reducer import Reducer
from .residency import FORWARD, REPLAY, ResidencyManager
from .step import State, Step
from .unit import Unit


class ForwardOrder:
    """What followed each pair of units last time. A pair tells apart the uses of a unit that runs often."""

    def __init__(self) -> None:
        self._after: dict[tuple[object, object], Unit] = {}
        self._recent: tuple[object, object] = (None, None)

    def restart(self, entry: object) -> None:
        self._after.pop(self._recent, None)
        self._recent = (None, entry)

    def advance(self, unit: Unit, count: int) -> list[Unit]:
        """Record that `unit` runs now, and predict up to `count` units."""
        if unit is not self._recent[1]:
            self._after[self._recent] = unit
            self._recent = (self._recent[1], unit)
        pair = self._recent
        units: list[Unit] = []
        while len(units) < count and (following := self._after.get(pair)) is not None:
            units.append(following)
            pair = (pair[1], following)
        return units


class Listener(Protocol):
    """Plans from what all ranks have measured. Inside `join()`, it hears their figures whenever they meet."""

    def news(self) -> Figures: ...

    def hear(self, figures: Figures) -> None: ...


class PassObserver(Protocol):
    """The planner of "auto". It may change the units' policies when a pass begins."""

    @property
    def kept(self) -> tuple[str, ...]:
        """The names of the units that stay gathered, unless a later forward needs their memory."""

    def note_inputs(self, tensors: Iterable[torch.Tensor]) -> None: ...

    def begin_pass(self, first: Unit) -> None: ...

    def before_unit(self) -> None: ...

    def end_pass(self, outputs: Sequence[torch.Tensor] | None) -> None: ...


class Runtime:
    """A pass is an outermost forward, from the first unit that it needs to its return."""

    def __init__(self, coordinator: Coordinator, pool: BufferPool) -> None:
        self.coordinator, self.pool = coordinator, pool
        self.step = Step()
        self.residency = ResidencyManager(self.step)
        self.reducer = Reducer(coordinator, self.step, pool)
        self.backward = Backward(self.residency, self.reducer, self.step, coordinator)
        self.units: list[Unit] = []
        self.planner: PassObserver | None = None
        self.listeners: list[Listener] = []
        #: For each forward call under way, outermost first: what to undo when it ends.
        self.stack: list[list[Callable[[], None]]] = []
        #: The calls of units among those.
        self.running: list[Call] = []
        #: The submodules of each unit that ran outside its call since the last optimizer step.
        self.called_directly: set[tuple[Unit, object]] = set()
        #: Why a call must raise, once it has cleaned up.
        self.refusal: str | None = None
        # Ranks inside `join()` record different orders, which must not steer prefetch outside it.
        self._orders: dict[Lockstep, ForwardOrder] = defaultdict(ForwardOrder)
        self._clock = count()
        self._last_call: Call | None = None
        self._last_unit: Unit | None = None
        self._backwards_seen = 0
        #: For each unit of several modules of which only some have run: when the first did, and which have.
        self._begun: dict[Unit, tuple[float, set[object]]] = {}
        self._held_for_members: set[Unit] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        pool = memo.setdefault(id(self.pool), BufferPool(self.pool.accelerator))
        twin = memo[id(self)] = Runtime(self.coordinator, pool)
        twin.planner, twin.listeners = copy.deepcopy((self.planner, self.listeners), memo)
        return twin

    def register(self, unit: Unit) -> None:
        if unit not in self.units:
            self.units.append(unit)
        unit.weights.pool = self.pool
        unit.coordinator.models[self] = None
        self.residency.register(unit)
        self.reducer.register(unit)

    def forget_paths(self) -> None:
        """The ranks have taken different paths, so what is gathered is a mixture, and their orders differ."""
        self._orders.clear()
        self.residency.start_afresh()

    @property
    def place(self) -> str | None:
        """Where the model is in its step, for a report. The watchdog reads this from another thread."""
        stepping = "the optimizer step" if self.step.is_in(State.STEPPING) else None
        return next((call.place for call in self.running[-1:]), self.backward.place or stepping)

    def catch_up(self) -> None:
        """Notice what happened while we had no control: a failed backward, or `zero_grad()`."""
        if not in_backward():
            self.backward.recover()
            self.reducer.notice_zero_grad()

    def set_sync(self, sync: bool) -> None:
        self.catch_up()
        self.step.sync = sync

    def require_final_gradients(self, action: str) -> None:
        self.catch_up()
        pending = next(iter(self.step.placeholders.params), None)
        if pending is not None:
            raise HSDPError(
                f"{action} was called while the gradient of '{pending.name}' is pending from no_sync(). "
                "Run the last backward outside no_sync(), or discard the gradients with zero_grad()."
            )

    def new_call(self, unit: Unit, borrowed: bool) -> Call:
        return Call(unit, next(self._clock), borrowed)

    def begin_forward(self, unit: Unit, entry: object, borrowed: bool = False) -> Call:
        """Unshard `unit`, which is entered at the module that `entry` stands for."""
        call, residency, mode = self.new_call(unit, borrowed), self.residency, self.coordinator.mode
        if call.phase is REPLAY:  # it leaves the recorded order and backward's predictions alone
            self.backward.enter()
            if not (unit.weights.buffers and self.backward.is_open(unit)):
                residency.unshard(unit, REPLAY)
            return call
        if not (self.stack and self.step.is_in(State.FORWARD)):  # a pass whose first gather raised has no end
            self._begin_pass(unit, entry)
        elif self.planner is not None and not borrowed:
            self.planner.before_unit()
        # A look at weights that are unsharded anyway may happen on some ranks only, so it is not recorded.
        is_recorded = not borrowed or unit.weights.residency is not Residency.UNSHARDED
        if is_recorded:
            if self._last_unit is not None:
                mode.note_order(self._last_unit.id, unit.id)
            self._last_unit = unit
            residency.ahead = self._orders[mode].advance(unit, unit.policy.prefetch)
        residency.unshard(unit, FORWARD, prefetch=is_recorded)
        if not borrowed:
            self._share_reduction(call, entry)
            self.backward.awaited[unit] += torch.is_grad_enabled() or in_custom_function()
        return call

    def begin_method(self) -> None:
        """Start a method that may not compute at all. Nothing is gathered until it reads a weight."""
        if not self.stack:
            self.step.leave(State.FORWARD)
        self.stack.append([])

    def _begin_pass(self, unit: Unit, entry: object) -> None:
        self.catch_up()
        mode = self.coordinator.mode
        self.step.leave(State.STEPPING)  # a step that raised never said that it had ended
        self.step.enter(State.FORWARD)
        doing = mode.begin_forward(unit)
        mode.peers.drop_wholes()
        if self.planner is not None:
            self.planner.begin_pass(unit)
        self._orders[mode].restart(entry)
        self._last_unit = None
        # A chunked loss calls the head after the model has returned. Such a call goes on with the last pass.
        goes_on = unit.weights.residency is Residency.UNSHARDED and not (
            unit.is_root or unit.structure.holds_units
        )
        goes_on = goes_on and self._backwards_seen == self.backward.serial and unit in self._tail()
        if not goes_on:
            self._last_call, self._begun, self._backwards_seen = None, {}, self.backward.serial
        self.residency.revalidate(mode, doing)
        for other in self.reducer.viewed:
            self.refresh_views(other)

    def refresh_views(self, unit: Unit) -> None:
        """A view that the program has kept may be read before its unit runs, and must show new weights."""
        if unit in self.reducer.viewed:
            self.residency.unshard(unit, FORWARD)

    def _tail(self) -> list[Unit]:
        """The units that backward starts with."""
        return [] if self._last_call is None else [self._last_call.unit, *self._last_call.next_in_backward(1)]

    def _share_reduction(self, call: Call, entry: object) -> None:
        """Calls of one unit in a row share a gather and a reduction. So do those of a unit's members."""
        unit, last = call.unit, self._last_call
        if last is not None and last.unit is unit:
            call.until = last.until
        if unit.structure.members > 1:
            first, called = self._begun.setdefault(unit, (call.until, set()))
            call.until = min(call.until, first)
            called.add(entry)
            if len(called) >= unit.structure.members:
                del self._begun[unit]
                self._stop_holding({unit})
            elif unit not in self._held_for_members:
                self._held_for_members.add(unit)
                self.residency.hold(unit)

    def _stop_holding(self, units: set[Unit]) -> None:
        for unit in units & self._held_for_members:
            self._held_for_members.remove(unit)
            self.residency.let_go(unit)

    def end_forward(self, call: Call, has_backward: bool) -> None:
        call.end = next(self._clock)
        if has_backward and call.phase is not REPLAY:
            call.previous, self._last_call = self._last_call, call

    def end_pass(self, outermost: Unit, outputs: Sequence[torch.Tensor] | None) -> None:
        """`outputs` is None if the pass has raised."""
        step, residency, failed = self.step, self.residency, outputs is None
        if not step.is_in(State.FORWARD):
            return
        step.leave(State.FORWARD)
        self._stop_holding(self._held_for_members)
        residency.finish_prefetches()
        if failed and not step.is_in(State.BACKWARD):
            residency.reshard_idle()  # the ranks may have come unequally far
        if self._last_call is not None:
            self.backward.last_call = self._last_call
            # Resharding the tail would only have it gathered again. A model of one unit may be one of many.
            residency.evict(
                *([] if outermost.is_root and not outermost.structure.holds_units else self._tail())
            )
        elif not step.sync or step.state is State.ACCUMULATING:  # the next micro-batch can use the weights
            residency.evict()
        else:
            residency.reshard_idle(residency.outlasting)
        if self.planner is not None:
            self.planner.end_pass(outputs)
        self.pool.release_idle()
        self.pool.accelerator.finish_host_copies()
        if self.coordinator.mode.end_forward() and not failed:
            self.coordinator.compare_logs("ending a forward", "its output would be wrong")
