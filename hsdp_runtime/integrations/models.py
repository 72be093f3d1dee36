"""What a transformers model knows of itself: how it is initialised, and how it is written."""

import copy
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn


def is_instance(module: nn.Module, library: str, class_name: str) -> bool:
    """`isinstance` with no import: nothing can be an instance of a class that was never loaded."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], class_name))


def is_transformers_model(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def recipe_for(module: nn.Module, around: tuple[nn.Module, ...]) -> Callable[[], None] | None:
    """The initialisation that the nearest transformers model, in `around` or itself, has for `module`."""
    owner: Any = next(filter(is_transformers_model, (module, *reversed(around))), None)
    return None if owner is None else partial(owner._init_weights, module)


def generation_config_in(model: Any, path: Path | None) -> Any:
    """The checkpoint's settings for `generate`, unless the user has already chosen others."""
    if path is None or not is_transformers_model(model) or not model.can_generate():
        return None
    kind = type(model.generation_config)
    if model.generation_config != kind.from_model_config(model.config):
        return None
    return kind.from_dict(json.loads(path.read_text(encoding="utf-8")))


def note_origin(model: Any, name: str, generation_config: Any) -> None:
    """Leave on the model what `from_pretrained` does. An adapter's export names its base model by this."""
    if is_transformers_model(model):
        model.name_or_path = model.config.name_or_path = name
        if generation_config is not None:
            model.generation_config = generation_config


def write(model: Any, state: dict[str, Any], folder: Path) -> None:
    """Have a transformers or PEFT model save `state`, from this process alone."""
    if is_transformers_model(model):
        # It would otherwise write on the job's first rank only, which need not be in the mesh.
        vars(model)["should_save_on_this_rank"] = lambda is_main_process: is_main_process
    try:
        model.save_pretrained(str(folder), state_dict=copy.copy(state))
    finally:
        vars(model).pop("should_save_on_this_rank", None)
