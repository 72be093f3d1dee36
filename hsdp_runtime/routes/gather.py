"""A hop that all-gathers a flat shard into a buffer of whole tensors."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool, capacity
from ..comm.collectives import Communicator, Traffic, Transfer
from .layout import ShardLayout

Allocate = Callable[[int, torch.dtype], Tensor]


class GatherHop:
    """`casts` are the dtypes of the copies that the shard goes through, on a side stream, before it is sent.

    With None, it is sent as it is from the compute stream.
    """

    def __init__(
        self,
        ranks: Communicator,
        layout: ShardLayout,
        dtype: torch.dtype,
        casts: Sequence[torch.dtype] | None,
        traffic: Traffic,
        kind: str,
    ) -> None:
        self.ranks, self.layout, self.dtype, self.casts = ranks, layout, dtype, casts
        self.traffic, self.kind = traffic, kind
        #: The size of its messages.
        self.nbytes = ranks.size * layout.width * dtype.itemsize if ranks.size > 1 else 0
        arriving = capacity(ranks.size * layout.packed_width) + layout.unsharded_numel * bool(layout.large)
        #: What a `Gather` takes.
        self.bytes_to_allocate = arriving * dtype.itemsize + layout.width * sum(
            each.itemsize for each in casts or ()
        )


class Gather:
    """One use of a `GatherHop`, which allocates when it is made and communicates only from `launch` on.

    Small tensors arrive in `message`, and large ones in place in `buffer`.
    """

    __slots__ = ("_allocate", "_pool", "buffer", "hop", "message", "transfer")

    def __init__(self, hop: GatherHop, shard: Tensor, pool: BufferPool, allocate: Allocate) -> None:
        layout, self.hop, self._pool, self._allocate = hop.layout, hop, pool, allocate
        self.message = (
            pool.take(hop.ranks.size * layout.packed_width, hop.dtype) if layout.packed_width else None
        )
        self.buffer = allocate(layout.unsharded_numel, hop.dtype) if layout.large else None
        self.transfer = Transfer(hop.traffic.labels[hop.kind])
        self.transfer.buffers.append(shard)
        for dtype in hop.casts or ():
            self.transfer.buffers.append(pool.accelerator.empty(layout.width, dtype))

    def launch(self) -> None:
        if self.hop.layout.width:
            if self.hop.casts is None:
                self._issue(self.transfer.buffers[0])
            else:
                self._pool.accelerator.gather_stream.run(self._cast_and_issue)

    def _cast_and_issue(self) -> None:
        transfer = self.transfer
        for source, target in pairwise(transfer.buffers):
            target.copy_(source, non_blocking=True)
        self._issue(transfer.buffers[-1])
        if not transfer.works:  # a group of one rank has no collective to wait for
            transfer.works.append(self._pool.accelerator.record())

    def _issue(self, shard: Tensor) -> None:
        layout, outputs = self.hop.layout, [] if self.message is None else [self.message]
        if self.buffer is not None:
            outputs += [self.buffer.narrow(0, start, length) for start, length in layout.spans]
        parts = shard.split_with_sizes(layout.splits) if len(outputs) > 1 else (shard,)
        self.hop.ranks.all_gather(self.transfer, outputs, parts)

    def finish(self) -> Tensor:
        """Make the compute stream wait, and return the buffer. After an error, it may be called again."""
        hop, layout = self.hop, self.hop.layout
        hop.traffic.wait(hop.kind, self.transfer)
        if self.buffer is None:  # only now, so that the message and the buffer coexist briefly
            self.buffer = self._allocate(layout.unsharded_numel, hop.dtype)
        if self.message is not None:
            layout.packings[hop.dtype].unpack(self.message, self.buffer)
            self._pool.give_back(self.message)
            self.message = None
        for index, order in layout.interleaved.items():
            order.restore(self.buffer[layout.starts[index] :])
        return self.buffer

    def discard(self) -> None:
        self.hop.traffic.wait(self.hop.kind, self.transfer)
        if self.message is not None:
            self._pool.give_back(self.message)
