"""What checkpointing must know about Hugging Face models. Nothing here imports transformers."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .selection import ATTENTION, lineage

logger = logging.getLogger("hsdp_runtime")
_MLP_OR_NORM = re.compile(r"mlp|moe|experts|ffn|feed_?forward|norm|^ln_", re.IGNORECASE)
#: The attribute of a model that lists the configs whose cache was on.
_SWITCHED_OFF = "_hsdp_caches_switched_off"


def switch_cache_off(model: nn.Module) -> None:
    """Turn `use_cache` off, because a replay would add its keys and values to the cache a second time."""
    configs = [config for module in model.modules() for config in _configs(getattr(module, "config", None))]
    if any(map(_shares_keys, configs)):
        logger.warning(
            "%s shares keys and values between layers (num_kv_shared_layers), which a replay would disturb. "
            "Its cache stays on and its attention is not checkpointed; its MLPs and norms are.",
            type(model).__name__,
        )
        return
    for config in configs:
        if getattr(config, "use_cache", False):
            config.use_cache = False
            vars(model).setdefault(_SWITCHED_OFF, []).append(config)


@contextmanager
def cache_as_given(model: nn.Module) -> Iterator[None]:
    """Undo `switch_cache_off` for a while, for code that saves or compares the user's config."""
    configs = [config for module in model.modules() for config in vars(module).get(_SWITCHED_OFF, ())]
    configs = [config for config in configs if not config.use_cache]
    try:
        for config in configs:
            config.use_cache = True
        yield
    finally:
        for config in configs:
            config.use_cache = False


def exclude_shared_attention(model: nn.Module, chosen: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Where layers share keys and values, choose their MLPs and norms in place of the whole."""
    allowed = {}
    for name, module in chosen.items():
        configs = [owner.config for owner in lineage(model, name) if hasattr(owner, "config")]
        if not configs or not any(map(_shares_keys, _configs(configs[0]))):
            allowed[name] = module
        elif any(_is_attention(inner) for inner, _ in module.named_modules()):
            allowed.update(_mlps_and_norms(name, module))
        elif not _is_attention(name.rpartition(".")[2]):
            allowed[name] = module
    return allowed


def has_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


class GradientCheckpointingFlags:
    """The `gradient_checkpointing` flags in and around a layer. Users may set them at any time."""

    def __init__(self, model: nn.Module, name: str) -> None:
        layer, *ancestors = lineage(model, name)
        self.inner = [module for module in layer.modules() if hasattr(module, "gradient_checkpointing")]
        outer = [module for module in ancestors if hasattr(module, "gradient_checkpointing")]
        # A layer that has a flag of its own ignores the flag of its model.
        self.outer = [] if layer in self.inner else outer[:1]

    def is_on_inside(self) -> bool:
        return any(_is_on(module) for module in self.inner)

    def is_on_outside(self) -> bool:
        return any(_is_on(module) for module in self.outer)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        switched: list[Any] = [module for module in self.inner if _is_on(module)]
        try:
            for module in switched:
                module.gradient_checkpointing = False
            yield
        finally:
            for module in switched:
                module.gradient_checkpointing = True


def _is_on(module: nn.Module) -> bool:
    return module.gradient_checkpointing is True and module.training


def _configs(config: Any, depth: int = 4) -> Iterator[Any]:
    if depth and hasattr(config, "__dict__"):
        yield config
        for name, value in vars(config).items():
            if name.endswith("config") or name in getattr(config, "sub_configs", ()):
                yield from _configs(value, depth - 1)


def _shares_keys(config: Any) -> bool:
    return bool(getattr(config, "num_kv_shared_layers", 0))


def _is_attention(name: str) -> bool:
    return bool(ATTENTION.search(name)) and "norm" not in name.lower()


def _mlps_and_norms(prefix: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        path = f"{prefix}.{name}".lstrip(".")
        if _MLP_OR_NORM.search(name) and not isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield path, child
        elif not _is_attention(name):
            yield from _mlps_and_norms(path, child)
