"""Turn the `layers` option into modules."""

import inspect
import math
import re
from collections.abc import Iterator

from torch import nn

from ..errors import HSDPError
from ..patterns import name_matches
from .config import Layers

ATTENTION = re.compile(r"attn|attention|mha", re.IGNORECASE)
Named = list[tuple[str, nn.Module]]


def select_layers(model: nn.Module, layers: Layers, found: Named) -> dict[str, nn.Module]:
    """The chosen modules by name, in module order and none inside another. `found` are the model's blocks."""
    if layers == "attention":
        picked = _attention(model, found)
    elif isinstance(layers, str | int) or callable(layers):
        picked = _by_rule(model, layers, found)
    else:
        picked = [module for item in layers for module in _by_item(model, item, found)]
    chosen = {module for container in picked for module in _callable_parts(container)}
    chosen -= {inner for module in chosen for inner in module.modules() if inner is not module}
    if not chosen:
        raise HSDPError(f"layers={layers!r} chooses nothing to checkpoint. {_describe(model, found)}")
    return {name: module for name, module in model.named_modules() if module in chosen}


def lineage(model: nn.Module, name: str) -> list[nn.Module]:
    """The named module, its parent, and so on up to `model`."""
    parts = name.split(".") if name else []
    return [model.get_submodule(".".join(parts[:length])) for length in range(len(parts), -1, -1)]


def _by_rule(model: nn.Module, rule: Layers, found: Named) -> list[nn.Module]:
    if not found:
        raise HSDPError(
            f"There are no layers to checkpoint. {_describe(model, found)} Name modules with "
            'layers=["pattern"], or call checkpoint_wrapper on them.'
        )
    if not callable(rule):
        step = rule if isinstance(rule, int) else math.ceil(math.sqrt(len(found))) if rule == "sqrt" else 1
        return [module for _, module in found[::step]]
    try:
        inspect.signature(rule).bind(0, "", 0)
    except (TypeError, ValueError) as error:
        raise HSDPError(
            f"A function given as layers must take index, name and count: {rule!r}: {error}."
        ) from None
    return [module for index, (name, module) in enumerate(found) if rule(index, name, len(found))]


def _by_item(model: nn.Module, item: int | str, found: Named) -> list[nn.Module]:
    if isinstance(item, int):
        matches = [found[item][1]] if -len(found) <= item < len(found) else []
    else:
        named = model.named_modules(remove_duplicate=False)
        matches = [module for name, module in named if name_matches(name, item)]
    if not matches:
        raise HSDPError(f"{item!r} in layers matches no module. {_describe(model, found)}")
    return matches


def _attention(model: nn.Module, found: Named) -> list[nn.Module]:
    towers = {owner for name, _ in found for owner in lineage(model, name)[1:]}
    return [
        module
        for name, module in model.named_modules()
        if ATTENTION.search(name.rpartition(".")[2]) and module not in towers
    ]


def _callable_parts(module: nn.Module) -> Iterator[nn.Module]:
    if has_forward(module):
        yield module
    else:
        for child in module.children():
            yield from _callable_parts(child)


def has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward


def _describe(model: nn.Module, found: Named) -> str:
    if not found:
        modules = _shortened([name for name, _ in model.named_modules() if name])
        return f"Found no repeated blocks in {type(model).__name__}, whose submodules are: {modules}."
    first, block = found[0]
    parts = _shortened([f"{first}.{name}" for name, _ in block.named_children()])
    return f"Found {len(found)} layers: {_shortened([name for name, _ in found])}. The first holds: {parts}."


def _shortened(names: list[str]) -> str:
    return ", ".join(names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]) or "none"
