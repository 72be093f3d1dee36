"""Keys and values as people spell them, and what to say when they cannot be understood."""

import difflib
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field

from .reader import parse_scalar

_DTYPES = {
    "bfloat16": ("bf16",),
    "float16": ("fp16", "half"),
    "float32": ("fp32", "float"),
    "float64": ("fp64", "double"),
}


class KeyProblem(ValueError):
    """A problem with one key of the section that is being checked."""

    def __init__(self, key: object, message: str) -> None:
        super().__init__(message)
        self.key = f"{key!s:.80}"


def folded(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")


def suggest(wrong: object, names: Collection[str]) -> str:
    spellings = {folded(name): name for name in names}
    nearest = difflib.get_close_matches(folded(wrong)[:80], spellings, n=1, cutoff=0.3)
    return "".join(f"Did you mean '{spellings[name]}'? " for name in nearest) + f"Valid: {', '.join(names)}."


def with_known_keys(
    section: Mapping[Any, Any], names: Collection[str], others: bool = False
) -> dict[str, Any]:
    """`section` with each key spelt as in `names`. Keys that are not there pass only with `others`."""
    spellings = {folded(name): name for name in names}
    result: dict[str, Any] = {}
    for key, value in section.items():
        name = key if key in names else spellings.get(folded(key), key)
        if name not in names and not (others and isinstance(name, str)):
            raise KeyProblem(key, f"unknown key. {suggest(key, names)}")
        if name in result:
            raise KeyProblem(key, f"'{name}' appears twice. Keep one.")
        result[name] = value
    return result


def one_of(*names: str, **aliases: str) -> Callable[[Any], str]:
    def choose(value: Any) -> str:
        word = folded(value) if isinstance(value, str | int) else ""
        if word not in names and word not in aliases:
            raise ValueError(f"{reprlib.repr(value)} is not allowed. {suggest(word, [*names])}")
        return aliases.get(word, word)

    return choose


def number(value: Any) -> Any:
    """Reads quoted numbers, and keeps `true` from counting as 1."""
    value = parse_scalar(value.strip()) if isinstance(value, str) else value
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError(f"expected a number such as 3, 0.1 or 1e-4, not {reprlib.repr(value)}.")
    return value


def nothing(value: Any) -> Any:
    """Python's `None`, typed into a file."""
    return None if isinstance(value, str) and folded(value) == "none" else value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str) and nothing(value) else nothing(value)


def _dtype(value: Any) -> str | None:
    if nothing(value) is None:
        return None
    word = folded(value).removeprefix("torch.") if isinstance(value, str | torch.dtype) else value
    word = one_of(*(name for full, short in _DTYPES.items() for name in (full, *short)))(word)
    return next(full for full, short in _DTYPES.items() if word in (full, *short))


Count = Annotated[int, BeforeValidator(number)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(number)]
DType = Annotated[str | None, BeforeValidator(_dtype)]
