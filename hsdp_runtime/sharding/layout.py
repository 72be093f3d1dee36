"""How several tensors, each split along dimension 0, share one message."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch

# HCCL prefers each rank's part of a message in multiples of 512 bytes.
ROW_ALIGNMENT_BYTES = 512
# Matrix kernels want aligned weights. In elements, so that casting a whole buffer keeps its layout.
WEIGHT_ALIGNMENT = 256


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def shard_range(length: int, ranks: int, rank: int) -> tuple[int, int]:
    """The indices along dimension 0 that `rank` owns, as `Shard(0)` deals them out."""
    step = -(-length // ranks)
    return min(rank * step, length), min((rank + 1) * step, length)


class Layout:
    """A message of `rows` rows, one for each rank, each `width` elements of `dtype` long.

    Tensor `i`, flattened and padded with zeros to `rows * chunks[i]` elements, has its r-th chunk at
    `offsets[i]` of row `r`. A layout with `flags` has one more element for each tensor from `flags_offset`
    on, in every row. The rest of a row is padding. A scalar counts as a tensor of one element.

    Unpacked, tensor `i` starts at `starts[i]` of a buffer of `unpacked_numel` elements, which has room for
    the padding too.
    """

    def __init__(
        self, shapes: Sequence[Sequence[int]], dtype: torch.dtype, rows: int, flags: bool = False
    ) -> None:
        self.shapes = [torch.Size(shape) for shape in shapes]
        self.dtype, self.rows, self.flags = dtype, rows, flags
        self.numels = [prod(shape) for shape in shapes]
        self.chunks = [-(-shape[0] // rows) * prod(shape[1:]) if shape else 1 for shape in shapes]
        alignment = ROW_ALIGNMENT_BYTES // dtype.itemsize
        *self.offsets, self.flags_offset = accumulate(self.chunks, initial=0)
        self.width = round_up(self.flags_offset + (len(shapes) if flags else 0), alignment)
        spans = (round_up(rows * chunk, WEIGHT_ALIGNMENT) for chunk in self.chunks)
        *self.starts, self.unpacked_numel = accumulate(spans, initial=0)
        #: One tensor that fills its rows: the message is the unpacked buffer.
        self.arrives_unpacked = self.chunks == [self.width] and self.unpacked_numel == rows * self.width
