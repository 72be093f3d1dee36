"""How a sharded tensor was computed from parameters and gradients.

When one rank alone computes `grad.abs().max()`, no other has a shard of `grad.abs()`. They can serve `grad`,
though, and the recipe then makes the whole `grad.abs()` from that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compat.tensors import local_of
from .origin import Origin, Stamp

#: Gives the whole parameter or gradient of an origin.
Fetch = Callable[[Origin], Tensor]
#: A recipe holds no tensor, but one that is carried from step to step must not grow for ever.
_MOST_STEPS = 16


class Recipe(NamedTuple):
    #: The names of its operators, by which the ranks tell reads of different tensors apart.
    steps: tuple[str, ...]
    sources: tuple[Origin, ...]
    #: It holds as long as none of these has changed: its sources, and what was made on the way.
    stamps: tuple[tuple[Origin, Stamp], ...]
    make: Callable[[Fetch], Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """It does not hold for the copy of its tensor."""

    @property
    def holds(self) -> bool:
        return all(origin.stamp == stamp for origin, stamp in self.stamps)


def recipe_of(tensor: Any) -> Recipe | None:
    """None for a tensor that is not ours, or that cannot be made from today's parameters and gradients."""
    # An unsharded weight has its parameter's attributes, and so an origin too.
    origin: Origin | None = getattr(tensor, "origin", None) if isinstance(tensor, DTensor) else None
    if origin is None:
        return None
    if tensor.recipe is not None:
        return tensor.recipe
    source = origin.tensor
    if not hasattr(source, "origin") or source.origin != origin or local_of(source) is not local_of(tensor):
        return None
    return Recipe((), (origin,), ((origin, origin.stamp),), lambda fetch: fetch(origin))


def recipe_for(
    result: Origin, step: str, compute: Callable[..., Tensor], operands: Sequence[Tensor]
) -> Recipe | None:
    """The recipe of what `compute` gives for the whole `operands`."""
    parts = []
    for operand in operands:
        if (part := recipe_of(operand)) is None:
            return None
        parts.append(part)
    steps = (*(name for part in parts for name in part.steps), step)
    if len(steps) > _MOST_STEPS:
        return None
    sources = tuple(dict.fromkeys(source for part in parts for source in part.sources))
    stamps = (*(stamp for part in parts for stamp in part.stamps), (result, result.stamp))
    return Recipe(steps, sources, stamps, lambda fetch: compute(*(part.make(fetch) for part in parts)))
