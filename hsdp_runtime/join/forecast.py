"""What `join()` learns from earlier blocks: the order of the units, and which collectives will come next."""

import heapq
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..params.gradients import Trainable
from ..scheduler.scheduler import Registry

#: It bounds the collectives that are wasted when a block turns out shorter than the last.
_LONGEST_RUN = 128
_REMEMBERED_BLOCKS = 4
_MOST_PATIENCE = 32


class Collective(NamedTuple):
    unit_id: int
    #: What a reduction carries. None stands for an all-gather.
    trainable: Trainable | None
    forward: bool
    sync: bool


class UnitOrder:
    """Any order of units gives the right result. That of execution keeps ranks that skip units in step."""

    def __init__(self, registry: Registry) -> None:
        self._schedulers = registry.schedulers
        #: Pairs of units seen to run one after the other, which the ranks have not compared yet.
        self.new_pairs: set[tuple[int, int]] = set()
        self._pairs: set[tuple[int, int]] = set()
        self._places: dict[int, int] = {}

    def place(self, unit_id: int) -> int:
        if unit_id not in self._places:
            self._sort()
        return self._places[unit_id]

    def note(self, earlier_id: int, later_id: int) -> None:
        if earlier_id != later_id and (earlier_id, later_id) not in self._pairs:
            self.new_pairs.add((earlier_id, later_id))

    def learn(self, pairs: set[tuple[int, int]]) -> None:
        """Take in every rank's `new_pairs`."""
        self.new_pairs = set()
        if pairs:
            self._pairs |= pairs
            self._sort()

    def _sort(self) -> None:
        """Put units in the order of their making, except where one was seen to run before another."""
        made = {unit_id: index for index, unit_id in enumerate(self._schedulers)}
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


class Forecast:
    """The collectives of recent blocks in which all ranks wanted the same. It is equal on every rank."""

    def __init__(self) -> None:
        self._blocks: deque[list[Collective]] = deque(maxlen=_REMEMBERED_BLOCKS)
        # After each wrong forecast, twice as many unanimous blocks must pass before the next. As many
        # right ones in a row halve that number again.
        self._patience, self._streak = 1, 0
        self._restart()

    def _restart(self) -> None:
        self._issued: list[Collective] = []
        self._alike = list(self._blocks) if self._streak >= self._patience else []

    def note(self, collective: Collective) -> None:
        count = len(self._issued)
        self._issued.append(collective)
        self._alike = [block for block in self._alike if block[count : count + 1] == [collective]]

    def following(self) -> Iterator[Collective]:
        """What came next in all the blocks that began like this one."""
        count = len(self._issued)
        for options in zip(*(block[count : count + _LONGEST_RUN] for block in self._alike), strict=False):
            if len(set(options)) > 1:
                return
            yield options[0]

    def end_block(self, was_unanimous: bool, was_wrong: bool) -> None:
        self._streak = self._streak + 1 if was_unanimous and not was_wrong else 0
        if self._streak >= 2 * self._patience > 2:
            self._patience //= 2
            self._streak = self._patience
        if was_wrong:
            self._patience = min(2 * self._patience, _MOST_PATIENCE)
            self._blocks.clear()
        elif was_unanimous and self._issued and self._issued not in self._blocks:
            self._blocks.append(self._issued)
        self._restart()
