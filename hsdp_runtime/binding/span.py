"""A block in which all uses of a unit count as one call, however many there are on this rank."""

import threading
from contextlib import ExitStack
from typing import Any

import torch

from ..compat.subclasses import no_function_modes
from ..scheduler.scheduler import HSDPScheduler, Show
from .precision import CAST_AT_USE


class _Thread(threading.local):
    span: "Span | None" = None


# Backward replays on the device's own thread.
_thread = _Thread()


class Span:
    """A unit's first use in the block opens a call, which lasts to the block's end. So the unit is gathered
    and reduced once. A span inside another does nothing.

    The calls set no saved-tensor hooks, so the block must itself keep the weights out of the graph.
    """

    def __init__(self, input_dtype: torch.dtype) -> None:
        self._input_dtype, self._calls = input_dtype, ExitStack()
        #: The block's results. Backward opens the calls again when it reaches one of them.
        self.outputs: list[torch.Tensor] = []

    def __enter__(self) -> "Span":
        _thread.span = _thread.span or self
        return self

    def __exit__(self, *error: Any) -> None:
        if _thread.span is self:
            _thread.span = None
        self._calls.__exit__(*error)

    def _open(self, scheduler: HSDPScheduler, show: Show) -> None:
        unit, options = scheduler.unit, scheduler.unit.options
        if all(call.unit is not unit for call in scheduler.runtime.running):
            with no_function_modes():  # a mode that looks for parameters must not see the runtime use them
                call = scheduler.pre_forward(Span, True, show, False)
            self._calls.push(
                lambda failed, *_: scheduler.post_forward(call, None if failed else self.outputs)
            )
        mixes = unit.has_mixed_dtypes or options.param_dtype not in (None, self._input_dtype)
        if mixes and options.cast_inputs is not False and CAST_AT_USE.start():
            self._calls.callback(CAST_AT_USE.stop)


def enter_span(scheduler: HSDPScheduler, show: Show) -> bool:
    """A unit is about to be used. Returns whether a span has shown its weights."""
    span = _thread.span
    if span is not None:
        span._open(scheduler, show)
    return span is not None
