"""Trained weights that belong to no adapter, such as a norm that the user has thawed. PEFT saves none."""

from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from ..errors import HSDPError
from ..provenance import is_or_was_trained
from .adapters import added_modules, exports_adapters, is_peft_model
from .models import is_diffusers_model
from .weight_files import ADAPTER

#: What PEFT puts before a model's own names.
_PEFT_PREFIX = "base_model.model."


def trained_beside_adapters(model: Any) -> list[list[str]]:
    """For each such tensor, its keys in `state_dict()`. Running statistics count as trained."""
    if not exports_adapters(model):
        return []
    added, trained = added_modules(model), set[int]()
    # diffusers' file has no place for them, and freezing one is how a user agrees to leave it out.
    counts = attrgetter("requires_grad") if is_diffusers_model(model) else is_or_was_trained
    for module in model.modules():
        if module not in added:
            trained.update(map(id, filter(counts, module.parameters(recurse=False))))
            if getattr(module, "track_running_stats", False):
                trained.update(map(id, module.buffers(recurse=False)))
    # Prompts, and what the layers of some adapters share, lie in tables under the adapter's name.
    for table in model.modules():
        if isinstance(table, nn.ModuleDict | nn.ParameterDict):
            for own in (table[name] for name in model.peft_config if name in table):
                trained.difference_update(map(id, own.parameters() if isinstance(own, nn.Module) else [own]))
    keys: dict[int, list[str]] = {}
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in trained:
            keys.setdefault(id(value), []).append(key)
    if keys and is_diffusers_model(model):
        raise HSDPError(
            f"'{next(iter(keys.values()))[0]}' is trained, but diffusers' file holds only the adapter. Take "
            "all weights from full_state_dict(), or freeze that tensor to export the adapter alone."
        )
    return list(keys.values())


def add_to_adapter_files(
    model: nn.Module, trained: list[list[str]], state: dict[str, torch.Tensor], folder: Path
) -> None:
    """PEFT loads any key of an adapter's file that the model has, so the `trained` tensors go in there."""
    prefix = "" if is_peft_model(model) else _PEFT_PREFIX
    for file in folder.rglob(ADAPTER) if trained else ():
        with safe_open(file, "pt") as opened:
            metadata, present = opened.metadata(), set(opened.keys())
        # transformers replaces tied weights one by one, so each name gets a copy.
        lacking = {
            prefix + key: state[key].clone(memory_format=torch.contiguous_format)
            for keys in trained
            if present.isdisjoint(prefix + key for key in keys)
            for key in keys
        }
        if lacking:
            # The tensors that are read stay mapped to the old file, so the new one takes another name first.
            save_file(load_file(file) | lacking, file.with_suffix(".tmp"), metadata)
            file.with_suffix(".tmp").replace(file)
