"""How a group's shards are stored, and what is made of them before they travel."""

import torch
from torch import Tensor

from ..comm.accelerator import Accelerator, BufferPool


def compute_dtype(dtype: torch.dtype, param_dtype: torch.dtype | None) -> torch.dtype:
    # Dtypes of one byte are quantised storage, which the module decodes itself.
    return (dtype.is_floating_point and dtype.itemsize > 1 and param_dtype) or dtype


class Format:
    """Shards of `dtype` on the device, which the model computes with in `compute_dtype`."""

    on_host = False

    def __init__(self, dtype: torch.dtype, param_dtype: torch.dtype | None, accelerator: Accelerator) -> None:
        self.dtype, self.accelerator = dtype, accelerator
        self.compute_dtype = compute_dtype(dtype, param_dtype)

    def allocate(self, numel: int, pool: BufferPool) -> Tensor:
        return self.accelerator.empty(numel, self.dtype)

    def casts_for(self, dtype: torch.dtype) -> list[torch.dtype] | None:
        """The dtypes of the copies that bring a shard to the device in `dtype`, or None if it needs none."""
        return None if dtype is self.dtype else [dtype]

    def store_gradient(self, total: Tensor, pool: BufferPool) -> Tensor:
        """Put an averaged gradient where the shards are."""
        return total


class OffloadedFormat(Format):
    """Shards and their gradients in pinned host memory."""

    on_host = True

    def allocate(self, numel: int, pool: BufferPool) -> Tensor:
        return pool.pinned.take(numel, self.dtype)

    def casts_for(self, dtype: torch.dtype) -> list[torch.dtype]:
        """A direct copy from the host cannot cast, so the cast is a second copy."""
        return list(dict.fromkeys([self.dtype, dtype]))

    def store_gradient(self, total: Tensor, pool: BufferPool) -> Tensor:
        stream, self.accelerator.has_host_copies = self.accelerator.reduce_stream, True
        stream.keep(total)
        return stream.run(pool.pinned.take(len(total), total.dtype).copy_, total, True)
