"""Intercepts calls of modules and methods, so that a scheduler's hooks run around them.

`nn.Module`'s own hooks would not do: their clean-up is skipped under `torch.compile` and on Ctrl-C, and
hooks that the user adds later would run outside ours, without the weights.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..compat.autograd import in_backward
from ..compat.dispatch import frame_compiler, skip_when_compiling
from ..compat.modules import (
    CALL,
    COMPILED_CALL,
    parameter_table,
    plain_call,
    set_parameter_table,
    show_call_to_compiler,
)
from ..sharding.param import find_sharded
from .arguments import tensors_in
from .scheduler import Frame, HSDPScheduler
from .structure import StructureWatch
from .surface import ParameterTable, WeakModule

Opened = tuple[Callable[..., Any], HSDPScheduler, Frame | None]


class Entrance:
    """Stands in a module's `__dict__` for its call."""

    def __init__(
        self,
        scheduler: HSDPScheduler,
        module: nn.Module,
        whole: bool,
        intercepted: Callable[..., Any] | None = None,
    ) -> None:
        self.scheduler, self.whole, self.intercepted = scheduler, whole, intercepted
        self._module = WeakModule(module)
        self._watch = StructureWatch()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._open, args, kwargs)

    def _open(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Opened:
        module, scheduler = self._module(), self.scheduler
        assert module is not None
        if not scheduler.runtime.stack and not in_backward():
            self._watch.check(module)
        function = self.intercepted or plain_call(module)
        return function, scheduler, scheduler.pre_forward(id(module), self.whole, args, kwargs)


def _run(open_call: Callable[..., Opened], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    compiling = frame_compiler()
    function, scheduler, frame = _before(open_call, args, kwargs) if compiling else open_call(args, kwargs)
    if frame is None:
        return function(*args, **kwargs)
    output = None
    try:
        output = function(*frame.args, **frame.kwargs)
        return output
    finally:
        _after(scheduler, frame, output) if compiling else scheduler.post_forward(frame, output)


# The compiler may take what runs between these two, but neither them nor the frames around them.
@torch.compiler.disable
def _before(open_call: Callable[..., Opened], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Opened:
    return open_call(args, kwargs)


@torch.compiler.disable
def _after(scheduler: HSDPScheduler, frame: Frame, output: Any) -> None:
    scheduler.post_forward(frame, output)


def intercept_method(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Let a model's own method, such as `encode_text`, read gathered weights if it is given tensors."""

    def open_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = args[0]
        entrance = entrance_of(module)
        if entrance is None or entrance.scheduler.surface.is_running:
            return method, None, None
        scheduler = entrance.scheduler
        if name == "forward":
            return method, scheduler, scheduler.pre_forward(name, False, args, kwargs)
        computes = next(tensors_in((args[1:], kwargs)), None) is not None
        return method, scheduler, scheduler.pre_method(args, kwargs) if computes else None

    @functools.wraps(method)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return _run(open_call, args, kwargs)

    skip_when_compiling(intercepted)
    return intercepted


skip_when_compiling(_run)
skip_when_compiling(Entrance.__call__)


def entrance_of(module: nn.Module) -> Entrance | None:
    entrance = module.__dict__.get(CALL)
    return entrance if isinstance(entrance, Entrance) else None


def schedulers_in(model: nn.Module) -> list[HSDPScheduler]:
    """The schedulers of the units in `model`, and of the unit that it is part of."""
    entrances = map(entrance_of, model.modules())
    return list(dict.fromkeys(entrance.scheduler for entrance in entrances if entrance))


def intercept_calls(scheduler: HSDPScheduler, module: nn.Module, whole: bool) -> None:
    attributes = module.__dict__
    attributes[CALL] = Entrance(scheduler, module, whole)
    if attributes.get(COMPILED_CALL) is not None:
        attributes[COMPILED_CALL] = Entrance(scheduler, module, whole, attributes[COMPILED_CALL])
    if whole:
        show_call_to_compiler(module)
    else:
        scheduler.surface.inner.append(WeakModule(module))


def install_parameter(scheduler: HSDPScheduler, index: int, module: nn.Module, name: str) -> None:
    table = parameter_table(module)
    if not isinstance(table, ParameterTable):
        table = ParameterTable(table)
        set_parameter_table(module, table)
        module.register_load_state_dict_pre_hook(accept_full_tensors)
        if isinstance(module, nn.RNNBase):
            scheduler.surface.recurrent.append(WeakModule(module))
    setattr(module, name, scheduler.unit.params[index].param)
    table.owners[name] = (scheduler, index)
    scheduler.surface.slots.append((WeakModule(module), name, index))


def accept_full_tensors(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Let `load_state_dict` take an unsharded model's state too. It always copies, even with `assign`."""
    metadata["assign_to_params_buffers"] = False
    for name, param in parameter_table(module).items():
        sharded, value = find_sharded(param), state.get(prefix + name)
        if (
            sharded
            and isinstance(value, torch.Tensor)
            and not isinstance(value, DTensor)
            and value.shape == param.shape
        ):
            state[prefix + name] = sharded.shard_of(value)
