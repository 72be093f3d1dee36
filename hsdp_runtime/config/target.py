"""The optimizer class that a configuration names, and the arguments that it gives to it."""

import inspect
import math
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError
from torch.optim import Optimizer

from .values import KeyProblem, folded, nothing, number, suggest

_STOCK = {
    name: member
    for name, member in sorted(vars(torch.optim).items())
    if isinstance(member, type) and issubclass(member, Optimizer) and member is not Optimizer
}
_SWITCH = TypeAdapter(bool)


def find_optimizer(target: Any) -> tuple[str, type[Optimizer]]:
    """The usual name and the class. It imports nothing: a file must not choose what code runs."""
    if isinstance(target, type):
        target = f"{target.__module__}.{target.__qualname__}"
    if not isinstance(target, str):
        raise KeyProblem("target", f"expected a name such as AdamW, not {reprlib.repr(target)}.")
    module, _, name = target.strip().rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    for known, stock in _STOCK.items():
        if found is stock or (
            folded(module) in ("", "optim", "torch.optim") and folded(name) == folded(known)
        ):
            return f"torch.optim.{known}", stock
    if isinstance(found, type) and issubclass(found, Optimizer) and found is not Optimizer:
        return f"{module}.{name}", found
    raise KeyProblem(
        "target",
        f"{reprlib.repr(name)} is not a subclass of torch.optim.Optimizer in a module that is imported. "
        f"{suggest(name, _STOCK)} For another, import its module first and write module.Class.",
    )


def parameters_of(optimizer_class: type[Optimizer]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The named arguments after the first, and whether it takes others too."""
    _, *rest = inspect.signature(optimizer_class).parameters.values()
    named = {each.name: each for each in rest if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    return named, any(each.kind is each.VAR_KEYWORD for each in rest)


def read_arguments(optimizer_class: type[Optimizer], given: Mapping[str, Any]) -> dict[str, Any]:
    named, _ = parameters_of(optimizer_class)
    arguments = {}
    for key, value in given.items():
        try:
            arguments[key] = _like_default(named.get(key), value)
        except ValueError as error:
            raise KeyProblem(key, str(error)) from error
    return arguments


def _like_default(parameter: inspect.Parameter | None, value: Any) -> Any:
    """Optimizers check few types: the word "no" would switch an option on."""
    default, annotation = (parameter.default, str(parameter.annotation)) if parameter else (None, "")
    is_optional = default is None or "None" in annotation or "Optional" in annotation
    if nothing(value) is None and is_optional and not isinstance(default, tuple):
        return None
    if isinstance(default, bool) or (default is None and "bool" in annotation):
        try:
            return _SWITCH.validate_python(value)
        except ValidationError:
            raise ValueError(f"expected true or false, not {reprlib.repr(value)}.") from None
    if isinstance(default, int | float) or annotation in ("float", str(float)):
        return _finite(value)
    if isinstance(default, tuple) and all(isinstance(item, int | float | None) for item in default):
        items = value.strip("()[] ").split(",") if isinstance(value, str) else value
        if not isinstance(items, list | tuple) or len(items) != len(default):
            raise ValueError(f"expected a list like {list(default)}, not {reprlib.repr(value)}.")
        return tuple(
            None if usual is None and nothing(item) is None else _finite(item)
            for item, usual in zip(items, default, strict=True)
        )
    return value


def _finite(value: Any) -> float:
    if not math.isfinite(value := number(value)):
        raise ValueError(f"expected a finite number, not {value}.")
    return value


def is_stock(optimizer_class: type[Optimizer]) -> bool:
    return optimizer_class in _STOCK.values()


def try_out(optimizer_class: Any, arguments: Mapping[str, Any]) -> None:
    """Let the optimizer check its arguments on a scrap of a tensor, and name the one that it minds."""

    def refusal(without: str | None) -> str | None:
        try:
            optimizer_class(
                [torch.zeros(2, 2)], **{key: arguments[key] for key in arguments if key != without}
            )
        except (TypeError, ValueError, RuntimeError) as error:
            return str(error)
        return None

    if message := refusal(None):
        culprit = next((key for key in arguments if refusal(key) != message), "target")
        raise KeyProblem(culprit, f"{optimizer_class.__name__} refuses this: {message:.200}")
