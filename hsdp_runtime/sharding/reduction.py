"""The gradients of one message, on their way from whole and local to sharded and averaged."""

from collections.abc import Sequence
from zlib import crc32

import torch

from ..comm.collectives import Transfer
from ..comm.mesh import Topology
from .bucket import message_format
from .copies import add
from .param import ShardedParam
from .pool import BufferPool
from .traffic import ALL_REDUCE, REDUCE_SCATTER, Traffic


class Reduction:
    """Gradients pass through `whole`, `partial` and `finished`, and may wait in each for more to add.

    A flag for each parameter rides along, so that the sum tells whether any rank had a gradient.
    Scalars are summed by an all-reduce, which unlike a reduce-scatter gives every rank the same bits.
    """

    def __init__(
        self, params: Sequence[ShardedParam], dtype: torch.dtype, topology: Topology, traffic: Traffic
    ) -> None:
        self.params, self._topology, self._traffic = params, topology, traffic
        rows = topology.shard.size if params[0].shape else 1
        shapes = tuple(param.shape for param in params)
        self.layout, self._copies = message_format(shapes, dtype, rows, True, topology.accelerator)
        self.grad_dtype = params[0].grad_dtype
        #: Equal on ranks whose messages carry the same parameters.
        self.checksum = crc32(" ".join(param.name for param in params).encode())
        #: Which gradients this rank has contributed to. If all, it need not read the flags.
        self.produced = [False] * len(params)
        self.whole: torch.Tensor | None = None
        self.partial: torch.Tensor | None = None
        self.finished: list[torch.Tensor] = []
        self._scattering: tuple[Transfer, torch.Tensor, torch.Tensor] | None = None
        self._averaging: tuple[Transfer, torch.Tensor] | None = None

    @property
    def is_empty(self) -> bool:
        in_flight = self._scattering or self._averaging
        return self.whole is None and self.partial is None and not self.finished and not in_flight

    def pack(self, grads: Sequence[torch.Tensor | None], scale: float, pool: BufferPool) -> None:
        # Scaling before the sum keeps fp16 from overflowing.
        message = pool.take(self.layout.rows * self.layout.width, self.layout.dtype)
        self._copies.pack(grads, message, scale)
        self.produced = [
            before or grad is not None for before, grad in zip(self.produced, grads, strict=True)
        ]
        if self.whole is None:
            self.whole = message
        else:
            self.whole = self._sum(self.whole, message)
            pool.give_back(message)

    def start_scatter(self) -> int:
        """Returns the size of the message in bytes."""
        assert self.whole is not None and self._scattering is None
        message, self.whole = _as(self.layout.dtype, self.whole), None
        group = self._topology.shard
        if self.layout.rows == 1:
            self._scattering = group.all_reduce(message), message, message
        else:
            total = self._topology.accelerator.empty(self.layout.width, self.layout.dtype)
            self._scattering = group.reduce_scatter(total, message, add), message, total
        return message.nbytes if group.size > 1 else 0

    def finish_scatter(self, pool: BufferPool) -> None:
        if self._scattering:
            (transfer, message, total), self._scattering = self._scattering, None
            self._traffic.wait(REDUCE_SCATTER, transfer)
            if message is not total:
                pool.give_back(message)
            self.partial = total if self.partial is None else self._sum(self.partial, total)

    def start_average(self) -> None:
        """Sum `partial` over the replicas. If a sum is under way, what came since waits for the next."""
        group = self._topology.replicate
        if self.partial is not None and self._averaging is None and group.size > 1:
            message, self.partial = _as(self.layout.dtype, self.partial), None
            self._averaging = group.all_reduce(message), message
            self._traffic.issued(ALL_REDUCE, message.nbytes)

    def wait_for_average(self) -> None:
        if self._averaging:
            self._traffic.wait(ALL_REDUCE, self._averaging[0])

    def finish_average(self, to_host: bool) -> None:
        if self._averaging:
            self.wait_for_average()
            (_, total), self._averaging = self._averaging, None
        elif self.partial is not None and self._topology.replicate.size == 1:
            total, self.partial = self.partial, None
        else:
            return
        if to_host:
            total = self._topology.accelerator.host_empty(total.numel(), total.dtype).copy_(
                total, non_blocking=True
            )
        self.finished.append(total)

    def total(self) -> torch.Tensor:
        """The sum of `finished`, which it replaces. Copies to the host must have ended."""
        while len(self.finished) > 1:
            later = self.finished.pop(1)
            self.finished[0] = self._sum(self.finished[0], later)
        return self.finished[0]

    def erase(self, position: int, keep_flag: bool) -> None:
        """Drop one parameter's gradient from every stage. Nothing may be in flight."""
        start, flag = self.layout.offsets[position], self.layout.flags_offset + position
        averaged = self._averaging[1] if self._averaging else None
        for stage in (self.whole, self.partial, averaged, *self.finished):
            if stage is not None:
                rows = stage.view(-1, self.layout.width)
                rows[:, start : start + self.layout.chunks[position]].zero_()
                if not keep_flag:
                    rows[:, flag].zero_()
        self.produced[position] &= keep_flag

    def reset(self) -> None:
        self.whole = self.partial = self._scattering = self._averaging = None
        self.finished = []
        self.produced = [False] * len(self.params)

    def _sum(self, total: torch.Tensor, more: torch.Tensor) -> torch.Tensor:
        # A narrow `reduce_dtype` saves traffic; it should not cost precision between micro-batches too.
        total = total.to(torch.promote_types(total.dtype, self.grad_dtype))
        add(total, [more])
        return total


def _as(dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype is dtype else tensor.to(dtype)  # `to` is slow even when it does nothing
