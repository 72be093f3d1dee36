"""When gradients travel. One reduce-scatter is in flight while the next unit computes.

A unit's replica all-reduce starts when its reduce-scatter is waited for, one unit later, and is itself
waited for only when backward ends. So everything happens on the compute stream, and needs no events.
"""

from collections.abc import Iterable

from ..compat.autograd import accumulation_hooks
from ..compat.dispatch import internal
from ..errors import HSDPError
from ..options import ShardLevel
from ..sharding.gradients import publish
from ..sharding.hooks import run_accumulation_hooks
from ..sharding.param import ShardedParam
from ..sharding.pending import Placeholders
from ..sharding.reduction import Reduction
from ..sharding.unit import Unit
from .turns import Need, Turns


class Reducer:
    name = "gradients"

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        #: False inside `no_sync()`.
        self.sync = True
        #: Units with gradients that are not in `.grad` yet.
        self.units: dict[Unit, None] = {}
        self.placeholders = Placeholders()
        self._scattering: Unit | None = None
        self._offloading: Unit | None = None

    def reduce(self, unit: Unit) -> None:
        """Take on what autograd has delivered for `unit`, with zeros for what it has not."""
        if not unit.gradients.plan():
            unit.gradients.arrived.clear()
        elif unit.options.level == ShardLevel.SHARD_OPT and not self.sync:
            self._pack(unit)
        else:
            self._turns.take(Need.REDUCE, unit)
            self._pack(unit)
            self._scatter(unit)

    def stand_by(self, unit: Unit, scatter: bool) -> None:
        """Inside `join()`, contribute to a unit's gradients where only other ranks have some."""
        self._pack(unit)
        if scatter:
            self._scatter(unit)

    def _pack(self, unit: Unit) -> None:
        self._land()  # first, so that its message can be used again
        self.units[unit] = None
        unit.gradients.pack(unit.pool)

    def _scatter(self, unit: Unit) -> None:
        self._land()
        unit.gradients.start_scatter()
        self._scattering = unit
        # Inside `join()` the other ranks may never reach a later point at which to start the all-reduce.
        if not unit.options.comm_async or (unit.options.cpu_offload and self._turns.active):
            self._land()
            unit.gradients.wait_for_average()

    def _land(self) -> None:
        unit, self._scattering = self._scattering, None
        if unit is None:
            return
        unit.gradients.finish_scatter(unit.pool)
        if unit.options.cpu_offload:  # nothing may pile up on the device, so this cannot wait for a sync
            self._finish_offload()
            self._offloading = unit
            unit.gradients.start_average()
        elif unit.topology.replicate.size > 1 and self.sync and not self._turns.active:
            unit.gradients.start_average()

    def _finish_offload(self) -> None:
        unit, self._offloading = self._offloading, None
        if unit is not None:
            unit.gradients.finish_average()

    def _reductions(self) -> list[Reduction]:
        return [each for unit in self.units for each in unit.gradients.reductions if not each.is_empty]

    def _wait_for_host_copies(self) -> None:
        offloaded = next((unit for unit in self.units if unit.options.cpu_offload), None)
        if offloaded is not None:
            offloaded.topology.accelerator.record().synchronize()

    @internal("finish")
    def synchronise(self) -> None:
        """Finish every pending gradient and put it in `.grad`."""
        units = sorted(self.units, key=lambda unit: -unit.id)
        for unit in units:
            if unit.gradients.holds_whole:
                self._scatter(unit)
        try:
            self._turns.channel.compare_logs()
        except HSDPError:
            self._abandon()
            raise
        self._land()
        self._finish_offload()
        for _ in range(2):  # the second round is for units that were reduced more than once
            for unit in units:
                unit.gradients.start_average()
            for unit in units:
                unit.gradients.finish_average()
        self._wait_for_host_copies()
        self.placeholders.remove()
        reductions = self._reductions()
        self.units = {}
        updated = [param.param for param in publish(reductions)]
        for shard in filter(accumulation_hooks, updated):
            run_accumulation_hooks(shard)

    def _abandon(self) -> None:
        for unit in self.units:
            unit.gradients.abandon()
        self._turns.channel.give_up_on_orphans()
        for scheduler in self._turns.schedulers.values():
            scheduler.runtime.forget_order()
        self._scattering = self._offloading = None
        self.units = {}
        self.placeholders.remove()

    @internal()
    def pause(self) -> None:
        """End a backward that does not synchronise."""
        self._drain()
        reductions = self._reductions()
        for reduction in reductions:
            if reduction.finished:
                reduction.total()
        self.placeholders.place(param for reduction in reductions for param in reduction.params)

    def _drain(self) -> None:
        self._land()
        self._finish_offload()
        for unit in self.units:
            unit.gradients.wait_for_average()
        self._wait_for_host_copies()

    def recover(self) -> None:
        """After a failed backward. Only gradients that `zero_grad()` can reach may stay."""
        self._drain()
        if self._turns.active:
            self._turns.spoiled = True
        else:
            marked = self.placeholders.params
            self._erase(
                {param: False for each in self._reductions() for param in each.params if param not in marked}
            )

    def notice_zero_grad(self) -> bool:
        """Discard the pending gradients whose placeholders were cleared; returns whether there were any."""
        cleared = self.placeholders.take_cleared() if self.placeholders.params else None
        if cleared:
            self._erase(cleared)
            if self._turns.active:
                raise HSDPError(
                    f"zero_grad() cleared '{next(iter(cleared)).name}' inside join(), where one rank's "
                    "gradients cannot be told from the others'. Call it before or after the block."
                )
        return bool(cleared)

    def discard_all(self) -> None:
        self._drain()
        self.placeholders.remove()
        self._erase(dict.fromkeys(self._params(), False))

    def _params(self) -> Iterable[ShardedParam]:
        return (param for reduction in self._reductions() for param in reduction.params)

    @internal()
    def _erase(self, keeps_flag: dict[ShardedParam, bool]) -> None:
        for reduction in self._reductions():
            if all(keeps_flag.get(param) is False for param in reduction.params):
                reduction.reset()
                continue
            for position, param in enumerate(reduction.params):
                if param in keeps_flag:
                    reduction.erase(position, keeps_flag[param])
        self.units = {
            unit: None for unit in self.units if not all(each.is_empty for each in unit.gradients.reductions)
        }
