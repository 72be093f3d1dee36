"""The state of one model's step, shared by the schedulers of its units."""

from collections.abc import Callable
from itertools import count
from typing import Any

from ..compat.autograd import backward_id, in_backward
from ..errors import HSDPError
from ..sharding.unit import Unit
from .backward import Backward
from .order import Call, ForwardOrder
from .reducer import Reducer
from .residency import Residency
from .turns import Turns


class Runtime:
    def __init__(self, turns: Turns) -> None:
        self.turns = turns
        self.residency = Residency(turns)
        self.reducer = Reducer(turns)
        self.backward = Backward(self.residency, self.reducer, turns)
        #: For each forward call under way, outermost first: what to undo when it ends.
        self.stack: list[list[Callable[[], None]]] = []
        #: The submodules of each unit that ran outside its call since the last optimizer step.
        self.called_directly: set[tuple[Unit, object]] = set()
        self.forget_order()
        self._clock = count()
        self._in_pass = False
        self._last_call: Call | None = None
        self._last_entered: Unit | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runtime":
        return Runtime(self.turns)

    def forget_order(self) -> None:
        # Ranks that diverge record different orders, which must not steer prefetch outside `join()`.
        self._orders = {joined: ForwardOrder() for joined in (False, True)}

    @property
    def is_accumulating(self) -> bool:
        """While this holds no optimizer can step, so gathered weights stay valid from call to call."""
        return not self.reducer.sync or bool(self.reducer.placeholders.params)

    def catch_up(self) -> None:
        """Notice what happened while we had no control: a failed backward, or `zero_grad()`."""
        if not in_backward():
            self.backward.recover()
            if self.reducer.notice_zero_grad():
                self.residency.distrust()

    def set_sync(self, sync: bool) -> None:
        self.catch_up()
        if not self.is_accumulating:
            self.residency.distrust()
        self.reducer.sync = sync

    def require_final_gradients(self, action: str) -> None:
        self.catch_up()
        pending = next(iter(self.reducer.placeholders.params), None)
        if pending is not None:
            raise HSDPError(
                f"{action} was called while the gradient of '{pending.name}' is pending from no_sync(). "
                "Run the last backward outside no_sync(), or discard the gradients with zero_grad()."
            )

    def new_call(self, unit: Unit, borrowed: bool) -> Call:
        return Call(unit, next(self._clock), backward_id(), borrowed)

    def forget_failed_pass(self) -> None:
        """A pass whose first gather raised never came to `end_pass`."""
        self._in_pass &= bool(self.stack)

    def begin_pass(self, entrance: object) -> None:
        """A pass is an outermost forward. It trusts no earlier gather, and records its own order."""
        if not self._in_pass:
            self.catch_up()
            if not self.is_accumulating:
                self.residency.distrust()
            self._orders[self.turns.active].restart(entrance)
            self._in_pass, self._last_call, self._last_entered = True, None, None

    def begin_forward(self, unit: Unit, entrance: object) -> Call:
        """Gather `unit`. A replay leaves the recorded order and backward's predictions alone."""
        call, residency = self.new_call(unit, False), self.residency
        if call.is_replay:
            self.backward.enter()
            if not (unit.buffers and self.backward.is_open(unit)):
                residency.need(unit, False)
            return call
        self.forget_failed_pass()
        self.begin_pass(entrance)
        if self.turns.active and self._last_entered is not None:
            self.turns.observe(self._last_entered, unit)
        self._last_entered = unit
        residency.ahead = self._orders[self.turns.active].advance(unit, unit.options.prefetch)
        residency.need(unit, True)
        residency.prefetch(True)
        return call

    def end_forward(self, call: Call, has_backward: bool) -> None:
        call.end = next(self._clock)
        if has_backward and not call.is_replay:
            call.previous, self._last_call = self._last_call, call

    def end_pass(self, outermost: Unit, is_parent: bool) -> None:
        if not self._in_pass:
            return
        self._in_pass, residency, last = False, self.residency, self._last_call
        residency.finish_prefetches()
        if last is not None:
            self.backward.last_call = last
            # Backward starts with these two, so freeing them would only have them gathered again.
            residency.evict(*([last.unit, *last.next_in_backward(1)] if is_parent else []))
        elif self.is_accumulating:
            residency.evict()
        else:
            residency.release_idle()
        if outermost.options.cpu_offload:  # the host may write the shards next
            outermost.topology.accelerator.record().synchronize()
