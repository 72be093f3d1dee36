"""Finding the tensors in a unit's arguments and results, and casting its inputs."""

import copy
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from ..compat.autograd import internal, untransformed
from ..compat.tensors import version_of

_MAX_DEPTH = 4
_TIME_OR_POSITION = re.compile(r"^ts?$|time|sigma|^pos|_pos|position|freq|angle|rope|rotary", re.IGNORECASE)


def tensors_in(value: Any, depth: int = _MAX_DEPTH) -> Iterator[torch.Tensor]:
    """Best effort: a tensor that this misses costs some overlap, never correctness."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
    elif depth and not isinstance(value, nn.Module | type) and hasattr(value, "__dict__"):
        yield from tensors_in(vars(value), min(depth, 1))


class RoundingWatch:
    """Warns once for a model, when a cast rounds what looks like a time or a position."""

    def __init__(self) -> None:
        self._looks: Counter[str] = Counter()
        self._has_warned = False

    @internal()
    def check(self, name: str, value: torch.Tensor, cast: torch.Tensor, is_first_argument: bool) -> None:
        # Looking makes the host wait for the device, so each name gets only two looks.
        if self._has_warned or self._looks[name] >= 2 or cast.itemsize >= value.itemsize:
            return
        self._looks[name] += 1
        is_named = _TIME_OR_POSITION.search(name) is not None
        is_side_input = not value.requires_grad and (value.dim() <= 1 or not is_first_argument)
        if (
            type(value) is torch.Tensor
            and value.layout is torch.strided
            and value.numel()
            and (is_named or is_side_input)
            and untransformed(value) is value
        ):
            # The huge negative numbers of a mask do not count.
            error = torch.where(value.abs() < 2**24, value - cast, 0).abs().max().item()
            if error > (0 if is_named else 0.25):
                self._has_warned = True
                warnings.warn(
                    f"Casting the input '{name}' to {cast.dtype} rounds it by up to {error:.2g}. "
                    f'If it is a time or a position, pass uncast_inputs=["{name}"] to hsdp().',
                    stacklevel=2,
                )


class InputCast:
    """Casts floating-point inputs. Containers are copied only if need be, and `undo` passes edits back."""

    def __init__(self, dtype: torch.dtype, uncast: Collection[str], watch: RoundingWatch) -> None:
        self._dtype, self._uncast, self._watch = dtype, uncast, watch
        self._casts: dict[int, Any] = {}
        self._originals: dict[int, Any] = {}
        self._versions: dict[int, int] = {}
        self._first: Any = None

    def apply(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], names: Sequence[str]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """`names` are those of the positional parameters."""
        self._first = next(iter((*args, *kwargs.values())), None)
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
            if not value.is_floating_point() or value.dtype == self._dtype or value.itemsize == 1:
                return value
            cast = value.to(self._dtype)
            self._watch.check(name, value, cast, value is self._first)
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
