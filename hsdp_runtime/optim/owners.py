"""Computes a function of whole matrices from their shards, with each matrix on one rank only: its owner.

The shards travel to the owners along one mesh dimension after another, and the results return the same way.
Matrices travel in rounds. A round takes one collective each way along a dimension that shards, and one on the
way back along a dimension that replicates. While a round is being computed, the next one is on its way.
"""

import heapq
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..comm.collectives import Communicator, Transfer
from ..comm.mesh import current_device
from ..comm.packing import round_up
from ..compat.tensors import Spec
from ..model import cuts_of

DTYPE = torch.bfloat16
#: A rank owns this many elements in a round, or one larger matrix. That bounds the temporary memory.
ROUND_NUMEL = 2**26
_ALIGNMENT = 512 // DTYPE.itemsize
_WHAT = "the matrices of an optimizer's step"


class Matrix(ABC):
    """A sharded matrix, and the work to do on it. `cost` is that of `compute`, in any unit."""

    def __init__(self, spec: Spec, cost: int) -> None:
        self.spec, self.cost, self.device = spec, cost, current_device(spec.mesh.device_type)
        #: By mesh dimension, in the order in which they are undone.
        self.cuts = {cut.axis: cut for cut in reversed(cuts_of(spec))}
        #: The owner's coordinate along each mesh dimension that has several ranks.
        self.owner: dict[int, int] = {}

    @abstractmethod
    def begin(self) -> None:
        """It runs on every rank, before the rest."""

    @abstractmethod
    def shard(self) -> Tensor:
        """This rank's shard of the input. Only the ranks in the owner's replica are asked."""

    @abstractmethod
    def compute(self, whole: Tensor) -> Tensor:
        """The result, with the shape of `whole`, which may be overwritten. It runs on the owner."""

    @abstractmethod
    def finish(self, shard: Tensor) -> None:
        """Take this rank's shard of the result. It runs on every rank."""

    def shape_cut_by(self, axes: Iterable[int]) -> list[int]:
        """The shape of this rank's part when only these mesh dimensions cut the matrix."""
        shape, cutting = list(self.spec.shape), set(axes)
        for cut in reversed(self.cuts.values()):
            if cut.axis in cutting:
                shape[cut.dim] = cut.stop - cut.start
        return shape


class Dimension(NamedTuple):
    """A mesh dimension with several ranks, which either shards the matrices or replicates them."""

    axis: int
    ranks: Communicator
    shards: bool
    device: torch.device


#: The way to the owners. The dimensions that replicate come first, since nothing has to travel along them.
Route = list[Dimension]
#: Work that yields whenever it has issued a collective, and returns this rank's part of each result.
Stages = Generator[None, None, dict[Matrix, Tensor]]
PartOf = Callable[[Matrix], Tensor]


def compute_on_owners(matrices: Iterable[Matrix]) -> None:
    """Every rank of a matrix's mesh must call, with that mesh's matrices in the same order."""
    by_route: dict[tuple[DeviceMesh, tuple[int, ...], tuple[int, ...]], list[Matrix]] = defaultdict(list)
    for matrix in matrices:
        mesh = matrix.spec.mesh
        replicating = tuple(axis for axis in range(mesh.ndim) if axis not in matrix.cuts)
        by_route[mesh, replicating, tuple(matrix.cuts)].append(matrix)
    for (mesh, replicating, sharding), alike in by_route.items():
        route = [
            Dimension(axis, Communicator(mesh.get_group(axis)), axis in sharding, alike[0].device)
            for axis in (*replicating, *sharding)
            if mesh.size(axis) > 1
        ]
        rounds = _choose_owners(alike, {each.axis: each.ranks.size for each in route})
        _overlap([_run_round(each, route) for each in rounds])


def _choose_owners(matrices: Sequence[Matrix], sizes: dict[int, int]) -> list[list[Matrix]]:
    """Give each matrix, costliest first, to the rank with the least work. Returns the rounds."""
    # The first dimension varies fastest, so that a few matrices spread over all replicas.
    places = list(product(*map(range, reversed(sizes.values()))))
    # For each rank: its work, its number, the round that it is filling, and its elements in that round.
    ranks = [(0, rank, 0, 0) for rank in range(len(places))]
    rounds: dict[int, list[Matrix]] = defaultdict(list)
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        (work, rank, number, numel), size = ranks[0], matrix.spec.shape.numel()
        if numel and numel + size > ROUND_NUMEL:
            number, numel = number + 1, 0
        heapq.heapreplace(ranks, (work + matrix.cost, rank, number, numel + size))
        matrix.owner = dict(zip(reversed(sizes), places[rank], strict=True))
        rounds[number].append(matrix)
    return list(rounds.values())


def _overlap(rounds: Iterable[Iterator[None]]) -> None:
    """At each turn, start a round and then take every earlier one a stage further.

    A round has the same stages on all ranks, so the collectives are issued in one order.
    """
    running: list[Iterator[None]] = []
    for stages in rounds:
        running = _advance([stages, *running])
    while running:
        running = _advance(running)


def _advance(running: list[Iterator[None]]) -> list[Iterator[None]]:
    return [stages for stages in running if next(stages, "done") != "done"]


def _run_round(matrices: list[Matrix], route: Route) -> Iterator[None]:
    for matrix in matrices:
        matrix.begin()
    results = yield from _travel(matrices, lambda matrix: matrix.shard(), route)
    for matrix in matrices:
        matrix.finish(results.pop(matrix))


def _travel(matrices: list[Matrix], part_of: PartOf, route: Route) -> Stages:
    """All ranks along the route's first dimension have the same `matrices`."""
    if not route:
        return {matrix: matrix.compute(part_of(matrix).to(matrix.device, DTYPE)) for matrix in matrices}
    step = _along_shards if route[0].shards else _along_replicas
    return (yield from step(matrices, part_of, route[0], route[1:]))


class _Layout:
    """A flat message with a row for each rank along a dimension. A matrix has a place in its owner's row."""

    def __init__(self, shapes: dict[Matrix, list[int]], dimension: Dimension) -> None:
        self._shapes, self._axis, ranks = shapes, dimension.axis, dimension.ranks
        self.owned_here = [matrix for matrix in shapes if matrix.owner[self._axis] == ranks.rank]
        self._device = dimension.device
        self.lengths, self._offsets = [0] * ranks.size, {}
        for matrix, shape in shapes.items():
            self._offsets[matrix] = self.lengths[matrix.owner[self._axis]]
            self.lengths[matrix.owner[self._axis]] += prod(shape)
        self._set_rows([round_up(max(self.lengths), _ALIGNMENT)] * ranks.size)

    def drop_padding(self) -> None:
        self._set_rows(self.lengths)

    def _set_rows(self, lengths: list[int]) -> None:
        *self._starts, self.numel = accumulate(lengths, initial=0)

    def new_message(self) -> Tensor:
        return torch.empty(self.numel, dtype=DTYPE, device=self._device)

    def in_owners_row(self, message: Tensor, matrix: Matrix) -> Tensor:
        start, shape = self._starts[matrix.owner[self._axis]] + self._offsets[matrix], self._shapes[matrix]
        return message[start : start + prod(shape)].view(shape)

    def in_all_rows(self, message: Tensor, matrix: Matrix) -> Tensor:
        """On the owner, row r holds what comes from rank r, or goes to it."""
        rows, shape = message.view(len(self._starts), self.numel // len(self._starts)), self._shapes[matrix]
        return rows.narrow(1, self._offsets[matrix], prod(shape)).unflatten(1, shape)


def _along_shards(matrices: list[Matrix], part_of: PartOf, dimension: Dimension, rest: Route) -> Stages:
    """Join each matrix's parts on the rank that is in line with its owner, and cut the result up again."""
    axis, ranks = dimension.axis, dimension.ranks
    # A part travels with the dimension that is cut in front, and with room for the longest part.
    shapes = {}
    for matrix in matrices:
        shape, cut = matrix.shape_cut_by([axis, *(each.axis for each in rest)]), matrix.cuts[axis]
        shapes[matrix] = [-(-cut.length // ranks.size), *shape[: cut.dim], *shape[cut.dim + 1 :]]
    layout = _Layout(shapes, dimension)
    mine = layout.owned_here

    def own_part(message: Tensor, matrix: Matrix) -> Tensor:
        cut = matrix.cuts[axis]
        return layout.in_owners_row(message, matrix)[: cut.stop - cut.start].movedim(0, cut.dim)

    def joined(matrix: Matrix) -> Tensor:
        cut = matrix.cuts[axis]
        return layout.in_all_rows(message, matrix).flatten(0, 1)[: cut.length].movedim(0, cut.dim)

    message = layout.new_message()
    for matrix in matrices:
        part = part_of(matrix)
        # An offloaded shard is cast on the host, since a copy to the device does not cast everywhere.
        own_part(message, matrix).copy_(part.to(DTYPE) if part.is_cpu else part)
    message = yield from _all_to_all(message, ranks)
    results = yield from _travel(mine, joined, rest)
    message = layout.new_message()
    for matrix in mine:
        parts, result = layout.in_all_rows(message, matrix), results.pop(matrix)
        result = result.movedim(matrix.cuts[axis].dim, 0)
        if missing := parts.shape[0] * parts.shape[1] - len(result):
            result = torch.cat([result, result.new_zeros(missing, *result.shape[1:])])
        parts.copy_(result.unflatten(0, parts.shape[:2]))
    message = yield from _all_to_all(message, ranks)
    return {matrix: own_part(message, matrix) for matrix in matrices}


def _all_to_all(message: Tensor, ranks: Communicator) -> Generator[None, None, Tensor]:
    received = torch.empty_like(message)
    transfer = Transfer()
    if message.numel():
        ranks.all_to_all(transfer, received, message)
    yield
    transfer.wait(_WHAT)
    return received


def _along_replicas(matrices: list[Matrix], part_of: PartOf, dimension: Dimension, rest: Route) -> Stages:
    """Each replica has all the inputs already. It works on its own matrices, and all share the results."""
    ranks = dimension.ranks
    layout = _Layout({matrix: matrix.shape_cut_by(matrix.cuts) for matrix in matrices}, dimension)
    results = yield from _travel(layout.owned_here, part_of, rest)
    # An all-gather pads every replica's results to the longest. Where most replicas have few or none, it
    # moves fewer bytes to sum the results with the other replicas' zeros.
    sums = layout.numel > 2 * sum(layout.lengths)
    if sums:
        layout.drop_padding()
    message = layout.new_message().zero_() if sums else layout.new_message()
    for matrix in layout.owned_here:
        layout.in_owners_row(message, matrix).copy_(results.pop(matrix))
    transfer = Transfer()
    if sums:
        ranks.all_reduce(transfer, message)
    elif message.numel():
        ranks.all_gather(transfer, [message], [message.view(ranks.size, -1)[ranks.rank]])
    yield
    transfer.wait(_WHAT)
    return {matrix: layout.in_owners_row(message, matrix) for matrix in matrices}
