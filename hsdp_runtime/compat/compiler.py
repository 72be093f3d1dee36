"""Which frames `torch.compile` looks at."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import set_eval_frame, skip_code

#: What compiles frames inside a compiled function, with that function's backend and options. Else None.
Compiler = Any
frame_compiler: Callable[[], Compiler] = torch._C._dynamo.eval_frame.get_eval_frame_callback


class LikeModuleCall:
    """A callable that `module.compile()` treats as the module's own call: the graph starts at `forward`."""

    __slots__ = ()
    __name__, __code__ = nn.Module._call_impl.__name__, nn.Module._call_impl.__code__


def skip_when_compiling(function: Callable[..., Any], reason: str) -> None:
    """`torch.compile` runs `function` as it is, but may compile what it calls. This adds no frame.

    A graph that would span the call ends there. Under `fullgraph=True`, the error quotes `reason`.
    """
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    skip_code(function.__code__)


def call_with_compiler(compiler: Compiler, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as if from the compiled function in which `frame_compiler` returned `compiler`."""
    previous = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(previous)


def is_compiled(function: object) -> bool:
    """Whether `function` came from `torch.compile`."""
    return hasattr(function, "_torchdynamo_orig_callable")
