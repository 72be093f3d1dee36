"""Streams, events and memory of one device, the same for NPU, CUDA and CPU."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache, cached_property, lru_cache
from typing import Any, TypeVar

import torch

from ..compat.tensors import alias, storage_id, storage_users

# Each device module has stream and event classes of its own, which must not be mixed with torch's.
Stream = Any
Event = Any
Result = TypeVar("Result")

ALIGNMENT_BYTES = 512
# A unit's messages and its unsharded weights differ a little in size, and should serve one another.
_SLACK = 16


class Accelerator:
    """A device's side of the runtime. On a CPU, streams and events do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = torch.get_device_module(device.type)
        self.asynchronous = device.type != "cpu"
        #: Offloaded shards or gradients have been copied since the host last waited.
        self.has_host_copies = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        return self

    @cached_property
    def transfer_stream(self) -> Stream:
        """For swapping and for background saves. NPUs have only 32 streams, so each is made once."""
        return self.new_stream() if self.asynchronous else self.module.Stream()

    def new_stream(self) -> Stream:
        """With high priority, so that its copies and casts do not queue behind matrix products."""
        return self.module.Stream(self.device, priority=-1)

    @cached_property
    def gather_stream(self) -> "SideStream":
        """For the copies and casts that come before an all-gather."""
        return SideStream(self)

    @cached_property
    def reduce_stream(self) -> "SideStream":
        """For the casts, sums and copies around the reduction of gradients."""
        return SideStream(self)

    def current_stream(self) -> Stream:
        return self.module.current_stream(self.device)

    def use(self, stream: Stream) -> AbstractContextManager[Any]:
        return self.module.stream(stream)

    def record(self) -> Event:
        """Mark the work issued so far on the current stream. `synchronize()` makes the host wait for it."""
        event = self.module.Event()
        event.record(self.current_stream())
        return event

    def wait(self, event: Event) -> None:
        """Make the current stream, not the host, wait for `event`."""
        event.wait(self.current_stream())

    def copy_aside(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Event:
        """Copy each (target, source) between the device and pinned memory, on the transfer stream.

        The current stream may still be writing a source, or using memory that was reused for a target, so
        the copies wait for it. Keep its tensors alive until it or the host has waited for the returned event.
        """
        ready = self.record()
        with self.use(self.transfer_stream):
            self.wait(ready)
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            return self.record()

    def finish_host_copies(self) -> None:
        """Call before the program may touch offloaded tensors, once compute has waited for their copies."""
        if self.has_host_copies:
            self.has_host_copies = False
            self.record().synchronize()

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(numel, dtype=dtype, device=self.device)

    def host_empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Pinned where there is a device, since a copy from pageable memory blocks the stream."""
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=self.asynchronous)


class SideStream:
    """Work that overlaps the compute stream. On a CPU it runs at once.

    An allocator hands freed memory straight back to the stream that allocated it. So a tensor from the
    compute stream that work here uses must stay alive until `join`, which is what `keep` is for.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._stream = accelerator.new_stream() if accelerator.asynchronous else None
        self._kept: list[object] = []
        self._is_busy = False

    def run(self, work: Callable[..., Result], *args: Any) -> Result:
        """Call `work` on this stream, behind all that the compute stream has been given so far."""
        if self._stream is None:
            return work(*args)
        self._stream.wait_stream(self._accelerator.current_stream())
        self._is_busy = True
        with self._accelerator.use(self._stream):
            return work(*args)

    @property
    def is_current(self) -> bool:
        return self._stream is not None and self._accelerator.current_stream() == self._stream

    def keep(self, *tensors: object) -> None:
        if self._stream is not None:
            self._kept += tensors

    def join(self) -> None:
        """Make the compute stream wait for this one."""
        if self._is_busy:
            self._accelerator.current_stream().wait_stream(self._stream)
            self._is_busy, self._kept = False, []


class PinnedArena:
    """Pinned allocations are rounded up to a power of two, so this cuts buffers out of such blocks."""

    def __init__(self, accelerator: Accelerator, reuses: bool = False) -> None:
        """A block lives as long as its buffers. If the arena `reuses` it, it then serves new ones."""
        self._accelerator, self._reuses = accelerator, reuses
        self._kept: list[torch.UntypedStorage] = []
        self.expect(0)

    def expect(self, nbytes: int) -> None:
        """Start afresh, for buffers of about this many bytes in all."""
        self.expected = nbytes
        self._free: list[torch.Tensor] = []
        for storage in self._kept if nbytes else ():
            block = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
            if storage_users(storage_id(block)) == 2:  # `block` and `storage`
                self._free.append(block)

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        size = -(-max(numel * dtype.itemsize, 1) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        index = next((index for index, rest in enumerate(self._free) if len(rest) >= size), -1)
        if index == -1:
            power = max((size - 1).bit_length(), max(self.expected, 1).bit_length() - 1)
            self._free.append(self._accelerator.host_empty(2**power, torch.uint8))
            if self._reuses:
                self._kept.append(self._free[-1].untyped_storage())
        buffer, self._free[index] = self._free[index][:size], self._free[index][size:]
        self.expected -= size
        return buffer.view(dtype)[:numel].data  # `.data` gives it a version counter of its own


class BufferPool:
    """Reuses a model's flat buffers. New ones cost page faults on a CPU, and fragment a device's memory.

    It never holds more than was once in use at one time: a new buffer displaces idle ones of its size.
    It needs no events either. A buffer comes back only after the compute stream has waited for all work
    on it, and a side stream starts behind the compute stream.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self.pinned = PinnedArena(accelerator)
        #: With the bytes of their storages. The latest is first, as it is the likeliest to be in cache.
        self._idle: list[tuple[int, torch.Tensor]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "BufferPool":
        return BufferPool(self.accelerator)

    def take(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        least, most = _fitting_bytes(numel, dtype)
        for index, (size, buffer) in enumerate(self._idle):
            if least <= size <= most and buffer.dtype is dtype:
                del self._idle[index]
                break
            del buffer  # a new one may displace it
        else:
            buffer = self._displace(capacity(numel), dtype)
        # A view would keep `buffer` alive and so count as a second user of the storage; an alias does not.
        return buffer if buffer.numel() == numel else alias(buffer, (numel,), (1,), 0)

    def _displace(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        room = numel * dtype.itemsize
        while self._idle and room > 0:
            room -= self._idle.pop()[0]
        return self.accelerator.empty(numel, dtype)

    def give_back(self, buffer: torch.Tensor) -> bool:
        """Keep a buffer with no work in flight, unless a view of it lives on and needs its bytes."""
        storage = buffer.untyped_storage()
        if storage_users(storage_id(buffer)) > 2:  # `buffer` and `storage`
            return False
        self._idle.insert(0, (storage.nbytes(), buffer))
        return True

    def end_step(self) -> None:
        self.pinned.expect(0)
        self.release_idle()

    def release_idle(self) -> None:
        """A device's allocator caches by itself, and the loss or the optimizer can use the memory."""
        if self.accelerator.asynchronous:
            self._idle.clear()


@lru_cache(maxsize=1024)
def _fitting_bytes(numel: int, dtype: torch.dtype) -> tuple[int, int]:
    """The smallest and the largest buffer that may serve `numel`."""
    room = capacity(numel) * dtype.itemsize
    return numel * dtype.itemsize, room + room // _SLACK


def capacity(numel: int) -> int:
    """What a pool allocates for `numel`: rounded up by less than the slack, so that close sizes are equal."""
    step = 2 ** max(0, (numel // _SLACK).bit_length() - 1)
    return -(-numel // step) * step


@cache
def for_device(device: torch.device) -> Accelerator:
    return Accelerator(device)
