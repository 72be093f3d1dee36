"""The part of autograd's graph that a head has made, and the sums of its chunks' gradients."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..compat.autograd import backward_id, number_of
from .softmax import widened

#: A node, and one of its inputs in backward.
Edge = tuple[Any, int]


def is_outside(node: Any, first_node: int) -> bool:
    """Whether the node belongs to a leaf, or was made before the one with the number `first_node`."""
    return not node.next_functions or number_of(node) < first_node


def edges_below(output: Tensor, first_node: int, ends: Collection[Edge] = ()) -> Iterator[tuple[Edge, Edge]]:
    """For the nodes from `first_node` on that lead to `output`: where each gradient comes from and goes."""
    nodes, seen = [output.grad_fn], {None}
    while nodes:
        node: Any = nodes.pop()
        if node not in seen and not is_outside(node, first_node):
            seen.add(node)
            for position, edge in enumerate(node.next_functions):
                if edge[0] is not None:
                    yield (node, position), edge
                    nodes += [] if edge in ends else [edge[0]]


class ChunkSum:
    """The sum of a gradient from each of `count` chunks. It is rounded to half precision only once."""

    def __init__(self, count: int) -> None:
        self._count = self._missing = count
        self._total: Tensor | None = None
        self._dtype = torch.float32

    def add(self, part: Tensor | None) -> Tensor | None:
        """Returns the sum once it is complete. `part` may be shared with others, so it is never written."""
        self._missing -= 1
        is_long = self._count > 2  # one addition rounds only once in any dtype
        if part is not None and self._total is not None:
            self._total = self._total.add_(part) if is_long else self._total + part
        elif part is not None:
            self._total, self._dtype = (
                part.to(widened(part.dtype), copy=True) if is_long else part,
                part.dtype,
            )
        if self._missing or self._total is None:
            return None
        total, self._total = self._total, None
        return total.to(self._dtype)


def sum_chunks_in_fp32(output: Tensor, first_node: int) -> None:
    """Autograd adds up a weight's gradients in their own dtype, which in half precision loses more with
    each chunk. So hold them back, and let the last chunk return their sum.
    """
    sources: dict[Edge, list[Edge]] = defaultdict(list)
    for source, edge in edges_below(output, first_node):
        sources[edge].append(source)
    shared = [each for each in sources.values() if len(each) > 2]
    counts = list(map(len, shared))
    #: By the id of the backward, if that has come through `output` and so visits every chunk.
    sums: dict[int, list[ChunkSum]] = {}

    def begin(_: Any) -> None:
        sums.clear()
        sums[backward_id()] = list(map(ChunkSum, counts))

    def hold_back(index: int, position: int, grads: tuple[Tensor | None, ...], _: Any) -> Any:
        if backward_id() not in sums:
            return None
        return *grads[:position], sums[backward_id()][index].add(grads[position]), *grads[position + 1 :]

    if shared and output.grad_fn is not None:
        output.grad_fn.register_prehook(begin)
        for index, each in enumerate(shared):
            for node, position in each:
                node.register_hook(partial(hold_back, index, position))
