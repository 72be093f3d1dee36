"""Inside `join()`: which collective comes next, when ranks want different ones.

Each rank states its need. All serve the one that comes earliest in a step, and the others state theirs again.
"""

import heapq
from enum import IntEnum
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary
from zlib import crc32

from ..comm.host import HostChannel, Topic
from ..errors import HSDPError
from ..sharding.unit import UNIT_ID_BITS, Unit

if TYPE_CHECKING:
    from .scheduler import HSDPScheduler

_PLACE_BITS = 20


class Need(IntEnum):
    PREFETCH = 0
    FORWARD = 1
    BACKWARD = 2
    REDUCE = 3
    MEET = 4
    LEAVE = 5


# A request is one integer, so that the earliest is a minimum: stage, place, whether it reduces, unit id.
_REDUCES = 1 << UNIT_ID_BITS
_WHAT = 2 * _REDUCES - 1
_STAGE_SHIFT = UNIT_ID_BITS + 1 + _PLACE_BITS


class Turns:
    """Shared by all models on the same ranks, since a rank that waits must be able to serve any of them."""

    def __init__(self, channel: HostChannel) -> None:
        self.channel = channel
        self.schedulers: WeakValueDictionary[int, HSDPScheduler] = WeakValueDictionary()
        self.active = False
        #: A backward failed on this rank, and what it had added to the others' shards cannot be taken back.
        self.spoiled = False
        #: Pairs of units seen to run one after the other, which the ranks have not compared yet.
        self.new_pairs: set[tuple[int, int]] = set()
        self._pairs: set[tuple[int, int]] = set()
        self._places: dict[int, int] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Turns":
        return self

    def take(self, need: Need, unit: Unit) -> bool:
        """Wait until all ranks are ready for this collective. A prefetch happens only if all ask for it."""
        if not self.active:
            return True
        place = self._place(unit.id)
        stage, place = (need, place) if need <= Need.FORWARD else (Need.BACKWARD, 2**_PLACE_BITS - 1 - place)
        what = unit.id | (_REDUCES if need == Need.REDUCE else 0)
        request = stage << _STAGE_SHIFT | place << UNIT_ID_BITS + 1 | what
        trains = crc32(bytes(unit.gradients.trainable())) if need == Need.REDUCE else 0
        while True:
            first, last = self._exchange(request, trains)
            if first >> _STAGE_SHIFT == Need.PREFETCH:
                if need == Need.PREFETCH:
                    return first == last
            elif first & _WHAT == what:
                return True
            else:
                self._serve(first)

    def wait_for_all(self, need: Need) -> bool:
        """Serve the others until each has come to `MEET` or `LEAVE`; returns whether all came to the same."""
        while True:
            first, last = self._exchange(need << _STAGE_SHIFT)
            stage = first >> _STAGE_SHIFT
            if stage >= Need.MEET:
                return first == last
            if stage != Need.PREFETCH:
                self._serve(first)

    def _exchange(self, request: int, trains: int = 0) -> tuple[int, int]:
        (first, last), (low, high) = self.channel.extremes(Topic.INSIDE_JOIN, request, trains)
        # Ranks at different points of a step may have frozen different parameters, as a GAN's do.
        if first & _REDUCES and (first != last or low != high):
            gradients = self._scheduler(first).unit.gradients
            gradients.plan_with(self.channel.maximum(gradients.trainable(), Topic.INSIDE_JOIN))
        return first, last

    def _scheduler(self, request: int) -> "HSDPScheduler":
        scheduler = self.schedulers.get(request & _REDUCES - 1)
        if scheduler is None:
            raise HSDPError(
                "Inside join(), another rank runs a sharded model that this rank does not have. "
                "Shard, copy and delete models on all ranks alike."
            )
        return scheduler

    def _serve(self, request: int) -> None:
        scheduler = self._scheduler(request)
        if request & _REDUCES:
            scheduler.runtime.reducer.stand_by(scheduler.unit, scatter=True)
        else:
            scheduler.unit.serve_gather()

    def _place(self, unit_id: int) -> int:
        """Any order gives the right result. The order of execution keeps ranks that skip units in step."""
        if unit_id not in self._places:
            self._sort()
        return self._places[unit_id]

    def observe(self, earlier: Unit, later: Unit) -> None:
        if earlier is not later and (earlier.id, later.id) not in self._pairs:
            self.new_pairs.add((earlier.id, later.id))

    def learn(self, pairs: set[tuple[int, int]]) -> None:
        """Take in every rank's `new_pairs`."""
        self.new_pairs = set()
        if pairs:
            self._pairs |= pairs
            self._sort()

    def _sort(self) -> None:
        """Put units in the order of their making, except where one was seen to run before another."""
        made = {unit_id: index for index, unit_id in enumerate(self.schedulers)}
        self._pairs = {pair for pair in self._pairs if pair[0] in made and pair[1] in made}
        followers: dict[int, list[int]] = {unit_id: [] for unit_id in made}
        awaited = dict.fromkeys(made, 0)
        for earlier, later in self._pairs:
            followers[earlier].append(later)
            awaited[later] += 1
        # Units in a cycle are never free of predecessors; they come out once nothing else is left.
        heap = sorted((awaited[unit_id] > 0, index, unit_id) for unit_id, index in made.items())
        self._places = {}
        while heap:
            *_, unit_id = heapq.heappop(heap)
            if unit_id not in self._places:
                self._places[unit_id] = len(self._places)
                for later in followers[unit_id]:
                    awaited[later] -= 1
                    if not awaited[later]:
                        heapq.heappush(heap, (False, made[later], later))


def turns_of(channel: HostChannel) -> Turns:
    if channel.turns is None:
        channel.turns = Turns(channel)
    return channel.turns
