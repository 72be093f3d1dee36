"""The optimizer class that a configuration names, and the arguments that it gives to it."""

import inspect
import reprlib
import sys
from collections.abc import Collection, Mapping
from types import GenericAlias
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, TypeAdapter
from torch.optim import Optimizer
from typing_extensions import TypedDict

from .values import NUMBER, OPTIONAL, KeyProblem, folded, nothing, suggest, with_keys

_STOCK = {
    name: member
    for name, member in sorted(vars(torch.optim).items())
    if isinstance(member, type) and issubclass(member, Optimizer) and member is not Optimizer
}
_Number = Annotated[Any, NUMBER]


def find_optimizer(target: Any) -> tuple[str, type[Optimizer]]:
    """The usual name and the class. It imports nothing: a file must not choose what code runs."""
    if isinstance(target, type):
        target = f"{target.__module__}.{target.__qualname__}"
    module, _, name = str(target).strip().rpartition(".")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    for known, stock in _STOCK.items():
        if found is stock or (
            folded(module) in ("", "optim", "torch.optim") and folded(name) == folded(known)
        ):
            return f"torch.optim.{known}", stock
    if isinstance(found, type) and issubclass(found, Optimizer) and found is not Optimizer:
        return f"{module}.{name}", found
    raise KeyProblem(
        f"{reprlib.repr(name)} is not a subclass of torch.optim.Optimizer in a module that is imported. "
        f"{suggest(name, _STOCK)} For another, import its module first and write module.Class.",
        "target",
    )


def read_arguments(optimizer_class: Any, section: Mapping[str, Any], own: Collection[str]) -> dict[str, Any]:
    """`section` with the optimizer's arguments checked. These are all the keys apart from its `own`."""
    _, *rest = inspect.signature(optimizer_class).parameters.values()
    named = {each.name: each for each in rest if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    section = with_keys(section, [*own, *named], others=any(each.kind is each.VAR_KEYWORD for each in rest))
    types = {key: _type_of(named[key]) for key in section if key in named and key not in own}
    arguments = TypeAdapter(TypedDict("Arguments", types)).validate_python(section)  # type: ignore[operator]
    if optimizer_class in _STOCK.values():  # Others may need real parameters, and check when they are built.
        _try_out(optimizer_class, arguments)
    # An argument that the optimizer does not name has no type to check.
    return {key: value if key in own else nothing(value) for key, value in section.items()} | arguments


def _type_of(parameter: inspect.Parameter) -> Any:
    """Optimizers check few types, so the word "no" would switch an option on. The default tells the type."""
    default, annotation = parameter.default, str(parameter.annotation)
    kind: Any = object
    if isinstance(default, bool) or (default is None and "bool" in annotation):
        kind = bool
    elif isinstance(default, int | float) or annotation in ("float", str(float)):
        kind = _Number
    elif isinstance(default, tuple) and all(isinstance(item, int | float | None) for item in default):
        items = tuple(Annotated[_Number | None, OPTIONAL] if item is None else _Number for item in default)
        kind = GenericAlias(tuple, items)
        return Annotated[kind, BeforeValidator(lambda value: _items(value, default))]
    is_optional = default is None or "None" in annotation or "Optional" in annotation
    return Annotated[kind | None, OPTIONAL] if is_optional and not isinstance(default, tuple) else kind


def _items(value: Any, default: tuple[Any, ...]) -> Any:
    items = value.strip("()[] ").split(",") if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or len(items) != len(default):
        raise ValueError(f"expected a list like {list(default)}")
    return items


def _try_out(optimizer_class: Any, arguments: Mapping[str, Any]) -> None:
    """Let the optimizer check its arguments on a small tensor, and name the one that it refuses."""

    def refusal(without: str | None) -> str | None:
        try:
            optimizer_class([torch.zeros(2, 2)], **{k: v for k, v in arguments.items() if k != without})
        except (TypeError, ValueError, RuntimeError) as error:
            return str(error)
        return None

    if message := refusal(None):
        culprit = next((key for key in arguments if refusal(key) != message), "target")
        raise KeyProblem(f"{optimizer_class.__name__} refuses this: {message:.200}", culprit)
