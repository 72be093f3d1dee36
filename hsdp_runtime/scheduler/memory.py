"""What a rank that runs out of memory inside `join()` needs: room to serve the others, and an account."""

from collections.abc import Sequence

import torch

from ..compat.autograd import internal
from ..params.pending import PendingGradient
from ..sizes import format_bytes
from .coordinator import Trainable
from .reducer import planned_reductions
from .residency import Unit


def bytes_to_serve(unit: Unit, trainable: Trainable | None) -> int:
    """At least what a rank allocates to take part in a unit's reduction, or with None in its all-gather."""
    if not unit.pool.accelerator.asynchronous:
        return 0  # a host that runs out of memory kills the process
    if trainable is None:
        return sum(group.bytes_to_gather for group in unit.groups)
    return sum(reduction.bytes_to_scatter for reduction in planned_reductions(unit, trainable))


@internal()
def require_room(units: Sequence[Unit], nbytes: int) -> None:
    """Raise the device's own error unless `nbytes` would fit once the units had let go of all they can."""
    # Autograd may hold the weights of a unit that stays unsharded.
    weights = sum(unit.unsharded_bytes for unit in units if unit.traits.reshards_after_forward)
    if (missing := nbytes - weights - _gradient_bytes(units)) > 0:
        units[0].pool.accelerator.empty(missing, torch.uint8)


def account(units: Sequence[Unit]) -> str:
    """What holds this rank's memory."""
    params = [param for unit in units for param in unit.params if not param.on_host]
    finished = [param for param in params if type(param.param.grad) not in (type(None), PendingGradient)]
    parts = {
        "parameter shards": sum(param.local.nbytes for param in params),
        "gradients": _gradient_bytes(units) + sum(p.local.numel() * p.grad_dtype.itemsize for p in finished),
        "gathered weights": sum(unit.unsharded_bytes for unit in units),
    }
    accelerator = units[0].pool.accelerator
    if accelerator.asynchronous:
        rest = accelerator.module.memory_allocated(accelerator.device) - sum(parts.values())
        parts["activations, optimizer state and all else"] = max(rest, 0)
    return ", ".join(f"{format_bytes(size)} of {what}" for what, size in parts.items())


def _gradient_bytes(units: Sequence[Unit]) -> int:
    """Those on the device that are not in `.grad` yet."""
    tensors = [grad for unit in units for grad in unit.arrived.values()]
    for group in (group for unit in units for group in unit.groups):
        tensors += [total for total in group.accumulated.values() if total is not None]
        if not group.format.on_host:
            tensors += [
                total for each in group.reductions for totals in each.held.values() for total in totals
            ]
    return sum(tensor.nbytes for tensor in tensors if tensor.layout is torch.strided)
