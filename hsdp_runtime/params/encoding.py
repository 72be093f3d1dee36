"""Parameters of tensor subclasses: which plain tensor is sharded, and how the subclass is made from it again.

Between calls such a parameter is an ordinary `ShardedTensor` of that plain tensor, so optimizers, checkpoints
and offloading need to know nothing of it.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ..comm.mesh import Topology
from ..comm.packing import WEIGHT_ALIGNMENT, round_up
from ..compat.subclasses import take_apart


def has_hooks(tensor: Tensor) -> bool:
    return hasattr(tensor, "fsdp_pre_all_gather") and tensor.dim() > 0


class Encoding:
    """A plain parameter's, which is sharded and shown as it is."""

    #: What is sharded are quantised bytes, which are never cast or trained, whatever their dtype.
    is_packed = False
    #: The class has FSDP's methods for before and after an all-gather, and they decide what travels.
    has_hooks = False
    #: The quantised values are the transpose of the weight that a checkpoint holds.
    is_transposed = False

    def outline(self, original: Tensor) -> Tensor:
        """A tensor with the shape and dtype of what is sharded. It may have no values."""
        return original

    def store(self, original: Tensor, topology: Topology, has_values: bool) -> Tensor:
        """The tensor to shard, on the meta device if `original` is. A collective."""
        return original

    def attributes(self, original: Tensor) -> dict[str, Any]:
        return original.__dict__

    def adopt(self, module: Any) -> None:
        """`module` now holds the sharded parameter."""

    def show(self, weight: Tensor) -> Tensor:
        """What the module computes with, given the unsharded stored tensor."""
        return weight

    def export(self, whole: Tensor) -> Tensor:
        """A copy on the host of what the unsharded model's `state_dict()` would hold."""
        return whole.detach().to("cpu", copy=True)

    def shape_of_values(self, stored: Tensor) -> torch.Size:
        return stored.shape

    def can_quantise(self, value: Tensor) -> bool:
        """Whether `value` is a whole weight that `quantise` turns into the stored tensor."""
        return False

    def quantise(self, value: Tensor) -> Tensor:
        return value

    def extra_state(self) -> dict[str, Tensor]:
        """What `state_dict()` holds under "<the parameter's name>.<key>". Every rank has all of it."""
        return {}

    def load_extra_state(self, state: Mapping[str, Tensor]) -> None:
        """Take some or all of `extra_state`."""


PLAIN = Encoding()


class _Subclass(Encoding):
    def __init__(self, original: Tensor) -> None:
        self._blueprint = take_apart(original)[1]

    def attributes(self, original: Tensor) -> dict[str, Any]:
        """Without the inner tensors, which would keep the whole weight alive."""
        return {name: value for name, value in original.__dict__.items() if name not in self._blueprint.parts}


class Wrapped(_Subclass):
    """A subclass around one tensor of ordinary values, such as torchao's float8 training weights."""

    def __init__(self, original: Tensor) -> None:
        super().__init__(original)
        self.has_hooks = has_hooks(original)
        self.module: Any = lambda: None

    def store(self, original: Tensor, topology: Topology, has_values: bool) -> Tensor:
        return take_apart(original)[0][0]

    def adopt(self, module: Any) -> None:
        self.module = ref(module)

    def show(self, weight: Tensor) -> Any:
        return self._blueprint.build([weight.detach()], like=weight)


class Packed(_Subclass):
    """A subclass that keeps quantised values and their scales in inner tensors, such as torchao's NF4.

    Their bytes lie end to end in one column, which any number of ranks can share.
    """

    is_packed = True

    def __init__(self, original: Tensor) -> None:
        super().__init__(original)
        self._parts = [torch.empty_like(part, device="meta") for part in take_apart(original)[0]]
        sizes = (round_up(part.nbytes, WEIGHT_ALIGNMENT) for part in self._parts)
        *self._starts, self._nbytes = accumulate(sizes, initial=0)
        self._device = original.device

    def outline(self, original: Tensor) -> Tensor:
        return torch.empty(self._nbytes, 1, dtype=torch.uint8, device="meta")

    def store(self, original: Tensor, topology: Topology, has_values: bool) -> Tensor:
        self._device, weight = topology.device, original.detach()
        # Some classes record their device beside their inner tensors.
        moved = torch.empty_like(weight, device=self._device) if weight.is_meta else weight.to(self._device)
        parts, self._blueprint = take_apart(moved)
        if weight.is_meta:
            return self.outline(original)
        packed = self._zeros()
        for view, part in zip(self._views(packed), parts, strict=True):
            view.copy_(part)
        return packed

    def _zeros(self) -> Tensor:
        return torch.zeros(self._nbytes, 1, dtype=torch.uint8, device=self._device)

    def _views(self, packed: Tensor) -> Sequence[Tensor]:
        flat = packed.detach().view(-1)
        return [
            flat[start : start + part.nbytes].view(part.dtype).as_strided(part.shape, part.stride())
            for start, part in zip(self._starts, self._parts, strict=True)
        ]

    def show(self, weight: Tensor) -> Tensor:
        return self._blueprint.build(self._views(weight))

    def export(self, whole: Tensor) -> Tensor:
        return self.show(whole.detach().clone()).to("cpu")

    def shape_of_values(self, stored: Tensor) -> torch.Size:
        return self._blueprint.shape

    def can_quantise(self, value: Tensor) -> bool:
        return value.shape == self._blueprint.shape and value.is_floating_point() and value.itemsize > 1

    def quantise(self, value: Tensor) -> Tensor:
        """The class's own `copy_` does it, and takes a tensor of that class as it is."""
        packed = self._zeros()
        target, value = self.show(packed), value.detach().to(self._device)
        target.copy_(value if type(value) is type(target) else value.to(target.dtype))
        return packed
