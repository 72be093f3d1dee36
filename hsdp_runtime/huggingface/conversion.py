"""Maps a checkpoint's keys to a model's. transformers renames, fuses and splits tensors as it loads."""

import copy
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..requirements import require
from .models import is_diffusers_model, is_transformers_model

Read = Callable[[str], torch.Tensor]

#: Heads that a checkpoint may keep among the base model's own tensors.
_INNER_HEADS = ("pooler", "lm_head")
#: Speech models use this vector only to mask their input in training, and checkpoints often lack it.
_OPTIONAL = "masked_spec_embed"


class Conversion:
    """Makes the model's tensor `name`, and perhaps others, from some of the checkpoint's `keys`."""

    #: Whether `name` is all that it makes, and each row along dimension 0 can be made by itself.
    stacks_rows = False

    def __init__(self, name: str, keys: list[str]) -> None:
        self.name, self.keys = name, keys

    def run(self, read: Read, row: int | None = None) -> dict[str, torch.Tensor]:
        return {self.name: read(self.keys[0])}


class KeyMap:
    """For checkpoints that name their tensors as `state` does."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def conversions(self, keys: Iterable[str]) -> list[Conversion]:
        return [Conversion(key, [key]) for key in keys]

    def unexplained(self, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        """Drop from the `missing` and `unexpected` names those that do no harm."""
        return missing, unexpected

    def remember(self) -> None:
        """Have the model's export use this checkpoint's names."""


def key_map_for(model: nn.Module, state: dict[str, Any]) -> KeyMap:
    if is_diffusers_model(model):
        return _DiffusersKeyMap(model, state)
    if not is_transformers_model(model):
        return KeyMap(state)
    kind = _Transformers4KeyMap if require("transformers").startswith("4.") else _Transformers5KeyMap
    return kind(model, state)


class _DiffusersKeyMap(KeyMap):
    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        super().__init__(state)
        self._model = model

    def conversions(self, keys: Iterable[str]) -> list[Conversion]:
        # It renames the attention weights of early checkpoints in place, and does not look at the values.
        sources = {key: key for key in keys}
        self._model._fix_state_dict_keys_on_load(sources)
        return [Conversion(name, [key]) for name, key in sources.items()]

    def unexplained(self, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        return missing, [key for key in unexpected if not any(re.search(each, key) for each in patterns)]


class _TransformersKeyMap(KeyMap, ABC):
    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        super().__init__(state)
        self._model = model
        #: Whether the checkpoint keeps the base model under its prefix, so that all beside it is a head.
        self._has_prefix = False

    @abstractmethod
    def _convert(self, keys: list[str]) -> list[Conversion]: ...

    @abstractmethod
    def _not_optional(self, missing: list[str], unexpected: list[str]) -> tuple[Iterable[str], Iterable[str]]:
        """Drop the names that the model lists among those to ignore."""

    def conversions(self, keys: Iterable[str]) -> list[Conversion]:
        keys = list(keys)
        self._has_prefix = any(key.startswith(f"{self._model.base_model_prefix}.") for key in keys)
        return self._convert(keys)

    def unexplained(self, missing: list[str], unexpected: list[str]) -> tuple[list[str], list[str]]:
        # Older releases saved buffers that are now computed.
        buffers = {name for name, _ in self._model.named_buffers(remove_duplicate=False)}
        prefix = f"{self._model.base_model_prefix}."
        lacking, spare = self._not_optional(
            missing,
            [key for key in unexpected if buffers.isdisjoint((key, prefix + key, key.removeprefix(prefix)))],
        )
        return (
            sorted(key for key in lacking if key.rpartition(".")[2] != _OPTIONAL),
            sorted(key for key in spare if not self._is_absent_head(key)),
        )

    def _is_absent_head(self, key: str) -> bool:
        """Whether `key` belongs to a head that the model was built without."""
        prefix = f"{self._model.base_model_prefix}."
        owner = key.removeprefix(prefix).rpartition(".")[0]
        if owner and any(name.removeprefix(prefix).startswith(f"{owner}.") for name in self._state):
            return False  # the model has this module, in another form
        if owner.partition(".")[0] in _INNER_HEADS:
            return True
        is_beside_base = self._has_prefix and not key.startswith(prefix)
        return is_beside_base and (bool(owner) or self._model.base_model is self._model)


class _Transformers4KeyMap(_TransformersKeyMap):
    """transformers 4 only renames tensors."""

    def _convert(self, keys: list[str]) -> list[Conversion]:
        model, prefix = self._model, f"{self._model.base_model_prefix}."
        # PEFT and we may have changed the model's own keys, so the prefix is settled here and not there.
        renamed = model._get_key_renaming_mapping(keys, model._checkpoint_conversion_mapping)
        conversions = []
        for key, name in renamed.items():
            spellings = (name, prefix + name, name.removeprefix(prefix), key)
            conversions.append(Conversion(next(filter(self._state.__contains__, spellings), name), [key]))
        return conversions

    def _not_optional(self, missing: list[str], unexpected: list[str]) -> tuple[Iterable[str], Iterable[str]]:
        return self._model._adjust_missing_and_unexpected_keys(missing, unexpected, False)


class _Transformers5KeyMap(_TransformersKeyMap):
    def __init__(self, model: Any, state: dict[str, Any]) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        super().__init__(model, state)
        self._rules = get_model_conversion_mapping(model)

    def _convert(self, keys: list[str]) -> list[Conversion]:
        from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in self._rules if not isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix, state = self._model.base_model_prefix, self._state
        plain: list[Conversion] = []
        fused: dict[str, _Fusion] = {}
        for key in sorted(keys, key=dot_natural_key):  # expert 10 after expert 9
            name, pattern = rename_source_key(key, renamings, converters, prefix, state)
            if name not in state and key in state:  # saved under the model's own names
                name, pattern = key, None
            if pattern is None:
                plain.append(Conversion(name, [key]))
            else:
                fused.setdefault(name, _Fusion(name, by_pattern[pattern], self._model)).add(key, pattern)
        return [*plain, *fused.values()]

    def _not_optional(self, missing: list[str], unexpected: list[str]) -> tuple[Iterable[str], Iterable[str]]:
        left = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(unexpected))
        self._model._adjust_missing_and_unexpected_keys(left)
        return left.missing_keys, left.unexpected_keys

    def remember(self) -> None:
        if all(hasattr(rule, "was_used") for rule in self._rules):  # early releases revert every rule
            self._model._weight_conversions = [rule for rule in self._rules if rule.was_used()]


class _Fusion(Conversion):
    """One use of a `WeightConverter`."""

    def __init__(self, name: str, rule: Any, model: Any) -> None:
        super().__init__(name, [])
        self._rule, self._model = rule, model
        self._keys_by_pattern: dict[str, list[str]] = {}

    def add(self, key: str, pattern: str) -> None:
        self.keys.append(key)
        self._keys_by_pattern.setdefault(pattern, []).append(key)

    @property
    def stacks_rows(self) -> bool:  # type: ignore[override]
        from transformers.core_model_loading import Concatenate, MergeModulelist

        first, *later = self._rule.operations
        return (
            len(self._rule.target_patterns) == 1
            and type(first) is MergeModulelist
            and first.dim == 0
            and all(type(operation) is Concatenate and operation.dim > 0 for operation in later)
        )

    def run(self, read: Read, row: int | None = None) -> dict[str, torch.Tensor]:
        # A rule stores its inputs, so each run uses a copy.
        rule = copy.deepcopy(self._rule)
        for pattern, keys in self._keys_by_pattern.items():
            for key in keys if row is None else [keys[row]]:
                rule.add_tensor(self.name, key, pattern, read(key))
        made = rule.convert(self.name, model=self._model, config=self._model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}
