"""A model's way through backward: the calls that it has to visit, and the node that ends each of them."""

from collections import defaultdict
from collections.abc import Callable
from math import inf
from typing import Any
from weakref import ref

import torch

from ..compat import autograd
from ..compat.autograd import backward_id, backward_serves_all_leaves
from ..compat.interpreter import warmed
from ..compat.subclasses import plain_functions
from ..errors import HSDPError
from ..params.gradients import Late
from ..params.param import ShardedParam
from .arguments import reuse_arguments
from .coordinator import Coordinator
from .direct import finish_late_gradients
from .hooks import run_hooks_of_call, shield_hooks
from .reducer import Reducer
from .residency import BACKWARD, FORWARD, IDLE, REPLAY, ResidencyManager
from .step import State, Step
from .unit import Unit

_require_grad = torch.Tensor.requires_grad_


class Call:
    """One use of a unit's weights. Several can be alive at once, so state lives here and not on the unit.

    `start` and `end` are ticks of the runtime's clock. Autograd runs nodes latest first, so once backward
    is at some tick, every call that started later is done.
    """

    __slots__ = ("borrowed", "end", "opened_in", "phase", "previous", "replayed_in", "start", "unit", "until")

    def __init__(self, unit: Unit, start: float, borrowed: bool) -> None:
        self.unit, self.start, self.end = unit, start, inf
        #: The call stays open until backward is back at this tick. Calls that share a reduction share it.
        self.until = start
        #: The id of the backward that replays this call.
        self.replayed_in = backward_id()
        self.phase = FORWARD if self.replayed_in == -1 else REPLAY
        #: The weights were read from outside the unit's own call.
        self.borrowed = borrowed
        #: The call that ended before this one, among those that backward will visit.
        self.previous: Call | None = None
        #: The serial number of the last backward that opened it.
        self.opened_in = -1

    @property
    def place(self) -> str:
        return f"{'replay' if self.phase is REPLAY else 'forward'} of '{self.unit.name}'"

    def next_in_backward(self, count: int) -> list[Unit]:
        """The next other units whose weights backward needs."""
        units: list[Unit] = []
        call = self.previous
        while call is not None and len(units) < count:
            unit = call.unit
            if unit.params and unit.structure.backward_reads_weights and unit not in units[-1:]:
                units.append(unit)
            call = call.previous
        return units

    def find(self, unit: Unit) -> "Call | None":
        """The latest call of `unit` up to this one."""
        call: Call | None = self
        while call is not None and call.unit is not unit:
            call = call.previous
        return call


class Backward:
    """A call opens at the first sign that backward has reached it, and closes at its `PostBackwardFunction`.

    That node never runs if the unit is frozen or this rank used none of its weights. The call then closes
    when an earlier one opens, which keeps the order of collectives the same on every rank.
    """

    def __init__(
        self, residency: ResidencyManager, reducer: Reducer, step: Step, coordinator: Coordinator
    ) -> None:
        self._step = step
        self._residency, self.reducer, self._coordinator = residency, reducer, coordinator
        #: The last call of the latest forward, from which a replay finds the call that it repeats.
        self.last_call: Call | None = None
        #: How many calls of each unit have had a forward but no backward in this step.
        self.awaited: defaultdict[Unit, int] = defaultdict(int)
        #: Counts the outermost backwards.
        self.serial = 0
        self._cursor: Call | None = None
        #: The call that this backward has moved on to last.
        self._reached: Call | None = None
        #: Each open call, with the id of the backward that opened it.
        self.open_calls: dict[Call, int] = {}
        self._on_close: dict[Call, Callable[[], None]] = {}
        #: What hides the weights that the program has unsharded by hand, by the end of the next backward.
        self.at_end: dict[Unit, Callable[[], None]] = {}
        self._must_reduce: set[Unit] = set()
        self._with_late: dict[Unit, None] = {}
        #: The units that hold gradients of this backward which no reduction has taken on.
        self._touched: set[Unit] = set()
        self._trains = False
        self._running: set[int] = set()
        # The engine drops its callbacks when a backward fails, which is how a failure shows here.
        self._outermost: ref[Callable[[], None]] | None = None

    def enter(self) -> None:
        """Make sure that the running backward tells us when it ends."""
        if (task := backward_id()) not in self._running:
            self._begin(task)

    def _begin(self, task: int) -> None:
        if self._outermost is not None and self._outermost() is None:
            self.recover()
        outermost = not self._running

        def ended() -> None:
            if outermost:
                self._visit_idle_calls(-1)
                self._running.clear()  # a nested one may have failed
                self._close(list(self.open_calls))
                self._finish_late_gradients()
                self._finish()
            else:
                self._running.discard(task)
                self._close(
                    [call for call, by in self.open_calls.items() if by == task and call.until == call.start]
                )

        if outermost:
            self.serial += 1
            self._step.enter(State.BACKWARD)
            self._coordinator.mode.begin_backward()
            self._outermost, self._cursor, self._reached = ref(ended), self.last_call, None
            # A plain backward ends an accumulation even if it reaches no trainable weight.
            self._trains = backward_serves_all_leaves()
            self.reducer.notice_zero_grad()
        self._running.add(task)
        autograd.after_backward(ended)

    @property
    def place(self) -> str | None:
        """How far a running backward has come, or one that has failed and not been cleaned up yet."""
        if not self._step.is_in(State.BACKWARD):
            return None
        return "backward" if self._reached is None else f"backward of '{self._reached.unit.name}'"

    def is_open(self, unit: Unit) -> bool:
        for call in self.open_calls:  # noqa: SIM110  a generator takes several times as long
            if call.unit is unit:
                return True
        return False

    @property
    def has_borrowed(self) -> bool:
        """Whether a replay inside some unit has borrowed its weights."""
        return bool(self._on_close)

    def reach_output(self, call: Call) -> None:
        """A unit may return one of its inputs. That tensor's node runs after the call has closed, so open a
        call at most once in each backward.
        """
        if backward_id() != call.replayed_in:  # only a backward nested in the replay runs the replay's nodes
            self.enter()
            if call.opened_in != self.serial:
                self.open(call)

    def open(self, call: Call, on_close: Callable[[], None] | None = None) -> None:
        self.enter()
        if call in self.open_calls:
            return
        unit, residency, is_replay = call.unit, self._residency, call.phase is REPLAY
        moves_on = not call.borrowed and not (is_replay and self.is_open(unit))
        place = (self._original(call) if is_replay else call) if moves_on else None
        if place is not None:
            self._visit_idle_calls(place.end)
            if later := [other for other in self.open_calls if other.until > place.end]:
                self._close([other for other in later if not (other.borrowed and other.unit is unit)])
            self._reached, self._cursor = place, place.previous
            residency.ahead = place.next_in_backward(unit.policy.prefetch)
        call.opened_in, self.open_calls[call] = self.serial, backward_id()
        residency.hold(unit)
        if on_close:
            self._on_close[call] = on_close
        if not call.borrowed:
            if backward_serves_all_leaves():
                self._must_reduce.add(unit)
                self.awaited[unit] -= 1
            residency.unshard(unit, BACKWARD, prefetch=True)

    def _visit_idle_calls(self, after: float) -> None:
        """A call that left no node on this rank may have left some on others, which gather and reduce."""
        call = self._reached and self._reached.previous
        while call is not None and call.end > after:
            if call.phase is IDLE and call.opened_in != self.serial and backward_serves_all_leaves():
                self.open(call)
            call = call.previous

    def _original(self, replay: Call) -> Call | None:
        starts = (start for start in (self._cursor, self.last_call) if start is not None)
        original = next(filter(None, (start.find(replay.unit) for start in starts)), None)
        if original is not None:
            replay.start, replay.end = original.start + 0.5, original.end
            replay.until = replay.start if original.until == original.start else original.until
        return original

    def close(self, call: Call) -> None:
        self._visit_idle_calls(call.start)
        self._close([other for other in self.open_calls if other.until >= call.start])

    def _close(self, calls: list[Call]) -> None:
        for call in sorted(calls, key=lambda call: -call.start) if len(calls) > 1 else calls:
            unit, residency = call.unit, self._residency
            self._forget(call)
            self._coordinator.mode.peers.drop_wholes()
            if not self.is_open(unit):
                may_go = self._step.sync or not unit.policy.outlasts_backward
                if may_go and unit in self._must_reduce and self.awaited[unit] <= 0:
                    residency.allow_eviction(unit)
                residency.evict()
                if unit.gradients.arrived or unit in self._must_reduce:
                    self._must_reduce.discard(unit)
                    self._trains = True
                    self.reducer.reduce(unit)

    def _forget(self, call: Call) -> None:
        del self.open_calls[call]
        self._residency.let_go(call.unit)
        if call in self._on_close:
            self._on_close.pop(call)()

    def receive(self, unit: Unit, grads: dict[ShardedParam, torch.Tensor], are_last: bool) -> None:
        self._touched.add(unit)
        unit.gradients.receive(grads, are_last)

    def receive_late(self, unit: Unit, gradient: Late) -> None:
        self.enter()
        self._touched.add(unit)
        self._with_late[unit] = None
        unit.gradients.late.append(gradient)

    def _finish_late_gradients(self) -> None:
        units, self._with_late = list(self._with_late), {}
        if units and finish_late_gradients(units, self.reducer, self._coordinator.mode):
            self._trains = True

    def _finish(self) -> None:
        self._outermost, residency, reducer = None, self._residency, self.reducer
        self._step.leave(State.BACKWARD)
        while self._touched:
            self._touched.pop().gradients.hooked.clear()
        while self.at_end:
            self.at_end.popitem()[1]()
        residency.finish_prefetches()
        ends_step = self._trains and self._step.sync
        if ends_step:
            self.awaited.clear()
            residency.reshard_idle()
        else:
            residency.evict()
        if ends_step and self._coordinator.mode.finishes_gradients:
            reducer.synchronise()
        else:
            reducer.pause()

    def finish_pending(self) -> None:
        """End an accumulation without another backward."""
        self.awaited.clear()
        self._residency.reshard_idle()
        if self.reducer.pending:
            self.reducer.synchronise()

    def recover(self) -> None:
        """Clean up if the last backward failed. Call only when none of ours is running."""
        if self._outermost is None:
            return
        for call in list(self.open_calls):
            self._forget(call)
        for unit in self._touched:
            unit.gradients.discard(())
        self._step.leave(State.BACKWARD)
        self._touched.clear()
        self._with_late.clear()
        self._running.clear()
        self._must_reduce.clear()
        self.awaited.clear()
        self._outermost = None
        self._residency.reshard_idle()
        self.reducer.recover()

    def connect(self, call: Call, weights: list[torch.Tensor], throwaway: bool = False) -> list[torch.Tensor]:
        """Give the weights of trainable parameters their history, even under `no_grad`, as parameters have.

        In a `throwaway` graph, which no backward will run, it is enough that they require a gradient.
        """
        if not torch.is_grad_enabled() and not torch.is_inference_mode_enabled():
            with torch.enable_grad():
                return self.connect(call, weights)
        unit = call.unit
        every_param, params, shards, trainable = warmed(unit.params), [], [], []
        with plain_functions():
            for index, shard in enumerate(warmed(unit.shards)):
                if not shard.requires_grad:
                    continue
                if throwaway:
                    _require_grad(weights[index])
                else:
                    params.append(every_param[index])
                    shards.append(shard)
                    trainable.append(weights[index])
        if trainable:
            add_history((self, call, params, tuple(trainable)), *shards)  # it returns the same objects
            if call.phase is REPLAY and (call.borrowed or not autograd.enclosing_saved_tensor_hooks()):
                reuse_arguments(unit, weights)
        if unit.is_parallel:
            return [param.as_parallel(weight) for param, weight in zip(unit.params, weights, strict=True)]
        return weights


class PostBackwardFunction(torch.autograd.Function):
    """Takes the trainable shards and returns their unsharded values.

    It is made just before the unit computes, so autograd runs it just after the unit's backward, with all
    weight gradients at once, whichever way tensors entered or left the unit. It then reshards the unit and
    starts the reduction. The unit's inputs and outputs need no wrapping.
    """

    @staticmethod
    def forward(
        ctx: Any,
        state: tuple[Backward, Call, list[ShardedParam], tuple[torch.Tensor, ...]],
        *shards: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.progress, ctx.call, ctx.params, weights = state
        ctx.weights = list(map(ref, weights))
        ctx.ran_in, ctx.lost = (), None  # the ids of backwards, and a note from `reuse_arguments`
        ctx.call.unit.add_node(ctx)
        ctx.set_materialize_grads(False)
        return weights

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[None, ...]:
        call, progress = ctx.call, ctx.progress
        shards = call.unit.shards
        arrived = {param: grad for at, param in enumerate(ctx.params) if (grad := grads[at]) is not None}
        if not backward_serves_all_leaves():
            for param, (node, _) in zip(ctx.params, ctx.next_functions, strict=True):
                if not _is_wanted(param, node):
                    arrived.pop(param, None)
        ctx.ran_in += (backward_id(),)
        if ctx.lost:
            ctx.lost.require_gradients(grads)
        progress.open(call)
        if autograd.any_has_hooks(shards):
            for shard in shards:
                shield_hooks(shard)
            arrived = run_hooks_of_call(ctx, arrived, call.unit)
        # A nested backward, as for each tile of an MLP, only adds to a call that an outer one has opened.
        closes = progress.open_calls.get(call) == backward_id()
        progress.receive(call.unit, arrived, closes and call.until == call.start and not call.borrowed)
        if closes:
            progress.close(call)
        return (None,) * (1 + len(grads))


add_history = autograd.quick_apply(PostBackwardFunction)


def _is_wanted(param: ShardedParam, node: torch.autograd.graph.Node) -> bool:
    wanted = autograd.will_accumulate(node)
    if wanted is None:
        raise HSDPError(
            f"torch.autograd.grad cannot return the gradient of the sharded parameter '{param.name}', which "
            "exists only as an average over ranks. Use loss.backward(inputs=...) and read .grad."
        )
    return wanted
