"""Streams, events and memory of one device, the same for NPU, CUDA and CPU."""

from contextlib import AbstractContextManager
from functools import cache, cached_property
from typing import Any

import torch

# Each device module has stream and event classes of its own, which must not be mixed with torch's.
Stream = Any
Event = Any


class Accelerator:
    """A device's side of the runtime. On a CPU, streams and events do nothing."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module = torch.get_device_module(device.type)
        self.asynchronous = device.type != "cpu"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Accelerator":
        return self

    @cached_property
    def transfer_stream(self) -> Stream:
        """The one side stream for copies to and from the host; NPUs have only 32 streams in all."""
        return self.module.Stream(self.device) if self.asynchronous else self.module.Stream()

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

    def empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(numel, dtype=dtype, device=self.device)

    def host_empty(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        """Pinned where there is a device, since a copy from pageable memory blocks the stream."""
        return torch.empty(numel, dtype=dtype, device="cpu", pin_memory=self.asynchronous)


@cache
def for_device(device: torch.device) -> Accelerator:
    """Call this as `accelerator.for_device`: tests put a stand-in device in its place."""
    return Accelerator(device)
