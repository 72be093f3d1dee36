"""Makes `GradScaler` see an overflow on every rank when one rank's shard holds it.

This replaces DTensor's own handler, which has two faults. It reduces the flag only over the ranks that shard
the first gradient, and there are none if that is a scalar. It also sends the flag from the gradients' device.
Under `cpu_offload` that is the host, which a device-only process group refuses.
"""

from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import current_device
from ..compat.optimizers import after_unscaling_dtensors


@cache
def share_overflows() -> None:
    after_unscaling_dtensors(_all_reduce_flag)


def _all_reduce_flag(grads: list[torch.Tensor], overflowed: torch.Tensor) -> None:
    meshes = {id(grad.device_mesh): grad.device_mesh for grad in grads if isinstance(grad, DTensor)}
    groups = {group: mesh.device_type for mesh in meshes.values() for group in mesh.get_all_groups()}
    for group, device_type in groups.items():
        message = overflowed.to(current_device(device_type), copy=True).view(1)
        Communicator(group).all_reduce(Transfer(), message, dist.ReduceOp.MAX).wait("the overflow flag")
        overflowed.copy_(message.view_as(overflowed))
