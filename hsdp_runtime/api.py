"""`hsdp()`: check and plan on every rank, agree between the ranks, and only then change the model."""

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import cast

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .autotune.request import check_limit, start_planning
from .binding.calls import wrap_calls, wrapper_of
from .binding.install import broadcast_buffers, ignore_parameter, install_parameter, retire, successor_of
from .binding.module import HSDPModule, check_names_are_free, sharded_class
from .binding.weights import UnitBinding, binding_of
from .comm.accelerator import BufferPool
from .comm.mesh import Topology, default_mesh
from .compat.dtensor_subclass import honour_dispatch
from .errors import HSDPError
from .first_buffers import note_first_buffers
from .host.channel import HostChannel
from .loss.causal_lm import chunk_losses, find_language_models
from .optim.guard import guard_optimizers
from .options import Options, ShardLevel, parse_shard_level
from .params.checks import ranks_of
from .params.group import in_group_order
from .params.param import find_sharded
from .params.spec import local_part
from .plan import Plan, UnitPlan
from .provenance import note_base
from .recompute import ActivationCheckpointConfig, plan_checkpointing
from .scheduler.coordinator import coordinator_of
from .scheduler.runtime import Runtime
from .scheduler.scheduler import HSDPScheduler
from .scheduler.unit import Unit
from .selection import ParamMeshes, Units
from .sizes import parse_bytes
from .tensor.sharded import ShardedTensor


def hsdp(
    module: nn.Module,
    mesh: DeviceMesh | None = None,
    shard_level: ShardLevel | int | str = 3,
    *,
    units: Units = "auto",
    ignored_params: Iterable[nn.Parameter] | None = None,
    param_meshes: ParamMeshes | None = None,
    param_dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | None = None,
    cast_inputs: bool | None = None,
    uncast_inputs: Collection[str] = (),
    activation_checkpoint: str | ActivationCheckpointConfig | None = "off",
    comm_async: bool = True,
    prefetch: int = 1,
    grad_scale: float = 1.0,
    cpu_offload: bool = False,
    keep_gathered: int | float | str = 0,
    shard_over_replicas: bool = False,
    chunk_loss: bool = False,
    memory_limit: int | float | str | None = None,
) -> HSDPModule:
    """Shard `module` over `mesh`, in place, and return it. Call it on every rank of the mesh.

    docs/reference.md lists the arguments. A wrong one raises `HSDPError` on all ranks and changes nothing.
    """
    topology = Topology(default_mesh() if mesh is None else mesh)
    keeps_by_plan = isinstance(keep_gathered, str) and keep_gathered == "auto"
    try:
        options = Options(
            parse_shard_level(shard_level),
            param_dtype,
            reduce_dtype,
            cast_inputs,
            uncast_inputs,
            comm_async,
            prefetch,
            grad_scale,
            cpu_offload,
            0 if keeps_by_plan else parse_bytes(keep_gathered, "keep_gathered", allow_zero=True),
            shard_over_replicas,
            chunk_loss,
        )
        plan = Plan(module, units, ignored_params, param_meshes, topology, options)
        check_names_are_free(module)
        language_models = find_language_models(module) if chunk_loss else []
        checkpointing = plan_checkpointing(module, activation_checkpoint)
        recompute = checkpointing.config
        limit = check_limit(module, memory_limit, recompute, keeps_by_plan, topology.device)
    except Exception as error:
        topology.channel.distinct({"error": str(error)})  # in place of `_agree`, so that the others raise too
        raise
    facts = {f"option {name}": str(value) for name, value in vars(options).items()}
    facts['option keep_gathered="auto"'] = str(keeps_by_plan)
    facts["option activation_checkpoint"] = str(
        [recompute.mode, recompute.memory_budget, *checkpointing.chosen]
    )
    on_meta = _agree(topology, facts | plan.describe(), plan.on_meta())
    meshes = {None: topology} | {
        each: topology if each == mesh else Topology(each, topology.channel) for each in plan.meshes
    }

    budget = checkpointing.apply(agree=coordinator_of(topology.channel).agree)
    honour_dispatch(ShardedTensor)
    note_first_buffers(module)
    _shard(plan, on_meta, meshes, options)
    for ignored in (param for param in module.parameters() if not (find_sharded(param) or param.is_meta)):
        note_base(ignored, local_part(ignored))
    module.__class__ = sharded_class(cast(type, type(module)))
    chunk_losses(language_models, param_dtype)
    start_planning(module, limit, budget, keeps_by_plan)
    guard_optimizers()
    return cast(HSDPModule, module)


def _agree(topology: Topology, facts: dict[str, str], on_meta: list[str]) -> set[str]:
    """Raise unless all ranks have the same `facts`. Returns the tensors that have no values."""
    channel = topology.channel
    digest = hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    reports = channel.distinct({"digest": digest, "any_meta": bool(on_meta)})
    for report, ranks in reports:
        if "error" in report:
            raise HSDPError(f"hsdp() failed on rank {ranks[0]}: {report['error']}")
    for report, ranks in reports:
        if report["digest"] != reports[0][0]["digest"]:
            raise HSDPError(_difference(channel, facts, (channel.ranks[0], ranks[0])))
    if not any(report["any_meta"] for report, _ in reports):
        return set()
    return {name for names, _ in channel.distinct(on_meta) for name in names}


def _difference(channel: HostChannel, facts: dict[str, str], ranks: tuple[int, int]) -> str:
    shared = channel.share(facts if dist.get_rank() in ranks else None)
    first, second = (shared[channel.ranks.index(rank)] for rank in ranks)
    key = next((key for key in first | second if first.get(key) != second.get(key)), None)
    if key is None:
        what = f"ranks {ranks[0]} and {ranks[1]} register their parameters in different orders"
    else:
        here, there = first.get(key, "absent"), second.get(key, "absent")
        what = f"{key} is {here} on rank {ranks[0]} but {there} on rank {ranks[1]}"
    return f"The ranks differ: {what}. Build the same model and pass the same options on every rank."


def _shard(
    plan: Plan, on_meta: set[str], meshes: dict[DeviceMesh | None, Topology], options: Options
) -> None:
    """Move the model to the device one unit at a time, and give all its units one runtime."""
    topology = meshes[None]
    coordinator = coordinator_of(topology.channel)
    runtime = Runtime(coordinator, BufferPool(topology.accelerator))
    earlier: dict[HSDPScheduler, list[str]] = {}
    for module, name in plan.names.items():
        if (wrapper := wrapper_of(module)) and wrapper.is_member:
            earlier.setdefault(wrapper.binding.scheduler, []).append(name)
    for name, each in plan.model.named_parameters() if earlier else ():
        if sharded := find_sharded(each):
            sharded.rename(name)
    all_ranks = ranks_of(topology.mesh)
    for scheduler, names in earlier.items():
        runtime.listeners += [each for each in scheduler.runtime.listeners if each not in runtime.listeners]
        scheduler.move_to(runtime, "+".join(names))
        for param in scheduler.unit.params:
            if all_ranks - ranks_of(param.spec.mesh):
                param.wider_topology = topology
    planned_params = (param for unit in plan.units for param in unit.params)
    runtime.pool.pinned.expect(
        sum(
            local_part(param.stored).nbytes // (mesh.size if options.shard_over_replicas else mesh.shard.size)
            for param, mesh in ((param, meshes[param.mesh]) for param in planned_params)
        )
    )
    bindings: dict[UnitPlan, UnitBinding] = {}
    for planned in plan.units:
        params = {
            each.shard(meshes[each.mesh], topology, planned.options, each.name not in on_meta): each
            for each in planned.params
        }
        coordinator.units_made += 1
        number, policy = coordinator.units_made, plan.policy(planned)
        unit = Unit(
            planned.name,
            number,
            in_group_order(params),
            planned.structure,
            planned.options,
            policy,
            coordinator,
            runtime.pool,
        )
        unit.is_root, planned.params = not bindings, []  # each unit's originals go before the next is moved
        binding = bindings[planned] = UnitBinding(HSDPScheduler(unit, runtime), topology)
        for param in unit.params:
            for module, name in params[param].holders:
                install_parameter(binding, param, module, name)
            retire(params.pop(param).original, param)
        for module in (*planned.members, *planned.submodules):
            wrap_calls(binding, module, module in planned.members)
    runtime.pool.pinned.expect(0)
    for tied in plan.tied_to_earlier:
        sharded = find_sharded(tied.original) or successor_of(tied.original)
        assert sharded is not None
        for module, name in tied.holders:
            install_parameter(binding_of(sharded), sharded, module, name)
    owners = {module: (plan.names[module], bindings[chain[-1]]) for module, chain in plan.chains.items()}
    for ignored in plan.ignored:
        ignore_parameter(ignored.original, ignored.holders, owners, ignored.name in plan.marked_for_ddp)
    broadcast_buffers(owners, on_meta, plan.marked_for_ddp, topology)
