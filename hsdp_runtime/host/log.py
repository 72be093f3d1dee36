"""This rank's record of the collectives that it has issued, which the ranks compare."""

from collections import deque
from typing import Any

import torch

from .report import Log

_REMEMBERED_COLLECTIVES = 4096
_REMEMBERED_DEVICE_WAITS = 1024


class CollectiveLog:
    """It covers the units' collectives since the last comparison."""

    def __init__(self, device: torch.device | None) -> None:
        """With a `device`, it also records how far that has come."""
        self._device = device
        self._entries: deque[str] = deque(maxlen=_REMEMBERED_COLLECTIVES)
        self.count = self.digest = self.comparisons = 0
        #: The collective that the host is launching, which is not logged yet.
        self.launching: str | None = None
        #: The device's latest waits: the number of each, what it was for, and an event recorded after it.
        self.device_waits: deque[tuple[int, str, Any]] = deque(maxlen=_REMEMBERED_DEVICE_WAITS)
        #: Collectives in flight whose owner is gone, such as a model deleted after a failed backward.
        self.orphans: list[Any] = []
        self._unmatched: list[Any] = []

    def add(self, collective: str, code: int) -> None:
        """`code` stands for the collective in the digest."""
        self._entries.append(collective)
        self.count += 1
        self.digest = hash((self.digest, code))  # that of integers is the same in every process

    def recent(self) -> Log:
        entries, launching = list(self._entries), self.launching
        return self.count - len(entries), [*entries, launching] if launching else entries

    def restart(self) -> None:
        """Call after each comparison."""
        self._entries.clear()
        self.count = self.digest = 0
        self.comparisons += 1

    def note_wait(self, what: str) -> None:
        """The host is past a wait. A device gets there later, and an event tells the watchdog when."""
        if self._device is not None:
            waits, module = self.device_waits, torch.get_device_module(self._device.type)
            event = waits[0][2] if len(waits) == waits.maxlen else module.Event()
            event.record(module.current_stream(self._device))
            waits.append((waits[-1][0] + 1 if waits else 0, what, event))

    def wait_for_orphans(self) -> None:
        while self.orphans:
            works, _buffers = self.orphans.pop(0)
            for work in works:
                work.wait()

    def give_up_on_orphans(self) -> None:
        """After a mismatch they may never end, so they are kept alive but not waited for."""
        self._unmatched += self.orphans
        self.orphans.clear()
