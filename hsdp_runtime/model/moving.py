"""Moving a model's shards to the host and back, and its whole weights out, for the features that do so."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import nn

from ..binding.calls import bindings_in
from ..comm.accelerator import Accelerator, for_device
from ..errors import HSDPError
from ..scheduler import moving
from ..scheduler.moving import after_moves
from ..scheduler.streaming import Batch, WeightStream

__all__ = ["WeightStream", "after_moves", "move_shards", "weight_stream"]

#: The method by which a module that waits for its `hsdp()` call returns a `Deferred`.
DEFERRED = "_hsdp_deferred"


class Deferred(NamedTuple):
    """A module whose shards are still stock DTensors. `hsdp()` takes it over at its first use."""

    device: torch.device
    #: Those of its shards that belong on the device.
    shards: list[nn.Parameter]
    #: Has `hsdp()` take it over now, unless that has happened. A collective.
    start: Callable[[], object]


def deferred_in(model: nn.Module) -> list[Deferred]:
    return [getattr(module, DEFERRED)() for module in model.modules() if hasattr(type(module), DEFERRED)]


def accelerator_of(model: object, action: str) -> Accelerator:
    """It raises unless the model is sharded, or will be at its first use."""
    if isinstance(model, nn.Module):
        for binding in bindings_in(model):
            return binding.topology.accelerator
        for deferred in deferred_in(model):
            return for_device(deferred.device)
    raise HSDPError(f"{action} takes a model that hsdp() has sharded, not a plain {type(model).__name__}.")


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
