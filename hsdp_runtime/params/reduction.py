"""The way of some gradients from autograd's unsharded tensors to the averaged shards in `.grad`."""

from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from functools import reduce
from zlib import crc32

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..comm.collectives import ALL_REDUCE, REDUCE_SCATTER, Communicator, Traffic, Transfer
from ..compat.tensors import has_private_format, version_of
from ..errors import HSDPError
from ..options import Options, ShardLevel
from .format import Format
from .layout import layout_for
from .param import ShardedParam

# A large gradient that has to be cast goes in pieces of this size, so that its wide copy never exists whole.
_PIECE_BYTES = 2**28


class Stage(IntEnum):
    """How far a gradient has come. It may wait at a stage for those of later micro-batches."""

    SCATTERING = 0  # being summed over the shard group
    SCATTERED = 1
    AVERAGING = 2  # scaled, and being summed over the replicas
    AVERAGED = 3


class Reduction:
    """The compute stream allocates the buffers and waits for the collectives. All arithmetic on large
    tensors runs on the reduce stream.
    """

    def __init__(
        self,
        params: list[ShardedParam],
        format: Format,
        shards: Communicator,
        options: Options,
        traffic: Traffic,
    ) -> None:
        first, topology = params[0], params[0].topology
        self.params, self._format, self._shards, self._traffic = params, format, shards, traffic
        self._topology, self._stream = topology, topology.accelerator.reduce_stream
        self.grad_dtype = first.grad_dtype
        #: The dtype of the sums.
        self.dtype = (
            self.grad_dtype if self.grad_dtype.is_complex else options.reduce_dtype or self.grad_dtype
        )
        if not topology.can_reduce(self.dtype):
            raise HSDPError(
                f"The gradient of '{first.name}' is {self.dtype}, which this device cannot reduce. "
                "Pass reduce_dtype=torch.float32."
            )
        # A narrow `reduce_dtype` saves traffic. It should not cost precision between micro-batches too.
        wide = torch.float32 if self.dtype is torch.float16 else self.dtype
        self._sum_dtype = torch.promote_types(wide, self.grad_dtype)
        # Level 1 adds up micro-batches before it sends them, and half precision would round that sum.
        is_narrow = (format.compute_dtype.itemsize, self.dtype) == (2, torch.float32)
        as_made = is_narrow and shards.widens and options.level != ShardLevel.SHARD_OPT
        self.message_dtype = format.compute_dtype if as_made else self.dtype
        shapes, dims = [param.shape for param in params], [param.dim for param in params]
        self.layout = layout_for(shapes, (self.message_dtype,), shards.size, topology.device, dims)
        # The mean is over all ranks that have a loss. An expert's mesh has fewer, but each of its ranks
        # brings the gradients from the tokens that others sent it.
        losses = first.data_parallel.size
        # The mean's divisor is applied to the shard. A sum in fp16 could overflow and a mean underflow, so
        # there the divisor's square root comes before the sums, and the rest after them.
        scale, root = options.grad_scale / losses, 2 ** (((losses - 1).bit_length() + 1) // 2)
        self._message_scale, self._shard_scale, self._final_scale = 1.0, scale, 1.0
        if self.dtype is torch.float16:
            self._message_scale, self._shard_scale, self._final_scale = 1 / root, 1.0, scale * root
        self._converts = self.message_dtype is not format.compute_dtype or self._message_scale != 1
        #: Equal on ranks whose messages carry the same parameters.
        self.checksum = crc32(" ".join(param.name for param in params).encode())
        self.reset()

    def reset(self) -> None:
        #: The flat shards of gradients at each stage.
        self.held: dict[Stage, list[Tensor]] = {}
        #: The parameters for which this rank has contributed a gradient.
        self.produced: set[ShardedParam] = set()
        self._transfers: list[Transfer] = []
        self._averaging: Transfer | None = None
        self._pooled: list[Tensor] = []
        self._sent_in_place: list[tuple[ShardedParam, Tensor, int]] = []

    def shed(self) -> None:
        """Free the gradients but remember their stages, on which the collectives still to come depend."""
        for transfer in self._transfers:
            self._traffic.wait(REDUCE_SCATTER, transfer)
        self.wait_for_average()
        stages = [max(stage, Stage.SCATTERED) for stage in self.held]
        self.reset()
        self.held = {stage: [] for stage in stages}

    @property
    def bytes_to_scatter(self) -> int:
        """At least what `start_scatter` and the all-reduce before it allocate on a rank with no gradients."""
        message = self._shards.size * self.layout.width * self.message_dtype.itemsize
        received = message if self.message_dtype is not self.dtype else 0
        pieces = min(2 * message, 2 * _PIECE_BYTES) if self._converts and self.layout.large else 0
        return (message + received + pieces) * 17 // 16 + 2 * self.layout.width * self.dtype.itemsize

    def _transfer(self, kind: str) -> Transfer:
        return Transfer(self._traffic.labels[kind])

    def start_scatter(self, grads: Sequence[Tensor | None], pool: BufferPool) -> int:
        """Start the sum over the shard group, with zeros for None. Returns the bytes of the messages."""
        layout, ranks, dtype = self.layout, self._shards.size, self.message_dtype
        total, transfer = pool.accelerator.empty(layout.width, self.dtype), self._transfer(REDUCE_SCATTER)
        totals, messages = total.split_with_sizes(layout.splits) if layout.large else [total], []
        grads = layout.as_rows(grads) if layout.dims else grads
        if layout.packed_width:
            messages.append(pool.take(ranks * layout.packed_width, dtype))
            small = [grads[index] for index in layout.small] if layout.large else grads
            layout.packings[dtype].pack(small, messages[0], self._message_scale)
        self._pooled, self._transfers = messages.copy(), [transfer]
        large = [self._as_message(grads[at], self.params[at], ranks * chunk) for at, _, chunk in layout.large]
        if len(layout.spans) > len(large):
            counts = (layout.slices[place.position] for place in layout.large)
            large = [part for whole, count in zip(large, counts, strict=True) for part in whole.chunk(count)]
        messages += [] if self._converts else large
        if messages:
            self._shards.reduce_scatter(transfer, totals[: len(messages)], messages)
        if large and self._converts:
            self._send_in_pieces(totals[len(messages) :], large, pool)
        # Unlike a reduce-scatter, an all-reduce gives every rank the same bits of a scalar.
        if not self.params[0].shape:
            self._topology.shard.all_reduce(transfer, total)
        self.held[Stage.SCATTERING] = [total]
        self.produced.update(
            [param for param, grad in zip(self.params, grads, strict=True) if grad is not None]
        )
        return ranks * layout.width * dtype.itemsize if self._topology.shard.size > 1 else 0

    def _as_message(self, grad: Tensor | None, param: ShardedParam, numel: int) -> Tensor:
        """A large gradient as flat, padded memory: autograd's own tensor wherever that will do."""
        if (
            grad is not None
            and (self._converts or grad.dtype is self.message_dtype)
            and (grad.layout, grad.numel()) == (torch.strided, numel)
            and grad.is_contiguous()
            and not (grad.storage_offset() % 2 or grad.is_conj() or grad.is_neg() or has_private_format(grad))
        ):
            self._sent_in_place.append((param, grad, version_of(grad)))
            return grad.view(-1)
        message = self._topology.accelerator.empty(numel, self.message_dtype)
        filled = 0 if grad is None else grad.numel()
        if grad is not None:
            message[:filled].view(grad.shape).copy_(grad.to_dense())
        message[filled:].zero_()
        return message

    def _send_in_pieces(self, totals: Sequence[Tensor], grads: list[Tensor], pool: BufferPool) -> None:
        """Cast and scale on the reduce stream, into one buffer while the other one travels."""
        ranks, dtype = self._shards.size, self.message_dtype
        step = max(_PIECE_BYTES // ranks // 512, 1) * 512 // dtype.itemsize
        pieces = [
            piece
            for total, grad in zip(totals, grads, strict=True)
            for piece in zip(total.split(step), grad.view(ranks, -1).split(step, dim=1), strict=True)
        ]
        turns = [pieces[first::2] for first in range(min(len(pieces), 2))]
        buffers = [pool.take(max(part.numel() for _, part in turn), dtype) for turn in turns]

        def send() -> None:
            in_flight: deque[Transfer] = deque()
            for index, (total, part) in enumerate(pieces):
                if len(in_flight) == len(buffers):
                    self._traffic.wait(REDUCE_SCATTER, in_flight[0])
                    in_flight.popleft().finish_sums()
                message = buffers[index % len(buffers)][: part.numel()]
                message.view(part.shape).copy_(part)
                if self._message_scale != 1:
                    message.mul_(self._message_scale)
                in_flight.append(self._transfer(REDUCE_SCATTER))
                self._shards.reduce_scatter(in_flight[-1], [total], [message])
            self._transfers += in_flight

        self._pooled += buffers
        self._stream.keep(grads)
        self._stream.run(send)

    def finish_scatter(self, pool: BufferPool) -> None:
        """Wait for the messages, and add their sum to that of earlier micro-batches."""
        transfers, self._transfers = self._transfers, []
        for transfer in transfers:
            self._traffic.wait(REDUCE_SCATTER, transfer)
        totals = self.held.get(Stage.SCATTERED, []) + self.held[Stage.SCATTERING]
        if len(totals) > 1 or transfers[-1].sums:
            self._stream.keep(totals, *(transfer.sums for transfer in transfers))
            if len(totals) > 1 and totals[0].dtype is not self._sum_dtype:
                wide = pool.accelerator.empty(self.layout.width, self._sum_dtype)
                totals = [self._stream.run(wide.copy_, totals[0]), *totals[1:]]
            totals = [self._stream.run(self._sum_up, transfers, totals)]
        self.held[Stage.SCATTERED] = totals
        del self.held[Stage.SCATTERING]
        while self._pooled:
            pool.give_back(self._pooled.pop())
        sent, self._sent_in_place = self._sent_in_place, []
        for param, grad, version in sent:
            if version_of(grad) != version:
                raise HSDPError(
                    f"The gradient of '{param.name}' was overwritten while it was being sent. A backward "
                    "function or hook must not reuse a tensor that it has returned. Return a clone."
                )

    def _sum_up(self, transfers: list[Transfer], totals: list[Tensor]) -> Tensor:
        for transfer in transfers:
            transfer.finish_sums()
        return reduce(self._add, totals)

    def _add(self, total: Tensor, more: Tensor) -> Tensor:
        return total.to(self._sum_dtype).add_(more)

    def start_average(self) -> None:
        """Scale, and start the sum over the replicas. While one is under way, newer gradients wait."""
        if Stage.SCATTERED in self.held and Stage.AVERAGING not in self.held:
            empty = self._topology.accelerator.empty
            (total,) = self.held[Stage.SCATTERED] or [empty(self.layout.width, self.dtype)]
            is_too_wide = total.dtype is not self.dtype and self._topology.replicate.size > 1
            message = empty(len(total), self.dtype) if is_too_wide else total
            self._stream.keep(total, message)
            self._stream.run(self._average, total, message)
            self.held[Stage.AVERAGING] = [message]
            del self.held[Stage.SCATTERED]

    def _average(self, total: Tensor, message: Tensor) -> None:
        if self._shard_scale != 1:
            total.mul_(self._shard_scale)
        if message is not total:
            message.copy_(total)
        replicas = self._topology.replicate
        if replicas.size > 1 and len(message):
            self._averaging = replicas.all_reduce(self._transfer(ALL_REDUCE), message)
            self._traffic.issued(ALL_REDUCE, message.nbytes)

    def wait_for_average(self) -> None:
        transfer, self._averaging = self._averaging, None
        if transfer is not None:
            self._traffic.wait(ALL_REDUCE, transfer)

    def finish_average(self, pool: BufferPool) -> None:
        if Stage.AVERAGING in self.held:
            self.wait_for_average()
            totals = [self._format.store_gradient(total, pool) for total in self.held[Stage.AVERAGING]]
            self.held.setdefault(Stage.AVERAGED, []).extend(totals)
            del self.held[Stage.AVERAGING]

    def merge_averages(self) -> None:
        """Keep one sum of what has been averaged. The reduce stream must have finished with it."""
        if self.held.get(Stage.AVERAGED):
            self.held[Stage.AVERAGED] = [reduce(self._add, self.held[Stage.AVERAGED])]

    def publish(self, used: Sequence[int]) -> list[ShardedParam]:
        """Add the gradients that some rank `used` to `.grad`, and return their parameters."""
        self.merge_averages()
        (total,) = self.held[Stage.AVERAGED]
        if self._final_scale != 1:
            total = total.to(torch.promote_types(total.dtype, self.grad_dtype)).mul_(self._final_scale)
        total = total.to(self.grad_dtype)
        self.reset()
        updated, base = [], total.storage_offset()
        for param, offset, is_used in zip(self.params, self.layout.offsets, used, strict=True):
            if is_used:
                param.add_to_grad(total.as_strided(param.local_shape, param.local_stride, base + offset))
                updated.append(param)
        return updated

    def erase(self, param: ShardedParam, as_zeros: bool) -> None:
        """Drop one parameter's gradient from every stage. Nothing may be in flight."""
        index = self.params.index(param)
        for totals in self.held.values():
            for total in totals:
                total.narrow(0, self.layout.offsets[index], self.layout.chunks[index]).zero_()
        if not as_zeros:
            self.produced.discard(param)
