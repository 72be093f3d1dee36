"""One parameter: the DTensor that users see, this rank's shard of it, and its `.grad`."""

import copy
from math import prod
from typing import Any
from weakref import WeakValueDictionary, ref

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from ..comm.mesh import Topology
from ..compat import tensors
from ..compat.autograd import accumulation_hooks, gradient_hooks
from ..compat.optimizers import assign_grad
from ..errors import HSDPError
from .layout import shard_range
from .uninitialised import lacks_values, poison

# An index only. An attribute would not do: `Module.to` replaces a DTensor's, and `torch.save` pickles them.
_by_id: "WeakValueDictionary[int, ShardedParam]" = WeakValueDictionary()


LINK = "_hsdp_link"


class Link:
    """A weak way from a tensor's attributes to a record. Copied or pickled, it becomes None."""

    def __init__(self, sharded: "ShardedParam") -> None:
        self.name, self.follow = sharded.name, ref(sharded)

    def __reduce__(self) -> Any:
        return type(None), ()


def find_sharded(tensor: torch.Tensor) -> "ShardedParam | None":
    """The record of a sharded parameter."""
    return _by_id.get(id(tensor))


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank has of a tensor before we shard it: less than all under tensor parallelism."""
    return tensors.local_of(tensor) if isinstance(tensor, DTensor) else tensor


def sharded_spec(original: torch.Tensor, topology: Topology) -> tensors.Spec:
    mesh = topology.mesh
    placements: list[Placement] = [Replicate()] * (mesh.ndim - 1)
    placements.append(Shard(0) if original.dim() else Replicate())
    if isinstance(original, DTensor):
        inner = original.device_mesh
        pieces = prod(inner.size(dim) for dim, place in enumerate(original.placements) if place.is_shard(0))
        if pieces > 1:
            placements[-1] = tensors.shard_within(pieces)
        placements.extend(original.placements)
        mesh = tensors.join_meshes(mesh, inner)
    return tensors.make_spec(mesh, placements, original.shape, original.dtype)


class ShardedParam:
    """`param` is the DTensor that users see, and `local` its part on this rank, a view of a flat shard."""

    #: The scheduler of its unit, which sets this. It is weak, so that dropping a model frees it at once.
    scheduler: ref[Any]

    def __init__(
        self, name: str, original: torch.Tensor, topology: Topology, offload: bool, has_values: bool
    ) -> None:
        """A collective, in which every rank takes its rows of the first rank's values."""
        self.name, self.topology = name, topology
        #: The unsharded shape, and the rows of it that this rank owns.
        self.shape = local_part(original).shape
        self.stride = torch.empty(self.shape, device="meta").stride()
        ranks = topology.shard
        self.rows = slice(*shard_range(self.shape[0], ranks.size, ranks.rank)) if self.shape else ...
        self.local_shape = torch.empty(self.shape, device="meta")[self.rows].shape
        home = "cpu" if offload else topology.device
        if has_values:
            value = torch.empty(self.shape, dtype=original.dtype, device=topology.device)
            if not original.is_meta:
                value.copy_(local_part(original).detach())
            topology.broadcast(value, f"the first value of '{name}'")
            self.local = value[self.rows].to(home, copy=True)
        else:
            self.local = torch.zeros((), dtype=original.dtype, device=home).expand(self.local_shape)
        self.spec = sharded_spec(original, topology)
        self.parallel_spec = tensors.spec_of(original) if isinstance(original, DTensor) else None
        self.param: Any = nn.Parameter(tensors.make_dtensor(self.local, self.spec), original.requires_grad)
        self.param.__dict__.update(original.__dict__)
        for hook in (gradient_hooks(original) or {}).values():
            self.param.register_hook(hook)
        for hook in (accumulation_hooks(original) or {}).values():
            self.param.register_post_accumulate_grad_hook(hook)
        #: The dtype in which gradients are kept: fp32 for a half-precision parameter with a main copy.
        self.grad_spec, self.grad_dtype = self.spec, original.dtype
        self._uninitialised, self._poisoned = not has_values, False
        self.grad_had_history = False
        #: The unsharded weight's `.data` was taken, through which a write does not move the version counter.
        self.exposed = False
        #: Every unsharded weight shares this tensor's version counter, as if all were one parameter.
        self.counter = torch.empty(0, device=topology.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedParam":
        """As with a plain parameter, the gradient, hooks and attributes stay behind."""
        twin = copy.copy(self)
        twin.counter = self.counter.clone()  # its new group copies the shard
        fresh = nn.Parameter(tensors.make_dtensor(twin.local, self.spec), self.param.requires_grad)
        twin.param = memo.setdefault(id(self.param), fresh)
        twin.grad_spec, twin.grad_dtype = self.spec, self.local.dtype
        return twin

    @property
    def dtype(self) -> torch.dtype:
        return self.local.dtype

    @property
    def on_host(self) -> bool:
        """Whether the shard is offloaded from the mesh's device."""
        return self.local.device.type != self.topology.device.type

    def move_into(self, memory: torch.Tensor) -> None:
        """Keep the shard at the start of `memory` from now on."""
        self.local = memory[: self.local_shape.numel()].view(self.local_shape).copy_(self.local)
        self.adopt()

    def adopt(self) -> None:
        """Make `param` wrap `local`, which making, copying or moving a DTensor replaces with an alias."""
        tensors.set_local(self.param, self.local, self.spec)
        self.wrapper_storage = tensors.storage_id(self.param)
        self.attributes = self.param.__dict__
        self.attributes[LINK] = Link(self)
        _by_id[id(self.param)] = self

    def check(self) -> None:
        """Raise if the parameter no longer shows the shard that gets gathered."""
        param = self.param
        if self.local.shape != self.local_shape:
            raise HSDPError(
                f"An operator such as nn.init.eye_ wrote all of '{self.name}' over this rank's shards. "
                "Run it before hsdp(), or inside `with model.unsharded(writeback=True):`."
            )
        if tensors.local_of(param) is self.local and tensors.storage_id(param) == self.wrapper_storage:
            return
        local = tensors.local_of(param)
        if local is self.local:
            self.adopt()
            raise HSDPError(
                f"Assigning to `.data` of '{self.name}' had no effect, because a DTensor ignores it. "
                "Write in place instead: `param.data.copy_(value)`."
            )
        if local.dtype != self.local.dtype or local.device != self.local.device:
            raise HSDPError(
                f"'{self.name}' was converted to {local.dtype} on {local.device} after hsdp(). "
                "Convert the model before sharding it, or pass param_dtype or cpu_offload."
            )
        if not local.is_set_to(self.local):
            self.local.copy_(local.detach())
        self.adopt()

    @property
    def uninitialised(self) -> bool:
        """Built on the meta device and not written since."""
        if self._poisoned:
            self._uninitialised = self._poisoned = lacks_values(self.local)
        return self._uninitialised

    @uninitialised.setter
    def uninitialised(self, value: bool) -> None:
        self._uninitialised = value

    def expect_values(self) -> None:
        """The user's own code will fill the shard, perhaps through `.data`, which no counter sees."""
        if self.uninitialised:
            self._poisoned = True
            poison(self.local)

    def keep_gradients_in(self, dtype: torch.dtype) -> None:
        spec = self.spec
        self.grad_spec, self.grad_dtype = (
            tensors.make_spec(spec.mesh, spec.placements, spec.shape, dtype),
            dtype,
        )

    def set_grad(self, grad: torch.Tensor | None) -> None:
        if self.grad_dtype is self.local.dtype:
            self.param.grad = grad
        else:
            assign_grad(self.param, grad)
            self.param.main_grad = grad

    def add_to_grad(self, local: torch.Tensor) -> None:
        """Take in this rank's shard of an averaged gradient."""
        grad, spec = self.param.grad, self.grad_spec
        if grad is None:
            grad = tensors.make_dtensor(local, spec)
        else:
            if grad.placements != spec.placements:  # from a loss term computed on the DTensor itself
                grad = grad.redistribute(placements=spec.placements)
            tensors.local_of(grad).add_(local)
        if self.grad_had_history:
            self.grad_had_history = False
            with torch.enable_grad():
                grad = _LostHistory.apply(grad.detach().requires_grad_(), self.name)
        self.set_grad(grad)

    def as_parallel(self, weight: torch.Tensor) -> torch.Tensor:
        """An unsharded weight laid out as it was before `hsdp()`: a DTensor under tensor parallelism."""
        spec = self.parallel_spec
        if spec is None:
            return weight
        local = weight.view_as(weight)  # a plain tensor
        return DTensor.from_local(local, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)

    def shard_of(self, full: torch.Tensor) -> DTensor:
        """A full-size tensor laid out like the parameter, with no communication."""
        spec = self.parallel_spec
        if spec is not None:
            full = local_part(
                distribute_tensor(full.detach(), spec.mesh, spec.placements, src_data_rank=None)
            )
        return tensors.make_dtensor(full.detach()[self.rows].to(self.local), self.spec)

    def write_back(self, weight: torch.Tensor) -> None:
        """Take this rank's rows of an edited weight, keeping full precision where nothing changed."""
        rows = weight.detach()[self.rows].to(self.local.device)
        self.local.copy_(torch.where(rows == self.local.to(rows.dtype), self.local, rows))


class _LostHistory(torch.autograd.Function):
    """After `backward(create_graph=True)`, a reduced gradient must not pass for a constant."""

    @staticmethod
    def forward(ctx: Any, grad: torch.Tensor, name: str) -> torch.Tensor:
        ctx.name_of_parameter = name
        return grad.detach()

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> None:
        raise HSDPError(
            f"The gradient of '{ctx.name_of_parameter}' cannot be differentiated, since it was averaged over "
            "ranks. Take torch.autograd.grad of the weights that `with model.unsharded():` shows."
        )
