"""A unit's record of its collectives: counted for `stats`, logged for the comparison between ranks."""

from time import perf_counter

from ..comm.collectives import Transfer
from ..comm.host import HostChannel

KINDS = GATHER, REDUCE_SCATTER, ALL_REDUCE = "all-gather", "reduce-scatter", "all-reduce"


class Traffic:
    def __init__(self, name: str, unit_id: int, channel: HostChannel) -> None:
        self.unit_id, self._channel = unit_id, channel
        self.rename(name)
        self.reset()

    def rename(self, name: str) -> None:
        self.name = name
        self._labels = {kind: f"the {kind} of '{name}'" for kind in KINDS}

    def reset(self) -> None:
        self.counts = dict.fromkeys(KINDS, 0)
        self.bytes = dict.fromkeys(KINDS, 0)
        self.wait_seconds = 0.0
        self.peak_resident_bytes = 0

    def issued(self, kind: str, message_bytes: int, contents: int = 0) -> None:
        """`contents` tells apart the messages of one unit that carry different parameters."""
        self.counts[kind] += 1
        self.bytes[kind] += message_bytes
        self._channel.log(self._labels[kind], len(KINDS) * self.unit_id + KINDS.index(kind) + contents)

    def wait(self, kind: str, transfer: Transfer) -> None:
        start = perf_counter()
        transfer.wait(self._labels[kind])
        self.wait_seconds += perf_counter() - start
