"""Which work is ordered after which, and when its results show.

Work really runs when it is issued, so that ranks never wait for each other in a new order. Only its result
is held back, with poison in its place. Order is kept in vector clocks: a stream's clock says how far each
stream is sure to have come before this one goes on.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from .memory import POISON, DeviceError, Region


class Stream:
    def __init__(self, name):
        self.name = name
        self.clock = Counter({self: 1})

    def mark(self):
        """A clock that covers the work issued so far, and none issued later."""
        clock = self.clock.copy()
        self.clock[self] += 1
        return clock


@dataclass(eq=False)
class Access:
    """A read or write that may still be under way."""

    what: str
    stream: Stream
    tick: int
    region: Region
    on_host: bool
    may_be_freed: bool
    expected: Any  # What the region must hold meanwhile, or None once later work may overwrite it.
    result: Callable | None  # Gives the bytes that a write leaves behind.


class Timeline:
    def __init__(self):
        self.compute, self.host = Stream("compute"), Stream("host")
        self.host_storages = WeakSet()
        self._owners = WeakKeyDictionary()  # storage -> the stream that allocated it
        self._history = WeakKeyDictionary()  # storage -> {(begin, end, stream, writes): latest tick}
        self._in_flight = []

    def on_host(self, region):
        return region.storage() in self.host_storages

    def note(self, stream, reads=(), writes=(), allocated=()):
        """Remember what `stream` touches now. Fresh memory counts as written: it may still be in use."""
        for region in allocated:
            self._owners[region.storage()] = stream
        for regions, writing in ((reads, False), (writes, True), (allocated, True)):
            for region in regions:
                history = self._history.setdefault(region.storage(), {})
                history[region.begin, region.end, stream, writing] = stream.clock[stream]

    @contextmanager
    def running(self, what, stream, reads, writes):
        """Check that `stream` may touch these regions, and show it what earlier work left in them."""
        stream.clock |= self.host.clock
        for regions, writing in ((reads, False), (writes, True)):
            for region in regions:
                self._check_order(what, stream, region, writing)
        self._in_flight = [a for a in self._in_flight if not (a.may_be_freed and a.region.released)]
        overwritten = self._overlapping(writes)
        needed = [*reads, *writes, *(access.region for access in overwritten)]
        hidden = [access for access in self._overlapping(needed) if access.result]
        for access in hidden:
            self._verify(access)
        for access in hidden:
            access.region.write(access.result())
        for access in overwritten:
            if not access.result:
                self._verify(access)
                access.expected = None
        try:
            yield
        finally:
            for access in hidden:
                access.region.poison()
        superseded = {a for a in overwritten if any(region.covers(a.region) for region in writes)}
        self._in_flight = [access for access in self._in_flight if access not in superseded]

    def launch(self, what, stream, reads, results):
        """Inside `running`: put work in flight. `results` pairs each written region with its `result`."""
        writes = [region for region, _ in results]
        self.note(stream, reads, writes)
        sources = [(region, None) for region in reads if not any(map(region.overlaps, writes))]
        for region, result in [*sources, *results]:
            on_host = self.on_host(region)
            # The pinned allocator tracks copies itself, and a stream reuses its own memory in order.
            may_be_freed = on_host or self._owners.get(region.storage()) is stream
            expected = POISON if result else region.read()
            tick = stream.clock[stream]
            self._in_flight.append(
                Access(what, stream, tick, region, on_host, may_be_freed, expected, result)
            )
        for region in writes:
            region.poison()

    def wait(self, stream, clock):
        """Order `stream` after `clock`, and let the work take effect that is now sure to be done."""
        stream.clock |= clock
        self.compute.clock |= self.host.clock
        for access in list(self._in_flight):
            observer = self.host if access.on_host else self.compute
            if observer.clock[access.stream] >= access.tick:
                self._complete(access)

    def finish(self):
        while self._in_flight:
            self._complete(self._in_flight[0])

    def check_idle(self, region):
        for access in self._overlapping([region]):
            raise DeviceError(f"a buffer was released while {access.what} was still in flight")

    def _overlapping(self, regions):
        return [access for access in self._in_flight if any(map(access.region.overlaps, regions))]

    def _check_order(self, what, stream, region, writing):
        history = self._history.get(region.storage())
        if history is None and not self.on_host(region):
            history = {(region.begin, region.end, self.compute, True): 1}
        for (begin, end, other, wrote), tick in (history or {}).items():
            conflicts = (wrote or writing) and begin < region.end and region.begin < end
            if conflicts and stream.clock[other] < tick:
                raise DeviceError(f"{what} has not waited for the {other.name} stream's work on its memory")

    def _verify(self, access):
        role = "output" if access.result else "input"
        if access.region.released:
            raise DeviceError(f"the {role} of {access.what} was released before anything waited for it")
        if access.expected is not None and not access.region.holds(access.expected):
            raise DeviceError(f"the {role} of {access.what} was changed before anything waited for it")

    def _complete(self, access):
        self._in_flight.remove(access)
        if access.may_be_freed and access.region.released:
            return
        self._verify(access)
        if access.result:
            access.region.write(access.result())
            for later in self._overlapping([access.region]):
                if later.result:
                    later.region.poison()
