"""What kind of work an ATen operator does, as far as a sharded tensor needs to know."""

from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..compat.checkpointing import Operator
from ..compat.tensors import argument_names, is_composite


class Kind(Enum):
    COMPOSITE = auto()  # made of other operators, which inference mode leaves to us to call
    VIEW = auto()
    FACTORY = auto()  # takes only the dtype and device of its first argument
    ELEMENTWISE = auto()
    RANDOM = auto()  # draws a number for each element
    LISTS = auto()  # element-wise, on lists of tensors
    REDUCTION = auto()
    UNSCALE = auto()  # `GradScaler`'s check for overflows
    SCATTER = auto()  # changes chosen elements of its first argument, each from its own old value at most
    OTHER = auto()


# Names have no trailing underscore here. torch tags most element-wise operators itself.
_NAMED = {
    Kind.VIEW: "_unsafe_view",
    Kind.FACTORY: "new_empty new_empty_strided new_full new_ones new_zeros",
    Kind.ELEMENTWISE: "_to_copy clone copy empty_like fill full_like masked_fill ones_like zero zeros_like",
    Kind.RANDOM: "bernoulli cauchy exponential geometric log_normal normal rand_like randint_like randn_like "
    "random uniform",
    Kind.LISTS: "_fused_adagrad _fused_adam _fused_adamw _fused_sgd",
    Kind.REDUCTION: "_foreach_norm all amax amin any linalg_vector_norm max mean min sum",
    Kind.UNSCALE: "_amp_foreach_non_finite_check_and_unscale",
    Kind.SCATTER: "_index_put_impl eye index_add index_copy index_fill index_put masked_scatter put scatter "
    "scatter_add tril triu",
    Kind.OTHER: "_foreach_max _foreach_mm _foreach_powsum equal",
}
_KINDS = {name: kind for kind, names in _NAMED.items() for name in names.split()}
_PRODUCTS = "addmm addmv baddbmm bmm convolution convolution_backward dot linear matmul matmul_backward mm mv"


class Facts(NamedTuple):
    name: str
    kind: Kind
    #: The names of all arguments, and of those that it writes.
    arguments: tuple[str, ...]
    writes: tuple[str, ...]
    is_random: bool
    is_product: bool

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arguments, args, strict=False)) | kwargs

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        named = self.bind(args, kwargs) if self.writes else {}
        return tensors_among([named.get(name) for name in self.writes])


@cache
def facts_of(op: Operator) -> Facts:
    name = op.overloadpacket.__name__.removesuffix("_")
    # An in-place form often lacks the tag that its out-of-place twin has.
    twin = getattr(getattr(torch.ops.aten, name, None), op.__name__.partition(".")[2], op)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if is_composite(op):
        kind = Kind.COMPOSITE
    elif name in _KINDS:
        kind = _KINDS[name]
    elif op.is_view:
        kind = Kind.VIEW
    elif name.startswith("_foreach_"):
        kind = Kind.LISTS
    else:
        is_pointwise = torch.Tag.pointwise in (*op.tags, *twin.tags) and not is_random
        kind = Kind.ELEMENTWISE if is_pointwise else Kind.OTHER
    return Facts(name, kind, *argument_names(op), is_random, name in _PRODUCTS.split())


def tensors_among(values: Any) -> list[Tensor]:
    """An operator's arguments hold tensors directly or in lists."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def mapped(change: Any, value: Any) -> Any:
    """`value` with `change` applied to each tensor in it."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    return type(value)([mapped(change, item) for item in value]) if type(value) in (list, tuple) else value
