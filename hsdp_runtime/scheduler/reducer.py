"""When gradients travel. One unit's reduce-scatter is in flight while the next unit computes.

The compute stream waits for it when that next unit is done. Its all-reduce between replicas then starts,
and is waited for only when backward ends.
"""

from collections.abc import Callable
from functools import partial
from itertools import compress, islice
from operator import attrgetter
from weakref import WeakSet

import torch

from ..comm.accelerator import BufferPool
from ..comm.collectives import REDUCE_SCATTER
from ..compat.autograd import accumulation_hooks, internal
from ..errors import HSDPError
from ..host.channel import HostChannel
from ..options import ShardLevel
from ..params.group import Gradients
from ..params.param import ShardedParam
from ..params.pending import Placeholders
from ..params.reduction import Reduction, Stage
from .coordinator import Coordinator, Trainable, coordinator_of
from .hooks import run_accumulation_hooks
from .residency import Unit

_requires_grad = attrgetter("requires_grad")
_is_lent = attrgetter("is_lent")
_DISCARDED = "this step's gradients were discarded"


class Reducer:
    name = "gradients"

    def __init__(self, coordinator: Coordinator, pool: BufferPool) -> None:
        self._coordinator, self._pool, self._stream = coordinator, pool, pool.accelerator.reduce_stream
        #: The units with gradients that are not in `.grad` yet.
        self.pending: dict[Unit, None] = {}
        #: The units of whose weights some rank had a view when their gradients were last finished. It changes
        #: only there, so that it stays equal on ranks that run different numbers of forwards.
        self.viewed: dict[Unit, None] = {}
        self.placeholders = Placeholders()
        self._channels: dict[HostChannel, None] = {coordinator.channel: None}
        self._offloaded: WeakSet[Unit] = WeakSet()
        # The unit at each step of the pipeline, if any.
        self._scattering: Unit | None = None
        self._to_average: Unit | None = None
        self._to_offload: Unit | None = None
        self._is_shed = False

    def register(self, unit: Unit) -> None:
        self._channels[unit.coordinator.channel] = None
        self._offloaded.add(unit) if unit.is_offloaded else self._offloaded.discard(unit)

    def receive(self, unit: Unit, grads: dict[ShardedParam, torch.Tensor]) -> None:
        """Keep autograd's gradients until the unit's last open call has closed."""
        if torch.is_grad_enabled():  # `create_graph=True`
            for param, grad in grads.items():
                param.grad_had_history |= grad.requires_grad
                grads[param] = grad.detach()
        if unit.arrived:
            # Several calls add up in the dtype of the sums, also where the message is narrower.
            planned = planned_reductions(unit, trainable_in(unit))
            dtypes = {param: each.dtype for each in planned for param in each.params}
            for param in unit.arrived.keys() & grads.keys() & dtypes.keys():
                wide = torch.promote_types(dtypes[param], grads[param].dtype)
                grads[param] = unit.arrived[param].to_dense().to(wide) + grads[param]
        unit.arrived |= grads

    def reduce(self, unit: Unit, sync: bool) -> None:
        """Take on what autograd has delivered for `unit`, with zeros for what it has not."""
        own, grads = trainable_in(unit), unit.arrived
        keeps = unit.options.level == ShardLevel.SHARD_OPT and not sync
        try:
            if not any(own):
                return
            if adds_up := keeps or any(group.accumulated for group in unit.groups):
                self.pending[unit] = None
                _accumulate(unit, grads)
            if keeps:
                return
            trainable, averages = unit.coordinator.mode.admit_reduction(unit.id, own, sync)
        finally:
            unit.arrived = {}
        message: Gradients = grads
        if adds_up:
            message, grads = _take_accumulated(unit), {}
        elif trainable != own:
            message = {param: grads.get(param) for param in compress(unit.params, own)}
        self.scatter(unit, message, trainable, averages)

    def scatter(self, unit: Unit, grads: Gradients, trainable: Trainable, averages: bool) -> None:
        """All ranks call this at the same point, so it is also where the last unit's all-reduce starts."""
        log, launches = unit.coordinator.channel.log, None
        try:
            self._advance()
            self.pending[unit], self._scattering, launches = None, unit, log.launches
            _start_scatter(unit, grads, trainable)
        except Exception:
            serve = partial(self.scatter, unit, {}, trainable, averages)
            unit.coordinator.mode.note_interrupted(serve, 0 if launches is None else log.launches - launches)
            raise
        # Nothing may pile up on the device under offload, so there the all-reduce cannot wait for a sync.
        self._to_average = unit if averages or unit.is_offloaded else None
        if not unit.options.comm_async:
            try:
                self._advance()
            except Exception:
                unit.coordinator.mode.note_interrupted(self._advance, 0)
                raise
            self._drain()

    def _advance(self) -> None:
        """If an error breaks this off, another call goes on from there."""
        self._finish_scatter()
        self._finish_offload()
        if (unit := self._to_average) is not None:
            _start_average(unit)
            self._to_average, self._to_offload = None, unit if unit.is_offloaded else None

    def _finish_scatter(self) -> None:
        unit, self._scattering = self._scattering, None
        if unit is not None:
            self._stream.join()
            _finish_scatter(unit)

    def _finish_offload(self) -> None:
        if self._to_offload is not None:
            self._finish_average(self._to_offload)
            self._to_offload = None

    def _finish_average(self, unit: Unit) -> None:
        if unit.is_offloaded and self._pool.pinned.expected <= 0:
            params = (param for each in self._offloaded for param in each.params if param.param.requires_grad)
            self._pool.pinned.expect(sum(param.local.numel() * param.grad_dtype.itemsize for param in params))
        _finish_average(unit)

    def _drain(self) -> None:
        """Wait for all that is in flight. It issues no collective, so a rank may do it alone."""
        self._finish_scatter()
        self._finish_offload()
        for reduction in self._reductions():
            reduction.wait_for_average()
        self._stream.join()
        self._pool.accelerator.finish_host_copies()

    def _reductions(self) -> list[Reduction]:
        return [
            each for unit in self.pending for group in unit.groups for each in group.reductions if each.held
        ]

    def _params(self) -> list[ShardedParam]:
        accumulated = [param for unit in self.pending for group in unit.groups for param in group.accumulated]
        return accumulated + [param for reduction in self._reductions() for param in reduction.params]

    def synchronise(self, run: Callable[[Callable[[], None]], None] = lambda stage: stage()) -> None:
        """Finish every pending gradient and put it in `.grad`. `run` may repeat a stage that failed."""
        self.pending = dict.fromkeys(sorted(self.pending, key=lambda unit: -unit.id))
        run(self._scatter_accumulated)
        used = self._agree_on_gradients()
        run(self._average)
        shards: list[torch.Tensor] = []
        run(lambda: shards.extend(self._publish(used)))
        for shard in filter(accumulation_hooks, shards):
            run_accumulation_hooks(shard)

    def _scatter_accumulated(self) -> None:
        for unit in list(self.pending):
            if grads := _take_accumulated(unit):
                self.scatter(unit, grads, tuple(param in grads for param in unit.params), True)

    @internal("finish")
    def _average(self) -> None:
        self._advance()
        for _ in range(2):  # the second round is for units that were reduced more than once
            waiting = [unit for unit in self.pending if _is_under_way(unit)]
            for unit in waiting:
                _start_average(unit)
            for unit in waiting:
                self._finish_average(unit)
        self._drain()

    @internal("publish")
    def _publish(self, used: dict[Reduction, list[bool]]) -> list[torch.Tensor]:
        if self._is_shed:
            return []
        if self.placeholders.params or self.placeholders.zeroed:
            self.placeholders.remove()
        self.pending = {}
        self._pool.end_step()
        try:
            return [param.param for reduction, flags in used.items() for param in reduction.publish(flags)]
        except Exception:
            for reduction in used:
                reduction.reset()
            raise

    def _agree_on_gradients(self) -> dict[Reduction, list[bool]]:
        """Check on the host that the ranks did the same, and learn which parameters any of them used."""
        used, problem = {}, None
        for channel in self._channels:
            units = [unit for unit in self.pending if unit.coordinator.channel is channel]
            viewed = [any(map(_is_lent, unit.groups)) for unit in units]
            mine = [each for unit in units for group in unit.groups for each in group.reductions if each.held]
            produced = [param in each.produced for each in mine for param in each.params]
            try:
                flags = iter(channel.compare_logs("ending a backward", _DISCARDED, [*viewed, *produced]))
                coordinator_of(channel).mode.peers.begin_generation()
            except HSDPError as error:
                problem = error
            else:
                for unit, is_viewed in zip(units, flags, strict=False):
                    self.viewed.setdefault(unit) if is_viewed else self.viewed.pop(unit, None)
                used.update({each: list(islice(flags, len(each.params))) for each in mine})
        if problem is not None:
            self._abandon()
            raise problem
        return used

    def _abandon(self) -> None:
        """After a mismatch, what is in flight may never end."""
        for unit in self.pending:
            for group in unit.groups:
                group.forget_gradients()
        for channel in self._channels:
            channel.log.give_up_on_orphans()
            for scheduler in coordinator_of(channel).schedulers.values():
                scheduler.runtime.forget_order()
        self._scattering = self._to_average = self._to_offload = None
        self.pending = {}
        self.placeholders.remove()

    @internal()
    def pause(self) -> None:
        """End a backward that leaves its gradients pending."""
        self._drain()
        for reduction in self._reductions():
            reduction.merge_averages()
        self._pool.pinned.expect(0)
        self.placeholders.place(self._params())

    def recover(self) -> None:
        """After a failed backward, only gradients that `zero_grad()` can reach may stay."""
        if self._coordinator.mode.note_failed_backward():
            self._drain()
            self._to_average = None
            self._erase({param: False for param in self._params() if param not in self.placeholders.params})
        else:
            self.shed()

    @internal()
    def shed(self) -> None:
        """Free the pending gradients, which are spoiled, but go on taking part in their collectives."""
        self._stream.join()
        self._pool.accelerator.finish_host_copies()
        for group in (group for unit in self.pending for group in unit.groups):
            group.accumulated = dict.fromkeys(group.accumulated)
            for reduction in group.reductions:
                reduction.shed()
        self._scattering, self._is_shed = None, True
        self._pool.end_step()

    def notice_zero_grad(self) -> bool:
        """Discard the pending gradients whose placeholders were cleared; returns whether there were any."""
        placeholders = self.placeholders
        cleared = placeholders.take_cleared() if placeholders.params or placeholders.zeroed else None
        if cleared:
            self._erase(cleared)
            self._coordinator.mode.note_zero_grad(next(iter(cleared)).name)
        return bool(cleared)

    def discard_all(self) -> None:
        self.shed()
        self._to_average, self._to_offload, self._is_shed = None, None, False
        self.placeholders.remove()
        self._erase(dict.fromkeys(self._params(), False))

    @internal()
    def _erase(self, as_zeros: dict[ShardedParam, bool]) -> None:
        """Drop these gradients. Where `as_zeros` says so, `.grad` will still be a tensor and not None."""
        for reduction in self._reductions():
            if all(as_zeros.get(param) is False for param in reduction.params):
                reduction.reset()
            else:
                for param in filter(as_zeros.__contains__, reduction.params):
                    reduction.erase(param, as_zeros[param])
        for group in (group for unit in self.pending for group in unit.groups):
            for param in group.accumulated.keys() & as_zeros.keys():
                if not as_zeros[param]:
                    del group.accumulated[param]
                elif (total := group.accumulated[param]) is not None:
                    total.zero_()
        self.pending = {
            unit: None
            for unit in self.pending
            if any(group.accumulated or any(each.held for each in group.reductions) for group in unit.groups)
        }


def trainable_in(unit: Unit) -> Trainable:
    if any(group.accumulated for group in unit.groups):
        return tuple(
            p.param.requires_grad or p in group.accumulated for group in unit.groups for p in group.params
        )
    return tuple(map(_requires_grad, unit.shards))


def planned_reductions(unit: Unit, trainable: Trainable) -> list[Reduction]:
    reductions, start = [], 0
    for group in unit.groups:
        reductions += group.plan(trainable[start : (start := start + len(group.params))])
    return reductions


def _is_under_way(unit: Unit) -> bool:
    return any(each.held.keys() - {Stage.AVERAGED} for group in unit.groups for each in group.reductions)


@internal("accumulate")
def _accumulate(unit: Unit, grads: Gradients) -> None:
    for group in unit.groups:
        group.accumulate(grads)


def _take_accumulated(unit: Unit) -> Gradients:
    grads = {}
    for group in unit.groups:
        grads.update(group.accumulated)
        group.accumulated = {}
    return grads


@internal("reduce_scatter")
def _start_scatter(unit: Unit, grads: Gradients, trainable: Trainable) -> None:
    size = contents = 0
    for reduction in planned_reductions(unit, trainable):
        size += reduction.start_scatter(list(map(grads.get, reduction.params)), unit.pool)
        contents += 1 + reduction.checksum
    unit.traffic.issued(REDUCE_SCATTER, size, contents)


@internal("finish_reduce_scatter")
def _finish_scatter(unit: Unit) -> None:
    for group in unit.groups:
        for reduction in group.reductions:
            if Stage.SCATTERING in reduction.held:
                reduction.finish_scatter(unit.pool)


@internal("all_reduce")
def _start_average(unit: Unit) -> None:
    for group in unit.groups:
        for reduction in group.reductions:
            reduction.start_average()


@internal("finish_all_reduce")
def _finish_average(unit: Unit) -> None:
    for group in unit.groups:
        for reduction in group.reductions:
            reduction.finish_average(unit.pool)
