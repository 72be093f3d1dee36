"""A sharded model as the features around the core see it. They import the core only from here."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ..binding.calls import bindings_in
from ..binding.install import SUCCESSOR, is_marked_for_ddp, leave_unit, successor_of
from ..binding.module import HSDPModule, unsharded
from ..comm.mesh import Topology
from ..compat.tensors import version_of
from ..params.param import ShardedParam, find_sharded
from ..params.spec import local_part
from ..params.uninitialised import lacks_values, poison, with_values
from ..params.unsharded import UnshardedParameter
from ..routes.layout import layout_for
from ..scheduler.coordinator import coordinator_of
from ..scheduler.runtime import Runtime
from ..scheduler.scheduler import HSDPScheduler, scheduler_of
from ..scheduler.step import State
from ..scheduler.unit import Unit
from ..tensor.placement import box_of, cuts_of, part_of
from ..tensor.sharded import ShardedTensor, check_owner
from .memory import in_full_precision

#: What to do about experts that `hsdp()` cannot tell from copies of one tensor.
EXPERTS_REMEDY = (
    "If the ranks hold different experts, make them DTensors on the expert-parallel dimension, and give them "
    "their mesh with hsdp(model, mesh, param_meshes=...)."
)

__all__ = [
    "HSDPModule",
    "ShardedParam",
    "ShardedTensor",
    "box_of",
    "check_owner",
    "cuts_of",
    "find_sharded",
    "is_marked_for_ddp",
    "lacks_values",
    "layout_for",
    "leave_unit",
    "local_part",
    "part_of",
    "poison",
    "successor_of",
    "with_values",
]


def units_in(model: nn.Module) -> list[Unit]:
    return [binding.scheduler.unit for binding in bindings_in(model)]


def runtimes_in(model: nn.Module) -> list[Runtime]:
    return list(dict.fromkeys(binding.scheduler.runtime for binding in bindings_in(model)))


def topologies_in(model: nn.Module) -> list[Topology]:
    """The meshes that the model is sharded over, the root's first. A plain model has none."""
    return list(dict.fromkeys(binding.topology for binding in bindings_in(model)))


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """The sharded parameter behind a weight that a running unit or `unsharded()` shows, else `tensor`."""
    return tensor.sharded.param if isinstance(tensor, UnshardedParameter) else tensor


def name_before_sharding(param: torch.Tensor) -> str | None:
    """The name of a parameter that `hsdp()` has replaced."""
    link = param.__dict__.get(SUCCESSOR)
    return link and link.name


def is_unsharded(model: nn.Module) -> bool:
    """Whether the code runs inside the model's `unsharded()`."""
    return any(map(in_full_precision, units_in(model)))


def count_writes(params: Iterable[torch.Tensor]) -> int:
    """A number that grows with each write to these parameters, sharded or not. Nothing is gathered for it."""
    return sum(
        param.origin.epoch.value if isinstance(param, ShardedTensor) else version_of(param)
        for param in params
    )


def unshard(modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """`unsharded()` for the units that these modules hold or lie in."""
    return unsharded(list(dict.fromkeys(each for module in modules for each in bindings_in(module))), False)


def uninitialised_tensors(model: nn.Module) -> list[torch.Tensor]:
    """The parameters and buffers from the meta device that nothing has written on this rank."""
    found = []
    for binding in bindings_in(model):
        unit = binding.scheduler.unit
        unit.weights.count_writes()
        found += [param.param for param in unit.params if param.uninitialised]
        found += [tensor for tensor, _ in binding.uninitialised_tensors()]
    return found


def assume_initialised(model: nn.Module) -> None:
    """Let a model from the meta device run without values, as a simulation does."""
    for binding in bindings_in(model):
        binding.meta_tensors = []
        for param in binding.scheduler.unit.params:
            param.uninitialised = False


def join_model_of(param: ShardedParam, module: nn.Module, name: str) -> None:
    """Make `module`, which was sharded by itself, the unit `name` of the model that has `param`."""
    scheduler = scheduler_of(param)
    assert scheduler is not None
    for binding in bindings_in(module):
        binding.scheduler.move_to(scheduler.runtime, name)


def full_tensors(params: Iterable[ShardedParam]) -> Iterator[tuple[ShardedParam, torch.Tensor]]:
    """The whole value of each parameter, gathered one unit at a time. A collective."""
    wanted = dict.fromkeys(params)
    for scheduler in dict.fromkeys(map(scheduler_of, wanted)):
        assert scheduler is not None
        unit = scheduler.unit
        for param, weight in zip(
            unit.params, unit.weights.views(unit.weights.gather_full_precision(), as_stored=True), strict=True
        ):
            if param in wanted:
                parallel = param.as_parallel(weight)
                yield param, parallel.full_tensor() if isinstance(parallel, DTensor) else weight


def _schedulers(params: Iterable[torch.Tensor]) -> list[HSDPScheduler]:
    found = {each.scheduler: each for param in params if (each := find_sharded(as_parameter(param)))}
    return [scheduler for each in found.values() if (scheduler := scheduler_of(each))]


def meet(params: Iterable[torch.Tensor], action: str) -> list[Runtime]:
    """Wait for all ranks before an `action` that all must take. Inside `join()`, gradients become final."""
    schedulers = _schedulers(params)
    for coordinator in dict.fromkeys(scheduler.runtime.coordinator for scheduler in schedulers):
        coordinator.mode.meet(f"calling {action}")
    for scheduler in schedulers:
        scheduler.require_no_lost_write()
    return list(dict.fromkeys(scheduler.runtime for scheduler in schedulers))


def wait_for_ranks(topology: Topology, action: str) -> bool:
    """Serve the other ranks until they come to this `action` too. Returns False if they never will."""
    return coordinator_of(topology.channel).mode.wait_for_ranks(f"calling {action}")


def require_final_gradients(params: Iterable[torch.Tensor], action: str) -> None:
    """All ranks meet here. It raises if any of `params` is pending from `no_sync()`."""
    for runtime in meet(params, action):
        runtime.require_final_gradients(action)


def recover(model: nn.Module) -> None:
    """Clean up on this rank alone after a pass that has failed."""
    for runtime in runtimes_in(model):
        runtime.catch_up()


def begin_step(params: Iterable[torch.Tensor]) -> None:
    """An optimizer is about to step, on every rank, so its writes need not wait for the others one by one."""
    for runtime in meet(params, "optimizer.step()"):
        runtime.require_final_gradients("optimizer.step()")
        runtime.step.enter(State.STEPPING)


def weights_changed(params: Iterable[torch.Tensor], frozen_too: bool = True) -> None:
    """Call on every rank after writing shards through their local tensors, and after an optimizer's step."""
    sharded = [param for param in params if isinstance(param, ShardedTensor)]
    for param in sharded:
        if frozen_too or param.requires_grad or param.grad is not None:
            param.origin.epoch.value += 1
            if not param.origin.stamp[1]:  # no operator has counted the write
                param.origin.note_change()
    schedulers = _schedulers(sharded)
    for runtime in dict.fromkeys(scheduler.runtime for scheduler in schedulers):
        runtime.step.leave(State.STEPPING)
        runtime.coordinator.mode.begin_refresh()
        runtime.residency.refresh()
        runtime.called_directly.clear()
    for scheduler in schedulers:  # now, while the device is busy with the step, and not before a gather
        scheduler.unit.weights.count_writes()
        scheduler.runtime.refresh_views(scheduler.unit)
