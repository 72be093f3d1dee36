"""Inside a custom autograd Function, a sharded tensor is its whole plain tensor.

Such a Function works out gradients by itself, from this rank's batch. So all that it computes from a
parameter, `zeros_like(weight)` included, must be this rank's own tensor, to be averaged like any gradient.
"""

from typing import Any

from torch import Tensor

from ..compat.checkpointing import Operator
from .operators import Facts, mapped
from .origin import Origin
from .recipe import recipe_of
from .sharded import LazyView, ShardedTensor
from .whole import Args, Kwargs, Wholes, cast_for_product, is_sharded


def on_plain(op: Operator, facts: Facts, args: Args, kwargs: Kwargs) -> Any:
    convert = cast_for_product(facts, args, as_plain)
    return op(*mapped(convert, args), **mapped(convert, kwargs))


def as_plain(tensor: Tensor) -> Tensor:
    """A parameter is gathered once, however many chunks the Function works in and views it takes."""
    if not isinstance(tensor, ShardedTensor):
        return tensor
    if isinstance(tensor, LazyView):
        return tensor.view_of(as_plain(tensor.parent))
    recipe = recipe_of(tensor) if is_sharded(tensor) else None
    return recipe.make(_kept_whole) if recipe and recipe.holds else _read(tensor)


def _kept_whole(source: Origin) -> Tensor:
    stamp, whole = source.peers.wholes.get(source, (None, None))
    if whole is None or stamp != source.stamp:
        whole = _read(source.tensor)
        source.peers.wholes[source] = source.stamp, whole
    return whole


def _read(tensor: Tensor) -> Tensor:
    return Wholes([tensor], "A custom autograd Function").of(tensor)
