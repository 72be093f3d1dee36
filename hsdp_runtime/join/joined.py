"""`model.join()`: which collective comes next, when ranks may want different ones.

Each rank states its need on the host. All serve the one that comes earliest in a step, and the others state
theirs again. Where a block goes as earlier ones went on all ranks, one exchange covers a whole run of
collectives, and a rank that leaves that path serves the rest of the run before it asks for anything else.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist

from ..errors import HSDPError
from ..host.channel import HostChannel, Turn
from ..host.figures import Figures, greatest, unions
from ..host.position import at_program_line
from ..params.gradients import Trainable
from ..scheduler.coordinator import Coordinator, Lockstep, Named, coordinator_of
from ..scheduler.runtime import Runtime
from ..scheduler.scheduler import HSDPScheduler, Registry
from ..scheduler.unit import UNIT_ID_BITS
from ..tensor.origin import Origin
from . import memory
from .forecast import Collective, Forecast, UnitOrder
from .recovery import Recovery, raised_on


class Need(IntEnum):
    FAIL = 0
    PREFETCH = 1
    FORWARD = 2
    BACKWARD = 3
    READ = 4
    WRITE = 5
    MEET = 6
    LEAVE = 7


# A request is one integer, so that the earliest is a minimum: need, place, whether it reduces, unit id.
_PLACE_BITS = 20
_REDUCES = 1 << UNIT_ID_BITS
_NEED_SHIFT = UNIT_ID_BITS + 1 + _PLACE_BITS
_IN_JOIN = "inside join()"


class Joined(Lockstep):
    finishes_gradients = False

    def __init__(self, channel: HostChannel) -> None:
        super().__init__(channel)
        self._schedulers, self._models = channel.shared(Registry).schedulers, coordinator_of(channel).models
        self._order, self._forecast = UnitOrder(channel.shared(Registry)), Forecast()
        #: The collectives that all ranks have agreed to issue next.
        self._run: deque[Collective] = deque()
        self._is_unanimous, self._left_run = True, False
        self._recovery = Recovery(channel, self.runtimes)

    def runtimes(self) -> list[Runtime]:
        return [model for model in self._models if isinstance(model, Runtime)]

    def admit_gather(self, unit: Named, forward: bool, sync: bool) -> None:
        self._take(Collective(unit.id, None, forward, sync))

    def admit_prefetch(self, unit: Named, forward: bool, sync: bool) -> bool:
        wanted = Collective(unit.id, None, forward, sync)
        self._recovery.resume()
        if not self._run:
            return self._negotiate(Need.PREFETCH, wanted)[1] is not None
        is_next = self._run[0][:2] == wanted[:2]
        self._left_run |= not is_next
        if is_next:
            self._forecast.note(self._run.popleft())
        return is_next

    def admit_reduction(self, unit: Named, trainable: Trainable, sync: bool) -> tuple[Trainable, bool]:
        agreed = self._take(Collective(unit.id, trainable, False, sync))
        return agreed.trainable or trainable, agreed.sync

    def note_order(self, earlier_id: int, later_id: int) -> None:
        self._order.note(earlier_id, later_id)

    def end_forward(self) -> bool:
        return False

    def meet(self, doing: str) -> None:
        self.settle(Need.MEET)

    def agree(self, figures: Figures) -> None:
        return None

    def share_doubts(self, doubts: Sequence[tuple[int, int]], doing: str) -> None:
        return None

    def wait_for_ranks(self, doing: str) -> bool:
        turn = Turn.LATER
        while turn is Turn.LATER:
            self.before_read()
            turn = self.channel.announce_read(doing, "", can_be_served=False)
        return turn is Turn.TOGETHER

    def before_read(self) -> None:
        self._wait_for(Need.READ)

    def before_write(self, origin: Origin) -> None:
        """A rank that is still in an earlier micro-batch must gather the old weights."""
        if origin.is_param and not origin.is_stepping and self._wait_for(Need.WRITE) != (Need.WRITE,) * 2:
            raise HSDPError(
                f"Inside join(), this rank writes '{origin.name}'{at_program_line()}, while another has "
                "stepped or left the block. Edit weights outside the block, or equally often on every rank."
            )

    def note_interrupted(self, retry: Callable[[], None]) -> None:
        self._recovery.interrupted = retry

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
        self._recovery.resume()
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
        if self._recovery.failure is not None:  # the program has caught it inside the block
            raise self._recovery.failure()
        request, carries, sync, forward, room = need << _NEED_SHIFT, 0, True, False, 0
        if wanted is not None:
            room = self._require_room(wanted)
            place, sync, forward = self._order.place(wanted.unit_id), wanted.sync, wanted.forward
            place = 2**_PLACE_BITS - 1 - place if need is Need.BACKWARD else place
            request |= place << UNIT_ID_BITS + 1 | wanted.unit_id
            if wanted.trainable is not None:
                request, carries = request | _REDUCES, crc32(bytes(wanted.trainable))
        ranges = self.channel.extremes(_IN_JOIN, request, carries, sync, forward)
        (first, last), (low, high), (all_sync, _), (all_forward, _) = ranges
        needs, is_unanimous = (first >> _NEED_SHIFT, last >> _NEED_SHIFT), (first, low) == (last, high)
        self._is_unanimous &= is_unanimous
        if needs[0] == Need.FAIL and need is not Need.FAIL:
            raise self._hear_of_failures(None)()
        # A prefetch happens only if all ask for it.
        if needs[0] not in (Need.FORWARD, Need.BACKWARD) and not (needs[0] == Need.PREFETCH and is_unanimous):
            return needs, None
        trainable = wanted.trainable if wanted and is_unanimous else None
        agreed = Collective(first & _REDUCES - 1, trainable, bool(all_forward), bool(all_sync))
        if not is_unanimous:
            return needs, self._confirm(agreed, reduces=bool(first & _REDUCES))
        self._forecast.note(agreed)
        runtime = self._schedulers[agreed.unit_id].runtime
        for following in self._forecast.following():
            # A run ends where programs tend to branch: between forward and backward, and between models.
            owner = self._schedulers.get(following.unit_id)
            if following.forward != agreed.forward or owner is None or owner.runtime is not runtime:
                break
            if memory.bytes_to_serve(owner, following.trainable) > room:
                break
            self._run.append(following)
        return needs, agreed

    def _confirm(self, proposed: Collective, reduces: bool) -> Collective | None:
        """Some ranks had asked for something else. None if one of them cannot serve this; that one raises."""
        facts: list[list[Any]] = [["refused"], []]
        try:
            # Ranks at different points of a step may have frozen different parameters.
            own = self._scheduler(proposed.unit_id).unit.gradients.trainable if reduces else None
            self._require_room(proposed._replace(trainable=own))
            facts = [[], [index for index, trains in enumerate(own or ()) if trains]]
        finally:
            refused, trained = self.channel.reduce(_IN_JOIN, facts, unions)
        if refused:
            return None
        if own is not None:
            proposed = proposed._replace(trainable=tuple(index in trained for index in range(len(own))))
        self._forecast.note(proposed)
        return proposed

    def _require_room(self, collective: Collective) -> int:
        """A rank must serve what it has agreed to, even after it has run out of memory. Returns the bytes."""
        nbytes = memory.bytes_to_serve(self._scheduler(collective.unit_id), collective.trainable)
        if nbytes:
            memory.require_room(self.runtimes(), nbytes)
        return nbytes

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
            scheduler.runtime.reducer.scatter(scheduler.unit, collective.trainable, collective.sync)
        if self._recovery.has_failed:
            scheduler.runtime.reducer.fail()

    def settle(self, need: Need) -> None:
        """Wait for all ranks, and then finish the gradients, or discard them if any rank's are spoiled."""
        runtimes, problem = self.runtimes(), None
        for runtime in runtimes:
            try:
                runtime.catch_up()
            except HSDPError as error:
                problem = error
        # After a failed meeting, the ranks that came to it are on their way out.
        while self._wait_for(need) != (need, need):
            if need is Need.MEET:
                raise HSDPError(
                    "Inside join(), this rank stepped, clipped, saved or called unsharded(), while another "
                    "has already left the block. Do these after the block, or equally often on every rank."
                )
        if self._recovery.has_failed:
            problem = HSDPError(
                "A call of the model or a backward failed inside join(), so the block's gradients were "
                "discarded. Catch such errors outside the block."
            )
        pending = [(unit, each.step.sync) for each in runtimes for unit in each.reducer.pending]
        accumulated = [
            (unit.id, index)
            for unit, _ in pending
            for index, param in enumerate(unit.params if unit.gradients.sums else ())
            if param in unit.gradients.sums
        ]
        mine: list[list[Any]] = [
            [dist.get_rank()] if problem else [],
            [True] if self._left_run else [],
            list(self._order.new_pairs),
            accumulated,
            [unit.id for unit, sync in pending if sync],
            [unit.id for each in runtimes for unit in each.units if not each.residency.stays(unit)],
        ]
        listeners = {
            f"{each.units[0].id} {index}": listener
            for each in runtimes
            for index, listener in enumerate(each.listeners)
        }
        news = {name: listener.news() for name, listener in listeners.items()}
        summary: list[Any] = [mine, news]
        lists, figures = self.channel.reduce(_IN_JOIN, summary, _summaries)
        spoiled, left_run, pairs, accumulated, due, going = lists
        self.peers.begin_generation()
        self._order.learn(set(map(tuple, pairs)))
        self._forecast.end_block(self._is_unanimous, bool(left_run))
        self._is_unanimous, self._left_run = True, False
        if spoiled:
            self._recovery.discard()
            raise problem or HSDPError(raised_on(spoiled))
        try:
            self._finish(need, accumulated, due, set(going))
        except Exception as error:  # the others wait to hear how it went
            self.fail(error)
            raise
        for name, listener in listeners.items():
            listener.hear(figures[name])

    def _finish(
        self, need: Need, accumulated: list[tuple[int, int]], due: list[int], going: set[int]
    ) -> None:
        # Level 1 accumulates without telling anyone. From here on all ranks must hold the same parameters.
        for unit_id, index in accumulated:
            scheduler = self._schedulers[unit_id]
            scheduler.unit.gradients.sums.setdefault(scheduler.unit.params[index], None)
            scheduler.runtime.reducer.pending[scheduler.unit] = None
        if accumulated and due:
            schedulers = {self._schedulers[unit_id] for unit_id, _ in accumulated}
            largest = max(memory.bytes_to_serve(each, each.unit.gradients.trainable) for each in schedulers)
            memory.require_room(self.runtimes(), largest)
            self._negotiate(need, None)
        errors: list[Exception] = []

        def see_through(stage: Callable[[], None]) -> None:
            """The other ranks are in the same collectives, and must not be left there."""
            try:
                stage()
            except torch.OutOfMemoryError as error:
                errors.append(error)
                self._recovery.let_go(error)
                self._serve_run()
                stage()

        for runtime in dict.fromkeys(self._schedulers[unit_id].runtime for unit_id in sorted(due)):
            runtime.reducer.synchronise(see_through)
        if errors:
            raise errors.pop()
        for runtime in self.runtimes():
            runtime.reducer.pause()
            # Ranks may have kept different units, and outside the block all must gather the same.
            spared = {unit for unit in runtime.units if unit.id not in going} if need is Need.LEAVE else ()
            runtime.residency.reshard_idle(spared)
        self._negotiate(need, None)

    def fail(self, error: Exception) -> None:
        """End the block on all ranks after an error on this one. It raises if another error is due."""
        if self.channel.link.failure is not None:
            return
        if self._recovery.failure is not None:
            for runtime in self.runtimes():
                runtime.backward.recover()
            self._recovery.discard()
            return
        try:
            self._recovery.let_go(error)
            self._serve_run()
        except Exception as second:
            self.channel.link.hang_up(f"Rank {dist.get_rank()} could not recover inside join(): {second}")
            raise
        self._negotiate(Need.FAIL, None)
        failure = self._hear_of_failures(error)
        self._recovery.discard()
        if isinstance(error, torch.OutOfMemoryError):
            raise failure() from error

    def _hear_of_failures(self, error: Exception | None) -> Callable[[], HSDPError]:
        self._forecast.end_block(False, False)
        self._is_unanimous, self._left_run = True, False
        return self._recovery.hear_of_failures(error)

    def begin_block(self, outer: Lockstep) -> None:
        self._recovery.failure = None
        for runtime in self.runtimes():
            runtime.catch_up()
            runtime.residency.revalidate(outer, "entering join()", all_ranks_come=True)


def _summaries(ours: list[Any], theirs: list[Any]) -> list[Any]:
    return [unions(ours[0], theirs[0]), greatest(ours[1], theirs[1])]


@contextmanager
def joined(coordinator: Coordinator) -> Iterator[None]:
    outer = coordinator.mode
    if isinstance(outer, Joined):
        yield
        return
    mode = coordinator.channel.shared(Joined)  # it keeps what it has learnt in earlier blocks
    mode.begin_block(outer)
    coordinator.switch_to(mode)
    try:
        yield
        mode.settle(Need.LEAVE)
    except Exception as error:
        mode.fail(error)
        raise
    finally:
        coordinator.switch_to(outer)
