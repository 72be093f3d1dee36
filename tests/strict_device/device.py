"""The accelerator that the library sees: streams, events, counted memory and a trace."""

import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch
from weakref import WeakSet

import torch

from hsdp_runtime.comm.accelerator import Accelerator

from .memory import Region, has_bytes, unobserved
from .operators import OperatorWatcher
from .timeline import Stream, Timeline

HOST_READS = ("item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__")


@dataclass(frozen=True)
class Entry:
    """One line of the trace.

    action       kind
    issue, wait  all_gather, reduce_scatter, all_reduce or broadcast; `numel` counts the whole message
    copy         to_host, to_device or on_device (the last on side streams only)
    wait_event   the stream that the event was recorded on
    synchronize  the stream that the host waited for
    host_read    the Tensor method; `label` is the caller's file and line
    mark         none; `label` is the test's
    """

    action: str
    kind: str = ""
    stream: str = "compute"  # The current stream: compute or transfer.
    ranks: tuple[int, ...] = ()
    numel: int = 0
    dtype: torch.dtype | None = None
    number: int | None = None  # Pairs a collective's wait with its issue.
    label: str = ""

    @property
    def nbytes(self):
        return self.numel * self.dtype.itemsize if self.dtype else 0


class Event:
    def __init__(self, device, stream):
        self._device, self._stream, self._clock = device, stream, stream.mark()

    def wait(self, stream=None):
        stream = stream or self._device.current_stream()
        if self._device.honours_wait():
            self._device.log("wait_event", self._stream.name, stream=stream.name)
            self._device.timeline.wait(stream, self._clock)

    def synchronize(self):
        if self._device.honours_wait():
            self._device.synchronize_with(self._stream, self._clock)

    def query(self):
        """The device is as slow as can be: nothing is done until the host has synchronised."""
        return self._device.timeline.host.clock[self._stream] >= self._clock[self._stream]


class StrictDevice(Accelerator):
    def __init__(self, skip_wait=None):
        super().__init__(torch.device("cpu"))
        self.asynchronous = True
        self.timeline = Timeline()
        self.transfer_stream = Stream("transfer")
        self.trace = []
        self.waits = 0  # Calls so far of Work.wait, Accelerator.wait and Event.synchronize.
        self.in_operator = False
        self._skip_wait = skip_wait
        self._stream = self.timeline.compute
        self._device_storages = WeakSet()
        self._peak = 0

    def current_stream(self):
        return self._stream

    @contextmanager
    def use(self, stream):
        previous, self._stream = self._stream, stream
        try:
            with OperatorWatcher(self):
                yield
        finally:
            self._stream = previous

    def record(self):
        return Event(self, self._stream)

    def synchronize_with(self, stream, clock):
        self.log("synchronize", stream.name)
        self.timeline.wait(self.timeline.host, clock)

    def honours_wait(self):
        self.waits += 1
        return self.waits - 1 != self._skip_wait

    def empty(self, numel, dtype):
        buffer = self._allocate(numel, dtype, self._device_storages)
        self.note_fresh(buffer)
        self._update_peak()
        return buffer

    def host_empty(self, numel, dtype):
        return self._allocate(numel, dtype, self.timeline.host_storages)

    def _allocate(self, numel, dtype, storages):
        with unobserved():
            buffer = torch.empty(numel, dtype=dtype)
        storages.add(buffer.untyped_storage())
        self.poison(buffer)
        return buffer

    def is_host(self, tensor):
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
            return hasattr(tensor, "_local_tensor") and self.is_host(tensor._local_tensor)
        return tensor.untyped_storage() in self.timeline.host_storages

    def note_fresh(self, buffer):
        if has_bytes(buffer) and not self.is_host(buffer):
            self.timeline.note(self._stream, allocated=[Region(buffer)])

    def check_idle(self, buffer):
        if has_bytes(buffer):
            self.timeline.check_idle(Region(buffer))

    def poison(self, buffer):
        if has_bytes(buffer) and not (region := Region(buffer)).released:
            region.poison()

    @property
    def device_bytes(self):
        """Live bytes from `empty`; other tensors, such as activations, are not counted."""
        return sum(storage.nbytes() for storage in self._device_storages)

    @property
    def host_bytes(self):
        return sum(storage.nbytes() for storage in self.timeline.host_storages)

    @property
    def peak_device_bytes(self):
        return max(self._peak, self.device_bytes)

    def reset_peak(self):
        self._peak = self.device_bytes

    def _update_peak(self):
        self._peak = self.peak_device_bytes

    def log(self, action, kind="", **details):
        self._update_peak()  # A storage can also grow by resizing.
        self.trace.append(Entry(action, kind, **{"stream": self._stream.name, **details}))
        return self.trace[-1]

    def mark(self, label):
        self.log("mark", label=label)

    @contextmanager
    def counting_host_reads(self):
        """Yield a list that fills with the trace's entries for device values read on the host.

        CPU tensors that are not from `host_empty`, such as Adam's step counts, look like device tensors.
        """
        reads = []

        def counted(name, real):
            def read(tensor, *args, **kwargs):
                caller = sys._getframe(1)
                if not self.is_host(tensor) and caller.f_globals.get("__package__") != __package__:
                    place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
                    reads.append(self.log("host_read", name, numel=tensor.numel(), label=place))
                return real(tensor, *args, **kwargs)

            return read

        with ExitStack() as stack:
            for name in HOST_READS:
                stack.enter_context(
                    patch.object(torch.Tensor, name, counted(name, getattr(torch.Tensor, name)))
                )
            yield reads
