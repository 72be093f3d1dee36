"""When gradients travel. One unit's first hop is in flight while the next unit computes.

The compute stream waits for it when that next unit is done. Its hop between the replicas then starts.
"""

from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain, islice
from weakref import WeakSet

import torch

from ..comm.accelerator import BufferPool
from ..compat.autograd import accumulation_hooks, internal
from ..compat.subclasses import plain_functions
from ..errors import HSDPError
from ..params.gradients import Trainable
from ..params.param import ShardedParam
from ..params.reduction import Reduction
from .coordinator import Coordinator
from .hooks import run_accumulation_hooks
from .step import State, Step
from .unit import Unit

_DISCARDED = "this step's gradients were discarded"


class Reducer:
    name = "gradients"

    def __init__(self, coordinator: Coordinator, step: Step, pool: BufferPool) -> None:
        self._coordinator, self._step, self._pool = coordinator, step, pool
        self._stream = pool.accelerator.reduce_stream
        #: The units with gradients that are not in `.grad` yet.
        self.pending: dict[Unit, None] = {}
        #: The units of whose weights some rank had a view when their gradients were last finished. It changes
        #: only there, so that it stays equal on ranks that run different numbers of forwards.
        self.viewed: dict[Unit, None] = {}
        self._coordinators: dict[Coordinator, None] = {coordinator: None}
        self._offloaded: WeakSet[Unit] = WeakSet()
        # The unit on its first hop, and the one whose second is due.
        self._scattering: Unit | None = None
        self._to_average: Unit | None = None
        #: Units on a second hop whose end frees memory. The others are waited for only when backward ends.
        self._averaging: deque[Unit] = deque()

    def register(self, unit: Unit) -> None:
        self._coordinators[unit.coordinator] = None
        self._offloaded.add(unit) if unit.is_offloaded else self._offloaded.discard(unit)

    def reduce(self, unit: Unit) -> None:
        """Take on what autograd has delivered for `unit`, with zeros for what it has not."""
        gradients, sync = unit.gradients, self._step.sync
        own, keeps = gradients.trainable, not (sync or unit.policy.reduces_each_backward)
        if not any(own):
            gradients.arrived = {}
            return
        self.pending[unit] = None
        if keeps or gradients.sums:
            gradients.accumulate()
        if not keeps:
            trainable, averages = unit.coordinator.mode.admit_reduction(unit, own, sync)
            self.scatter(unit, trainable, averages, own)

    def scatter(self, unit: Unit, trainable: Trainable, averages: bool, own: Trainable | None = None) -> None:
        """All ranks call this at the same point, so it is also where the last unit's second hop starts.

        A rank with no gradients of its `own` only serves the others.
        """
        retry = partial(self.scatter, unit, trainable, averages)
        try:
            self._advance()
            self.pending[unit] = None
            unit.gradients.start_scatter(trainable, own, self._pool)
            # Nothing may pile up on the device under offload, so there the second hop cannot wait for a sync.
            self._scattering, self._to_average = unit, unit if averages or unit.is_offloaded else None
            if not unit.options.comm_async:
                retry = partial(self._advance)
                self._advance()
                self._drain()
        except Exception:
            unit.coordinator.mode.note_interrupted(retry)
            raise

    def _advance(self) -> None:
        """If an error breaks this off, another call goes on from there."""
        self._finish_scatter()
        # One more may be queued behind a hop over the replicas, so that the network never stands idle.
        while self._averaging and (self._averaging[0].is_offloaded or len(self._averaging) > 1):
            self._finish_average(self._averaging[0])
            self._averaging.popleft()
        if (unit := self._to_average) is not None:
            unit.gradients.start_average(self._pool)
            self._to_average = None
            if unit.is_offloaded or unit.node_copies:
                self._averaging.append(unit)

    def _finish_scatter(self) -> None:
        unit, self._scattering = self._scattering, None
        if unit is not None:
            self._stream.join()
            unit.gradients.finish_scatter(self._pool)

    def _finish_average(self, unit: Unit) -> None:
        if unit.is_offloaded and self._pool.pinned.expected <= 0:
            params = (param for each in self._offloaded for param in each.params if param.param.requires_grad)
            self._pool.pinned.expect(sum(param.local.numel() * param.grad_dtype.itemsize for param in params))
        unit.gradients.finish_average(self._pool)

    def _drain(self) -> None:
        """Wait for all that is in flight. It issues no collective, so a rank may do it alone."""
        self._finish_scatter()
        while self._averaging and self._averaging[0].is_offloaded:
            self._finish_average(self._averaging[0])
            self._averaging.popleft()
        for reduction in self._reductions():
            reduction.wait_for_average()
        self._stream.join()
        self._pool.accelerator.finish_host_copies()

    def _reductions(self) -> list[Reduction]:
        return [each for unit in self.pending for each in unit.gradients.under_way]

    # The end of a backward

    def synchronise(self, run: Callable[[Callable[[], None]], None] = lambda stage: stage()) -> None:
        """Finish every pending gradient and put it in `.grad`. `run` may repeat a stage that failed."""
        self.pending = dict.fromkeys(sorted(self.pending, key=lambda unit: -unit.id))
        run(self._scatter_sums)
        used = self._agree_on_gradients()
        run(self._average)
        shards: list[torch.Tensor] = []
        run(lambda: shards.extend(self._publish(used)))
        for shard in filter(accumulation_hooks, shards):
            run_accumulation_hooks(shard)

    def _scatter_sums(self) -> None:
        for unit in [unit for unit in self.pending if unit.gradients.sums]:
            summed = tuple(param in unit.gradients.sums for param in unit.params)
            self.scatter(unit, summed, True, summed)

    @internal("finish")
    def _average(self) -> None:
        self._advance()
        for _ in range(2):  # the second round is for units that were reduced more than once
            waiting = [unit for unit in self.pending if not unit.gradients.is_averaged]
            if not waiting:
                break
            for unit in waiting:
                unit.gradients.start_average(self._pool)
            for unit in waiting:
                self._finish_average(unit)
        self._averaging.clear()
        self._drain()

    @internal("publish")
    def _publish(self, used: dict[Reduction, list[bool]]) -> list[torch.Tensor]:
        if self._step.is_in(State.FAILED):
            return []
        self._step.placeholders.remove()
        units, self.pending = self.pending, {}
        self._pool.end_step()
        try:
            with plain_functions():
                return [param.param for each, flags in used.items() for param in each.publish(flags)]
        except Exception:
            for unit in units:
                unit.gradients.discard()
            raise

    def _agree_on_gradients(self) -> dict[Reduction, list[bool]]:
        """Check on the host that the ranks did the same, and learn which parameters any of them used."""
        used, problem = {}, None
        for coordinator in self._coordinators:
            units = [unit for unit in self.pending if unit.coordinator is coordinator]
            viewed = [any(group.is_viewed for group in unit.groups) for unit in units]
            mine = [each for unit in units for each in unit.gradients.under_way]
            produced = chain.from_iterable(map(each.produced.__contains__, each.params) for each in mine)
            try:
                flags = iter(coordinator.compare_logs("ending a backward", _DISCARDED, [*viewed, *produced]))
            except HSDPError as error:
                problem = error
            else:
                for unit, is_viewed in zip(units, flags, strict=False):
                    self.viewed.setdefault(unit) if is_viewed else self.viewed.pop(unit, None)
                used.update({each: list(islice(flags, len(each.params))) for each in mine})
        if problem is not None:
            self._discard()  # without a wait, since what is in flight may never end
            for coordinator in self._coordinators:
                coordinator.channel.log.give_up_on_orphans()
            raise problem
        return used

    @internal()
    def pause(self) -> None:
        """End a backward that leaves its gradients pending."""
        self._drain()
        for reduction in self._reductions():
            reduction.merge_averages()
        self._pool.pinned.expect(0)
        self._step.placeholders.place(param for unit in self.pending for param in unit.gradients.pending)

    # Dropping gradients

    @internal()
    def _discard(
        self, params: Collection[ShardedParam] | None = None, zeroed: Collection[ShardedParam] = ()
    ) -> None:
        for unit in self.pending:
            unit.gradients.discard(
                None if params is None else [each for each in unit.params if each in params], zeroed
            )
        self.pending = {unit: None for unit in self.pending if unit.gradients.pending}
        self._averaging = deque(unit for unit in self._averaging if unit in self.pending)
        if params is None:
            self._scattering = self._to_average = None
            self._step.placeholders.remove()

    def notice_zero_grad(self) -> None:
        """Discard the pending gradients whose placeholders were cleared."""
        placeholders = self._step.placeholders
        if (placeholders.params or placeholders.zeroed) and (cleared := placeholders.take_cleared()):
            self._discard(cleared, {param for param, in_place in cleared.items() if in_place})
            self._coordinator.mode.note_zero_grad(next(iter(cleared)).name)

    def recover(self) -> None:
        """After a failed backward, only gradients that `zero_grad()` can reach may stay."""
        if self._coordinator.mode.finishes_gradients:
            self._drain()
            self._to_average, reachable = None, self._step.placeholders.params
            self._discard({each for unit in self.pending for each in unit.params if each not in reachable})
        else:  # what it had added to the other ranks' shards cannot be taken back
            self.fail()

    @internal()
    def fail(self) -> None:
        """Free the pending gradients, which are spoiled, but go on taking part in their collectives."""
        self._stream.join()
        self._pool.accelerator.finish_host_copies()
        for reduction in self._reductions():
            reduction.wait()
        for unit in self.pending:
            unit.gradients.discard(keeps_stages=True)
        self._scattering = None
        self._step.enter(State.FAILED)
        self._pool.end_step()

    def start_afresh(self) -> None:
        """Drop all that is pending. Every rank does so at the same point."""
        self.fail()
        self._discard()
        self._step.leave(State.FAILED)
