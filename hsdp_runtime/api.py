"""`hsdp()`: check everything on every rank, and only then change the model."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from .agreement import agree, report_failure
from .assembly import broadcast_buffers, shard_parameters
from .comm.mesh import Topology, default_mesh
from .module import HSDPModule, check_names_are_free, sharded_class
from .optim.overflow import share_overflows
from .options import Options, ShardLevel, parse_shard_level
from .planning import Plan
from .recompute import ActivationCheckpointConfig, plan_checkpointing
from .scheduler.optimizer_guard import guard_optimizers
from .scheduler.turns import Turns, turns_of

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
        report_failure(topology, error)
        raise
    facts = {f"option {name}": str(value) for name, value in vars(options).items()}
    recompute = checkpointing.config
    facts["option activation_checkpoint"] = str(
        [recompute.mode, recompute.memory_budget, *checkpointing.chosen]
    )
    on_meta = agree(topology, facts | plan.describe(), plan.on_meta())

    checkpointing.apply(agree=partial(_maximum_outside_join, turns_of(topology.channel)))
    shard_parameters(plan, on_meta, topology, options)
    broadcast_buffers(plan, on_meta, topology)
    module.__class__ = sharded_class(cast(type, type(module)))
    guard_optimizers()
    share_overflows()
    return cast(HSDPModule, module)


def _maximum_outside_join(turns: Turns, values: list[int]) -> list[int] | None:
    return None if turns.active else turns.channel.maximum(values)
