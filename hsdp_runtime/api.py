"""`hsdp()`: check everything on every rank, and only then change the model."""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from .comm.host import HostChannel
from .comm.mesh import Topology, default_mesh
from .compat.modules import buffer_table
from .errors import HSDPError
from .module import HSDPModule, check_names_are_free, sharded_class
from .options import Options, ShardLevel, parse_shard_level
from .planning import ParamPlan, Plan
from .recompute import ActivationCheckpointConfig, plan_checkpointing
from .scheduler.entrances import entrance_of, install_parameter, intercept_calls
from .scheduler.optimizer_guard import guard_optimizers, retire, scheduler_of, successor_of
from .scheduler.runtime import Runtime
from .scheduler.scheduler import HSDPScheduler
from .scheduler.turns import Turns, turns_of
from .sharding.param import find_sharded
from .sharding.pool import BufferPool
from .sharding.unit import Unit

Selector = nn.Module | type[nn.Module] | Callable[[nn.Module], bool]


def hsdp(
    module: nn.Module,
    mesh: DeviceMesh | None = None,
    shard_level: ShardLevel | int | str = 3,
    *,
    units: str | Selector | Iterable[Selector] = "auto",
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cast_inputs: bool = True,
    activation_checkpoint: str | ActivationCheckpointConfig | None = "off",
    comm_async: bool = True,
    prefetch: int = 1,
    grad_scale: float = 1.0,
    cpu_offload: bool = False,
) -> HSDPModule:
    """Shard `module` over `mesh`, in place, and return it. Call it on every rank of the mesh.

    docs/api.md describes the arguments. A wrong one raises `HSDPError` on all ranks and changes nothing.
    """
    topology = Topology(default_mesh() if mesh is None else mesh)
    try:
        level = parse_shard_level(shard_level)
        options = Options(
            level, param_dtype, reduce_dtype, cast_inputs, comm_async, prefetch, grad_scale, cpu_offload
        )
        plan = Plan(module, units, topology)
        check_names_are_free(module)
        checkpointing = plan_checkpointing(module, activation_checkpoint)
    except Exception as error:
        topology.channel.share({"error": str(error)})
        raise
    facts = {f"option {name}": str(value) for name, value in vars(options).items()}
    facts["option activation_checkpoint"] = str(
        getattr(activation_checkpoint, "mode", activation_checkpoint) or "off"
    )
    on_meta = _agree(topology, facts | plan.describe(), plan.on_meta())

    checkpointing.apply(agree=partial(_maximum_outside_join, turns_of(topology.channel)))
    _shard(plan, on_meta, topology, options)
    _broadcast_buffers(plan, on_meta, topology)
    module.__class__ = sharded_class(type(module))
    guard_optimizers()
    return cast(HSDPModule, module)


def _agree(topology: Topology, facts: dict[str, str], on_meta: list[str]) -> set[str]:
    """Raise unless all ranks have the same `facts`. Returns the tensors for which rank 0 has no values."""
    channel = topology.channel
    is_first = torch.distributed.get_rank() == topology.first_rank
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    reports = channel.share({"digest": digest, "any_meta": is_first and bool(on_meta)})
    for rank, report in zip(channel.ranks, reports, strict=True):
        if "error" in report:
            raise HSDPError(f"hsdp() failed on rank {rank}: {report['error']}")
    digests = [report["digest"] for report in reports]
    if len(set(digests)) > 1:
        raise HSDPError(_difference(channel, facts, digests))
    if not any(report["any_meta"] for report in reports):
        return set()
    return {name for names in channel.share(on_meta if is_first else []) for name in names}


def _difference(channel: HostChannel, facts: dict[str, str], digests: list[str]) -> str:
    other = next(index for index, digest in enumerate(digests) if digest != digests[0])
    ranks = channel.ranks[0], channel.ranks[other]
    shared = channel.share(facts if torch.distributed.get_rank() in ranks else None)
    first, second = shared[0], shared[other]
    key = next((key for key in first | second if first.get(key) != second.get(key)), None)
    if key is None:
        what = f"ranks {ranks[0]} and {ranks[1]} register their parameters in different orders"
    else:
        what = f"{key} is {first.get(key, 'absent')} on rank {ranks[0]} but {second.get(key, 'absent')} on rank {ranks[1]}"
    return f"The ranks differ: {what}. Build the same model and pass the same options on every rank."


def _maximum_outside_join(turns: Turns, values: list[int]) -> list[int] | None:
    return None if turns.active else turns.channel.maximum(values)


def _shard(plan: Plan, on_meta: set[str], topology: Topology, options: Options) -> None:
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
    scheduler.runtime, scheduler.unit.pool, scheduler.unit.traffic.name = runtime, pool, name


def _broadcast_buffers(plan: Plan, on_meta: set[str], topology: Topology) -> None:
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
            moved[id(buffer)] = value
    for module in plan.chains:
        table = buffer_table(module)
        table.update({name: moved[id(buffer)] for name, buffer in table.items() if id(buffer) in moved})
