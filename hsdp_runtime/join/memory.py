"""What a rank that runs out of memory inside `join()` needs: room to serve the others, and an account."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import torch

from ..compat.autograd import internal
from ..params.gradients import Trainable
from ..params.pending import PendingGradient
from ..scheduler.runtime import Runtime
from ..scheduler.scheduler import HSDPScheduler
from ..scheduler.unit import Unit
from ..sizes import format_bytes


def bytes_to_serve(scheduler: HSDPScheduler, trainable: Trainable | None) -> int:
    """What a rank allocates to take part in a unit's reduction, or with None in its all-gather."""
    unit, runtime = scheduler.unit, scheduler.runtime
    if not runtime.pool.accelerator.asynchronous:
        return 0  # a host that runs out of memory kills the process
    if trainable is not None:
        return sum(reduction.bytes_to_allocate for reduction in unit.gradients.plan(trainable))
    copies = (copy for each in runtime.residency.with_following(unit) for copy in each.node_copies)
    return unit.weights.bytes_to_allocate + sum(
        copy.bytes_to_allocate for copy in copies if not copy.is_current
    )


@internal()
def require_room(runtimes: Sequence[Runtime], nbytes: int) -> None:
    """Raise the device's own error unless `nbytes` would fit once the models had let go of all they can."""
    freed = 0
    for freed in accumulate(_freeable(runtimes)):
        if freed >= nbytes:
            return
    runtimes[0].pool.accelerator.empty(nbytes - freed, torch.uint8)


def _freeable(runtimes: Sequence[Runtime]) -> Iterator[int]:
    for runtime in runtimes:
        # Autograd may hold the weights of a unit that stays unsharded.
        for unit in (unit for unit in runtime.residency.evictable if unit.policy.reshards_after_forward):
            yield unit.weights.unsharded_bytes
        for unit in runtime.reducer.pending:
            yield _device_bytes(unit.gradients.tensors())


def account(units: Sequence[Unit]) -> str:
    """What holds this rank's memory."""
    params = [param for unit in units for param in unit.params if not param.on_host]
    finished = [param for param in params if type(param.param.grad) not in (type(None), PendingGradient)]
    pending = sum(_device_bytes(unit.gradients.tensors()) for unit in units)
    parts = {
        "parameter shards": sum(param.local.nbytes for param in params),
        "gradients": pending + sum(each.local.numel() * each.grad_dtype.itemsize for each in finished),
        "gathered weights": sum(_device_bytes(unit.weights.tensors()) for unit in units),
    }
    accelerator = units[0].weights.pool.accelerator
    if accelerator.asynchronous:
        rest = accelerator.module.memory_allocated(accelerator.device) - sum(parts.values())
        parts["activations, optimizer state and all else"] = max(rest, 0)
    return ", ".join(f"{format_bytes(size)} of {what}" for what, size in parts.items())


def _device_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(each.nbytes for each in tensors if each.layout is torch.strided and not each.is_cpu)
