"""The weights that a model asks to keep in fp32, by the lists that transformers and diffusers read."""

import re

import torch
from torch import nn

_ALWAYS, _FOR_FP16 = "_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"


def kept_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> set[int]:
    """The ids of the parameters that `from_pretrained(dtype=dtype)` would leave in fp32."""
    kept: set[int] = set()
    for module in model.modules() if dtype in (torch.float16, torch.bfloat16) else ():
        patterns, parts = _listed(module, _ALWAYS), _listed(module, _FOR_FP16)
        # transformers has both lists, and searches a name for each entry. diffusers compares its parts.
        if hasattr(type(module), _ALWAYS):
            patterns, parts = patterns + parts * (dtype is torch.float16), []
        search = re.compile("|".join(each.replace("*", ".*") for each in patterns)).search
        for name, param in module.named_parameters() if patterns or parts else ():
            if (patterns and search(name)) or not set(parts).isdisjoint(name.split(".")):
                kept.add(id(param))
    return kept


def _listed(module: nn.Module, attribute: str) -> list[str]:
    names = getattr(module, attribute, None) or []
    return [names] if isinstance(names, str) else list(names)
