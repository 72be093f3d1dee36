"""Refuses a save in the middle of a step, which is where a signal usually finds a rank."""

import inspect
import signal
from types import FrameType
from typing import Any

from torch import nn

from ..errors import HSDPError
from ..model import recover, topologies_in

_PACKAGE = __name__.partition(".")[0]


def require_between_steps(model: nn.Module) -> None:
    """Raise on this rank alone: the others may be blocked in a collective, so they cannot be asked."""
    if _place_in_step(model):
        recover(model)
    if place := _place_in_step(model) or _place_of_signal(model):
        raise HSDPError(
            f"save() was called inside a step ({place}), where the ranks cannot all come to it. In a signal "
            "handler, only set a flag. At the end of each step, all-reduce the flag and save if it is set. "
            "docs/checkpoints.md shows that loop."
        )


def _place_in_step(model: nn.Module) -> str | None:
    return next(filter(None, (topology.channel.place() for topology in topologies_in(model))), None)


def _place_of_signal(model: nn.Module) -> str | None:
    """Where a signal handler has broken in, if that is inside a step but outside its passes.

    The program itself may save at such a place, because all ranks then do so at the same line.
    """
    frame = _interrupted_frame()
    if frame is None:
        return None
    # Some ranks may have stepped their optimizer already, and the checkpoint would mix two steps.
    if topologies_in(model) and any(param.grad is not None for param in model.parameters()):
        return "a signal came between backward and zero_grad()"
    while frame is not None:
        package, _, module = str(frame.f_globals.get("__name__")).partition(".")
        # A trainer's whole loop runs inside a method of its integration.
        if package == _PACKAGE and not module.startswith("integrations."):
            return f"a signal came during a call of {_PACKAGE}"
        frame = frame.f_back
    return None


def _interrupted_frame() -> FrameType | None:
    """The code that was running when a signal came, if its handler is among the callers."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in handlers:
        frame = frame.f_back
    return frame and frame.f_back


def _code_of(handler: Any) -> Any:
    function = getattr(handler, "func", handler)  # of a `partial`
    if callable(function) and not inspect.isroutine(function):
        function = function.__call__
    return getattr(function, "__code__", None)
