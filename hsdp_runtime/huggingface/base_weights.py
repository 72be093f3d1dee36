"""Which frozen weights another job gets again by loading the same base model."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ..compat.modules import child_table
from .adapters import added_modules, base_of, embeddings_of, exports_adapters
from .models import is_transformers_model

#: transformers 5 gives this attribute to the parameters that it has read from a checkpoint.
_LOADED = "_is_hf_initialized"
_DRAWN = "_hsdp_drawn"
#: LoRA's other starts, such as PiSSA and LoftQ, rewrite the base model's weights.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def note_drawn(params: Iterable[Tensor]) -> None:
    """The base model's checkpoint lacks these, so they were initialised at random."""
    for param in params:
        setattr(param, _DRAWN, True)


def not_from_files(model: nn.Module) -> set[int]:
    """The ids of the parameters that are known to be no part of a base model's checkpoint."""
    modules = added_modules(model)
    found = [param for param in model.parameters() if getattr(param, _DRAWN, False)]
    for owner in model.modules():
        if "modules_to_save" in child_table(owner):  # often a new head, beside the copy that is trained
            found += owner.parameters()
        if exports_adapters(owner) and _exports_embeddings(base_of(owner), modules):
            found += [param for each in embeddings_of(base_of(owner)) for param in each.parameters()]
        if is_transformers_model(owner) and any(hasattr(each, _LOADED) for each in owner.parameters()):
            found += [param for param in owner.parameters() if not hasattr(param, _LOADED)]
    found += [param for module in modules for param in module.parameters(recurse=False)]
    return set(map(id, found))


def _exports_embeddings(base: Any, added: set[nn.Module]) -> bool:
    """PEFT saves the embeddings with an adapter if they were adapted or resized."""
    if any(hasattr(each, "base_layer") for each in added.intersection(embeddings_of(base))):
        return True
    if not is_transformers_model(base) or not base.name_or_path:
        return False
    with suppress(AttributeError, OSError, ValueError):  # it has no vocabulary, or its files are gone
        original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
        return original.get_text_config().vocab_size != base.config.get_text_config().vocab_size
    return False


def trains_adapters_on_a_base(model: Any) -> bool:
    """Whether `model` has adapters, on frozen weights that PEFT has left as they were loaded."""
    configs = model.peft_config.values() if exports_adapters(model) else ()
    return bool(configs) and all(
        getattr(each, "init_lora_weights", True) in _HARMLESS_STARTS for each in configs
    )
