"""A strict stand-in for an asynchronous device, on CPU tensors and real gloo ranks.

CPU collectives and copies finish at once, which hides races. Inside `with strict_device() as device:` the
library takes the path that NPUs take, and work takes effect as late as a device could do it:

- What a collective or a side stream writes holds poison (0xFF bytes: NaN, or -1) until the compute stream
  has waited for it. What lands in a `host_empty` buffer holds poison until the host has synchronised.
- Changing, freeing or pooling memory that such work uses raises `DeviceError`, at the latest on exit.
- So does work that is not ordered after earlier work on the same bytes, and whatever HCCL refuses.

Tensors from `host_empty` count as host memory, and all others as device memory. Operators hidden from
dispatch modes go unseen, except for `Tensor.copy_`.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import torch.distributed as dist

from hsdp_runtime.comm import accelerator
from hsdp_runtime.sharding.pool import BufferPool

from .collectives import Collectives
from .device import Entry, StrictDevice
from .memory import DeviceError
from .operators import OperatorWatcher, watched_copy, watched_foreach_copy

__all__ = ["DeviceError", "Entry", "StrictDevice", "strict_device"]


@contextmanager
def strict_device(skip_wait=None, watch_compute=True):
    """Stand in for the CPU's accelerator and for torch.distributed's collectives.

    `skip_wait=n` drops one wait, for any n in `range(device.waits)` of an undisturbed run.
    `watch_compute=False` leaves out the dispatch mode that notes what the compute stream touches: faster,
    but fewer missing waits of a side stream are found.
    """
    device = StrictDevice(skip_wait)
    collectives = Collectives(device)
    real_for_device = accelerator.for_device
    replacements = [
        (accelerator, "for_device", lambda where: device if where.type == "cpu" else real_for_device(where)),
        (dist, "all_gather_single", collectives.all_gather),
        (dist, "all_gather_into_tensor", collectives.all_gather),
        (dist, "reduce_scatter_single", collectives.reduce_scatter),
        (dist, "reduce_scatter_tensor", collectives.reduce_scatter),
        (dist, "all_reduce", collectives.all_reduce),
        (dist, "broadcast", collectives.broadcast),
        (torch.Tensor, "copy_", watched_copy(device)),
        (torch, "_foreach_copy_", watched_foreach_copy(device)),
        *_pool_replacements(device),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, replacement))
        if watch_compute:
            stack.enter_context(OperatorWatcher(device))
        yield device
    device.timeline.finish()
    collectives.check_all_waited()


def _pool_replacements(device):
    real_take, real_give_back = BufferPool.take, BufferPool.give_back

    def take(pool, *args, **kwargs):
        buffer = real_take(pool, *args, **kwargs)
        device.note_fresh(buffer)
        return buffer

    def give_back(pool, buffer):
        device.check_idle(buffer)
        kept = real_give_back(pool, buffer)
        if kept:
            device.poison(buffer)
        return kept

    return [(BufferPool, "take", take), (BufferPool, "give_back", give_back)]
