"""The type of sharded parameters, of their gradients, and of all that is computed from them between calls.

It is a DTensor whose operators give what they would on the whole tensor. dispatch.py has the rules.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar
from zlib import crc32

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from ..comm.mesh import Topology
from ..compat import tensors
from ..compat.accelerate import refuse_saving
from ..compat.optimizers import allow_in_foreach
from ..compat.tensors import Spec, local_of, make_spec, spec_of
from ..errors import HSDPError
from .placement import are_alike, cuts_of, part_of

_SAVE = "Save with hsdp_runtime.save(), or collect whole weights with full_state_dict()."


class Origin:
    """The parameter that a tensor comes from. Its aliases share one, and all other tensors its `derived`."""

    #: How often the local tensor of any parameter has been handed out, and so may have been written.
    exposures: ClassVar[int] = 0
    #: For the tensors that compiled code makes, whose parameter is not known.
    by_mesh: ClassVar[dict[DeviceMesh, "Origin"]] = {}

    def __init__(
        self, name: str, topology: Topology, param: Callable[[], Any], is_param: bool = True
    ) -> None:
        self.name, self.topology, self.param, self.is_param = name, topology, param, is_param
        self.tag = crc32(name.encode(errors="replace"))
        #: An operator has written the tensor since the scheduler last looked.
        self.written = False
        #: `to_local()` has been called, and its result may still be alive.
        self.is_handed_out = False
        #: It comes from a read that not all ranks made, and so is not the whole tensor's number.
        self.is_incomplete = False
        self.derived: Origin = Origin(name, topology, param, False) if is_param else self

    def incomplete(self) -> "Origin":
        origin = Origin(self.name, self.topology, self.param, False)
        origin.is_incomplete = True
        return origin


class ShardedTensor(DTensor):
    """It has the strides that the whole tensor would have. Parameters and gradients are contiguous."""

    __slots__ = ("origin",)
    origin: Origin
    #: Runs an operator. dispatch.py sets it, since its rules make tensors of this type.
    run: ClassVar[Callable[..., Any]]
    #: A reduction's result keeps this rank's own number, which is what `to_local()` gives on any DTensor.
    shard_number: Tensor | None = None
    #: If not all ranks came to that reduction, the collective that `full_tensor()` still completes it with.
    complete: Callable[[], Tensor] | None = None

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return ShardedTensor.run(op, args, kwargs or {})

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, size: Any, stride: Any) -> "ShardedTensor":
        return ShardedTensor.of_stock(DTensor.__tensor_unflatten__(inner, context, size, stride))

    @staticmethod
    def of_stock(stock: DTensor) -> "ShardedTensor":
        tensor = ShardedTensor.wrap(local_of(stock), spec_of(stock), Origin.by_mesh[stock.device_mesh])
        return tensor.requires_grad_() if stock.requires_grad else tensor

    @classmethod
    def wrap(cls, local: Tensor, spec: Spec, origin: Origin) -> Any:
        tensor: Any = DTensor.__new__(cls, local, spec, requires_grad=False)
        tensor.origin = origin
        return tensor

    def like(self, value: Tensor) -> "ShardedTensor":
        """A tensor of this shape, laid out as this one. It is copied only if it lies otherwise."""
        if value.shape != self.shape:
            raise HSDPError(
                f"'{self.origin.name}' is sharded as {list(self.shape)}, and cannot take a tensor of shape "
                f"{list(value.shape)}. Resize the model, its vocabulary for one, before hsdp()."
            )
        spec = spec_of(self)
        if type(value) in (ShardedTensor, DTensor) and are_alike(spec_of(value), spec):
            check_owner(value, self)
            if type(value) is ShardedTensor and value.is_contiguous():
                return value
            local = local_of(value).detach().contiguous()
        else:
            whole = (value.full_tensor() if isinstance(value, DTensor) else value.to_dense()).detach()
            # A slice of a larger buffer goes on sharing it. Otherwise only this rank's part is worth keeping.
            local = part_of(whole, spec).contiguous()
            local = local if whole.untyped_storage().nbytes() > whole.nbytes else local.clone()
        return ShardedTensor.wrap(local, spec_with(spec, local.dtype), self.origin.derived)

    def _set_data(self, value: Tensor) -> None:
        """As a plain tensor would, it then shares `value`'s memory. Old aliases keep the old values."""
        param = self.origin.param() if self.origin.is_param else None
        value = self.like(value)
        if param is not None and param.param is self:
            param.rebind(local_of(value))
            value.origin = value.origin if value.origin.is_param else self.origin
        else:
            tensors.repoint(self, local_of(value), spec_of(value))
            self.__class__, self.origin = ShardedTensor, value.origin

    def _set_grad(self, value: Tensor | None) -> None:
        # A stock DTensor with other placements, such as a partial sum, is redistributed when it is used.
        is_kept = type(value) is DTensor and not are_alike(spec_of(value), spec_of(self))
        if value is not None and value is not self.grad and not is_kept:
            value = self.like(value)
        tensors.set_grad(self, value)

    data = property(tensors.get_data, _set_data)
    grad = property(tensors.get_grad, _set_grad, lambda self: tensors.set_grad(self, None))

    def expect_gradient(self) -> None:
        """Call when a graph has used this tensor outside the model."""
        if self.origin.is_param and self.requires_grad and torch.is_grad_enabled():
            param = self.origin.param()
            if param is not None and param.param is self and (scheduler := param.scheduler()):
                scheduler.expect_direct_gradient(param)

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """A collective. Its gradient may differ between ranks, and is averaged on its way into `.grad`."""
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        whole = _Gather.apply(self)
        self.expect_gradient()
        return whole

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if self.shard_number is not None and not (self.requires_grad and torch.is_grad_enabled()):
            return self.shard_number
        local = super().to_local(grad_placements=grad_placements)
        self.expect_gradient()
        if not self.origin.is_param:
            return local
        Origin.exposures, self.origin.is_handed_out = Origin.exposures + 1, True
        # An alias counts as a user of the memory for as long as the program holds it.
        return local.detach() if local is local_of(self) else local

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        result = DTensor.redistribute(self._materialised(), *args, **kwargs)
        self.expect_gradient()
        return result

    def _materialised(self) -> Any:
        return self.clone() if type(self) is LazyView else self

    def whole(self) -> Tensor:
        """The whole values, with no history. All ranks must ask, unless it is one number."""
        return local_of(ShardedTensor.run(None, (self,), {"mixes": self.numel() > 1}))

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().requires_grad_(self.requires_grad and not force).numpy(force=force)
        array.flags.writeable = False  # a write would reach only this copy
        return array

    def __float__(self) -> float:
        return float(self.whole())  # `torch.tensor([...])` calls this with subclasses switched off

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return DTensor.__repr__(self._materialised())

    def data_ptr(self) -> int:
        """The tensor has no memory of its own, and torch knows such wrappers by their null pointer."""
        return 0

    def storage(self) -> Any:
        """Writers such as safetensors ask for this, to find the bytes."""
        refuse_saving(self.origin.name)
        raise HSDPError(f"'{self.origin.name}' is sharded, so no rank has all its bytes. {_SAVE}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = None if self.grad is None else self.grad.clone()
        return torch.nn.Parameter(twin, twin.requires_grad) if isinstance(self, torch.nn.Parameter) else twin  # type: ignore[return-value]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a stock DTensor, which opens without this library and records whose shard it is."""
        if self.device_mesh.size() > 1:
            refuse_saving(self.origin.name)
        copy = self.detach().clone()
        stock = tensors.make_dtensor(local_of(copy), spec_of(copy)).requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(stock, self.requires_grad) if is_parameter else stock).__reduce_ex__(
            protocol
        )


class LazyView(ShardedTensor):
    """A view across the sharded dimension. It has no data: `view_of` makes it from its whole `parent`."""

    parent: ShardedTensor
    view_of: Callable[[Tensor], Tensor]

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        return self.full_tensor()


class OwnTensor(ShardedTensor):
    """A whole tensor to which a graph has added this rank's own values in place. It counts as a plain one."""


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        if tensor.complete is not None:
            return tensor.complete()
        return local_of(ShardedTensor.run(None, (tensor,), {"is_collective": True})).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def spec_with(spec: Spec, dtype: torch.dtype) -> Spec:
    """The spec of a contiguous tensor with the same placements."""
    if spec.tensor_meta is not None and spec.tensor_meta.dtype is dtype and _is_row_major(spec):
        return spec
    return make_spec(spec.mesh, spec.placements, spec.shape, dtype)


def _is_row_major(spec: Spec) -> bool:
    return spec.stride == tensors.contiguous_strides(spec.shape)


def check_owner(tensor: Tensor, user: ShardedTensor) -> None:
    """A DTensor from a file still has the mesh of the rank that saved it."""
    theirs, spec = spec_of(tensor).mesh, spec_of(user)
    if theirs is not spec.mesh:
        saved_at, here = tensors.saved_coordinate(theirs), spec.mesh.get_coordinate()
        if saved_at and here and any(saved_at[cut.axis] != here[cut.axis] for cut in cuts_of(spec)):
            raise HSDPError(
                f"The values for '{user.origin.name}' are another rank's shard: a state_dict() holds only "
                f"the shards of the rank that saved it. {_SAVE}"
            )


# torch's asynchronous checkpoints copy the slots that a tensor's class lists, and not those of its bases.
ShardedTensor.__slots__ = (*DTensor.__slots__,)  # type: ignore[assignment]
allow_in_foreach(ShardedTensor)
