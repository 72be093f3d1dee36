"""Streams as clocks: when each piece of work would end, and whether two pieces race for the same bytes."""

import threading
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import _disable_current_modes

from . import pinned
from .native import backend
from .watching import DeviceError, Entry, Race, Watch, honours, log, program_line, report


@dataclass(frozen=True)
class Hardware:
    """Usable rates, in units a second. README.md gives the sources."""

    flops: float
    memory: float
    within_node: float
    between_nodes: float
    #: A full mesh gives a group of k ranks only (k - 1) / 7 of `within_node`.
    full_mesh: bool
    #: Whether a coalesced collective pays its latency once, or once for each tensor.
    coalesces: bool
    host_link: float = 25e9
    launch: float = 3e-6
    latency: float = 30e-6
    hop: float = 3e-6
    #: The host's time to issue a kernel, and a collective or a copy across the host link.
    issue: tuple = (15e-6, 100e-6)
    #: A kernel on a side stream delays the default stream by this share of its own time.
    contention: float = 0.5
    node: int = 8


HARDWARE = {
    "910b": Hardware(220e12, 1.05e12, 137e9, 20e9, full_mesh=True, coalesces=False),
    "h100": Hardware(650e12, 2.4e12, 330e9, 45e9, full_mesh=False, coalesces=True),
}


class Event:
    def __init__(self, enable_timing=False, **_):
        self.time, self.seen, self.role = 0.0, {}, ""

    def record(self, stream=None):
        stream = stream or current_stream()
        self.time, self.seen = max(stream.time, HOST.time), merged(stream.seen, HOST.seen)
        self.role = stream.role

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def synchronize(self):
        if honours(_host_wait()):
            _host_follows(self)

    def query(self):
        """As late as a device could be: done only once the host has waited."""
        return all(HOST.seen.get(stream, 0) >= count for stream, count in self.seen.items())

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


class Stream:
    """`seen` counts, for each stream, the work that is known to come before this one's next."""

    def __init__(self, device=None, priority=0, name="a side stream", role="side"):
        self.time, self.seen, self.name, self.role = 0.0, {}, name, role
        #: Freed memory that this stream will get again, while another stream may still use it.
        self.hazards = []
        STREAMS.append(self)

    @property
    def position(self):
        return self.seen.get(self, 0)

    def is_after(self, other, position):
        return max(self.seen.get(other, 0), HOST.seen.get(other, 0)) >= position

    def follow(self, event):
        """Wait as the device does by itself: no trace shows it, and no test can drop it."""
        self.time, self.seen = max(self.time, event.time), merged(self.seen, event.seen)

    def wait_event(self, event):
        if honours(Entry("wait_event", event.role, self.role)):
            self.follow(event)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        self.record_event().synchronize()

    def query(self):
        return self.record_event().query()


def block_host(stream):
    """Make the host wait for `stream`, as reading a value or a blocking copy does."""
    log(_host_wait())
    _host_follows(stream.record_event())


def synchronize(device=None):
    if honours(_host_wait()):
        _host_follows(*(stream.record_event() for stream in STREAMS))


def _host_wait():
    state.counts["host waits"] += 1
    return Entry("synchronize", stream=current_stream().role, label=program_line() if Watch.current else "")


def _host_follows(*events):
    for event in events:
        HOST.follow(event)
    if pinned.in_flight:
        unseen(pinned.arrive)(HOST.seen)


def unseen(function):
    """What the device does inside is nothing that a mode, autograd or autocast could see."""

    def below(*args, **kwargs):
        with (
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch._C._DisableAutocast(),
        ):
            if not torch._C._len_torch_dispatch_stack():
                return function(*args, **kwargs)
            with _disable_current_modes():
                return function(*args, **kwargs)

    return below


def merged(first, second):
    return first | {stream: count for stream, count in second.items() if count > first.get(stream, 0)}


STREAMS = []
HOST, DEFAULT = Stream(name="the host"), Stream(name="the default stream", role="compute")
_thread = threading.local()


def current_stream(device=None):
    return getattr(_thread, "stream", DEFAULT)


def set_stream(stream):
    _thread.stream = stream


class State:
    def __init__(self):
        self.hardware = HARDWARE["910b"]
        #: Operators on tensors with more elements are timed but not computed.
        self.compute_up_to = float("inf")
        #: Bytes of device memory; allocating more raises, as a device does.
        self.capacity = float("inf")
        self.counts = Counter()
        #: Set it to a list to get (stream, name, start, end) for each piece of work.
        self.trace = None
        #: When each link is free again.
        self.links = defaultdict(float)
        #: By address: the latest work on each part of a storage, and the stream that allocated it.
        self.uses = defaultdict(dict)
        self.owners = {}
        #: By stream and position: the collectives that their caller has yet to wait for.
        self.unwaited = {}


state = State()


def run(name, seconds, reads=(), writes=(), stream=None, links=(), is_kernel=True, guarded=False):
    """Put one piece of work on a stream. The allocator itself keeps the memory of `guarded` work safe."""
    stream = stream or current_stream()
    forget_freed()
    stream.seen = merged(stream.seen, HOST.seen)
    stream.seen[stream] = stream.position + 1
    for tensors, is_write in ((reads, False), (writes, True)):
        for tensor in tensors:
            _use(name, stream, tensor, is_write, guarded)
    HOST.time += state.hardware.issue[not is_kernel]
    start = max(stream.time, HOST.time, *(state.links[link] for link in links))
    stream.time = start + seconds
    state.links.update(dict.fromkeys(links, stream.time))
    if is_kernel:
        state.counts["kernels"] += 1
        if stream is not DEFAULT:
            DEFAULT.time += state.hardware.contention * seconds
    if state.trace is not None:
        state.trace.append((stream, name, start, stream.time))


def _use(name, stream, tensor, is_write, guarded):
    if not tensor.numel() or not (tensor.device.type == "npu" or tensor.is_pinned()):
        return
    low, high = pinned.span(tensor)
    uses = state.uses[tensor.untyped_storage().data_ptr()]
    for (other, start, end, wrote), (position, earlier, _) in list(uses.items()):
        if (wrote or is_write) and start < high and low < end and stream.seen.get(other, 0) < position:
            report(Race(f"{name} on {stream.name} does not wait for {earlier} on {other.name}"))
    uses[stream, low, high, is_write] = stream.position, name, guarded


def allocated(tensor):
    """A caching allocator hands a freed block to the next allocation on the stream that allocated it."""
    stream, storage = current_stream(), tensor.untyped_storage()
    if backend.allocated(False)[0] > state.capacity:
        size = storage.nbytes()
        storage.resize_(0)
        raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {size} bytes")
    forget_freed()
    _check_hazards(stream)
    if storage.nbytes():
        state.owners[storage.data_ptr()] = stream
        # Any work that this stream still has to do may use the block's earlier contents.
        earlier = stream.position, "the earlier users of its memory", True
        state.uses[storage.data_ptr()][stream, 0, storage.nbytes(), True] = earlier
    return tensor


def _check_hazards(stream):
    hazards, stream.hazards = stream.hazards, []
    for other, position, name in hazards:
        if not stream.is_after(other, position):
            report(Race(f"memory of {stream.name} was freed while {name} on {other.name} may still use it"))


def forget_freed():
    for address in backend.take_freed(True):
        state.uses.pop(address, None)
    too_early = None
    for address in backend.take_freed(False):
        owner = state.owners.pop(address, DEFAULT)
        for (other, *_), (position, name, guarded) in state.uses.pop(address, {}).items():
            if guarded or owner.is_after(other, position):
                continue
            if (other, position) in state.unwaited:
                too_early = name
            else:
                owner.hazards.append((other, position, name))
    if too_early:
        report(Race(f"a buffer of {too_early} was freed or resized before anything waited for it"))


def finish():
    """Report the faults that only show at the end, and let all work complete."""
    forget_freed()
    for stream in STREAMS:
        _check_hazards(stream)
    _host_follows(*(stream.record_event() for stream in STREAMS))
    unwaited, state.unwaited = state.unwaited, {}
    if unwaited:
        report(DeviceError(f"nothing waited for {', '.join(unwaited.values())}"))


@contextmanager
def watch(skip_wait=None):
    """Trace the work in this block, and finish it at the end.

    `skip_wait=n` drops the wait that is `waits[n]` in an undisturbed run.
    """
    outer = Watch.current
    Watch.current = watched = Watch(skip_wait)
    try:
        yield watched
        finish()
    finally:
        Watch.current = outer
        # After a failure, the work that is left over must not be blamed on what runs next.
        state.unwaited.clear()
        pinned.in_flight.clear()
        _host_follows(*(stream.record_event() for stream in STREAMS))
    if watched.faults:
        raise watched.faults[0]


def pinned_bytes():
    return backend.allocated(True)[0]


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []
    )
