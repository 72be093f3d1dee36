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
        self.forget_order()
        self._clock = count()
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

    def begin_forward(self, unit: Unit, entrance: object) -> Call:
        """Gather `unit`. A replay leaves the recorded order and backward's predictions alone."""
        call, residency = self.new_call(unit, False), self.residency
        if call.is_replay:
            self.backward.enter()
            residency.need(unit, False)
            return call
        order = self._orders[self.turns.active]
        if not self.stack:
            self.catch_up()
            if not self.is_accumulating:
                residency.distrust()
            order.restart(entrance)
            self._last_call = self._last_entered = None
        if self.turns.active and self._last_entered is not None:
            self.turns.observe(self._last_entered, unit)
        self._last_entered = unit
        residency.ahead = order.advance(unit, unit.options.prefetch)
        residency.need(unit, True)
        residency.prefetch(True)
        return call

    def end_forward(self, call: Call, has_backward: bool, is_parent: bool) -> None:
        call.end = next(self._clock)
        if call.is_replay:
            return
        if has_backward:
            call.previous, self._last_call = self._last_call, call
        if self.stack:
            return
        residency = self.residency
        residency.finish_prefetches()
        if self._last_call is not None:
            self.backward.last_call = self._last_call
            # Backward starts with these two, so freeing them would only have them gathered again.
            first = [call.unit, *call.next_in_backward(1)] if is_parent else []
            residency.evict(*first)
        elif self.is_accumulating:
            residency.evict()
        else:
            residency.release_idle()
        if call.unit.options.cpu_offload:  # the host may write the shards next
            call.unit.topology.accelerator.record().synchronize()
