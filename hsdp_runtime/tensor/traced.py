"""Sharded tensors under `torch.compile`, which runs operators on tensors that have no data."""

from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from ..compat.checkpointing import Operator
from ..compat.tensors import leave_to_eager, local_of, make_dtensor, spec_of
from .operators import Facts, Kind, mapped, tensors_among
from .sharded import REGULAR, ShardedTensor
from .whole import Args, Kwargs, is_own, is_sharded

_ON_SHARDS = (Kind.COMPOSITE, Kind.VIEW, Kind.FACTORY, Kind.ELEMENTWISE, Kind.LISTS)


def trace(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    """A graph takes what works on the shards, by DTensor's rules. It ends before a read, which must wait."""
    operands = tensors_among([*args, *kwargs.values()])
    mixes = any(is_own(tensor) and tensor.dim() for tensor in operands)
    if (mixes or facts.kind not in _ON_SHARDS) and any(map(is_sharded, operands)):
        leave_to_eager(op)
    originals = {}

    def as_stock(tensor: Tensor) -> Tensor:
        stock = make_dtensor(local_of(tensor), spec_of(tensor)) if type(tensor) in REGULAR else tensor
        originals[id(stock)] = tensor, stock
        return stock

    def restore(output: Tensor) -> Tensor:
        if id(output) in originals:
            return originals[id(output)][0]
        if type(output) is not DTensor:
            return output
        if any(each.is_partial() for each in output.placements):  # the backward of a broadcast makes these
            summed = [Replicate() if each.is_partial() else each for each in output.placements]
            output = output.redistribute(placements=summed)
        return ShardedTensor.of_stock(output)

    return mapped(restore, op(*mapped(as_stock, args), **mapped(as_stock, kwargs)))
