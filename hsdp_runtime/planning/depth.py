"""Projects a deep model's estimate from two shallow copies of it, since each further layer adds the same."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from .ledger import Role
from .report import WORK, Estimate, Parts, highest

#: Prefetches and reductions in flight make this many layers at the ends of a stack differ from the others.
_FIRST, _LAST = 2, 3
_LONGEST_PATTERN = 12


@dataclass(frozen=True)
class Depths:
    """The layers of the two copies and of the model. `stack` is the name of their list."""

    stack: str
    shallow: int
    deeper: int
    whole: int

    def project(self, shallow: Estimate, deeper: Estimate) -> Estimate:
        """The peak moves as layers are added, so each place in the step is projected by itself."""
        peaks = {
            self._renumbered(place, self.whole): self._parts(parts, deeper.peaks[twin])
            for place, parts in shallow.peaks.items()
            if (twin := self._renumbered(place, self.deeper)) in deeper.peaks
        }
        names = ("host_bytes", "checkpointed_bytes", *WORK)
        totals: Any = {name: self._extend(getattr(shallow, name), getattr(deeper, name)) for name in names}
        place = highest(peaks)
        return replace(deeper, parts=peaks[place], peak_at=place, peaks=peaks, **totals)

    def _parts(self, shallow: Parts, deeper: Parts) -> Parts:
        """Only a few units' messages are in flight at a time, however many units there are."""
        grown = {name: self._extend(size, deeper[name]) for name, size in shallow.items()}
        return grown | {Role.MESSAGES.value: deeper[Role.MESSAGES.value]}

    def _extend(self, shallow: int, deeper: int) -> int:
        return deeper + max(deeper - shallow, 0) * (self.whole - self.deeper) // (self.deeper - self.shallow)

    def _renumbered(self, place: str, depth: int) -> str:
        """A place of the shallow copy, as it is called when layers are added in the middle."""

        def renumber(match: re.Match[str]) -> str:
            index = int(match[0])
            return str(index if index < self.shallow - _LAST else index + depth - self.shallow)

        return re.sub(rf"(?<={re.escape(self.stack)}\.)\d+", renumber, place)


def with_depth(config: Any, depth: int) -> Any:
    """A copy of a transformers config that has only the first `depth` layers."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    vars(text).update({key: values[:depth] for key, values in _lists_by_layer(text).items()})
    if text.num_hidden_layers != depth:  # some configs count the entries of such a list
        text.num_hidden_layers = depth
    return config


def find_depths(model: nn.Module, config: Any, build: Callable[[Any], nn.Module]) -> Depths | None:
    """None if the model is shallow already, or if its layers follow no pattern that a copy repeats."""
    text = config.get_text_config()
    whole = getattr(text, "num_hidden_layers", None)
    stacks = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList) and len(each) == whole
    }
    if not stacks:
        return None
    name = max(stacks, key=lambda name: sum(param.numel() for param in stacks[name].parameters()))
    lists = _lists_by_layer(text).values()
    kinds = [(_shapes(layer), [each[index] for each in lists]) for index, layer in enumerate(stacks[name])]
    shallow, deeper = _shortest_pattern(kinds)
    if shallow + deeper >= len(kinds):
        return None
    try:
        cut = build(with_depth(config, shallow))
    except Exception:  # other keys of the config refer to the layers that are gone
        return None
    dropped = tuple(f"{name}.{index}." for index in range(shallow, len(kinds)))
    expected = {key: shape for key, shape in _shapes(model).items() if not key.startswith(dropped)}
    return Depths(name, shallow, deeper, len(kinds)) if _shapes(cut) == expected else None


def _shortest_pattern(kinds: Sequence[object]) -> tuple[int, int]:
    """Two depths between which lies one period of the layers. The first few may be unlike the rest."""
    found = []
    for period in range(1, _LONGEST_PATTERN + 1):
        unlike = [index for index in range(len(kinds) - period) if kinds[index] != kinds[index + period]]
        least = max(unlike, default=-1) + 1 + _FIRST + _LAST
        shallow = least + (len(kinds) - least) % period  # so that the copies end as the model does
        found.append((shallow, shallow + period))
    return min(found, key=sum)


def _lists_by_layer(text: Any) -> dict[str, Sequence[Any]]:
    """Such as `layer_types`."""
    lists = {key: value for key, value in vars(text).items() if isinstance(value, list | tuple)}
    return {key: value for key, value in lists.items() if len(value) == text.num_hidden_layers}


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: param.shape for name, param in module.named_parameters()}
