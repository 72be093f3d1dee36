"""The hooks around one unit's forward and backward."""

import copy
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import WeakMethod

import torch

from ..compat import autograd
from ..compat.dispatch import internal
from ..compat.tensors import base_of, version_of
from ..errors import HSDPError
from ..sharding.param import ShardedParam, own_part
from ..sharding.unit import Unit
from .arguments import InputCast, tensors_in
from .backward import Backward
from .blank_buffers import BlankBuffers
from .order import Call
from .post_backward import connect, reconnect
from .runtime import Runtime
from .saved_tensors import SavedTensorHooks
from .surface import Surface

_OUTPUT_OF = "hsdp_runtime.output_of"
_is_exposed = attrgetter("exposed")


class Frame:
    """A forward call under way, with the arguments to run it on."""

    __slots__ = ("args", "call", "cast", "kwargs")

    def __init__(self, call: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.call, self.args, self.kwargs = call, args, kwargs
        self.cast: InputCast | None = None


class HSDPScheduler:
    """Drives one unit: gathers before it computes, and arranges for backward to gather, reduce and free."""

    def __init__(self, unit: Unit, runtime: Runtime, is_parent: bool) -> None:
        self.unit, self.runtime, self.is_parent = unit, runtime, is_parent
        self.surface = Surface()
        self.blank_buffers = BlankBuffers()
        #: What hides the weights that an enclosing call has borrowed.
        self._loan: Callable[[], None] | None = None
        unit.on_thaw = WeakMethod(self._reconnect)
        runtime.turns.schedulers[unit.id] = self

    def __deepcopy__(self, memo: dict[int, Any]) -> "HSDPScheduler":
        if self.surface.weights is not None:
            raise HSDPError(f"'{self.name}' cannot be copied while it is gathered. Copy it between calls.")
        unit, runtime = copy.deepcopy((self.unit, self.runtime), memo)
        twin = memo[id(self)] = HSDPScheduler(unit, runtime, self.is_parent)
        twin.surface, twin.blank_buffers = copy.deepcopy((self.surface, self.blank_buffers), memo)
        return twin

    def __reduce__(self) -> Any:
        raise HSDPError(f"'{self.name}' is sharded and cannot be pickled. Use save() or full_state_dict().")

    @property
    def name(self) -> str:
        return self.unit.name

    def pre_forward(
        self, entrance: object, whole: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Frame | None:
        """Prepare for a call of the unit's module (`whole`), or of a submodule or its bare `forward`.

        Unless the result is None, `post_forward` must follow, even if the call fails.
        """
        runtime, unit = self.runtime, self.unit
        if not whole:
            if self.surface.is_running:
                return None
            # A checkpoint inside the unit replays submodules that first ran within the unit's call.
            if autograd.in_backward() and (unit, entrance) not in runtime.called_directly:
                self._borrow()
                return None
            runtime.called_directly.add((unit, entrance))
        call = runtime.begin_forward(unit, entrance)
        # After `layer(x.to(layer.weight.dtype))` in a loop, not all layers may stay gathered.
        self._end_loan()
        frame = Frame(call, args, kwargs)
        undo: list[Callable[[], None]] = []
        runtime.stack.append(undo)
        try:
            self.blank_buffers.check()
            builds_graph = whole and torch.is_grad_enabled()
            outer = autograd.enclosing_saved_tensor_hooks()
            # A checkpoint keeps no weights itself, and its replay may as well keep those of one unit.
            is_first = builds_graph and autograd.claim_checkpoint(outer)
            undo.append(self._show(call, is_first and autograd.is_recomputation(outer)))
            if unit.options.param_dtype and unit.options.cast_inputs:
                frame.cast = InputCast(unit.options.param_dtype)
                frame.args, frame.kwargs = frame.cast.apply((args, kwargs))
            # Not for submodules: their replay could not tell whether to keep weights from the checkpoint.
            if builds_graph and unit.frees_early and unit.params and not is_first:
                hooks = SavedTensorHooks(runtime, call, outer)
                autograd.push_saved_tensor_hooks(hooks.pack, hooks.unpack)
                undo.append(autograd.pop_saved_tensor_hooks)
        except BaseException:
            self.post_forward(frame, None)
            raise
        return frame

    def pre_method(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
        """Prepare for code that may not compute at all: nothing is gathered until it reads a weight."""
        self.runtime.forget_failed_pass()
        self.runtime.stack.append([])
        return Frame(None, args, kwargs)

    def post_forward(self, frame: Frame, output: Any) -> None:
        runtime = self.runtime
        for undo in reversed(runtime.stack.pop()):
            undo()
        if frame.call is not None:
            has_backward = self._hook_outputs(frame.call, output) or autograd.in_custom_function()
            runtime.end_forward(frame.call, has_backward)
        if not runtime.stack:
            runtime.end_pass(self.unit, self.is_parent)
        if frame.cast:
            frame.cast.undo()

    def _hook_outputs(self, call: Call, output: Any) -> bool:
        """Start backward's gather early. The hooks are on nodes, so the outputs stay what they are."""
        if not torch.is_grad_enabled():
            return False
        tensors = (output,) if type(output) is torch.Tensor else tuple(tensors_in(output))
        # An in-place edit of a view drops the view's node from the graph, but keeps that of its base.
        sources = (*tensors, *map(base_of, tensors))
        nodes = [tensor.grad_fn for tensor in sources if tensor is not None and tensor.grad_fn is not None]
        for node in nodes:
            metadata: Any = node.metadata
            if _OUTPUT_OF not in metadata:
                metadata[_OUTPUT_OF] = []
                node.register_prehook(partial(_pre_backward, metadata[_OUTPUT_OF]))
            metadata[_OUTPUT_OF].append((self.runtime.backward, call))
        call.is_idle = bool(tensors) and not nodes and any(shard.requires_grad for shard in self.unit.shards)
        return bool(nodes) or call.is_idle

    def current_value(self, index: int, shard: Any) -> Any:
        """What code that reads a parameter should get: the gathered weight while the model computes."""
        runtime = self.runtime
        if runtime.backward.is_lending and not autograd.in_backward():
            runtime.backward.recover()
        if self.surface.weights is None:
            if not runtime.stack and not autograd.in_backward():
                return shard
            # A backward hook that looks at some parameter must not set off a collective; a replay must.
            replays = torch.is_grad_enabled() or autograd.in_custom_function() or runtime.backward.is_lending
            if not (runtime.stack or replays or runtime.backward.is_open(self.unit)):
                return shard
            self._borrow()
        assert self.surface.weights is not None
        return self.surface.weights[index] if shard is self.unit.params[index].param else shard

    @torch.compiler.disable
    def _borrow(self) -> None:
        """Show the weights until the enclosing call ends, or in a replay until backward has moved on."""
        runtime = self.runtime
        call = runtime.new_call(self.unit, True)
        if call.is_replay:
            runtime.backward.enter()
        else:
            runtime.begin_pass(self.unit)
        runtime.residency.need(self.unit, not call.is_replay)
        self.blank_buffers.check()
        hide = self._show(call, False)
        if runtime.stack:
            self._loan = hide
            runtime.stack[-1].append(self._end_loan)
        else:
            runtime.backward.begin(call, hide)

    def _end_loan(self) -> None:
        hide, self._loan = self._loan, None
        if hide is not None:
            hide()

    @internal()
    def _reconnect(self, param: ShardedParam, weight: torch.Tensor) -> None:
        reconnect(self.runtime.backward, self.runtime.new_call(self.unit, True), param, weight)

    @internal()
    def _show(self, call: Call, throwaway: bool) -> Callable[[], None]:
        """Put the gathered weights on the modules, and return what takes them off again."""
        unit, residency = self.unit, self.runtime.residency
        weights = connect(self.runtime.backward, call, unit.stand_ins(unit.buffers), throwaway)
        versions = list(map(version_of, unit.counters))
        residency.hold(unit)
        self.surface.show(weights, True)

        def hide() -> None:
            self.surface.hide(weights, True)
            residency.let_go(unit)
            if list(map(version_of, unit.counters)) != versions or any(map(_is_exposed, unit.params)):
                self._keep_edits(weights, versions)

        return hide

    @internal()
    def _keep_edits(self, weights: list[torch.Tensor], versions: list[int]) -> None:
        """A module that edits its weights as it runs, say by clamping them, edits the shards too."""
        for param, weight, version in zip(self.unit.params, weights, versions, strict=True):
            edited, param.exposed = param.exposed or version_of(param.counter) != version, False
            if edited and self.unit.pinned is None:  # `unsharded()` has its own rule for edits
                param.write_back(own_part(weight))


def _pre_backward(calls: list[tuple[Backward, Call]], grads: Any) -> None:
    for progress, call in reversed(calls):
        progress.reach_output(call)
