"""Splits swapped optimizer state into partitions, and lays each out in host buffers."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..comm.accelerator import Accelerator, PinnedArena
from .param_entry import ParamEntry

#: For each parameter, the keys of its state that are swapped.
SwappedKeys = Mapping[ParamEntry, tuple[str, ...]]


class HostView(NamedTuple):
    """One state tensor in host memory. `tensor` views a partition's buffer from element `offset` on."""

    tensor: torch.Tensor
    offset: int

    def within(self, buffer: torch.Tensor, offset: int) -> torch.Tensor:
        """A view of another buffer with the same shape and strides."""
        return _shaped_like(self.tensor, buffer, offset)


class Partition:
    """State tensors that move between the host and the device together."""

    def __init__(self, swapped: SwappedKeys, arenas: Mapping[torch.dtype, PinnedArena]) -> None:
        sizes: Counter[torch.dtype] = Counter()
        offsets = {}
        for entry, keys in swapped.items():
            for key in keys:
                offsets[entry, key] = sizes[entry.state_dtype]
                sizes[entry.state_dtype] += entry.target.numel()
        #: One buffer for each dtype. The widest comes first, so that all stay aligned when they are copied
        #: end to end into a staging buffer.
        self.buffers = {
            dtype: arenas[dtype].take(sizes[dtype], dtype).zero_()
            for dtype in sorted(sizes, key=lambda dtype: -dtype.itemsize)
        }
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers.values())
        self.host_views: dict[ParamEntry, dict[str, HostView]] = {entry: {} for entry in swapped}
        for (entry, key), offset in offsets.items():
            # Fused kernels need state with the strides that the optimizer itself would choose.
            template = torch.empty_like(entry.target, device="meta")
            self.host_views[entry][key] = HostView(
                _shaped_like(template, self.buffers[entry.state_dtype], offset), offset
            )


def _shaped_like(template: torch.Tensor, buffer: torch.Tensor, offset: int) -> torch.Tensor:
    return buffer.as_strided(template.shape, template.stride(), buffer.storage_offset() + offset)


def make_partitions(swapped: SwappedKeys, count: int, device: Accelerator) -> list[Partition]:
    """At most `count` partitions. They share pinned blocks, as each allocation is rounded up."""
    sizes = {
        entry: entry.target.numel() * entry.state_dtype.itemsize * len(keys)
        for entry, keys in swapped.items()
    }
    # `torch.save` refuses tensors of two dtypes in one storage, so each dtype has an arena of its own.
    arenas = {entry.state_dtype: PinnedArena(device) for entry in swapped}
    for dtype, arena in arenas.items():
        arena.expect(sum(size for entry, size in sizes.items() if entry.state_dtype is dtype))
    return [Partition(part, arenas) for part in _split_evenly(swapped, sizes, count)]


def _split_evenly(swapped: SwappedKeys, sizes: Mapping[ParamEntry, int], count: int) -> list[SwappedKeys]:
    """Parts of about equal bytes: each parameter, largest first, joins the lightest."""
    parts: list[dict[ParamEntry, tuple[str, ...]]] = [{} for _ in range(min(count, len(swapped)))]
    loads = [0] * len(parts)
    for entry in sorted(swapped, key=lambda entry: -sizes[entry]):
        lightest = loads.index(min(loads))
        parts[lightest][entry] = swapped[entry]
        loads[lightest] += sizes[entry]
    return list(parts)
