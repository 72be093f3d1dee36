"""Splits swapped optimizer state into partitions, and lays each out in host buffers."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..comm.accelerator import Accelerator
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

    def __init__(self, swapped: SwappedKeys, device: Accelerator) -> None:
        sizes: Counter[torch.dtype] = Counter()
        offsets = {}
        for entry, keys in swapped.items():
            for key in keys:
                offsets[entry, key] = sizes[entry.state_dtype]
                sizes[entry.state_dtype] += entry.target.numel()
        #: One buffer for each dtype. The widest comes first, so that all stay aligned when they are copied
        #: end to end into a staging buffer.
        self.buffers = {
            dtype: device.host_empty(sizes[dtype], dtype).zero_()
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


def split_evenly(swapped: SwappedKeys, count: int) -> list[SwappedKeys]:
    """At most `count` parts of about equal bytes: each parameter, largest first, joins the lightest."""
    sizes = {
        entry: entry.target.numel() * entry.state_dtype.itemsize * len(keys)
        for entry, keys in swapped.items()
    }
    parts: list[dict[ParamEntry, tuple[str, ...]]] = [{} for _ in range(min(count, len(swapped)))]
    loads = [0] * len(parts)
    for entry in sorted(swapped, key=lambda entry: -sizes[entry]):
        lightest = loads.index(min(loads))
        parts[lightest][entry] = swapped[entry]
        loads[lightest] += sizes[entry]
    return list(parts)
