"""Divides saved optimizer state among the present optimizers, by the names of their parameters.

Under another pipeline split, an optimizer's parameters come from several saved optimizers. A folder from
`get_state_dict` has all optimizers merged into one.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..errors import HSDPError
from .names import listed
from .reader import Reader

#: One optimizer's entry in the checkpoint's structure.
Saved = dict[str, Any]

_NOTHING = {"type": "dict", "items": []}


class _Place(NamedTuple):
    """Where a parameter was at the save."""

    optimizer: Saved
    group: dict[str, Any]


class Regrouper:
    def __init__(self, reader: Reader, saved: list[Saved], params: Mapping[str, torch.Tensor]) -> None:
        self._reader, self._params = reader, params
        self._taken: set[int] = set()
        # A parameter may be in several optimizers.
        self._places: dict[str, list[_Place]] = defaultdict(list)
        for optimizer in saved:
            for group in optimizer["groups"]:
                for name in filter(params.__contains__, group["params"]):
                    self._places[name].append(_Place(optimizer, group))

    def take(self, algorithm: str, groups: list[list[str]]) -> Saved:
        """What an optimizer of this class would have saved, with these parameters in its groups."""
        found = [
            {name: self._take_place(name, algorithm) for name in names if self._places[name]}
            for names in groups
        ]
        sources = {name: place.optimizer for places in found for name, place in places.items()}
        first = next(iter(sources.values()), {"other_state": _NOTHING, "other": _NOTHING})
        other_classes = {each["class"] for each in sources.values()} - {algorithm, None}
        return {
            "class": min(other_classes, default=algorithm),
            "groups": [{"params": list(places), "options": self._common_options(places)} for places in found],
            "state": {name: each["state"][name] for name, each in sources.items() if name in each["state"]},
            "whole": [name for name, each in sources.items() if name in each["whole"]],
            "other_state": first["other_state"],
            "other": first["other"],
        }

    def _take_place(self, name: str, algorithm: str) -> _Place:
        places = self._places[name]
        self._taken.add(id(self._params[name]))
        alike = (index for index, place in enumerate(places) if place.optimizer["class"] == algorithm)
        return places.pop(next(alike, 0))

    def _common_options(self, places: dict[str, _Place]) -> Any:
        groups = {id(place.group): (name, place.group["options"]) for name, place in places.items()}
        if not groups:
            return _NOTHING
        (first_name, node), *others = groups.values()
        first = self._options(node)
        for name, other in others:
            options = self._options(other)
            for option in (key for key in first | options if first.get(key) != options.get(key)):
                raise HSDPError(
                    f"'{first_name}' and '{name}' are in one group of this optimizer, but were saved with "
                    f"{option}={first.get(option)} and {options.get(option)}. Put them in separate groups."
                )
        return node

    def _options(self, node: Any) -> dict[str, Any]:
        options = self._reader.decode(node)
        options.pop("param_names", None)
        return {
            key: each.tolist() if isinstance(each, torch.Tensor) else each for key, each in options.items()
        }

    def require_all_taken(self) -> None:
        lost = [
            name
            for name, places in self._places.items()
            # Weights that are tied here may have been separate ones in two stages.
            if id(self._params[name]) not in self._taken
            and any(name in place.optimizer["state"] for place in places)
        ]
        if lost:
            raise HSDPError(f"This optimizer lacks {listed(lost)}, which the saved one trained.")
