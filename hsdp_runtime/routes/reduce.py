"""The hops that sum gradients over ranks. Each use of one allocates, fills, launches and finishes, in turn.

Only the first two steps may run out of memory, so a rank never issues half of a collective.
"""

from collections import deque
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool, capacity
from ..comm.collectives import ALL_REDUCE, Communicator, Traffic, Transfer
from ..compat.tensors import has_private_format, version_of
from .layout import ShardLayout

# HCCL's all-to-all slows above its buffer of 200 MB, and CANN's sum casts all that it has received at once.
# So a larger message goes in pieces, which cost a copy.
_LARGEST_EXCHANGE_BYTES, _EXCHANGE_PIECE_BYTES = 190 * 2**20, 2**26
# A gradient that has to be cast goes in pieces too, so that its wide copy never exists whole. Each piece
# pays a ring's latency, which grows with the ranks.
_PIECE_BYTES, _PIECE_BYTES_FOR_EACH_RANK = 2**28, 2**20


class Dtypes(NamedTuple):
    #: Of the tensors that a hop is usually given.
    given: torch.dtype
    message: torch.dtype
    total: torch.dtype


class ScatterHop:
    """A reduce-scatter of tensors times `scale`. `also` then all-reduces the result, as scalars need."""

    def __init__(
        self,
        ranks: Communicator,
        layout: ShardLayout,
        dtypes: Dtypes,
        scale: float,
        traffic: Traffic,
        kind: str,
        also: Communicator | None = None,
    ) -> None:
        self.ranks, self.layout, self.dtypes, self.scale, self.also = ranks, layout, dtypes, scale, also
        self.traffic, self.kind, itemsize = traffic, kind, dtypes.message.itemsize
        self.converts = dtypes.message is not dtypes.given or scale != 1
        #: Whether each rank receives the others' rows, and sums them itself.
        self.exchanges = ranks.uses_all_to_all and dtypes.message is not dtypes.total
        piece_bytes = max(_PIECE_BYTES, ranks.size * _PIECE_BYTES_FOR_EACH_RANK)
        piece_bytes = _EXCHANGE_PIECE_BYTES if self.exchanges else piece_bytes
        #: How many elements of each rank's row a piece holds.
        self.step = max(piece_bytes // ranks.size // 512, 1) * 512 // itemsize
        #: For each of the layout's `splits`, whether it goes in pieces.
        self.in_pieces = [
            ranks.size * width * itemsize > _LARGEST_EXCHANGE_BYTES
            if self.exchanges
            else self.converts and (index > 0 or not layout.packed_width)
            for index, width in enumerate(layout.splits)
        ]
        pieces = [
            ranks.size * min(self.step, width - start)
            for width, is_cut in zip(layout.splits, self.in_pieces, strict=True)
            for start in range(0, width * is_cut, self.step)
        ]
        #: The sizes of the two buffers that take turns at being filled and travelling.
        self.staging = [max(pieces[first::2]) for first in range(min(len(pieces), 2))]
        #: The sizes of the buffers that an exchange receives into: the whole messages', then the pieces'.
        whole = [
            ranks.size * width
            for width, is_cut in zip(layout.splits, self.in_pieces, strict=True)
            if not is_cut
        ]
        self.receiving = whole + self.staging if self.exchanges else []
        self.nbytes = ranks.size * layout.width * itemsize if (also or ranks).size > 1 else 0
        #: The sizes of the buffers that come from the pool: the packed message's, then the staging ones'.
        self.pooled = [ranks.size * layout.packed_width] * bool(layout.packed_width) + self.staging
        pooled = sum(map(capacity, self.pooled))
        zeros = ranks.size * (layout.width - layout.packed_width)
        #: What `allocate` takes on a rank that has no gradients.
        self.bytes_to_allocate = (
            pooled + zeros + sum(self.receiving)
        ) * itemsize + layout.width * dtypes.total.itemsize

    def allocate(
        self, tensors: Sequence[Tensor | None], pool: BufferPool, earlier: Tensor | None = None
    ) -> "Scatter":
        """None stands for zeros. A hop that `exchanges` can add its sum to an `earlier` one, in place."""
        return Scatter(self, tensors, pool, earlier)


class Scatter:
    """One use of a `ScatterHop`. The compute stream allocates its buffers and waits for it."""

    def __init__(
        self, hop: ScatterHop, tensors: Sequence[Tensor | None], pool: BufferPool, earlier: Tensor | None
    ) -> None:
        layout, ranks, dtype, empty = hop.layout, hop.ranks.size, hop.dtypes.message, pool.accelerator.empty
        self.hop, self._pool, self._tensors, self.adds = hop, pool, tensors, earlier is not None
        #: This rank's flat shard of the sum, once `add_up` has run.
        self.total = empty(layout.width, hop.dtypes.total) if earlier is None else earlier
        self.transfers = [Transfer(hop.traffic.labels[hop.kind])]
        self._pooled = [pool.take(numel, dtype) for numel in hop.pooled]
        self._received = [empty(numel, dtype) for numel in hop.receiving]
        #: Flat, padded memory for each large tensor, or None until `fill` if its own will do.
        self._large: list[Tensor | None] = []
        for at, _, chunk in layout.large:
            self._large.append(None if self._can_send(at, ranks * chunk) else empty(ranks * chunk, dtype))
        self._in_place: list[tuple[int, Tensor, int]] = []
        self._error: str | None = None

    def _can_send(self, position: int, numel: int) -> bool:
        tensor, hop = self._tensors[position], self.hop
        return (
            tensor is not None
            and (hop.converts or tensor.dtype is hop.dtypes.message)
            and (tensor.layout, tensor.numel()) == (torch.strided, numel)
            and tensor.is_contiguous()
            and position not in hop.layout.interleaved
            and not (tensor.storage_offset() % 2 or tensor.is_conj() or tensor.is_neg())
            and not has_private_format(tensor)
        )

    def fill(self) -> None:
        """Copy into the messages what cannot travel in place. It may need small temporaries."""
        hop, layout, given = self.hop, self.hop.layout, self._tensors
        tensors = layout.as_rows(given) if layout.dims else given
        if layout.packed_width:
            small = [tensors[index] for index in layout.small] if layout.large else tensors
            layout.packings[hop.dtypes.message].pack(small, self._pooled[0], hop.scale)
        for index, (at, _, _) in enumerate(layout.large):
            tensor, message = tensors[at], self._large[index]
            if tensor is not None and message is None:
                self._in_place.append((at, tensor, version_of(tensor)))
                self._large[index] = tensor.view(-1)
            elif message is not None:
                filled = 0 if tensor is None else tensor.numel()
                if tensor is not None:
                    message[:filled].view(tensor.shape).copy_(tensor.to_dense())
                message[filled:].zero_()
        self._tensors = ()

    def launch(self) -> None:
        hop, layout, transfer = self.hop, self.hop.layout, self.transfers[0]
        messages, totals = self._pooled[: bool(layout.packed_width)], [self.total]
        if layout.large:
            totals = list(self.total.split_with_sizes(layout.splits))
            for place, whole in zip(layout.large, self._large, strict=True):
                assert whole is not None
                count = layout.slices[place.position]
                messages += whole.chunk(count) if count > 1 else [whole]
        if hop.staging:
            cut = list(compress(zip(totals, messages, strict=True), hop.in_pieces))
            are_whole = [not each for each in hop.in_pieces]
            totals, messages = list(compress(totals, are_whole)), list(compress(messages, are_whole))
        if messages:
            self._send(transfer, totals, messages, self._received)
        if hop.staging:
            stream = self._pool.accelerator.reduce_stream
            stream.keep(cut, self._received)
            stream.run(self._send_in_pieces, cut)
        # Unlike a reduce-scatter, an all-reduce gives every rank the same bits of a scalar.
        if hop.also is not None:
            hop.also.all_reduce(transfer, self.total)
        self._large, self._received = [], []

    def _send(
        self, transfer: Transfer, totals: list[Tensor], messages: list[Tensor], received: list[Tensor]
    ) -> None:
        ranks = self.hop.ranks
        if not self.adds:
            return ranks.reduce_scatter(transfer, totals, messages, received)
        for parts in zip(totals, messages, received, strict=False):
            ranks.exchange(transfer, *parts, adds=True)

    def _send_in_pieces(self, parts: list[tuple[Tensor, Tensor]]) -> None:
        """On the reduce stream, copy into one buffer while the other one travels."""
        hop, turns, in_flight = self.hop, len(self.hop.staging), deque[Transfer]()
        pieces = (
            piece
            for total, whole in parts
            for piece in zip(
                total.split(hop.step), whole.view(hop.ranks.size, -1).split(hop.step, 1), strict=True
            )
        )
        for index, (total, piece) in enumerate(pieces):
            if len(in_flight) == turns:
                hop.traffic.wait(hop.kind, in_flight[0])
                try:
                    in_flight.popleft().finish_sums()
                except torch.OutOfMemoryError as error:  # for a kernel's workspace; the other pieces must go
                    self._error = str(error)
            turn = index % turns - turns
            message = self._pooled[turn][: piece.numel()]
            message.view(piece.shape).copy_(piece)
            if hop.scale != 1:
                message.mul_(hop.scale)
            in_flight.append(Transfer(hop.traffic.labels[hop.kind]))
            received = [self._received[turn][: piece.numel()]] if hop.exchanges else []
            self._send(in_flight[-1], [total], [message], received)
        self.transfers += in_flight

    def wait(self) -> None:
        """Make the current stream wait. It must have waited for the reduce stream."""
        for transfer in self.transfers:
            self.hop.traffic.wait(self.hop.kind, transfer)

    @property
    def has_sums(self) -> bool:
        return bool(self.transfers[-1].sums or self.transfers[0].sums)

    def add_up(self) -> None:
        """After `wait`, sum what the backend only moved."""
        for transfer in self.transfers:
            transfer.finish_sums()

    def finish(self) -> list[int]:
        """After `wait`, free the messages. Returns the tensors that were overwritten while they travelled."""
        while self._pooled:
            self._pool.give_back(self._pooled.pop())
        sent, self._in_place, error, self._error = self._in_place, [], self._error, None
        if error is not None:
            raise torch.OutOfMemoryError(error)
        return [position for position, tensor, version in sent if version_of(tensor) != version]


class AllReduceHop:
    """An all-reduce of one flat tensor, in place."""

    kind, bytes_to_allocate = ALL_REDUCE, 0

    def __init__(
        self, ranks: Communicator, layout: ShardLayout, dtype: torch.dtype, traffic: Traffic
    ) -> None:
        self.ranks, self.layout, self.traffic = ranks, layout, traffic
        self.nbytes = layout.width * dtype.itemsize if ranks.size > 1 else 0

    def allocate(self, tensors: Sequence[Tensor], pool: BufferPool) -> "AllReduce":
        return AllReduce(self, *tensors)


class AllReduce:
    __slots__ = ("_transfer", "hop", "total")

    def __init__(self, hop: AllReduceHop, total: Tensor) -> None:
        self.hop, self.total = hop, total
        self._transfer: Transfer | None = None

    def fill(self) -> None:
        pass

    def launch(self) -> None:
        if self.hop.nbytes:
            self._transfer = Transfer(self.hop.traffic.labels[ALL_REDUCE])
            self.hop.ranks.all_reduce(self._transfer, self.total)

    def wait(self) -> None:
        if self._transfer is not None:
            self.hop.traffic.wait(ALL_REDUCE, self._transfer)

    def finish(self) -> list[int]:
        return []
