"""The hooks around one unit's forward and backward."""

import copy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary, ref

import torch

from ..compat import autograd
from ..compat.autograd import internal
from ..compat.tensors import base_of
from ..errors import HSDPError
from ..host.channel import HostChannel
from ..params.encoding import PLAIN
from ..params.gradients import Late
from ..params.param import ShardedParam
from ..params.spec import local_part
from .backward import Backward, Call, PostBackwardFunction
from .direct import route_direct_gradient
from .residency import FORWARD, IDLE, REPLAY
from .runtime import Runtime
from .saved_weights import CastWatcher, SavedWeightHooks
from .step import State
from .unit import Unit

#: Puts a unit's weights on its modules, and returns what takes them off again.
Show = Callable[[list[torch.Tensor]], Callable[[], None]]

#: The attribute of an out-of-memory error that says in which call it was raised.
PLACE = "hsdp_place"
_OUTPUT_OF = "hsdp_runtime.output_of"


class Registry:
    """The schedulers on one set of ranks, by unit id."""

    def __init__(self, channel: HostChannel) -> None:
        self.schedulers: WeakValueDictionary[int, HSDPScheduler] = WeakValueDictionary()


def scheduler_of(param: ShardedParam) -> "HSDPScheduler | None":
    scheduler = param.scheduler()
    return scheduler if isinstance(scheduler, HSDPScheduler) else None


class HSDPScheduler:
    """Drives one unit: unshards it before it computes, and has backward unshard, reduce and reshard it."""

    def __init__(self, unit: Unit, runtime: Runtime) -> None:
        self.unit, self.runtime = unit, runtime
        #: What hides the weights that an enclosing call has borrowed.
        self._hide_borrowed: Callable[[], None] | None = None
        runtime.register(unit)
        unit.coordinator.channel.shared(Registry).schedulers[unit.id] = self
        for param in unit.params:
            param.scheduler = ref(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPScheduler":
        runtime = copy.deepcopy(self.runtime, memo)
        return HSDPScheduler(copy.deepcopy(self.unit, memo), runtime)

    def __reduce__(self) -> Any:
        raise HSDPError(f"'{self.name}' is sharded and cannot be pickled. Use save() or full_state_dict().")

    @property
    def name(self) -> str:
        return self.unit.name

    @property
    def is_stepping(self) -> bool:
        return self.runtime.step.is_in(State.STEPPING)

    def arrived_gradients(self) -> dict[ShardedParam, torch.Tensor]:
        return self.unit.gradients.arrived

    def require_no_lost_write(self) -> None:
        self.unit.weights.edits.require_none_lost()

    def move_to(self, runtime: Runtime, name: str) -> None:
        """Become a part of the model that a later `hsdp()` call shards."""
        self.runtime.residency.reshard_idle()
        self.runtime, self.unit.is_root = runtime, False
        self.unit.traffic.rename(name)
        runtime.register(self.unit)

    def pre_forward(self, entry: object, is_member: bool, show: Show, may_hook: bool) -> Call | None:
        """Prepare for a call of one of the unit's own modules, or of a submodule or a bare `forward`.

        Unless the result is None, `post_forward` must follow, even if the call fails. Only with
        `may_hook` does it set saved-tensor hooks.
        """
        runtime, unit = self.runtime, self.unit
        if not is_member:
            # A checkpoint inside the unit replays submodules that first ran within the unit's call.
            if autograd.in_backward() and (unit, entry) not in runtime.called_directly:
                self.borrow(show)
                return None
            runtime.called_directly.add((unit, entry))
        try:
            call = runtime.begin_forward(unit, entry)
        except torch.OutOfMemoryError:
            _note_place(runtime.new_call(unit, False))
            raise
        # After `layer(x.to(layer.weight.dtype))` in a loop, not all layers may stay unsharded.
        self.end_borrowing()
        undo: list[Callable[[], None]] = []
        runtime.stack.append(undo)
        runtime.running.append(call)
        try:
            # `torch.func` allows no saved-tensor hooks, so under its transforms the graph keeps the weights.
            builds_graph = may_hook and torch.is_grad_enabled() and not autograd.in_transform()
            outer = autograd.enclosing_saved_tensor_hooks()
            # Inside a non-reentrant checkpoint autograd saves nothing, so the first unit needs no hooks.
            is_first = builds_graph and outer is not None and autograd.claim_checkpoint(outer)
            undo.append(self._show(call, show, is_first and autograd.is_recomputation(outer)))
            may_go = unit.policy.reshards_after_forward or (
                runtime.planner and unit.name in runtime.planner.kept
            )
            if builds_graph and may_go and unit.params and not is_first:
                self._keep_weights_out_of_the_graph(SavedWeightHooks(runtime, call, outer), undo)
        except BaseException:
            self.post_forward(call, None)
            raise
        return call

    def _keep_weights_out_of_the_graph(self, hooks: SavedWeightHooks, undo: list[Callable[[], None]]) -> None:
        autograd.lift_hooks_for_transforms(SavedWeightHooks)
        autograd.push_saved_tensor_hooks(hooks.pack, hooks.unpack)
        undo.append(autograd.pop_saved_tensor_hooks)
        if torch.is_autocast_enabled(self.unit.weights.pool.accelerator.device.type) and any(
            group.format.compute_dtype is torch.float32
            and len(param.shape) > 1
            and not param.param.requires_grad
            for group in self.unit.groups
            for param in group.params
        ):
            undo.append(partial(CastWatcher(hooks).__enter__().__exit__, None, None, None))

    def post_forward(self, call: Call | None, outputs: Sequence[torch.Tensor] | None) -> None:
        """End what `pre_forward` began, or with no `call` what `Runtime.begin_method` did.

        `outputs` is None if the call has raised.
        """
        runtime = self.runtime
        for undo in reversed(runtime.stack.pop()):
            undo()
        if call is not None:
            runtime.running.pop()
            if outputs is None:
                _note_place(call)
            runtime.end_forward(
                call, self._hook_outputs(call, outputs or ()) or autograd.in_custom_function()
            )
        if not runtime.stack:
            runtime.end_pass(self.unit, outputs)
        refusal, runtime.refusal = runtime.refusal, None
        if refusal and outputs is not None:
            raise HSDPError(refusal)

    def _hook_outputs(self, call: Call, outputs: Sequence[torch.Tensor]) -> bool:
        """Start backward's gather early. The hooks are on nodes, so the outputs stay what they are."""
        if not (outputs and torch.is_grad_enabled()):
            return False
        if autograd.in_transform():
            outputs = list(map(autograd.untransformed, outputs))
        # An in-place edit of a view drops the view's node from the graph, but keeps that of its base.
        sources = (*outputs, *map(base_of, outputs))
        nodes = [tensor.grad_fn for tensor in sources if tensor is not None and tensor.grad_fn is not None]
        for node in nodes:
            metadata: Any = node.metadata
            if _OUTPUT_OF not in metadata:
                metadata[_OUTPUT_OF] = []
                node.register_prehook(partial(_pre_backward, metadata[_OUTPUT_OF]))
            metadata[_OUTPUT_OF].append((self.runtime.backward, call))
        if not nodes and call.phase is FORWARD and any(shard.requires_grad for shard in self.unit.shards):
            call.phase = IDLE
        return bool(nodes) or call.phase is IDLE

    def is_computing(self) -> bool:
        """Whether code that reads one of the unit's parameters now should get the unsharded weight."""
        runtime = self.runtime
        if runtime.stack or not autograd.in_backward():
            return bool(runtime.stack)
        # A backward hook that looks at some parameter must not set off a collective, but a replay must.
        replays = torch.is_grad_enabled() or autograd.in_custom_function() or runtime.backward.has_borrowed
        return replays or runtime.backward.is_open(self.unit)

    @torch.compiler.disable
    def borrow(self, show: Show) -> None:
        """Show the weights until the enclosing call ends, or in a replay until backward has moved on."""
        runtime = self.runtime
        call = runtime.begin_forward(self.unit, self.unit.id, borrowed=True)
        hide = self._show(call, show, False)
        if runtime.stack:
            self._hide_borrowed = hide
            runtime.stack[-1].append(self.end_borrowing)
        else:
            runtime.backward.open(call, hide)

    def end_borrowing(self) -> None:
        hide, self._hide_borrowed = self._hide_borrowed, None
        if hide is not None:
            hide()

    @torch.compiler.disable
    def unshard(self, show: Show) -> None:
        """Show the weights until the unit's next call, the end of a backward, or `reshard`."""
        runtime, unit = self.runtime, self.unit
        if runtime.residency.is_held(unit) or not unit.params:
            return
        if runtime.stack or autograd.in_backward():
            return self.borrow(show)
        runtime.catch_up()
        mode = runtime.coordinator.mode
        runtime.residency.revalidate(mode, mode.begin_forward(unit))
        runtime.residency.unshard(unit, FORWARD)
        mode.end_forward()
        self._hide_borrowed = self._show(runtime.new_call(unit, True), show, False)
        runtime.backward.at_end[unit] = self.end_borrowing

    def reshard(self) -> None:
        """Free the weights, unless a call is using them."""
        self.end_borrowing()
        if not self.runtime.residency.is_held(self.unit):
            self.runtime.residency.reshard(self.unit)

    @internal()
    def unfreeze(self, param: ShardedParam, weight: torch.Tensor) -> None:
        """Give a weight its history, when its parameter is unfrozen while it is shown."""
        state = self.runtime.backward, self.runtime.new_call(self.unit, True), [param], (weight,)
        with torch.enable_grad():
            PostBackwardFunction.apply(state, param.param)

    def unsharded_buffer(self, param: ShardedParam) -> torch.Tensor:
        """The buffer that holds the parameter's weight, for a view that is used after the unit's forward."""
        unit = self.unit
        if not unit.weights.buffers:
            self.runtime.residency.unshard(unit, REPLAY)
        return unit.weights.buffers[unit.groups.index(unit.group_of(param))]

    def expect_direct_gradient(self, param: ShardedParam) -> None:
        route_direct_gradient(param, partial(_receive_directly, ref(param)))

    def before_rebind(self, param: ShardedParam, converts: bool) -> None:
        """The parameter's shard is about to move to other memory, and with `converts` to another format."""
        if converts:
            self.runtime.require_final_gradients(f"A conversion of '{param.name}'")
            if self.runtime.residency.is_held(self.unit):
                raise HSDPError(
                    f"'{param.name}' cannot be converted while it is unsharded. Do it between calls."
                )
            self.runtime.reducer.start_afresh()
            self.runtime.residency.reshard(self.unit)
            self.unit.weights.edits.outdate([param])

    def after_rebind(self, param: ShardedParam, converts: bool) -> None:
        if converts:
            self.unit.regroup()
            self.runtime.register(self.unit)
        else:
            self.unit.group_of(param).shard.flat = None

    def plan_reductions_anew(self) -> None:
        self.unit.gradients.forget_plan()

    @internal()
    def _show(self, call: Call, show: Show, throwaway: bool) -> Callable[[], None]:
        unit, residency, edits = self.unit, self.runtime.residency, self.unit.weights.edits
        edits.require_none_lost()
        weights = self.runtime.backward.connect(call, unit.weights.views(unit.weights.buffers), throwaway)
        if unit.weights.full_precision:
            unit.weights.edited_wholes.update(edits.take())
        hide = show(weights)
        residency.hold(unit)
        edits.shows += 1

        def hide_and_keep_edits() -> None:
            hide()
            residency.let_go(unit)
            edits.shows -= 1
            if (edited := edits.take()) or edits.exposed:
                self._keep_edits(weights, edited)

        return hide_and_keep_edits

    @internal()
    def _keep_edits(self, weights: list[torch.Tensor], edited: list[ShardedParam]) -> None:
        """A module that edits its weights as it runs, say by clamping them, edits the shards too."""
        edits = self.unit.weights.edits
        exposed, edits.exposed = edits.exposed, set()
        for param, weight in zip(self.unit.params, weights, strict=True):
            if param in edited and weight.itemsize < param.dtype.itemsize and param.encoding is PLAIN:
                self.runtime.refusal = (
                    f"A forward wrote '{param.name}', which it sees rounded to {weight.dtype}, so the update "
                    f"would lose the precision of its {param.dtype} shard. Update it outside forward, or "
                    "have it computed in fp32: before hsdp(), list its name in the model's "
                    "_keep_in_fp32_modules_strict."
                )
            elif self.unit.weights.full_precision:  # leaving `unsharded()` writes the shards
                self.unit.weights.edited_wholes.update(edited)
            elif param in exposed or param in edited:
                self.unit.group_of(param).write_back(param, local_part(weight))


def _receive_directly(link: ref[ShardedParam], grad: torch.Tensor) -> None:
    """Keep the gradient of a loss term that was computed on the parameter itself."""
    if (param := link()) is not None and (scheduler := scheduler_of(param)) is not None:
        param.grad_had_history |= grad.requires_grad
        earlier = scheduler.unit.gradients.hooked.pop((autograd.backward_id(), param), None)
        scheduler.runtime.backward.receive_late(scheduler.unit, Late(param, grad.detach(), earlier))


def _note_place(call: Call) -> None:
    """If an out-of-memory error is passing through, `call` is where it arose, unless an inner one was."""
    if isinstance(error := sys.exc_info()[1], torch.OutOfMemoryError):
        vars(error).setdefault(PLACE, call.place)


def _pre_backward(calls: list[tuple[Backward, Call]], grads: Any) -> None:
    for backward, call in reversed(calls):
        backward.reach_output(call)
