"""`offload` and `reload`: lend the device to something else, such as an inference engine."""

import torch
from torch import nn
from torch.optim import Optimizer

from ..comm.accelerator import Accelerator
from ..errors import HSDPError
from ..model.moving import accelerator_of, move_shards
from ..optim.moving import move_state
from ..optim.wrappers import unwrapped
from .whole_tensors import offload_whole_tensors, reload_whole_tensors


@torch.inference_mode(False)  # the optimizer could not write an inference tensor
def offload(model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Move the model's shards and gradients, and the optimizer's state, to pinned host memory.

    Only buffers stay on the device. Call it on every rank; it waits for no other. `stream_weights`, `save`
    and `unsharded()` go on working.
    """
    accelerator, optimizer = _checked(model, optimizer, "offload()")
    move_shards(model, True, "offload()")
    if accelerator.asynchronous:
        offload_whole_tensors(model, accelerator)
        if optimizer is not None:
            move_state(optimizer, True, accelerator)
        accelerator.module.empty_cache()  # or another process could not use the memory


@torch.inference_mode(False)
def reload(model: nn.Module, optimizer: Optimizer | None = None) -> None:
    """Bring back what `offload` has moved. If memory runs out nothing is lost, and it can be called again."""
    accelerator, optimizer = _checked(model, optimizer, "reload()")
    move_shards(model, False, "reload()")
    if accelerator.asynchronous:
        reload_whole_tensors(model, accelerator)
        if optimizer is not None:
            move_state(optimizer, False, accelerator)


def _checked(model: object, optimizer: object, action: str) -> tuple[Accelerator, Optimizer | None]:
    accelerator = accelerator_of(model, action)
    if not isinstance(optimizer, Optimizer | None):
        raise HSDPError(
            f"{action} takes a torch optimizer or None, not a {type(optimizer).__name__}. "
            "For several optimizers, call it once for each."
        )
    return accelerator, None if optimizer is None else unwrapped(optimizer)
