"""The hooks around one unit's forward and backward."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import ref

import torch
from torch.autograd.graph import increment_version

from ..compat import autograd
from ..compat.autograd import internal
from ..compat.tensors import base_of, version_of
from ..errors import HSDPError
from ..params.param import ShardedParam, local_part
from .backward import Backward, Call, PostBackwardFunction
from .direct import route_direct_gradient
from .residency import Phase, Residency, Unit
from .runtime import Runtime
from .saved_weights import CastWatcher, SavedWeightHooks

#: Puts a unit's weights on its modules, and returns what takes them off again.
Show = Callable[[list[torch.Tensor]], Callable[[], None]]

#: The attribute of an out-of-memory error that says in which call it was raised.
PLACE = "hsdp_place"
_OUTPUT_OF = "hsdp_runtime.output_of"
_is_exposed = attrgetter("exposed")


class HSDPScheduler:
    """Drives one unit: unshards it before it computes, and has backward unshard, reduce and reshard it."""

    #: What shows the weights on the modules. It owns the scheduler, and sets this.
    binding: ref[Any]

    def __init__(self, unit: Unit, runtime: Runtime) -> None:
        self.unit, self.runtime = unit, runtime
        #: What hides the weights that an enclosing call has borrowed.
        self._loan: Callable[[], None] | None = None
        runtime.register(unit)
        unit.coordinator.schedulers[unit.id] = self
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

    def move_to(self, runtime: Runtime, name: str) -> None:
        """Become a part of the model that a later `hsdp()` call shards."""
        self.runtime.residency.reshard_idle()
        self.runtime, self.unit.is_root = runtime, False
        self.unit.traffic.rename(name)
        runtime.register(self.unit)

    def pre_forward(self, entry: object, is_member: bool, show: Show) -> Call | None:
        """Prepare for a call of one of the unit's own modules, or of a submodule or a bare `forward`.

        Unless the result is None, `post_forward` must follow, even if the call fails.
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
        self._end_loan()
        undo: list[Callable[[], None]] = []
        runtime.stack.append(undo)
        runtime.running.append(call)
        try:
            # `torch.func` allows no saved-tensor hooks, so under its transforms the graph keeps the weights.
            builds_graph = is_member and torch.is_grad_enabled() and autograd.transform() is None
            outer = autograd.enclosing_saved_tensor_hooks()
            # Inside a non-reentrant checkpoint autograd saves nothing, so the first unit needs no hooks.
            is_first = builds_graph and outer is not None and autograd.claim_checkpoint(outer)
            undo.append(self._show(call, show, is_first and autograd.is_recomputation(outer)))
            # A submodule gets none either, as its replay could not tell whether its forward had them.
            if builds_graph and unit.traits.reshards_after_forward and unit.params and not is_first:
                self._keep_weights_out_of_the_graph(SavedWeightHooks(runtime, call, outer), undo)
        except BaseException:
            self.post_forward(call, ())
            raise
        return call

    def _keep_weights_out_of_the_graph(self, hooks: SavedWeightHooks, undo: list[Callable[[], None]]) -> None:
        autograd.push_saved_tensor_hooks(hooks.pack, hooks.unpack)
        undo.append(autograd.pop_saved_tensor_hooks)
        if torch.is_autocast_enabled(self.unit.pool.accelerator.device.type) and any(
            group.format.compute_dtype is torch.float32
            and len(param.shape) > 1
            and not param.param.requires_grad
            for group in self.unit.groups
            for param in group.params
        ):
            undo.append(partial(CastWatcher(hooks).__enter__().__exit__, None, None, None))

    def post_forward(self, call: Call | None, outputs: Sequence[torch.Tensor]) -> None:
        """End what `pre_forward` began, or with no `call` what `Runtime.begin_method` did."""
        runtime = self.runtime
        for undo in reversed(runtime.stack.pop()):
            undo()
        if call is not None:
            runtime.running.pop()
            if not outputs:
                _note_place(call)
            runtime.end_forward(call, self._hook_outputs(call, outputs) or autograd.in_custom_function())
        if not runtime.stack:
            runtime.end_pass(self.unit)

    def _hook_outputs(self, call: Call, outputs: Sequence[torch.Tensor]) -> bool:
        """Start backward's gather early. The hooks are on nodes, so the outputs stay what they are."""
        if not (outputs and torch.is_grad_enabled()):
            return False
        if autograd.transform() is not None:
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
        if (
            not nodes
            and call.phase is Phase.FORWARD
            and any(shard.requires_grad for shard in self.unit.shards)
        ):
            call.phase = Phase.IDLE
        return bool(nodes) or call.phase is Phase.IDLE

    def is_computing(self) -> bool:
        """Whether code that reads one of the unit's parameters now should get the unsharded weight."""
        runtime = self.runtime
        if runtime.stack or not autograd.in_backward():
            return bool(runtime.stack)
        # A backward hook that looks at some parameter must not set off a collective, but a replay must.
        replays = torch.is_grad_enabled() or autograd.in_custom_function() or runtime.backward.is_lending
        return replays or runtime.backward.is_open(self.unit)

    @torch.compiler.disable
    def borrow(self, show: Show) -> None:
        """Show the weights until the enclosing call ends, or in a replay until backward has moved on."""
        runtime = self.runtime
        call = runtime.begin_forward(self.unit, self.unit.id, borrowed=True)
        hide = self._show(call, show, False)
        if runtime.stack:
            self._loan = hide
            runtime.stack[-1].append(self._end_loan)
        else:
            runtime.backward.open(call, hide)

    def _end_loan(self) -> None:
        hide, self._loan = self._loan, None
        if hide is not None:
            hide()

    @internal()
    def unfreeze(self, param: ShardedParam, weight: torch.Tensor) -> None:
        """Give a weight its history, when its parameter is unfrozen while it is shown."""
        state = self.runtime.backward, self.runtime.new_call(self.unit, True), [param], (weight,)
        with torch.enable_grad():
            PostBackwardFunction.apply(state, param.param)

    def unsharded_buffer(self, param: ShardedParam) -> torch.Tensor:
        """The buffer that holds the parameter's weight, for a view that is used after the unit's forward."""
        unit = self.unit
        if not unit.buffers:
            self.runtime.residency.unshard(unit, Phase.REPLAY)
        return next(
            each for group, each in zip(unit.groups, unit.buffers, strict=True) if param in group.params
        )

    def expect_direct_gradient(self, param: ShardedParam) -> None:
        route_direct_gradient(param)

    def before_rebind(self, param: ShardedParam, converts: bool) -> None:
        """The parameter's shard is about to move to other memory, and with `converts` to another format."""
        if converts:
            self.runtime.require_final_gradients(f"A conversion of '{param.name}'")
            if self.runtime.residency.is_held(self.unit):
                raise HSDPError(
                    f"'{param.name}' cannot be converted while it is unsharded. Do it between calls."
                )
            self.runtime.reducer.discard_all()
            self.runtime.residency.reshard(self.unit)
            increment_version(param.counter)

    def after_rebind(self, param: ShardedParam, converts: bool) -> None:
        if converts:
            self.unit.regroup()
            self.runtime.register(self.unit)
        elif (group := next(each for each in self.unit.groups if param in each.params)).shard is not None:
            group.shard = None
            self.unit.find_memory()

    @internal()
    def _show(self, call: Call, show: Show, throwaway: bool) -> Callable[[], None]:
        unit, residency = self.unit, self.runtime.residency
        weights = self.runtime.backward.connect(call, unit.weights(unit.buffers), throwaway)
        versions = list(map(version_of, unit.counters))
        hide = show(weights)
        residency.hold(unit)

        def hide_and_keep_edits() -> None:
            hide()
            residency.let_go(unit)
            if list(map(version_of, unit.counters)) != versions or any(map(_is_exposed, unit.params)):
                self._keep_edits(weights, versions)

        return hide_and_keep_edits

    @internal()
    def _keep_edits(self, weights: list[torch.Tensor], versions: list[int]) -> None:
        """A module that edits its weights as it runs, say by clamping them, edits the shards too."""
        for param, weight, version in zip(self.unit.params, weights, versions, strict=True):
            edited, param.exposed = param.exposed or version_of(param.counter) != version, False
            if edited and self.unit.residency is not Residency.FULL_PRECISION:  # that has its own rule
                param.write_back(local_part(weight))

    @contextmanager
    def in_full_precision(self, show: Show, writeback: bool) -> Iterator[None]:
        """The unit's part of `model.unsharded()`."""
        unit, runtime = self.unit, self.runtime
        runtime.catch_up()
        outer = unit.full_precision
        if not outer:
            runtime.residency.reshard(unit)
            unit.notice_edits()
            unit.full_precision, unit.residency = unit.gather_full_precision(), Residency.FULL_PRECISION
        buffers = unit.full_precision
        hide = show(runtime.backward.connect(runtime.new_call(unit, True), unit.weights(buffers)))
        runtime.residency.hold(unit)
        try:
            yield
            if writeback:
                unit.coordinator.mode.meet()
                for group, buffer in zip(unit.groups, buffers, strict=True):
                    # Replicas must stay equal, even after an edit that drew random numbers.
                    group.topology.broadcast(buffer, f"the edited weights of '{unit.name}'")
                for param, weight in zip(unit.params, unit.weights(buffers, as_stored=True), strict=True):
                    param.local.copy_(weight[param.rows])
                    param.uninitialised = False
        finally:
            hide()
            runtime.residency.let_go(unit)
            unit.reshard()
            if not outer:
                unit.full_precision, unit.residency = [], Residency.SHARDED


def _note_place(call: Call) -> None:
    """If an out-of-memory error is passing through, `call` is where it arose, unless an inner one was."""
    if isinstance(error := sys.exc_info()[1], torch.OutOfMemoryError):
        vars(error).setdefault(PLACE, call.place)


def _pre_backward(calls: list[tuple[Backward, Call]], grads: Any) -> None:
    for backward, call in reversed(calls):
        backward.reach_output(call)
