"""Version counters, storages and the inside of a DTensor."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor.placement_types import _StridedShard

from .interpreter import warmed

Spec = DTensorSpec
#: The shape, strides and offset of a view.
Geometry = tuple[Sequence[int], Sequence[int], Any]

version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
#: The tensor that a view was taken from, or None.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
#: The local tensor itself, where `to_local()` makes a differentiable view of it.
local_of: Callable[[torch.Tensor], torch.Tensor] = vars(DTensor)["_local_tensor"].__get__
spec_of: Callable[[torch.Tensor], Spec] = attrgetter("_spec")
#: Equal for tensors that share memory. Raises for tensors that have no storage, such as sparse ones.
storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
#: How many tensors and storage objects refer to the memory with this `storage_id`.
storage_users: Callable[[int], int] = torch._C._storage_Use_Count
#: `(tensors, 0, count, out=matrix)` pads dimension 0 of each tensor to `count` equal chunks, and fills row r
#: with every r-th chunk. NPUs do not check that the tensors are contiguous, of one dtype and not empty.
concatenate_chunks = torch._chunk_cat
#: `(tensor, shape, strides, offset)` is `as_strided` with an offset from the tensor's start, and no checks.
#: Autograd does not know the result as a view, so it is quicker to make and has its own version counter.
alias: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

#: What `tensor.data` and `tensor.grad` do in a class that does not override them.
get_data, set_data = vars(torch._C.TensorBase)["data"].__get__, vars(torch._C.TensorBase)["data"].__set__
get_grad, set_grad = vars(torch._C.TensorBase)["grad"].__get__, vars(torch._C.TensorBase)["grad"].__set__


def aliases(flat: torch.Tensor, places: Sequence[Geometry]) -> list[torch.Tensor]:
    return [alias(flat, shape, strides, offset) for shape, strides, offset in places]


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor._version for tensor in warmed(tensors)]


def has_private_format(tensor: torch.Tensor) -> bool:
    """Whether an NPU holds `tensor` in a tiled layout, so that its bytes are not its elements in order."""
    nchw, nd, ncdhw = 0, 2, 30
    is_known = tensor.device.type == "npu" and hasattr(torch.ops.npu, "get_npu_format")
    return is_known and torch.ops.npu.get_npu_format(tensor) not in (nchw, nd, ncdhw)


@lru_cache(maxsize=4096)
def contiguous_strides(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


def make_spec(
    mesh: DeviceMesh,
    placements: Sequence[Placement],
    shape: torch.Size,
    dtype: torch.dtype,
    stride: tuple[int, ...] | None = None,
) -> Spec:
    return DTensorSpec(mesh, tuple(placements), TensorMeta(shape, stride or contiguous_strides(shape), dtype))


def make_dtensor(local: torch.Tensor, spec: Spec) -> DTensor:
    """Wrap `local` as it is. `from_local` is far slower, and moves an offloaded shard to the device."""
    # Pickling and deepcopy know a wrapper by its null pointer, to which a view's offset would be added.
    tensor = DTensor.__new__(DTensor, local.new_empty(0), spec, requires_grad=False)
    set_local(tensor, local, spec)
    return tensor


def watch_local(kind: type[DTensor], notice: Callable[[Any], None]) -> None:
    """Call `notice` whenever other code than `local_of` takes a `kind`'s local tensor by its name."""

    def get(tensor: DTensor) -> torch.Tensor:
        notice(tensor)
        return local_of(tensor)

    kind._local_tensor = property(get, vars(DTensor)["_local_tensor"].__set__)  # type: ignore[assignment]


def set_local(tensor: DTensor, local: torch.Tensor, spec: Spec) -> None:
    tensor._local_tensor, tensor._spec = local, spec


def repoint(tensor: DTensor, local: torch.Tensor, spec: Spec) -> None:
    """`set_local` for another dtype, device or shape too. Hooks stay, but `.grad` may not."""
    wanted = local.dtype, local.device, spec.shape, spec.stride, local.storage_offset()
    if (tensor.dtype, tensor.device, tensor.shape, tensor.stride(), tensor.storage_offset()) != wanted:
        twin = DTensor.__new__(DTensor, local, spec, requires_grad=False)
        if local.device.type == tensor.device.type:
            set_data(tensor, twin)
        else:  # `.data` cannot move a tensor to every kind of device
            hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
            torch._C._swap_tensor_impl(tensor, twin.requires_grad_(tensor.requires_grad))
            tensor._backward_hooks, tensor._post_accumulate_grad_hooks = hooks
    set_local(tensor, local, spec)


def saved_coordinate(mesh: DeviceMesh) -> Sequence[int] | None:
    """Where the rank that made this mesh object lies in it, also after the object has been through a file."""
    return mesh._coordinate_on_dim


def argument_names(op: Any) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of all of an operator's arguments, and of those that it writes."""
    arguments = op._schema.arguments
    writes = (each.name for each in arguments if each.alias_info is not None and each.alias_info.is_write)
    return tuple(each.name for each in arguments), tuple(writes)


def is_composite(op: Any) -> bool:
    """Whether an operator is defined by other operators, and has no kernel of its own."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace != "prim" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


def pieces_cut_first(placement: Placement) -> int:
    """Into how many pieces later mesh dimensions cut a tensor dimension before `placement` shards it."""
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else 1


def shard_within(pieces: int, dim: int = 0) -> Placement:
    """`Shard(dim)` of a dimension that later mesh dimensions have already cut into `pieces`."""
    return _StridedShard(dim, split_factor=pieces) if pieces > 1 else Shard(dim)


def torch_misplaces_rows(spec: Spec) -> bool:
    """torch 2.9 takes a strided shard for one cut into all pieces at once, and so garbles uneven ones."""
    for ranks, place in zip(spec.mesh.shape, spec.placements, strict=True):
        if (
            isinstance(place, _StridedShard)
            and ranks > 1
            and spec.shape[0] % (ranks * int(place.split_factor))
        ):
            rows = torch.arange(6, device="cpu")
            parts, _ = _StridedShard(0, split_factor=2)._split_tensor(rows, 2, with_padding=False)
            return parts[0].tolist() != [0, 1, 3, 4]
    return False


def join_meshes(outer: DeviceMesh, inner: DeviceMesh) -> DeviceMesh:
    """The mesh with the dimensions of both, which must be slices of one named mesh."""
    if hasattr(DeviceMesh, "_concatenate"):
        return DeviceMesh._concatenate([outer, inner])
    from torch.distributed.device_mesh import _mesh_resources  # torch 2.9

    root = _mesh_resources.get_root_mesh(outer)
    if root != _mesh_resources.get_root_mesh(inner):
        raise RuntimeError("the meshes are not slices of one mesh")
    return root[(*(outer.mesh_dim_names or ()), *(inner.mesh_dim_names or ()))]


def norms_of(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """The norm of each tensor, in no particular order, and in fp32 at least."""
    norms: list[torch.Tensor] = []
    for dtype, device in dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype == dtype and tensor.device == device]
        norms += torch._foreach_norm(alike, order, dtype=torch.float32 if dtype.itemsize < 4 else None)
    return norms


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Within one device. Older releases of torch_npu would make the host wait without `non_blocking`."""
    torch._foreach_copy_(targets, sources, non_blocking=True)


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def leave_to_eager(op: Any) -> None:
    """End the graph that `torch.compile` is capturing before `op`. In its later passes, this does nothing."""
    from torch._dynamo.utils import get_current_node
    from torch._subclasses.fake_tensor import DataDependentOutputException

    if get_current_node() is not None:
        raise DataDependentOutputException(op)
