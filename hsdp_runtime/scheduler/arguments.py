"""Hand-written checkpoints, which take weights as arguments and ask `autograd.grad` for those very tensors.

Such a replay must compute with the weights of the first forward, and not with fresh ones.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from ..compat import autograd
from ..errors import HSDPError
from .unit import Unit


class LostArguments(NamedTuple):
    """Weights that a Function had saved for backward, and that were gone when it replayed."""

    function: str
    positions: list[int]
    #: The node of the weights that the replay got in their place.
    replay: Any

    def require_gradients(self, grads: Sequence[torch.Tensor | None]) -> None:
        if not self.replay.ran_in and all(grads[position] is None for position in self.positions):
            raise HSDPError(
                f"{self.function} runs a part of '{self.replay.call.unit.name}' again, but gets no gradients "
                "for the weights that it was given. Keep them as an attribute of ctx, not in "
                "save_for_backward()."
            )


def reuse_arguments(unit: Unit, weights: list[torch.Tensor]) -> None:
    """Replace a replay's `weights` by those of the first forward that are still alive.

    It takes all of them, since they stay on the modules for the checkpoints that backward comes to next.
    """
    replaying = autograd.current_node()
    # A non-reentrant checkpoint, which replays under hooks, may lie around hand-written ones.
    if autograd.enclosing_saved_tensor_hooks() is not None:
        # Each thread numbers its nodes apart, so the numbers cannot rule out this backward's own replays.
        earlier = (node for node in unit.nodes if node.call.replayed_in < autograd.backward_id())
        number = autograd.running_node_number() or 0
        originals = [node for node in earlier if autograd.number_of(node) < number][-1:]
    elif isinstance(replaying, BackwardCFunction):
        nodes = set(unit.nodes)
        edges = [(node, at) for node, at in replaying.next_functions if node in nodes]
        originals = [node for node, _ in edges[:1]]
        lost = [at for node, at in edges if node is originals[0] and node.weights[at]() is None]
        if lost and autograd.backward_serves_all_leaves():
            name = type(replaying).__name__.removesuffix("Backward")
            originals[0].lost = LostArguments(name, lost, unit.nodes[-1])
    else:
        return
    for node in originals:
        for param, link in zip(node.params, node.weights, strict=True):
            if (weight := link()) is not None:
                weights[unit.params.index(param)] = weight
