"""The copies in ATen's fused operators, for devices and for CPUs without the extension."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hsdp_runtime.compat.fused import concatenate_chunks
from hsdp_runtime.sharding.layout import Layout

_HALVES = (torch.bfloat16, torch.float16)
_LARGEST_FLOAT32 = torch.finfo(torch.float32).max


def plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` as contiguous memory that holds its values in `dtype`; no copy if it already is."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    return tensor.to(dtype).contiguous().resolve_conj().resolve_neg()


class AtenCopies:
    """Trusts its arguments, which `Copies` has checked."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._filled = [index for index, chunk in enumerate(layout.chunks) if chunk]
        self._shapes = [shape or torch.Size([1]) for shape in layout.shapes]
        self._tail = layout.width - layout.flags_offset
        chunks = [layout.chunks[index] for index in self._filled]
        self._splits = [*chunks, self._tail] if self._tail else chunks
        self._places = [
            ((layout.rows, chunk), (chunk, 1), layout.starts[index])
            for index, chunk in zip(self._filled, chunks, strict=True)
        ]

    def unpack(self, message: Tensor, unpacked: Tensor) -> None:
        if not self._places:
            return
        rows, base = self._layout.rows, unpacked.storage_offset()
        targets = [unpacked.as_strided(size, stride, base + start) for size, stride, start in self._places]
        if self._tail:
            # The fused kernels need the whole contiguous message, so its padding has to go somewhere.
            targets.append(message.new_empty(rows, self._tail))
        torch.split_with_sizes_copy(message.view(rows, -1), self._splits, 1, out=targets)

    def pack(self, tensors: Sequence[Tensor | None], message: Tensor, scale: float) -> None:
        if not tensors:
            return
        layout = self._layout
        if not 0 < scale <= _LARGEST_FLOAT32:
            # Scaling the whole message would turn its padding into -0 or NaN.
            tensors = [None if tensor is None else plain(tensor, layout.dtype) * scale for tensor in tensors]
            scale = 1
        matrix = message.view(layout.rows, layout.width)
        concatenate_chunks(self._sources(tensors, message), matrix)
        if scale != 1:
            message.mul_(scale)
        flags = matrix.narrow(1, layout.flags_offset, len(tensors))
        if all(tensor is not None for tensor in tensors):
            flags.fill_(1)
        else:
            # Assembled on the device, since a copy from the host would block.
            no, yes = message.new_zeros(1), message.new_ones(1)
            flags.copy_(torch.cat([no if tensor is None else yes for tensor in tensors]))

    def _sources(self, tensors: Sequence[Tensor | None], message: Tensor) -> list[Tensor]:
        """What to concatenate, in one dtype, with zeros for missing tensors and for the end of each row."""
        layout = self._layout
        dtype = self._source_dtype(tensors)
        missing = [layout.numels[index] for index in self._filled if tensors[index] is None]
        zeros = message.new_zeros(max([layout.rows * self._tail, *missing]), dtype=dtype)
        sources = []
        for index in self._filled:
            tensor, shape = tensors[index], self._shapes[index]
            if tensor is None:
                tensor = zeros[: layout.numels[index]]
            elif tensor.dtype is not dtype or not tensor.is_contiguous():
                tensor = plain(tensor, dtype)
            sources.append(tensor if tensor.shape == shape else tensor.view(shape))
        return [*sources, zeros[: layout.rows * self._tail]]

    def _source_dtype(self, tensors: Sequence[Tensor | None]) -> torch.dtype:
        """Only widening from one half-precision dtype to fp32 is fused; any other cast comes first."""
        dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
        if self._layout.dtype is torch.float32 and len(dtypes) == 1 and dtypes.issubset(_HALVES):
            return dtypes.pop()
        return self._layout.dtype
