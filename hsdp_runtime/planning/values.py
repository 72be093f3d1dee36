"""The values of tensors that depend on no weight, such as positions and masks.

A model may branch on them. They are computed on the CPU, and only if the program asks for them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.checkpointing import Arguments, Keywords, Operator, map_leaves, tensors_in

_LARGEST_BYTES = 2**29
#: Computes the bytes of one storage, as they were at one point of the program.
Contents = Callable[[], torch.UntypedStorage]


class UnknownValues(Exception):
    """The program needs values that only a real run has."""


class Geometry(NamedTuple):
    """Where a tensor lies in a storage of `nbytes`."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    nbytes: int

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        offset, nbytes = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        return Geometry(tensor.dtype, tensor.shape, tensor.stride(), offset, nbytes)

    def over(self, storage: torch.UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.stride)

    def require_small(self) -> None:
        if self.nbytes > _LARGEST_BYTES:
            raise UnknownValues

    def holding(self, values: Tensor) -> torch.UntypedStorage:
        return self.over(torch.UntypedStorage(self.nbytes)).copy_(values).untyped_storage()


class Known:
    """A tensor whose values can be computed. It keeps no tensor of the program alive."""

    def __init__(self, tensor: Tensor, contents: Contents) -> None:
        self.layout, self.contents = Geometry.of(tensor), contents

    def compute(self) -> Tensor:
        return self.layout.over(self.contents())


def constant(tensor: Tensor) -> Contents:
    """Of a real tensor on the host."""
    storage = tensor.untyped_storage()
    return lambda: storage


def run_on_cpu(op: Operator, args: Arguments, kwargs: Keywords) -> Any:
    """Run an operator whose tensors are given as `Known`."""
    args = map_leaves(Known.compute, Known, args)
    kwargs = {name: map_leaves(Known.compute, Known, value) for name, value in kwargs.items()}
    if "device" in kwargs:
        kwargs |= {"device": torch.device("cpu"), "pin_memory": None}
    if op is torch.ops.aten.histc.default:  # only devices count integers
        return op(args[0].double(), *args[1:], **kwargs).to(args[0].dtype)
    return op(*args, **kwargs)


def result_of(op: Operator, args: Arguments, kwargs: Keywords, index: int, output: Tensor) -> Contents:
    """Of the operator's output with this index."""
    layout = Geometry.of(output)

    @cache
    def contents() -> torch.UntypedStorage:
        layout.require_small()
        return layout.holding(tensors_in(run_on_cpu(op, args, kwargs))[index])

    return contents


def after_write(op: Operator, args: Arguments, kwargs: Keywords) -> Contents:
    """Of the first argument of an in-place operator."""
    target = args[0]

    @cache
    def contents() -> torch.UntypedStorage:
        target.layout.require_small()
        storage = target.contents().clone()
        run_on_cpu(op, (target.layout.over(storage), *args[1:]), kwargs)
        return storage

    return contents


def blank(tensor: Tensor) -> Contents:
    """Of a tensor whose values do not matter."""
    nbytes = tensor.untyped_storage().nbytes()
    return lambda: torch.UntypedStorage(nbytes)


def balanced_choices(indices: Tensor, dim: int, options: int, on_use: Callable[[], None]) -> Contents:
    """Of indices along `dim` that take each of `options` equally often, as an ideal router's would."""
    layout = Geometry.of(indices)

    @cache
    def contents() -> torch.UntypedStorage:
        layout.require_small()
        on_use()
        in_turn = torch.arange(layout.shape.numel(), device="cpu") % options
        if not layout.shape:
            return layout.holding(in_turn[0])
        last = torch.empty(layout.shape, device="meta").movedim(dim, -1).shape
        return layout.holding(in_turn.view(last).movedim(-1, dim))

    return contents
