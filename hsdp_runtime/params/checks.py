"""How a parameter can be sharded, or why not. A problem is the rest of a sentence about the parameter."""

import reprlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ..compat.subclasses import is_wrapper, take_apart
from ..compat.tensors import torch_misplaces_rows
from .encoding import PLAIN, Encoding, Packed, Wrapped, has_hooks
from .four_bit import FourBit, is_four_bit
from .spec import local_part, sharded_spec


def encoding_for(original: torch.Tensor) -> Encoding:
    local = local_part(original)
    if is_four_bit(local):
        return FourBit(local)
    if not (is_wrapper(local) or has_hooks(local)):
        return PLAIN
    inner = [(part.shape, part.dtype) for part in take_apart(local)[0]]
    return Wrapped(local) if inner == [(local.shape, local.dtype)] else Packed(local)


def find_problem(original: torch.Tensor, mesh: DeviceMesh, own_mesh: DeviceMesh | None) -> str | None:
    """`mesh` is the model's, and `own_mesh` is the parameter's in `param_meshes`."""
    if own_mesh is None:
        return _tensor_problem(original) or _dtensor_problem(original, mesh)
    return (
        _tensor_problem(original)
        or _mesh_problem(own_mesh, mesh)
        or _dtensor_problem(original, own_mesh)
        or _coverage_problem(original, own_mesh, mesh)
    )


def _tensor_problem(original: torch.Tensor) -> str | None:
    if nn.parameter.is_lazy(original):
        return "is lazy and has no shape yet. Run one forward before hsdp()"
    if original.layout != torch.strided or not (type(original) is DTensor or _is_known(original)):
        return (
            f"is a {type(original).__name__} with layout {original.layout}, not a plain dense tensor or "
            "a subclass with __tensor_flatten__. Register it as a buffer or pass it in ignored_params, so "
            "that it stays whole"
        )
    if encoding_for(original).is_packed and (original.requires_grad or isinstance(original, DTensor)):
        return (
            f"is a quantised {type(local_part(original)).__name__}, which can be sharded only if it is "
            "frozen and not a DTensor. Call requires_grad_(False) on it, or pass it in ignored_params"
        )
    if getattr(getattr(original, "quant_state", None), "packing_format_for_cpu", False):
        return "has been repacked by bitsandbytes for inference on this CPU. Call hsdp() before evaluating"
    if original.grad is not None:
        return "already has a gradient, which sharding would lose. Step, or call zero_grad(), before hsdp()"
    return None


def _is_known(param: torch.Tensor) -> bool:
    if is_wrapper(param):
        return not isinstance(param, DTensor)
    return type(param).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not param.is_quantized


def _dtensor_problem(original: torch.Tensor, mesh: DeviceMesh) -> str | None:
    if not isinstance(original, DTensor):
        return None
    try:
        spec = sharded_spec(original, mesh)
    except (RuntimeError, AssertionError, KeyError, TypeError):
        return (
            f"is a DTensor on {original.device_mesh}, which cannot be combined with {mesh}. Take both as "
            "different slices of one mesh with named dimensions. Experts get such a slice in param_meshes"
        )
    if torch_misplaces_rows(spec):
        return (
            f"has {len(original)} rows, which tensor and data parallelism split unevenly. torch "
            f"{torch.__version__} gathers those in the wrong order: pad them, or upgrade torch"
        )
    return None


def ranks_of(mesh: DeviceMesh) -> set[int]:
    return set(mesh.mesh.flatten().tolist())


def _listed(ranks: set[int]) -> str:
    return f"ranks {reprlib.repr(sorted(ranks))}"


def _mesh_problem(own: DeviceMesh, mesh: DeviceMesh) -> str | None:
    if own.ndim > 2 or own.get_coordinate() is None:
        return (
            f"has {own} in param_meshes. Pass a slice that holds this rank, with one dimension (shard) or "
            "two (replicate, shard), and leave the expert-parallel dimension out"
        )
    if own.device_type != mesh.device_type or not ranks_of(own) <= ranks_of(mesh):
        return (
            f"has a mesh of {own.device_type} {_listed(ranks_of(own))} in param_meshes, which must lie "
            f"within the model's {mesh.device_type} {_listed(ranks_of(mesh))}"
        )
    return None


def _coverage_problem(original: torch.Tensor, own: DeviceMesh, mesh: DeviceMesh) -> str | None:
    """Every rank of `mesh` has a loss, whose gradient must reach each element of the parameter once."""
    missing = ranks_of(mesh) - ranks_of(sharded_spec(original, own).mesh)
    if not isinstance(original, DTensor):
        if not missing:
            return None
        return (
            f"is a plain tensor whose mesh in param_meshes leaves out {_listed(missing)}, so nothing says "
            "how it relates to theirs. If each rank holds its own experts, wrap them first: "
            "nn.Parameter(DTensor.from_local(weight, ep_mesh, [Shard(0)]))"
        )
    if missing:
        return (
            f"is a DTensor on {original.device_mesh}, which together with its mesh in param_meshes leaves "
            f"out {_listed(missing)}. Give it a mesh with all dimensions but those of the DTensor"
        )
    for axis, place in enumerate(original.placements):
        peers = ranks_of(mesh).intersection(
            dist.get_process_group_ranks(original.device_mesh.get_group(axis))
        )
        if len(peers) > 1 and not hasattr(place, "dim"):
            return (
                f"is {place!r} on {_listed(peers)}, which have different data, so its copies would drift "
                "apart. Leave it a plain tensor, outside param_meshes"
            )
    return None
