"""Moving a model's shards between the device and the host, for the features that do so."""

from torch import nn

from ..binding.calls import bindings_in
from ..scheduler import moving
from ..scheduler.moving import after_moves

__all__ = ["after_moves", "move_shards"]


def move_shards(model: nn.Module, to_host: bool, action: str) -> None:
    """With their gradients and main copies. On the way out, gathered weights and pools are freed too."""
    schedulers = [binding.scheduler for binding in bindings_in(model)]
    if to_host:
        moving.require_idle(schedulers, action)
        moving.release(schedulers)
    moving.move((param for scheduler in schedulers for param in scheduler.unit.params), to_host, action)
