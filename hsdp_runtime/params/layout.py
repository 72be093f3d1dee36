"""Where a group's tensors lie: in each rank's flat shard, in messages, and in the unsharded buffer."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch

from ..comm.cpu.copies import packing_class
from ..comm.packing import WEIGHT_ALIGNMENT, Packing, chunk_numel, round_up

# HCCL prefers each rank's part of a message in multiples of 512 bytes.
_ALIGNMENT_BYTES = 512


def shard_range(length: int, ranks: int, rank: int) -> tuple[int, int]:
    """The indices along dimension 0 that `rank` owns, as `Shard(0)` deals them out."""
    step = -(-length // ranks)
    return min(rank * step, length), min((rank + 1) * step, length)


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


class ShardLayout:
    """The small tensors come first, and share one packed message. Each large one travels in place.

    Tensor `i` has this rank's chunk at `offsets[i]` of a shard of `width` elements. Unsharded, it starts at
    `starts[i]` of a buffer of `unsharded_numel` elements. The counts hold for each of `dtypes`.
    """

    def __init__(
        self,
        shapes: Sequence[torch.Size],
        dtypes: Sequence[torch.dtype],
        ranks: int,
        device: torch.device,
        packing: type[Packing],
    ) -> None:
        itemsize = min(dtype.itemsize for dtype in dtypes)
        alignment, large = _ALIGNMENT_BYTES // itemsize, _large_bytes(ranks, device) // itemsize
        self.chunks = [chunk_numel(shape, ranks) for shape in shapes]
        is_large = [chunk * ranks >= large and chunk % alignment == 0 for chunk in self.chunks]
        self.small = [index for index in range(len(shapes)) if not is_large[index]]
        small_shapes = [shapes[index] for index in self.small]
        self.packings = {dtype: packing(small_shapes, dtype, ranks, alignment) for dtype in dtypes}
        packed = self.packings[dtypes[0]]
        self.packed_width = self.width = packed.width
        self.unsharded_numel = packed.unpacked_numel
        self.offsets, self.starts = packed.offsets.copy(), packed.starts.copy()
        self.large: list[Place] = []
        for index, chunk in enumerate(self.chunks):
            if is_large[index]:
                self.large.append(Place(index, self.width, chunk))
                self.offsets.insert(index, self.width)
                self.starts.insert(index, self.unsharded_numel)
                self.width += chunk
                self.unsharded_numel += round_up(ranks * chunk, WEIGHT_ALIGNMENT)
        positions = sorted(range(len(shapes)), key=lambda at: (self.starts[at], self.chunks[at]))
        #: The starts in ascending order, and the tensor at each. Empty ones come before their neighbours.
        self.by_start = [self.starts[at] for at in positions], positions
        #: How a shard splits into the parts that travel.
        self.splits = [width for width in (packed.width, *(place.chunk for place in self.large)) if width]


_in_use: WeakValueDictionary[object, ShardLayout] = WeakValueDictionary()


def layout_for(
    shapes: Sequence[torch.Size], dtypes: tuple[torch.dtype, ...], ranks: int, device: torch.device
) -> ShardLayout:
    """Repeated blocks share one."""
    key = tuple(shapes), dtypes, ranks, device, packing_class(device)
    return _in_use.get(key) or _in_use.setdefault(key, ShardLayout(*key))
