"""Groups of whole state tensors that travel together, and their homes in host memory."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..comm.accelerator import Accelerator
from .slot import Slot

#: The state of each parameter that is swapped.
Wanted = Mapping[Slot, tuple[str, ...]]


class Home(NamedTuple):
    """Where one state tensor rests: `tensor` shows the elements from `offset` on in a host buffer."""

    tensor: torch.Tensor
    offset: int

    def within(self, buffer: torch.Tensor, offset: int) -> torch.Tensor:
        return _shaped_like(self.tensor, buffer, offset)


class Partition:
    def __init__(self, wanted: Wanted, device: Accelerator) -> None:
        sizes: Counter[torch.dtype] = Counter()
        offsets = {}
        for slot, keys in wanted.items():
            for key in keys:
                offsets[slot, key] = sizes[slot.state_dtype]
                sizes[slot.state_dtype] += slot.target.numel()
        #: Widest first, so that each starts on an element's boundary when they follow one another.
        self.buffers = {
            dtype: device.host_empty(sizes[dtype], dtype).zero_()
            for dtype in sorted(sizes, key=lambda dtype: -dtype.itemsize)
        }
        self.nbytes = sum(buffer.nbytes for buffer in self.buffers.values())
        self.homes: dict[Slot, dict[str, Home]] = {slot: {} for slot in wanted}
        for (slot, key), offset in offsets.items():
            # The strides that the optimizer would choose, on which its fused kernels insist.
            model = torch.empty_like(slot.target, device="meta")
            self.homes[slot][key] = Home(_shaped_like(model, self.buffers[slot.state_dtype], offset), offset)


def _shaped_like(model: torch.Tensor, buffer: torch.Tensor, offset: int) -> torch.Tensor:
    return buffer.as_strided(model.shape, model.stride(), buffer.storage_offset() + offset)


def split_evenly(wanted: Wanted, count: int) -> list[Wanted]:
    """At most `count` parts of about equal bytes: each parameter, largest first, joins the lightest."""
    sizes = {
        slot: slot.target.numel() * slot.state_dtype.itemsize * len(keys) for slot, keys in wanted.items()
    }
    parts: list[dict[Slot, tuple[str, ...]]] = [{} for _ in range(min(count, len(wanted)))]
    loads = [0] * len(parts)
    for slot in sorted(wanted, key=lambda slot: -sizes[slot]):
        lightest = loads.index(min(loads))
        parts[lightest][slot] = wanted[slot]
        loads[lightest] += sizes[slot]
    return list(parts)
