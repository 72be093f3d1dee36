"""Reuse of flat buffers: page faults on a CPU and fragmentation on a device make fresh ones costly."""

from functools import lru_cache
from typing import Any

import torch

from ..comm.accelerator import Accelerator
from ..compat.tensors import shares_storage
from .layout import round_up

# A unit's messages and its gathered weights differ a little in size, and should serve one another.
_SLACK = 16


class BufferPool:
    """Never holds more than was once in use at one time: a new buffer displaces idle ones of its size."""

    def __init__(self, device: Accelerator) -> None:
        self._device = device
        self._idle: list[tuple[int, torch.Tensor]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "BufferPool":
        return BufferPool(self._device)

    @property
    def idle_bytes(self) -> int:
        return sum(capacity * buffer.itemsize for capacity, buffer in self._idle)

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        capacity = _capacity(numel)
        for index in reversed(range(len(self._idle))):  # the latest is the likeliest to be in cache
            size, buffer = self._idle[index]
            if buffer.dtype == dtype and numel <= size <= capacity + capacity // _SLACK:
                del self._idle[index]
                return _first(buffer, numel)
        wanted = capacity * dtype.itemsize
        while self._idle and wanted > 0:
            wanted -= self._idle.pop(0)[1].untyped_storage().nbytes()
        return _first(self._device.empty(capacity, dtype), numel)

    def give_back(self, buffer: torch.Tensor) -> bool:
        """Keep a buffer with no collective in flight, unless a view of it lives on and needs its bytes."""
        if shares_storage(buffer):
            return False
        self._idle.append((buffer.untyped_storage().nbytes() // buffer.itemsize, buffer))
        return True


@lru_cache(maxsize=1024)
def _capacity(numel: int) -> int:
    """Rounded up by less than the slack, so that sizes which are close become equal."""
    step = 2 ** max(0, (numel // _SLACK).bit_length() - 1)
    return round_up(numel, step)


def _first(buffer: torch.Tensor, numel: int) -> torch.Tensor:
    # A view would keep `buffer` alive and so count as a second user of the storage; `.data` does not.
    return buffer if buffer.numel() == numel else buffer.as_strided((numel,), (1,)).data
