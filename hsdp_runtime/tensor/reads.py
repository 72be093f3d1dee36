"""A read is an operator that needs other ranks' shards. It begins with an exchange on the host link.

If all ranks have come to the same read, they go on together. Ranks that have not meet the reader at their
next exchange, and there gather with it the parameters and gradients that it needs. If they have changed
those, or will never come to an exchange, the reader raises.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from zlib import crc32

from torch import Tensor

from ..compat.tensors import local_of, spec_of
from ..errors import HSDPError
from ..host.channel import Turn
from ..host.link import GonePast
from ..host.position import Position, at_program_line, program_lines
from . import placement
from .origin import Origin, Peers, Role
from .recipe import Recipe, recipe_of

_SERVING = "serving a read"
_REMEDY = (
    "Run that line on every rank, and let only the logging or writing depend on the rank. To keep weights, "
    "call hsdp_runtime.save() or full_state_dict() on every rank."
)


class _Request(NamedTuple):
    #: For each tensor in turn: its parameter's number, its role, and the reader's count of its changes.
    sources: Sequence[tuple[tuple[int, int], int, int]]
    met_at: int
    position: Position


def begin_read(
    tensors: Sequence[Any], what: str, *, needs_all: bool = False, on_any_line: bool = False
) -> Iterator[Tensor] | None:
    """Returns None if all ranks have come, and can now issue the operator's collectives.

    Otherwise the others serve this rank, and the result gives each of the sharded `tensors` whole. It gathers
    as it goes, and must be used up. With `needs_all`, that would not do, and it raises instead.
    """
    origin: Origin = tensors[0].origin
    peers, channel = origin.peers, origin.peers.channel
    recipes = [recipe_of(tensor) for tensor in tensors]
    for source in (source for recipe in recipes if recipe for source in recipe.sources):
        if source.is_param and (owner := source.owner()) is not None:
            owner.require_no_lost_write()
    if channel.link.tree is None:
        return None

    def refusal(reason: object) -> HSDPError:
        return HSDPError(
            f"{what}{at_program_line()} needs the other ranks' shards of {origin.description}, but {reason}."
            f" {_REMEDY}"
        )

    if not channel.is_on_training_thread:
        raise refusal("it runs on a background thread, where the ranks cannot meet")
    # Tensor-parallel peers have channels of their own, so nothing could tell them to serve.
    usable = [
        recipe
        for recipe, tensor in zip(recipes, tensors, strict=True)
        if recipe and recipe.holds and spec_of(tensor).mesh.size() <= len(channel.ranks)
    ]
    can_be_served = len(usable) == len(tensors) and not needs_all
    names = [
        (tensor.origin.number, tensor.origin.role, tuple(tensor.shape), recipe and recipe.steps)
        for recipe, tensor in zip(recipes, tensors, strict=True)
    ]
    key = hex(crc32(repr((what, names, on_any_line or program_lines(3))).encode()))
    turn = Turn.LATER
    while turn is Turn.LATER:
        peers.turns.before_read()
        try:
            turn = channel.announce_read(f"reading {origin.description}", key, can_be_served)
        except GonePast as reason:
            raise refusal(reason) from None
        except HSDPError as error:
            raise refusal(f"one of them is gone. {error}".removesuffix(".")) from error
    if turn is Turn.TOGETHER:
        return None
    if turn is Turn.REFUSED:
        raise refusal("not all ranks run it, and the others can serve only current parameters and gradients")
    sources = [(each.number, each.role, each.stamp[1]) for recipe in usable for each in recipe.sources]
    _, problem = _agree(peers, _Request(sources, peers.met_at, _position(peers)))
    if problem:
        raise refusal(problem)
    return map(_make, usable)


def serve_read(peers: Peers) -> None:
    """Take part in the gathers that another rank's read needs, if that would give it the right values."""
    request, problem = _agree(peers, None)
    for number, role, _ in () if problem else request.sources:
        _gather(_source(peers, number, role))


def _make(recipe: Recipe) -> Tensor:
    wholes = {source: _gather(source) for source in recipe.sources}
    return recipe.make(wholes.__getitem__)


def _gather(source: Any) -> Tensor:
    return placement.gather(local_of(source.tensor), spec_of(source.tensor)).contiguous()


def _position(peers: Peers) -> Position:
    return Position.of_this_rank(peers.channel.log.comparisons, peers.channel.log.count)


def _source(peers: Peers, number: Sequence[int], role: int) -> Origin | None:
    origin = peers.parameters.get((number[0], number[1]))
    return origin and (origin if role == Role.PARAMETER else origin.gradient)


def _agree(peers: Peers, mine: _Request | None) -> tuple[_Request, str | None]:
    """All ranks learn the reader's request, and then why any of them cannot serve it."""
    shared: Any = peers.channel.reduce(_SERVING, mine, _first)
    request = _Request(shared[0], shared[1], Position(*shared[2]))
    problem = _find_problem(peers, request)
    return request, peers.channel.reduce(_SERVING, problem and f"rank {peers.channel.rank} {problem}", _first)


def _find_problem(peers: Peers, request: _Request) -> str | None:
    groups = set()
    for number, role, changes in request.sources:
        source = _source(peers, number, role)
        tensor: Any = source and source.tensor
        if source is None or recipe_of(tensor) is None or tensor.is_pending:
            return "has already dropped its own"
        if peers.met_at != request.met_at or source.stamp[1] > changes:
            return "has already changed its own"
        groups |= {group.group_name for group in spec_of(tensor).mesh.get_all_groups()}
    # On a device the host runs ahead, and the gathers would pair with a collective that only it has issued.
    here = _position(peers)
    if request.position.compare(here, groups):
        return "has not issued the collectives that this rank has"
    return here.compare(request.position, groups)


def _first(ours: Any, theirs: Any) -> Any:
    return theirs if ours is None else ours
