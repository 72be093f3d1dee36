"""Keep the runtime's own work apart from the modes that the user's code runs under."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch._dynamo.eval_frame import skip_code
from torch.autograd import profiler
from torch.utils._python_dispatch import _disable_current_modes

Method = TypeVar("Method", bound=Callable[..., Any])

hidden_from_modes = _disable_current_modes
count_modes = torch._C._len_torch_dispatch_stack
#: Not None while `torch.compile` would look at the next frame.
frame_compiler: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback
_in_inference_mode = torch.is_inference_mode_enabled


def internal(label: str | None = None) -> Callable[[Method], Method]:
    """Run a method unseen by dispatch modes, such as selective checkpointing's, and outside inference mode.

    With a `label`, it shows in the profiler as `hsdp::<label> <self.name>`.
    """

    def decorate(method: Method) -> Method:
        @wraps(method)
        def run(self: Any, *args: Any) -> Any:
            profiled = label and profiler._is_profiler_enabled
            if not (profiled or count_modes() or _in_inference_mode()):
                return method(self, *args)
            with ExitStack() as stack:
                if count_modes():
                    stack.enter_context(hidden_from_modes())
                if _in_inference_mode():
                    # Buffers outlive the call, and an inference tensor could not be written later.
                    stack.enter_context(torch.inference_mode(False))
                if profiled:
                    stack.enter_context(profiler.record_function(f"hsdp::{label} {self.name}"))
                return method(self, *args)

        return cast(Method, run)

    return decorate


def skip_when_compiling(function: Callable[..., Any]) -> None:
    """`torch.compile` runs `function` as it is, but may compile what it calls. This adds no frame."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    skip_code(function.__code__)
