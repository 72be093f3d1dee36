"""Which frames `torch.compile` looks at."""

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

#: Not None while `torch.compile` would look at the next frame.
frame_compiler: Callable[[], Any] = torch._C._dynamo.eval_frame.get_eval_frame_callback


def skip_when_compiling(function: Callable[..., Any]) -> None:
    """`torch.compile` runs `function` as it is, but may compile what it calls. This adds no frame."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    skip_code(function.__code__)
