"""Wraps the calls of modules and methods, so that a scheduler's hooks run around them.

`nn.Module`'s own hooks would not do: their clean-up is skipped under `torch.compile` and on Ctrl-C, and
hooks that the user adds later would run outside ours, without the weights.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn

from ..compat.autograd import in_backward, next_node_number
from ..compat.compiler import LikeModuleCall, frame_compiler, skip_when_compiling
from ..compat.modules import (
    CALL,
    COMPILED_CALL,
    replays_itself,
    show_call_to_compiler,
    without_compile_wrapper,
)
from ..scheduler.backward import Call
from ..scheduler.scheduler import HSDPScheduler
from ..scheduler.unit import Unit
from .inputs import InputCast, has_other_floats, tensors_in
from .precision import CAST_AT_USE, cast_in_backward
from .span import enter_span
from .weights import StructureWatch, UnitBinding, WeakModule

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
#: Stands for the output of a call that has raised.
_FAILED = object()


class _Frame:
    """A call under way, with the arguments to run it on."""

    __slots__ = ("args", "call", "cast", "first_node", "kwargs", "scheduler")

    def __init__(self, scheduler: HSDPScheduler, call: Call | None, args: Args, kwargs: Kwargs) -> None:
        self.scheduler, self.call, self.args, self.kwargs = scheduler, call, args, kwargs
        self.cast: InputCast | None = None
        #: For a call that casts at its weights, the number of its first node in autograd's graph.
        self.first_node: int | None = None

    def close(self, output: Any) -> None:
        outputs = (
            None if output is _FAILED else [output] if type(output) is torch.Tensor else [*tensors_in(output)]
        )
        self.scheduler.post_forward(self.call, outputs)
        if outputs and self.first_node is not None:
            cast_in_backward(outputs, self.first_node)
        if self.cast:
            self.cast.undo()


Opened = tuple[Callable[..., Any], _Frame | None]


@functools.lru_cache(maxsize=1024)
def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]


def _mixes_dtypes(unit: Unit, args: Args, kwargs: Kwargs) -> bool:
    dtype = unit.options.param_dtype if unit.options.cast_inputs is None else None
    return dtype is not None and (unit.has_mixed_dtypes or has_other_floats((args, kwargs), dtype))


def _cast_at_use(scheduler: HSDPScheduler) -> None:
    """A call may return other floats too, so the casting goes on until the outermost call ends."""
    if CAST_AT_USE.start() and scheduler.runtime.stack:
        scheduler.runtime.stack[0].append(CAST_AT_USE.stop)


def _note_inputs(scheduler: HSDPScheduler, args: Args, kwargs: Kwargs) -> None:
    """The planner tells a batch's size from the arguments of the outermost call."""
    runtime = scheduler.runtime
    if runtime.planner is not None and not runtime.stack and not in_backward():
        runtime.planner.note_inputs(tensors_in((args, kwargs)))


def _enter(
    binding: UnitBinding,
    module: nn.Module,
    entry: object,
    is_member: bool,
    function: Any,
    args: Args,
    kwargs: Kwargs,
) -> _Frame | None:
    scheduler, options = binding.scheduler, binding.scheduler.unit.options
    _note_inputs(scheduler, args, kwargs)
    mixes = _mixes_dtypes(scheduler.unit, args, kwargs)
    binding.has_cast |= mixes
    # A replay must save what its first pass did. A submodule cannot tell whether that had our hooks, and a
    # composable checkpoint's first pass hid them under its own.
    may_hook = is_member and not (in_backward() and replays_itself(module))
    is_inner = enter_span(scheduler, binding.show) or (binding.running and not is_member)
    call = None if is_inner else scheduler.pre_forward(entry, is_member, binding.show, may_hook)
    if mixes:
        _cast_at_use(scheduler)
    if call is None:
        return None
    frame = _Frame(scheduler, call, args, kwargs)
    frame.first_node = next_node_number() if mixes else None
    if options.param_dtype and options.cast_inputs:
        try:
            frame.cast = InputCast(options.param_dtype, options.uncast_inputs)
            names = _positional_names(function)[entry != "forward" :]  # a method's `args` hold the module
            frame.args, frame.kwargs = frame.cast.apply(args, kwargs, names)
        except BaseException:
            scheduler.post_forward(call, None)
            raise
    return frame


class CallWrapper(LikeModuleCall):
    """It takes the place of a module's call, in the module's `__dict__`."""

    # `module.compile()` wraps this object in a function, which would get a copy of its `__dict__`.
    __slots__ = ("_forward", "_module", "_watch", "binding", "is_member", "wrapped")

    def __init__(
        self,
        binding: UnitBinding,
        module: nn.Module,
        is_member: bool,
        wrapped: Callable[..., Any] | None = None,
    ) -> None:
        self.binding, self.wrapped = binding, wrapped
        #: Whether the module makes up the unit, alone or with others, rather than lying inside one that does.
        self.is_member = is_member
        self._module = WeakModule(module)
        self._forward = type(without_compile_wrapper(module)).forward
        self._watch = StructureWatch()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._open, args, kwargs)

    def _open(self, args: Args, kwargs: Kwargs) -> Opened:
        module = self._module()
        assert module is not None
        if not self.binding.scheduler.runtime.stack and not in_backward():
            self._watch.check(module)
        function = self.wrapped or MethodType(getattr(type(module), CALL), module)
        return function, _enter(self.binding, module, id(module), self.is_member, self._forward, args, kwargs)


def _run(open_call: Callable[[Args, Kwargs], Opened], args: Args, kwargs: Kwargs) -> Any:
    compiling = frame_compiler()
    function, frame = _before(open_call, args, kwargs) if compiling else open_call(args, kwargs)
    if frame is None:
        return function(*args, **kwargs)
    output = _FAILED
    try:
        output = function(*frame.args, **frame.kwargs)
        return output
    finally:
        _after(frame, output) if compiling else frame.close(output)


# The compiler may take what runs between these two, but neither them nor the frames around them.
@torch.compiler.disable
def _before(open_call: Callable[[Args, Kwargs], Opened], args: Args, kwargs: Kwargs) -> Opened:
    return open_call(args, kwargs)


@torch.compiler.disable
def _after(frame: _Frame, output: Any) -> None:
    frame.close(output)


_BREAKS_THE_GRAPH = (
    "hsdp() gathers weights around this call, so no graph can span it. With fullgraph=True, compile each "
    "block rather than a module that holds several units. Wrap torch's own layers before hsdp()."
)
skip_when_compiling(_run, _BREAKS_THE_GRAPH)
skip_when_compiling(CallWrapper.__call__, _BREAKS_THE_GRAPH)


def wrap_method(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Let a model's own method, such as `encode_text`, read unsharded weights if it is given tensors."""

    def open_call(args: Args, kwargs: Kwargs) -> Opened:
        wrapper = wrapper_of(args[0])
        if wrapper is None or wrapper.binding.running:
            return method, None
        if name == "forward":
            return method, _enter(wrapper.binding, args[0], name, False, method, args, kwargs)
        if next(tensors_in((args[1:], kwargs)), None) is None:
            return method, None
        scheduler = wrapper.binding.scheduler
        _note_inputs(scheduler, args[1:], kwargs)
        scheduler.runtime.begin_method()
        if _mixes_dtypes(scheduler.unit, args[1:], kwargs):
            _cast_at_use(scheduler)
        return method, _Frame(scheduler, None, args, kwargs)

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return _run(open_call, args, kwargs)

    skip_when_compiling(wrapped, _BREAKS_THE_GRAPH)
    return wrapped


def wrap_calls(binding: UnitBinding, module: nn.Module, is_member: bool) -> None:
    attributes = module.__dict__
    attributes[CALL] = CallWrapper(binding, module, is_member)
    if attributes.get(COMPILED_CALL) is not None:
        attributes[COMPILED_CALL] = CallWrapper(binding, module, is_member, attributes[COMPILED_CALL])
    if is_member:
        show_call_to_compiler(module)
    else:
        binding.submodules.append(WeakModule(module))


def wrapper_of(module: nn.Module) -> CallWrapper | None:
    wrapper = module.__dict__.get(CALL)
    return wrapper if isinstance(wrapper, CallWrapper) else None


def bindings_in(model: nn.Module) -> list[UnitBinding]:
    """Those of the units in `model`, and of the unit that it is part of."""
    return list(dict.fromkeys(wrapper.binding for wrapper in map(wrapper_of, model.modules()) if wrapper))
