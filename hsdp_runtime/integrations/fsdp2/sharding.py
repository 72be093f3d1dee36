"""`fully_shard`: cut the parameters into stock DTensors, and note the request.

Until its first forward, the model is plain torch. So the program can move it, load it, and assign, tie or
add parameters.
"""

import os
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast
from weakref import ref

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy
from torch.distributed.tensor import Shard
from torch.utils.weak import WeakIdKeyDictionary

from ...comm.mesh import current_device
from ...compat.fsdp2 import mark_as_managed, mesh_of_placement
from ...compat.moving import point_at
from ...errors import HSDPError
from ...model import find_sharded, local_part
from ...model.policy import cut
from .casts import Casts
from .methods import state_of, waiting_class
from .request import CUTTINGS, REQUEST, Request, cuttings_of, request_of
from .settings import current_config

#: Names a file, which tells `hsdp run` that some process has called `fully_shard`.
MARK_VARIABLE = "HSDP_RUN_MARK"
#: What each parameter was cut into, for a module of a later call that is tied to it.
_successors = WeakIdKeyDictionary()


def fully_shard(
    module: Any,
    *,
    mesh: DeviceMesh | None = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], Any] | None = None,
    mp_policy: MixedPrecisionPolicy = MixedPrecisionPolicy(),  # noqa: B008  it is frozen
    offload_policy: OffloadPolicy = OffloadPolicy(),  # noqa: B008
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: Any = None,
) -> Any:
    """Shard a module, or a list of modules as one unit. The arguments are those of torch's function."""
    modules = _outermost(module)
    if dp_mesh_dims is not None:
        raise HSDPError(
            "fully_shard(dp_mesh_dims=...) does not work under hsdp run. Pass the data-parallel slice of the "
            "mesh, with parameters that are plain or tensor-parallel. In torchtitan, that is partial_dtensor."
        )
    if not isinstance(reshard_after_forward, int | None):
        raise HSDPError(f"reshard_after_forward must be a bool or an int, not {reshard_after_forward!r}.")
    if type(reshard_after_forward) is int:  # the number of ranks to reshard to. We reshard to all of them
        reshard_after_forward = reshard_after_forward != 1
    reshards = None if reshard_after_forward is None else bool(reshard_after_forward)
    mesh, config = _checked(mesh), current_config()
    offloads = isinstance(offload_policy, CPUOffloadPolicy) or config.hsdp.cpu_offload
    request = Request([*map(ref, modules)], mesh, mp_policy, offloads, config, reshards)
    _cut_parameters(request, shard_placement_fn, set(map(id, ignored_params or ())))
    device = current_device(mesh.device_type)
    for each in request.own_modules():
        mark_as_managed(each)
        for buffer in each.buffers(recurse=False):
            if buffer.device != device and not buffer.is_meta:
                point_at(buffer, local_part(buffer).to(device))
    request.link()
    for member in modules:
        vars(member)[REQUEST] = request
        member.__class__ = waiting_class(cast(type, type(member)))
        Casts(request).hook_into(member)
        member.register_state_dict_pre_hook(_show_shards)
        member.register_load_state_dict_pre_hook(_show_shards)
        member.register_load_state_dict_post_hook(lambda *_: request.keep_offloaded())
    _announce()
    return module


vars(fully_shard)["state"] = state_of


def _outermost(module: Any) -> list[nn.Module]:
    given = list(dict.fromkeys(module)) if isinstance(module, list | tuple) else [module]
    if not given or not all(isinstance(each, nn.Module) for each in given):
        raise HSDPError(f"fully_shard takes a module or a list of modules, not {module!r:.200}.")
    for each in given:
        if isinstance(each, FSDPModule):
            raise HSDPError(f"This {type(each).__name__} is already sharded. Call fully_shard on it once.")
    inside = {inner for each in given for inner in each.modules() if inner is not each}
    return [each for each in given if each not in inside]


def _checked(mesh: DeviceMesh | None) -> DeviceMesh:
    if mesh is None:
        if not dist.is_initialized():
            dist.init_process_group()
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        return init_device_mesh(device.type, (dist.get_world_size(),))
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2:
        raise HSDPError(f"fully_shard takes a (shard) or a (replicate, shard) mesh, not {mesh!r:.200}.")
    return mesh


def _cut_parameters(request: Request, place: Callable[[nn.Parameter], Any] | None, ignored: set[int]) -> None:
    """One at a time, so that the device never holds more than one of them twice."""
    names = {each: name for member in request.modules for name, each in member.named_modules()}
    # The program may have tied a module to a shard of an earlier call.
    shards = {id(getattr(each, name, None)) for each in names for name in cuttings_of(each)}
    for module in request.own_modules():
        own = module.named_parameters(recurse=False, remove_duplicate=False)
        for name in [name for name, _ in own if name not in cuttings_of(module)]:
            param = getattr(module, name)
            if id(param) in ignored or id(param) in shards or find_sharded(param):
                continue
            if param not in _successors:
                mesh, dim = _placement(place(param) if place else None, param, request.mesh)
                full_name = f"{names[module]}.{name}".removeprefix(".")
                over_replicas = request.config.hsdp.shard_over_replicas
                _successors[param] = cut(full_name, param, mesh, dim, over_replicas, request.offloads)
            shard, cutting = _successors[param]
            setattr(module, name, shard)
            vars(module).setdefault(CUTTINGS, {})[name] = cutting
            cutting.encoding.adopt(module)


def _placement(result: Any, param: nn.Parameter, mesh: DeviceMesh) -> tuple[DeviceMesh, int]:
    """The mesh and the dimension that `shard_placement_fn` has chosen."""
    if hasattr(result, "placement"):
        result, mesh = result.placement, mesh_of_placement(result)
    if result is None:
        return mesh, 0
    if not isinstance(result, Shard) or not -param.dim() <= result.dim < param.dim():
        raise HSDPError(
            f"shard_placement_fn gave {result!r} for a parameter of shape {list(param.shape)}. "
            "Return None, or a Shard of one of its dimensions."
        )
    return mesh, result.dim % param.dim()


def _show_shards(module: nn.Module, *_: Any) -> None:
    """A state dict holds shards, also after `unshard()`."""
    if (request := request_of(module)) and request.control:
        request.control.hide()


@cache
def _announce() -> None:
    if mark := os.environ.get(MARK_VARIABLE):
        with suppress(OSError):  # a worker on another machine has no such folder
            Path(mark).touch()
    if dist.get_rank() == 0:
        print("hsdp run: fully_shard runs on hsdp_runtime, in place of FSDP2.", file=sys.stderr, flush=True)
