"""What a PEFT layer remembers of the adapters that it has added to its base weights."""

import copy
from collections.abc import Iterator
from typing import Any

from torch import nn

from .models import is_instance


def tuner_layers(model: nn.Module) -> Iterator[Any]:
    return (
        each for each in model.modules() if is_instance(each, "peft.tuners.tuners_utils", "BaseTunerLayer")
    )


class MergeState:
    """A snapshot of one layer's. It is true only of the base weights that the layer had at that time."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.keep()

    def _attributes(self) -> dict[str, Any]:
        """`merged_adapters`, and what some kinds need to unmerge, such as DoRA's norms in `_caches`."""
        found = vars(self._layer).items()
        return {name: copy.copy(value) for name, value in found if "merge" in name or name == "_caches"}

    def has_changed(self) -> bool:
        return self._merged != list(self._layer.merged_adapters)

    def keep(self) -> None:
        self._kept, self._merged = self._attributes(), list(self._layer.merged_adapters)
        self._base = self._layer.get_base_layer()

    def restore(self) -> None:
        # LN tuning merges by swapping two modules, which edits no weight and so is never dropped.
        if self._layer.get_base_layer() is self._base:
            for name in self._attributes():
                del vars(self._layer)[name]
            vars(self._layer).update(self._kept)
