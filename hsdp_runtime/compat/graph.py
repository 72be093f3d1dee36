"""The sizes of the tensors in an autograd graph."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch

#: The nodes whose outputs are weights, or views of weights.
_OF_WEIGHTS = ("AccumulateGrad", "PostBackwardFunctionBackward", "TBackward0")


def activation_sizes(outputs: Iterable[torch.Tensor]) -> Iterator[int]:
    """The bytes of each tensor that led to `outputs` and needs a gradient, whether or not it was saved."""
    nodes: list[Any] = list({output.grad_fn for output in outputs})
    seen = {None, *nodes}
    while nodes:
        if (node := nodes.pop()) is None:
            continue
        if type(node).__name__ not in _OF_WEIGHTS:
            dense = (each for each in node._input_metadata if not each.is_nested_tensor)
            yield from (math.prod(each.shape) * each.dtype.itemsize for each in dense)
        parents = {parent for parent, _ in node.next_functions} - seen
        seen |= parents
        nodes += parents
