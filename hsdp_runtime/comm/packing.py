"""Many tensors in one message: where each lies, and the copies in and out, in ATen's fused operators."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod

import torch
from torch import Tensor

from ..compat.tensors import concatenate_chunks

# Matrix kernels want aligned weights. In elements, so that casting a whole buffer keeps its layout.
WEIGHT_ALIGNMENT = 256
_LOOK_UP_NUMEL = 2**15
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def chunk_numel(shape: Sequence[int], ranks: int) -> int:
    """The elements of a tensor that each rank holds, with padding. A scalar counts as one element."""
    return -(-shape[0] // ranks) * prod(shape[1:]) if shape else 1


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as contiguous memory that holds its values in `dtype`; no copy if it already is."""
    return tensor.to_dense().to(dtype).contiguous().resolve_conj().resolve_neg()


class Packing:
    """A message of `rows` rows, one for each rank, each `width` elements of `dtype` long.

    Tensor `i`, flattened and padded with zeros to `rows * chunks[i]` elements, has its r-th chunk at
    `offsets[i]` of row `r`. From `used` on, a row is padding up to a multiple of `alignment`.

    Unpacked, tensor `i` starts at `starts[i]` of a buffer of `unpacked_numel` elements.
    """

    def __init__(
        self, shapes: Sequence[Sequence[int]], dtype: torch.dtype, rows: int, alignment: int
    ) -> None:
        self.shapes = [torch.Size(shape or [1]) for shape in shapes]
        self.dtype, self.rows = dtype, rows
        self.numels = [prod(shape) for shape in shapes]
        self.chunks = [chunk_numel(shape, rows) for shape in shapes]
        *self.offsets, self.used = accumulate(self.chunks, initial=0)
        self.width = round_up(self.used, alignment)
        spans = (round_up(rows * chunk, WEIGHT_ALIGNMENT) for chunk in self.chunks)
        *self.starts, self.unpacked_numel = accumulate(spans, initial=0)
        self._filled = [index for index, chunk in enumerate(self.chunks) if chunk]
        self._places = [
            ((rows, self.chunks[index]), (self.chunks[index], 1), self.starts[index])
            for index in self._filled
        ]
        self._padding = self.width - self.used
        self._splits = [chunk for chunk in (*self.chunks, self._padding) if chunk]
        # An NPU splits a message with a launch for each tensor. For a small one, such as a block's norms and
        # biases, a single look-up through a table of where each element comes from is quicker.
        self._looks_up = dtype in _FLOATS and self.unpacked_numel <= _LOOK_UP_NUMEL
        self._sources: Tensor | None = None

    def unpack(self, message: Tensor, unpacked: Tensor) -> None:
        """Put each tensor's chunks one after another from its start in `unpacked`, which may be longer.

        What lies between the tensors may be overwritten.
        """
        if not self._looks_up:
            self._split(message, unpacked)
            return
        if self._sources is None:
            self._sources = torch.zeros(self.unpacked_numel, dtype=torch.int32, device=message.device)
            self._split(torch.arange(len(message), dtype=torch.int32, device=message.device), self._sources)
        is_exact = unpacked.numel() == self.unpacked_numel
        torch.index_select(
            message, 0, self._sources, out=unpacked if is_exact else unpacked[: self.unpacked_numel]
        )

    def free_table(self) -> None:
        """The next `unpack` makes it again."""
        self._sources = None

    def _split(self, message: Tensor, unpacked: Tensor) -> None:
        base = unpacked.storage_offset()
        targets = [unpacked.as_strided(size, stride, base + start) for size, stride, start in self._places]
        if self._padding:
            # The fused kernels need the whole contiguous message, so its padding has to go somewhere.
            targets.append(message.new_empty(self.rows, self._padding))
        torch.split_with_sizes_copy(message.view(self.rows, -1), self._splits, 1, out=targets)

    def pack(self, tensors: Sequence[Tensor | None], message: Tensor, scale: float) -> None:
        """Write the whole message: each tensor in the message's dtype times `scale`, and zeros for None."""
        if all(tensor is None for tensor in tensors):
            message.zero_()
            return
        # Only widening from one half-precision dtype to fp32 is fused. Any other cast has to come first.
        dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
        is_fused = self.dtype is torch.float32 and dtypes in ({torch.bfloat16}, {torch.float16})
        dtype = dtypes.pop() if is_fused else self.dtype
        sources = []
        for index in self._filled:
            tensor = tensors[index]
            if tensor is None:
                tensor = message.new_zeros(self.shapes[index], dtype=dtype)
            elif tensor.dtype is not dtype or not tensor.is_contiguous():
                tensor = as_dense(tensor, dtype)
            sources.append(tensor if tensor.ndim else tensor.view(1))
        if self._padding:
            sources.append(message.new_zeros(self.rows * self._padding, dtype=dtype))
        concatenate_chunks(sources, 0, self.rows, out=message.view(self.rows, -1))
        if scale != 1:
            message.mul_(scale)
