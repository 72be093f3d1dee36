"""Carries out a `Plan`: moves the model to the device unit by unit, and attaches the schedulers."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .comm.mesh import Topology
from .compat.modules import buffer_table
from .options import Options
from .planning import ParamPlan, Plan
from .scheduler.entrances import entrance_of, install_parameter, intercept_calls
from .scheduler.optimizer_guard import retire, scheduler_of, successor_of
from .scheduler.runtime import Runtime
from .scheduler.scheduler import HSDPScheduler
from .scheduler.turns import turns_of
from .sharding.param import find_sharded
from .sharding.pool import BufferPool
from .sharding.unit import Unit


def shard_parameters(plan: Plan, on_meta: set[str], topology: Topology, options: Options) -> None:
    runtime, pool = Runtime(turns_of(topology.channel)), BufferPool(topology.accelerator)
    for module, name in plan.names.items():
        entrance = entrance_of(module)
        if entrance and entrance.whole and entrance.scheduler.runtime.turns is runtime.turns:
            _adopt(entrance.scheduler, name, runtime, pool)
    holds_units = {
        around
        for module, chain in plan.chains.items()
        for around in chain
        if around is not module and module in plan.units
    }
    for unit_plan in plan.units.values():
        params, unit_plan.params = unit_plan.params, []  # each unit's originals go before the next is moved
        unit = Unit(
            unit_plan.name,
            [(param.name, param.original) for param in params],
            on_meta,
            topology,
            options,
            pool,
        )
        is_parent = unit_plan.module in holds_units or any(map(entrance_of, unit_plan.module.modules()))
        scheduler = HSDPScheduler(unit, runtime, is_parent)
        by_name = {param.name: param for param in params}
        for index, sharded in enumerate(unit.params):
            _install(by_name[sharded.name], scheduler, index)
            retire(by_name[sharded.name].original, sharded)
        intercept_calls(scheduler, unit_plan.module, whole=True)
        for module in unit_plan.inner:
            intercept_calls(scheduler, module, whole=False)
    for param in plan.tied_to_earlier:
        earlier: Any = find_sharded(param.original) or successor_of(param.original)
        owner: Any = scheduler_of(earlier)
        _install(param, owner, owner.unit.params.index(earlier))


def _install(param: ParamPlan, scheduler: HSDPScheduler, index: int) -> None:
    for module, name in param.slots:
        install_parameter(scheduler, index, module, name)


def _adopt(scheduler: HSDPScheduler, name: str, runtime: Runtime, pool: BufferPool) -> None:
    """Make a unit from an earlier `hsdp()` on a child part of this model."""
    scheduler.runtime.residency.release_idle()
    scheduler.runtime, scheduler.unit.pool = runtime, pool
    scheduler.unit.traffic.rename(name)


def broadcast_buffers(plan: Plan, on_meta: set[str], topology: Topology) -> None:
    moved: dict[int, torch.Tensor] = {}
    originals = plan.buffers()
    for name, buffer in originals.items():
        if id(buffer) not in moved and name not in on_meta and not isinstance(buffer, DTensor):
            value = torch.empty(buffer.shape, dtype=buffer.dtype, device=topology.device)
            if not buffer.is_meta:
                value.copy_(buffer.detach().to_dense())
            topology.broadcast(value, f"the first value of '{name}'")
            if buffer.layout != torch.strided:
                value = value.to_sparse(layout=buffer.layout)
            elif buffer.device == value.device:  # others may hold the same tensor
                if not torch.equal(buffer, value):
                    buffer.detach().copy_(value)
                value = buffer
            moved[id(buffer)] = value if value is buffer else value.requires_grad_(buffer.requires_grad)
    for module, chain in plan.chains.items():
        table = buffer_table(module)
        table.update({name: moved[id(buffer)] for name, buffer in table.items() if id(buffer) in moved})
        entrance: Any = entrance_of(chain[-1])
        entrance.scheduler.blank_buffers.add(module, plan.names[module])
