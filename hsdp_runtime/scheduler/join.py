"""`model.join()`: which collective comes next, when ranks may want different ones.

Each rank states its need on the host. All serve the one that comes earliest in a step, and the others state
theirs again. Where a block goes as earlier ones went on all ranks, one exchange covers a whole run of
collectives, and a rank that leaves that path serves the rest of the run before it asks for anything else.
"""

import heapq
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple
from zlib import crc32

import torch.distributed as dist

from ..comm.host import Topic
from ..comm.quorum import calling_line
from ..errors import HSDPError
from .coordinator import Coordinator, Lockstep, Trainable
from .reducer import trainable_in
from .residency import UNIT_ID_BITS
from .runtime import Runtime
from .scheduler import HSDPScheduler


class Need(IntEnum):
    PREFETCH = 0
    FORWARD = 1
    BACKWARD = 2
    READ = 3
    MEET = 4
    LEAVE = 5


# A request is one integer, so that the earliest is a minimum: need, place, whether it reduces, unit id.
_PLACE_BITS = 20
_REDUCES = 1 << UNIT_ID_BITS
_WHAT = 2 * _REDUCES - 1
_NEED_SHIFT = UNIT_ID_BITS + 1 + _PLACE_BITS
#: It bounds the collectives that are wasted when a block turns out shorter than the last.
_LONGEST_RUN = 128
_REMEMBERED_BLOCKS = 4


class Collective(NamedTuple):
    unit_id: int
    #: What a reduction carries. None stands for an all-gather.
    trainable: Trainable | None
    forward: bool
    sync: bool


class UnitOrder:
    """Any order of units gives the right result. That of execution keeps ranks that skip units in step."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._schedulers = coordinator.schedulers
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
        # After each wrong forecast, twice as many unanimous blocks must pass before the next.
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
        if was_wrong:
            self._patience *= 2
            self._blocks.clear()
        elif was_unanimous and self._issued and self._issued not in self._blocks:
            self._blocks.append(self._issued)
        self._restart()


class Joined(Lockstep):
    finishes_gradients = False

    def __init__(self, coordinator: Coordinator) -> None:
        super().__init__(coordinator.channel)
        self._schedulers = coordinator.schedulers
        self._order, self._forecast = UnitOrder(coordinator), Forecast()
        #: The collectives that all ranks have agreed to issue next.
        self._run: deque[Collective] = deque()
        self._is_unanimous, self._left_run = True, False
        # What a failed backward had added to the other ranks' shards cannot be taken back.
        self._is_spoiled = False

    def admit_gather(self, unit_id: int, forward: bool, sync: bool) -> None:
        self._take(Collective(unit_id, None, forward, sync))

    def admit_prefetch(self, unit_id: int, forward: bool, sync: bool) -> bool:
        wanted = Collective(unit_id, None, forward, sync)
        if not self._run:
            return self._negotiate(Need.PREFETCH, wanted)[1] is not None
        is_next = self._run[0][:2] == wanted[:2]
        self._left_run |= not is_next
        if is_next:
            self._forecast.note(self._run.popleft())
        return is_next

    def admit_reduction(self, unit_id: int, trainable: Trainable, sync: bool) -> tuple[Trainable, bool]:
        agreed = self._take(Collective(unit_id, trainable, False, sync))
        return agreed.trainable or trainable, agreed.sync

    def note_order(self, earlier_id: int, later_id: int) -> None:
        self._order.note(earlier_id, later_id)

    def meet(self) -> None:
        self.settle(Need.MEET)

    def maximum(self, values: list[int]) -> None:
        return None

    def any_rank(self, flag: bool) -> bool:
        return flag  # the others serve a gather that only this rank wants

    def agree_on_read(self, ranks: list[int], what: str, must: bool) -> bool:
        mine = crc32(f"{what} {calling_line()}".encode())
        while True:
            if self._wait_for(Need.READ) != (Need.READ, Need.READ):
                return False
            is_first = self.channel.ranks[0] == dist.get_rank()
            (low, high), (_, firsts) = self.channel.extremes(Topic.INSIDE_JOIN, mine, mine if is_first else 0)
            if low == high or mine == firsts:  # among different reads, the first rank's is taken for a log
                return low == high

    def note_failed_backward(self) -> bool:
        self._is_spoiled = True
        return False

    def note_zero_grad(self, name: str) -> None:
        raise HSDPError(
            f"zero_grad() cleared '{name}' inside join(), where one rank's gradients cannot be told from "
            "the others'. Call it before or after the block."
        )

    def _take(self, wanted: Collective) -> Collective:
        """Serve the other ranks until it is the turn of `wanted`."""
        while True:
            if self._serve_run(until=wanted):
                self._forecast.note(self._run[0])
                return self._run.popleft()
            _, agreed = self._negotiate(Need.FORWARD if wanted.forward else Need.BACKWARD, wanted)
            if agreed is not None:
                if (agreed.unit_id, agreed.trainable is None) == (wanted.unit_id, wanted.trainable is None):
                    return agreed
                self._serve(agreed)

    def _serve_run(self, until: Collective | None = None) -> bool:
        """Returns whether the run has `until`, which is then next."""
        while self._run and (until is None or self._run[0][:2] != until[:2]):
            self._left_run = True
            self._forecast.note(self._run[0])
            self._serve(self._run.popleft())
        return bool(self._run)

    def _wait_for(self, need: Need) -> tuple[int, int]:
        """Serve the others until none wants a collective. Returns the earliest and the latest need then."""
        while True:
            self._serve_run()
            needs, agreed = self._negotiate(need, None)
            if needs[0] >= min(need, Need.MEET):
                return needs
            if agreed is not None:
                self._serve(agreed)

    def _negotiate(self, need: Need, wanted: Collective | None) -> tuple[tuple[int, int], Collective | None]:
        """One exchange. Returns the earliest and the latest need, and the collective that all issue next."""
        request, carries, sync, forward = need << _NEED_SHIFT, 0, True, False
        if wanted is not None:
            place, sync, forward = self._order.place(wanted.unit_id), wanted.sync, wanted.forward
            place = 2**_PLACE_BITS - 1 - place if need is Need.BACKWARD else place
            request |= place << UNIT_ID_BITS + 1 | wanted.unit_id
            if wanted.trainable is not None:
                request, carries = request | _REDUCES, crc32(bytes(wanted.trainable))
        ranges = self.channel.extremes(Topic.INSIDE_JOIN, request, carries, sync, forward)
        (first, last), (low, high), (all_sync, _), (all_forward, _) = ranges
        needs, is_unanimous = (first >> _NEED_SHIFT, last >> _NEED_SHIFT), (first, low) == (last, high)
        self._is_unanimous &= is_unanimous
        # A prefetch happens only if all ask for it.
        if needs[0] >= Need.READ or (needs[0] == Need.PREFETCH and not is_unanimous):
            return needs, None
        scheduler, trainable = self._scheduler(first & _REDUCES - 1), None
        if first & _REDUCES:
            trainable = trainable_in(scheduler.unit)
            if not is_unanimous:  # ranks at different points of a step may have frozen different parameters
                trainable = tuple(map(bool, self.channel.maximum(list(trainable), Topic.INSIDE_JOIN)))
        agreed = Collective(scheduler.unit.id, trainable, bool(all_forward), bool(all_sync))
        self._forecast.note(agreed)
        for following in self._forecast.following() if self._is_unanimous else ():
            # A run ends where programs tend to branch: between forward and backward, and between models.
            owner = self._schedulers.get(following.unit_id)
            if following.forward != agreed.forward or owner is None or owner.runtime is not scheduler.runtime:
                break
            self._run.append(following)
        return needs, agreed

    def _scheduler(self, unit_id: int) -> HSDPScheduler:
        if unit_id not in self._schedulers:
            raise HSDPError(
                "Inside join(), another rank runs a sharded model that this rank does not have. "
                "Shard, copy and delete models on all ranks alike."
            )
        return self._schedulers[unit_id]

    def _serve(self, collective: Collective) -> None:
        scheduler = self._scheduler(collective.unit_id)
        if collective.trainable is None:
            scheduler.runtime.residency.serve(scheduler.unit)
        else:
            scheduler.runtime.reducer.scatter(scheduler.unit, {}, collective.trainable, collective.sync)

    def runtimes(self) -> list[Runtime]:
        return list(dict.fromkeys(scheduler.runtime for scheduler in self._schedulers.values()))

    def settle(self, need: Need, failed: bool = False) -> None:
        """Wait for all ranks, and then finish the gradients, or discard them if any rank has failed."""
        runtimes, problem = self.runtimes(), None
        for runtime in runtimes:
            try:
                runtime.catch_up()
            except HSDPError as error:
                problem = error
        while self._wait_for(need) != (
            need,
            need,
        ):  # after a failed meeting, those ranks are on their way out
            if need is Need.MEET:
                raise HSDPError(
                    "Inside join(), this rank stepped, clipped or called unsharded(), while another has "
                    "already left the block. Do these after the block, or equally often on every rank."
                )
        if self._is_spoiled:
            problem = HSDPError(
                "A backward failed inside join(), so the block's gradients were discarded. "
                "Catch such errors outside the block."
            )
        pending = [(unit, each.residency.sync) for each in runtimes for unit in each.reducer.pending]
        accumulated = [
            (unit.id, index, position)
            for unit, _ in pending
            for index, group in enumerate(unit.groups)
            for position, param in enumerate(group.params)
            if param in group.accumulated
        ]
        due = [unit.id for unit, sync in pending if sync]
        mine = [failed or problem is not None, self._left_run, list(self._order.new_pairs), accumulated, due]
        failures, left_run, pairs, all_accumulated, all_due = zip(*self.channel.share(mine), strict=True)
        self._order.learn({(earlier, later) for some in pairs for earlier, later in some})
        self._forecast.end_block(self._is_unanimous, any(left_run))
        self._is_unanimous, self._left_run, self._is_spoiled = True, False, False
        if any(failures):
            for runtime in runtimes:
                runtime.reducer.discard_all()
                runtime.residency.reshard_idle()
            if not failed:
                ranks = [rank for rank, failure in zip(self.channel.ranks, failures, strict=True) if failure]
                raise problem or HSDPError(
                    f"Ranks {ranks} raised an error inside join(); its gradients were discarded."
                )
            return
        # Level 1 accumulates without telling anyone. From here on all ranks must hold the same parameters.
        for unit_id, index, position in {tuple(item) for some in all_accumulated for item in some}:
            scheduler = self._schedulers[unit_id]
            group = scheduler.unit.groups[index]
            group.accumulated.setdefault(group.params[position], None)
            scheduler.runtime.reducer.pending[scheduler.unit] = None
        unit_ids = sorted({unit_id for some in all_due for unit_id in some})
        for runtime in dict.fromkeys(self._schedulers[unit_id].runtime for unit_id in unit_ids):
            runtime.reducer.synchronise()
        for runtime in runtimes:
            runtime.reducer.pause()
            # Ranks may have kept different units, and outside the block all must gather the same.
            runtime.residency.reshard_idle()


@contextmanager
def joined(coordinator: Coordinator) -> Iterator[None]:
    outer = coordinator.mode
    if isinstance(outer, Joined):
        yield
        return
    mode = coordinator.joined if isinstance(coordinator.joined, Joined) else Joined(coordinator)
    for runtime in mode.runtimes():
        runtime.catch_up()
    coordinator.mode = coordinator.joined = mode
    try:
        try:
            yield
        except Exception:
            mode.settle(Need.LEAVE, failed=True)  # the others may still need this rank's shards
            raise
        mode.settle(Need.LEAVE)
    finally:
        coordinator.mode = outer
