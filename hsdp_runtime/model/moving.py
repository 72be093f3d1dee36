"""Moving a model's shards to the host and back, and its whole weights out, for the features that do so."""

from collections.abc import Iterable

from torch import nn

from ..binding.calls import bindings_in
from ..scheduler import moving
from ..scheduler.moving import after_moves
from ..scheduler.streaming import Batch, WeightStream

__all__ = ["WeightStream", "after_moves", "move_shards", "weight_stream"]


def move_shards(model: nn.Module, to_host: bool, action: str) -> None:
    """With their gradients and main copies. On the way out, gathered weights and pools are freed too."""
    schedulers = [binding.scheduler for binding in bindings_in(model)]
    if to_host:
        moving.require_idle(schedulers, action)
        moving.release(schedulers)
    moving.move((param for scheduler in schedulers for param in scheduler.unit.params), to_host, action)


def weight_stream(model: nn.Module, batches: Iterable[Batch], action: str) -> WeightStream:
    schedulers = [binding.scheduler for binding in bindings_in(model)]
    widest = max(schedulers, key=lambda scheduler: len(scheduler.unit.coordinator.channel.ranks))
    return WeightStream(batches, widest, action)
