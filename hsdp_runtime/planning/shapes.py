"""What an operator returns, worked out once for each combination of shapes."""

from typing import Any

import torch
from torch import Tensor

from ..compat.checkpointing import Arguments, Keywords, Operator, map_leaves, tensors_in
from ..compat.meta_device import meta_kernel
from ..compat.tensors import storage_id
from ..recompute.operators import count_flops, traits_of
from .values import Geometry


class Output:
    """A tensor that the operator allocates, or else the position of the input that it returns."""

    def __init__(self, tensor: Tensor, inputs: list[Tensor]) -> None:
        self.layout = Geometry.of(tensor)
        self.position = next((index for index, each in enumerate(inputs) if each is tensor), None)


class Shapes:
    """torch's meta kernels are written in Python and slow, and a model repeats the same few calls."""

    def __init__(self, op: Operator, args: Arguments, kwargs: Keywords) -> None:
        args = map_leaves(_meta_twin, Tensor, args)
        kwargs = {name: map_leaves(_meta_twin, Tensor, value) for name, value in kwargs.items()}
        if "device" in kwargs:
            kwargs |= {"device": torch.device("meta"), "pin_memory": None}
        inputs = tensors_in((args, kwargs))
        layouts, storages = list(map(Geometry.of, inputs)), set(map(storage_id, inputs))
        result = meta_kernel(op)(*args, **kwargs)
        #: The result, with an `Output` in place of each tensor.
        self.result = map_leaves(lambda tensor: Output(tensor, inputs), Tensor, result)
        made = [each for each in tensors_in(result) if not any(each is other for other in inputs)]
        #: It returns a view that its schema does not declare, or resizes an argument.
        self.aliases = layouts != list(map(Geometry.of, inputs)) or any(
            storage_id(x) in storages for x in made
        )
        traits = traits_of(op)
        self.flops = count_flops(op, args, result) if traits.is_matrix_product or traits.is_attention else 0


def _meta_twin(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def signature(value: Any) -> object:
    """All that decides the shapes of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(signature, value))
    return type(value), value
