"""Notices when a plain `Accelerator`, or transformers, is about to mishandle a sharded model.

They offer no hook for that, so these look at who is calling, and import neither.
"""

import sys
import traceback
from types import FrameType
from typing import Any

from ..errors import HSDPError

_REMEDY = "Use hsdp_runtime.integrations.accelerate.HSDPAccelerator, or sharded_trainer() for a trainer."


class RefusesPreparation:
    """Takes the place of the flag that `Accelerator.prepare_model` reads before it wraps a model in DDP."""

    def __get__(self, model: Any, owner: Any = None) -> bool:
        caller = sys._getframe().f_back
        if caller and caller.f_globals.get("__name__") == "accelerate.accelerator":
            names = caller.f_locals
            if names.get("evaluation_mode") is False and names["self"].num_processes > 1:
                raise HSDPError(f"A plain Accelerator would wrap this sharded model in DDP. {_REMEDY}")
        return False


def refuse_saving(name: str) -> None:
    """Raise inside Accelerate's `save`, which writes on the main process alone."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    if ("accelerate.utils.other", "save") in map(_function_of, frames):
        raise HSDPError(
            f"Accelerate would save only this rank's shard of '{name}'. {_REMEDY} "
            "Then call its save_state() or save_model() on all ranks."
        )


def refuse_dequantising(name: str) -> None:
    """For a weight's property: raise if transformers' `dequantize()` reads it, before a layer is replaced."""
    if _function_of(sys._getframe(2)) == ("transformers.integrations.bitsandbytes", "dequantize_bnb_weight"):
        raise HSDPError(
            f"dequantize() would replace the layer of '{name}' with one that is not sharded. Call "
            "hsdp_runtime.save_pretrained(model, folder) on all ranks, open that with from_pretrained(), and "
            "dequantise it there."
        )


def _function_of(frame: FrameType) -> tuple[str | None, str]:
    return frame.f_globals.get("__name__"), frame.f_code.co_name
