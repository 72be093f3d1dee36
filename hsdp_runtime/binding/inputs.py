"""Finding the tensors in a unit's arguments and results, and casting its inputs."""

import copy
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..compat.tensors import version_of
from .precision import is_castable

_MAX_DEPTH = 4


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.Tensor]:
    """Best effort: a tensor that this misses costs some overlap, never correctness."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
    elif depth and not isinstance(value, nn.Module | type) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), min(depth, 1))


def has_other_floats(value: Any, dtype: torch.dtype, depth: int = _MAX_DEPTH + 1) -> bool:
    if isinstance(value, torch.Tensor):
        return value.dtype is not dtype and is_castable(value)
    items = (
        (value if type(value) is tuple else (_items(value) or {}).values())
        if depth and value is not None
        else ()
    )
    return any(has_other_floats(item, dtype, depth - 1) for item in items)


class InputCast:
    """For `cast_inputs=True`. Containers are copied only if need be, and `undo` passes edits back."""

    def __init__(self, dtype: torch.dtype, uncast: Collection[str]) -> None:
        self._dtype, self._uncast = dtype, uncast
        self._casts: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._versions: dict[int, int] = {}

    def apply(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`names` are those of the positional parameters."""
        named = ((names[at] if at < len(names) else f"args[{at}]", value) for at, value in enumerate(args))
        return (
            tuple(self._apply(name, value, _MAX_DEPTH - 1) for name, value in named),
            {name: self._apply(name, value, _MAX_DEPTH - 1) for name, value in kwargs.items()},
        )

    def _apply(self, name: str, value: Any, depth: int) -> Any:
        if name in self._uncast:
            return value
        if id(value) in self._casts:  # code such as `query is key` must see one object
            return self._casts[id(value)]
        cast = self._cast(name, value, depth)
        if cast is not value:
            self._casts[id(value)], self._originals[id(cast)] = cast, value
        return cast

    def _cast(self, name: str, value: Any, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            if value.dtype is self._dtype or not is_castable(value):
                return value
            cast = value.to(self._dtype)
            if not cast.is_inference():
                self._versions[id(cast)] = version_of(cast)
            return cast
        items = _items(value) if depth else None
        if not items:
            return value
        casts = {
            key: self._apply(key if isinstance(key, str) else name, item, depth - 1)
            for key, item in items.items()
        }
        if all(casts[key] is item for key, item in items.items()):
            return value
        if isinstance(value, tuple):
            return type(value)(*casts.values()) if hasattr(value, "_fields") else type(value)(casts.values())
        twin = copy.copy(value)
        _fill(twin, casts)
        return twin

    def undo(self) -> None:
        for cast in self._casts.values():
            original = self._originals[id(cast)]
            if isinstance(cast, torch.Tensor):
                if id(cast) in self._versions and version_of(cast) != self._versions[id(cast)]:
                    original.copy_(cast)
            elif not isinstance(cast, tuple):
                _fill(
                    original,
                    {key: self._originals.get(id(item), item) for key, item in (_items(cast) or {}).items()},
                )


def _items(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type)):
        slots = {
            name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)
        }
        return slots | getattr(value, "__dict__", {})
    return None


def _fill(container: Any, items: dict[Any, Any]) -> None:
    if isinstance(container, list):
        container[:] = items.values()
    elif isinstance(container, MutableMapping):
        for key in [key for key in container if key not in items]:
            del container[key]
        for key, item in items.items():
            container[key] = item
    else:
        for name, item in items.items():
            object.__setattr__(container, name, item)  # frozen dataclasses too
