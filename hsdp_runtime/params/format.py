"""How a group's shards are stored, and what is made of them before they travel."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from ..comm.accelerator import Accelerator, BufferPool
from ..comm.collectives import Transfer
from .layout import ShardLayout

Issue = Callable[[Tensor], None]


def compute_dtype(dtype: torch.dtype, param_dtype: torch.dtype | None) -> torch.dtype:
    # Dtypes of one byte are quantised storage, which the module decodes itself.
    return (dtype.is_floating_point and dtype.itemsize > 1 and param_dtype) or dtype


class Format:
    """Shards of `dtype` on the device, which the model computes with in `compute_dtype`."""

    on_host = False

    def __init__(self, dtype: torch.dtype, param_dtype: torch.dtype | None, accelerator: Accelerator) -> None:
        self.dtype, self.compute_dtype, self.accelerator = (
            dtype,
            compute_dtype(dtype, param_dtype),
            accelerator,
        )
        #: The dtype in which shards travel to a unit that computes.
        self.wire_dtype = self.compute_dtype

    def allocate(self, numel: int, pool: BufferPool) -> Tensor:
        return self.accelerator.empty(numel, self.dtype)

    def prepare(self, shard: Tensor, layout: ShardLayout, dtype: torch.dtype) -> tuple[Tensor, ShardLayout]:
        """The flat shard that is sent for a gather in `dtype`, and where its tensors lie."""
        return shard, layout

    def send(self, shard: Tensor, dtype: torch.dtype, transfer: Transfer, issue: Issue) -> None:
        """Call `issue` with the shard's values on the device and in `dtype`."""
        if dtype is self.dtype:
            issue(shard)
        else:
            self._send_through(shard, [dtype], transfer, issue)

    def store_gradient(self, total: Tensor, pool: BufferPool) -> Tensor:
        """Put an averaged gradient where the shards are."""
        return total

    def _send_through(
        self, shard: Tensor, dtypes: list[torch.dtype], transfer: Transfer, issue: Issue
    ) -> None:
        copies = [self.accelerator.empty(len(shard), dtype) for dtype in dtypes]
        transfer.buffers += copies

        def copy_and_issue() -> None:
            for source, target in pairwise([shard, *copies]):
                target.copy_(source, non_blocking=True)
            issue(copies[-1] if copies else shard)
            if not transfer.works:  # a group of one rank has no collective to wait for
                transfer.works.append(self.accelerator.record())

        self.accelerator.gather_stream.run(copy_and_issue)


class OffloadedFormat(Format):
    """Shards and their gradients in pinned host memory."""

    on_host = True

    def allocate(self, numel: int, pool: BufferPool) -> Tensor:
        return pool.pinned.take(numel, self.dtype)

    def send(self, shard: Tensor, dtype: torch.dtype, transfer: Transfer, issue: Issue) -> None:
        self.accelerator.has_host_copies = True
        # A direct copy from the host cannot cast, so the cast is a second copy.
        self._send_through(shard, list(dict.fromkeys([self.dtype, dtype])), transfer, issue)

    def store_gradient(self, total: Tensor, pool: BufferPool) -> Tensor:
        stream, self.accelerator.has_host_copies = self.accelerator.reduce_stream, True
        stream.keep(total)
        return stream.run(pool.pinned.take(len(total), total.dtype).copy_, total, True)
