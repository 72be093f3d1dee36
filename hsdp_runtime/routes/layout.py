"""Where a group's tensors lie: in each rank's flat shard, in messages, and in the unsharded buffer."""

from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from ..comm.cpu.copies import packing_class
from ..comm.packing import WEIGHT_ALIGNMENT, Packing, chunk_numel, round_up
from ..compat.tensors import Geometry, contiguous_strides

# HCCL prefers each rank's part of a message in multiples of 512 bytes.
_ALIGNMENT_BYTES = 512
# A matrix's padding may be this many elements before it costs more than the copies that avoid it.
_TOLERATED_PADDING = 2**20


def shard_dim(shape: torch.Size, ranks: int, taken: Collection[int] = ()) -> int:
    """Dimension 0, unless half of the ranks would get nothing but padding and another one divides better."""

    def padded(dim: int) -> int:
        return round_up(shape[dim], ranks) * (shape.numel() // shape[dim])

    if len(shape) < 2 or not shape.numel() or 2 * shape[0] > ranks:
        return 0
    if len(shape) == 2 and padded(0) - shape.numel() < _TOLERATED_PADDING:
        return 0
    choices = (dim for dim in range(1, len(shape)) if dim not in taken and shape[dim] >= ranks)
    return min(choices, key=padded, default=0)


def _large_bytes(ranks: int, device: torch.device) -> int:
    """From this size on, copying a tensor through a shared message costs more than a collective of its own.

    A collective's latency grows with the ranks at first, while the copy's cost depends on the size alone.
    """
    return 2**20 if device.type == "cpu" else min(ranks * 2**19, 2**26)


class Place(NamedTuple):
    """A large tensor: its index, and each rank's `chunk` elements of it, from `offset` on in a shard."""

    position: int
    offset: int
    chunk: int


class Interleaving(NamedTuple):
    """A tensor seen as `outer` x `length` x `inner` and sharded along `length`, so that the ranks' parts
    alternate in its memory. A collective needs each rank's part in one row.
    """

    outer: int
    length: int
    inner: int
    ranks: int

    @property
    def chunk(self) -> int:
        return self.outer * -(-self.length // self.ranks) * self.inner

    def _pairs(self, whole: torch.Tensor, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Views of the same elements in both orders: for the ranks with a full part, and for the next one."""
        outer, width = self.outer, self.chunk // self.outer
        whole = whole.reshape(outer, -1)
        full, rest = divmod(self.length * self.inner, width)
        parts = whole[:, : full * width].unflatten(1, (full, width))
        yield parts.transpose(0, 1), rows[:full].view(full, outer, width)
        if rest:
            yield whole[:, full * width :], rows[full, : outer * rest].view(outer, rest)

    def as_rows(self, whole: torch.Tensor) -> torch.Tensor:
        make = whole.new_zeros if self.length % self.ranks else whole.new_empty
        rows = make((self.ranks, self.chunk), layout=torch.strided)
        for source, target in self._pairs(whole.to_dense(), rows):
            target.copy_(source)
        return rows

    def restore(self, memory: torch.Tensor) -> None:
        """Turn the rows at the start of `memory` into the whole tensor."""
        rows = memory[: self.ranks * self.chunk].view(self.ranks, -1).clone()
        for target, source in self._pairs(memory[: self.outer * self.length * self.inner], rows):
            target.copy_(source)


class ShardLayout:
    """The small tensors come first, and share one packed message. Each large one travels in place.

    Tensor `i` has this rank's chunk at `offsets[i]` of a shard of `width` elements. Unsharded, it starts at
    `starts[i]` of a buffer of `unsharded_numel` elements. The counts hold for each of `dtypes`.

    It is sharded along `dims[i]`, or along 0 if `dims` is empty. Past dimension 0, it travels in place as
    `slices[i]` tensors if each of those is large, as one expert of a fused weight is. Otherwise it is among
    the `interleaved`, which are copied into the order of the ranks and back.
    """

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        dtypes: Sequence[torch.dtype],
        ranks: int,
        device: torch.device,
        packing: type[Packing],
        dims: Sequence[int],
    ) -> None:
        itemsize = min(dtype.itemsize for dtype in dtypes)
        alignment, large = _ALIGNMENT_BYTES // itemsize, _large_bytes(ranks, device) // itemsize

        def travels_in_place(chunk: int) -> bool:
            return chunk * ranks >= large and chunk % alignment == 0

        shapes, self.dims, self.slices = list(shapes), dims, [1] * len(shapes)
        self.interleaved: dict[int, Interleaving] = {}
        for index, dim in enumerate(dims):
            if dim:
                shape = shapes[index]
                order = Interleaving(prod(shape[:dim]), shape[dim], prod(shape[dim + 1 :]), ranks)
                shapes[index] = shape[dim:] if order.outer == 1 else torch.Size([ranks, order.chunk])
                if order.length % ranks == 0 and travels_in_place(order.chunk // order.outer):
                    self.slices[index] = order.outer
                elif order.outer > 1:
                    self.interleaved[index] = order
        self.chunks = [chunk_numel(shape, ranks) for shape in shapes]
        is_large = [*map(travels_in_place, self.chunks)]
        self.small = [index for index in range(len(shapes)) if not is_large[index]]
        small_shapes = [shapes[index] for index in self.small]
        self.packings = {dtype: packing(small_shapes, dtype, ranks, alignment) for dtype in dtypes}
        packed = self.packings[dtypes[0]]
        self.packed_width = self.width = packed.width
        self.unsharded_numel = packed.unpacked_numel
        self.offsets, self.starts = packed.offsets.copy(), packed.starts.copy()
        self.large: list[Place] = []
        #: Where in the unsharded buffer each all-gather in place writes: its start and its length.
        self.spans: list[tuple[int, int]] = []
        for index, chunk in enumerate(self.chunks):
            if is_large[index]:
                self.large.append(Place(index, self.width, chunk))
                self.offsets.insert(index, self.width)
                self.starts.insert(index, self.unsharded_numel)
                span = ranks * chunk // self.slices[index]
                self.spans += [(self.unsharded_numel + at * span, span) for at in range(self.slices[index])]
                self.width += chunk
                self.unsharded_numel += round_up(ranks * chunk, WEIGHT_ALIGNMENT)
        positions = sorted(range(len(shapes)), key=lambda at: (self.starts[at], self.chunks[at]))
        #: The starts in ascending order, and the tensor at each. Empty ones come before their neighbours.
        self.by_start = [self.starts[at] for at in positions], positions
        #: How a shard splits into the parts that travel.
        self.splits = [width for width in (packed.width, *(span // ranks for _, span in self.spans)) if width]

    def parts(self, shard: torch.Tensor, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
        """This rank's part of each tensor, as a view of a flat `shard`. `shapes` are those of the parts."""
        return _views(shard, self.offsets, shapes)

    def wholes(self, buffer: torch.Tensor, shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
        """Each tensor, as a view of an unsharded `buffer`."""
        return _views(buffer, self.starts, shapes)

    def as_rows(self, tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """The unsharded `tensors`, each with the ranks' parts one after another along dimension 0."""
        rows = list(tensors)
        for at, tensor in enumerate(tensors):
            if tensor is not None and self.dims[at]:
                order = self.interleaved.get(at)
                rows[at] = order.as_rows(tensor) if order else tensor.to_dense().flatten(0, self.dims[at])
        return rows


@lru_cache(maxsize=1024)
def places_of(shapes: tuple[torch.Size, ...], starts: tuple[int, ...]) -> Sequence[Geometry]:
    """Of contiguous tensors in a flat one. Repeated blocks share the result."""
    return [(shape, contiguous_strides(shape), start) for shape, start in zip(shapes, starts, strict=True)]


def _views(flat: torch.Tensor, starts: list[int], shapes: Sequence[torch.Size]) -> list[torch.Tensor]:
    base, places = flat.storage_offset(), places_of(tuple(shapes), tuple(starts))
    return [flat.as_strided(shape, strides, base + start) for shape, strides, start in places]


_in_use: WeakValueDictionary[object, ShardLayout] = WeakValueDictionary()


def layout_for(
    shapes: Sequence[torch.Size],
    dtypes: tuple[torch.dtype, ...],
    ranks: int,
    device: torch.device,
    dims: Sequence[int] = (),
) -> ShardLayout:
    """Repeated blocks share one."""
    key = tuple(shapes), dtypes, ranks, device, packing_class(device), tuple(dims) if any(dims) else ()
    return _in_use.get(key) or _in_use.setdefault(key, ShardLayout(*key))
