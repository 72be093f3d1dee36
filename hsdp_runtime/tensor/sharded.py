"""The type of sharded parameters, of their gradients, and of all that is computed from them between calls.

It is a DTensor whose operators give what they would on the whole tensor. dispatch.py has the rules.
"""

from collections.abc import Callable, Sequence
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from ..compat import tensors
from ..compat.accelerate import refuse_saving
from ..compat.autograd import in_users_function
from ..compat.optimizers import allow_in_foreach
from ..compat.tensors import Spec, local_of, make_spec, spec_of
from ..errors import HSDPError
from .origin import Origin, Role
from .placement import are_alike, cuts_of, part_of
from .recipe import Recipe

_SAVE = "Save with hsdp_runtime.save(), or collect whole weights with full_state_dict()."
#: `ShardedTensor`, and the classes that `with_parameter_class` has made. Its other subclasses hold no shard.
REGULAR: set[type] = set()


class ShardedTensor(DTensor):
    """It has the strides that the whole tensor would have. Parameters and gradients are contiguous."""

    # It adds no slots, so that a stock DTensor can become one by changing its class.
    origin: Origin
    recipe: Recipe | None = None
    #: Runs an operator, and reads a tensor whole. dispatch.py sets them, since it makes tensors of this type.
    run: ClassVar[Callable[..., Any]]
    read: ClassVar[Callable[..., Tensor]]
    #: True for the placeholder that `.grad` holds until the gradient is reduced.
    is_pending = False
    #: A reduction's result keeps this rank's own number, which is what `to_local()` gives on any DTensor.
    shard_number: Tensor | None = None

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
    def wrap(cls, local: Tensor, spec: Spec, origin: Origin, recipe: Recipe | None = None) -> Any:
        tensor: Any = DTensor.__new__(cls, local, spec, requires_grad=False)
        tensor.origin = origin
        if recipe is not None:
            tensor.recipe = recipe
        return tensor

    def like(self, value: Tensor) -> "ShardedTensor":
        """A tensor of this shape, laid out as this one. It is copied only if it lies otherwise."""
        if value.shape != self.shape:
            raise HSDPError(
                f"'{self.origin.name}' is sharded as {list(self.shape)}, and cannot take a tensor of shape "
                f"{list(value.shape)}. Resize the model, its vocabulary for one, before hsdp()."
            )
        spec = spec_of(self)
        if type(value) in (*REGULAR, DTensor) and are_alike(spec_of(value), spec):
            check_owner(value, self)
            if isinstance(value, ShardedTensor) and value.is_contiguous():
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
        value, origin, owner = self.like(value), self.origin, self.origin.owner()
        if origin.tensor is self:
            origin.before_write()
        if origin.is_param and owner is not None and owner.param is self:
            owner.rebind(local_of(value))
            if not value.origin.is_param:
                value.origin, value.recipe = origin, None
        else:
            is_gradient = origin.tensor is self and not value.origin.is_param
            tensors.repoint(self, local_of(value), spec_of(value))
            self.__class__, self.origin, self.recipe = ShardedTensor, value.origin, None
            if is_gradient:
                self.origin = value.origin = origin

    def _set_grad(self, value: Tensor | None) -> None:
        old = tensors.get_grad(self)
        if value is old:
            return
        # A stock DTensor with other placements, such as a partial sum, is redistributed when it is used.
        is_kept = type(value) is DTensor and not are_alike(spec_of(value), spec_of(self))
        if value is not None and not is_kept:
            value = self.like(value)
        if self.origin.tensor is self:
            if old is not None and not getattr(old, "is_pending", False):
                self.origin.gradient.before_write()
            if isinstance(value, ShardedTensor) and value.origin.role is Role.DERIVED:
                value.origin, value.recipe = self.origin.gradient, None
        tensors.set_grad(self, value)

    data = property(tensors.get_data, _set_data)
    grad = property(tensors.get_grad, _set_grad, lambda self: self._set_grad(None))

    def expect_gradient(self) -> None:
        """Call when a graph has used this tensor outside the model."""
        if self.origin.is_param and self.requires_grad:
            owner = self.origin.owner()
            if owner is not None and owner.param is self:
                owner.expect_direct_gradient()

    def _note_use(self) -> None:
        if torch.is_grad_enabled() or in_users_function():
            self.expect_gradient()

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """Its gradient may differ between ranks, and is averaged on its way into `.grad`."""
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        whole = _Gather.apply(self)
        self._note_use()
        return whole

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if self.shard_number is not None and not (self.requires_grad and torch.is_grad_enabled()):
            return self.shard_number
        local = super().to_local(grad_placements=grad_placements)
        self._note_use()
        self.origin.note_change()  # the program may write the result
        if not self.origin.is_param:
            return local
        # An alias counts as a user of the memory for as long as the program holds it.
        return local.detach() if local is local_of(self) else local

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        result = DTensor.redistribute(self._materialised(), *args, **kwargs)
        self._note_use()
        return result

    def _materialised(self) -> Any:
        return self.clone() if type(self) is LazyView else self

    def whole(self) -> Tensor:
        """The whole values, with no history."""
        self._note_use()
        return ShardedTensor.read(self, "A read")

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.whole().requires_grad_(self.requires_grad and not force).numpy(force=force)
        array.flags.writeable = False  # a write would reach only this copy
        return array

    def item(self) -> Any:
        own = self.shard_number if self.origin.acts_as_stock else None
        return super().item() if own is None else own.item()

    def __float__(self) -> float:
        if self.origin.acts_as_stock and self.shard_number is not None:
            return float(self.shard_number)
        return float(self.whole())  # `torch.tensor([...])` calls this with subclasses switched off

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.dim() == 0 else super().__format__(spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return DTensor.__repr__(self._materialised())

    def data_ptr(self) -> int:
        """A Function's kernel gets the whole values. Elsewhere torch knows a wrapper by its null pointer."""
        if not in_users_function():
            return 0
        whole = self.whole()
        self.__dict__["_kernel_reads"] = whole if self.origin.tensor is not self else None
        return whole.data_ptr()

    def storage(self) -> Any:
        """Writers such as safetensors ask for this, to find the bytes."""
        refuse_saving(self.origin.name)
        raise HSDPError(f"'{self.origin.name}' is sharded, so no rank has all its bytes. {_SAVE}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin.grad = None if self.grad is None else self.grad.clone()
        return torch.nn.Parameter(twin, twin.requires_grad) if isinstance(self, torch.nn.Parameter) else twin  # type: ignore[return-value]

    def __copy__(self) -> Tensor:
        return self.detach().requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file gets the whole values as a plain tensor, which opens on any rank and without this library.

        It lies on the host, since `torch.save` keeps all tensors until it has seen the last.
        """
        if self.origin.acts_as_stock and not isinstance(self, LazyView | OwnTensor):
            return _as_stock(self).__reduce_ex__(protocol)
        if self.device_mesh.size() > 1:
            refuse_saving(self.origin.name)
        whole = ShardedTensor.read(self, "Pickling").to("cpu", copy=True).requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return (torch.nn.Parameter(whole, self.requires_grad) if is_parameter else whole).__reduce_ex__(
            protocol
        )


def _as_stock(tensor: ShardedTensor) -> DTensor:
    """A file gets all the memory that a view lies in, so this copies unless that would fill a device."""
    local = local_of(tensor)
    local = local.clone() if local.is_cpu or local.nbytes < 2**20 else local
    return tensors.make_dtensor(local, spec_of(tensor))


def _send_to_another_process(tensor: ShardedTensor) -> Any:
    """A helper process, such as that of torch's asynchronous checkpoints, gets this rank's shard."""
    copy = tensor.detach().clone()
    return tensors.make_dtensor(local_of(copy), spec_of(copy)).__reduce_ex__(2)


class LazyView(ShardedTensor):
    """A view across the sharded dimension. It has no data: `view_of` makes it from its whole `parent`."""

    parent: ShardedTensor
    view_of: Callable[[Tensor], Tensor]

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        return self.full_tensor()


class OwnTensor(ShardedTensor):
    """A whole tensor in a graph that only this rank has, or has added its values to. It counts as plain."""


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: ShardedTensor) -> Tensor:
        return ShardedTensor.read(tensor, "full_tensor()", on_any_line=True).detach()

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


def _register(kind: type[ShardedTensor]) -> None:
    allow_in_foreach(kind)
    ForkingPickler.register(kind, _send_to_another_process)
    REGULAR.add(kind)


@cache
def with_parameter_class(own: type[torch.nn.Parameter]) -> type[ShardedTensor]:
    """The type of a sharded parameter that was an instance of `own`, and still is."""
    kind = type(own.__name__, (ShardedTensor, own), {"__module__": own.__module__})
    _register(kind)
    return kind


def _note_handed_out(tensor: ShardedTensor) -> None:
    if not torch.compiler.is_compiling() and hasattr(tensor, "origin"):
        tensor.origin.epoch.is_handed_out = True


_register(ShardedTensor)
tensors.watch_local(ShardedTensor, _note_handed_out)
