"""Notices when a plain `Accelerator` is about to mishandle a sharded model.

Accelerate offers no hook for that, so these look at who is calling. Neither imports it.
"""

import inspect
import sys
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
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("accelerate.utils.other", "save"):
            raise HSDPError(
                f"Accelerate would save only this rank's shard of '{name}'. {_REMEDY} "
                "Then call its save_state() or save_model() on all ranks."
            )
