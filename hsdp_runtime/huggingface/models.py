"""How a model of transformers or diffusers is initialised and saved."""

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from ..errors import HSDPError
from .overriding import overriding

_LARGEST_CONSTANT = 2**20  # elements
#: The libraries' other options choose the files' names, or a place for them, which an export does itself.
_SAVING_OPTIONS = (
    "max_shard_size",
    "path_initial_model_for_weight_conversion",
    "save_embedding_layers",
    "save_original_format",
    "selected_adapters",
)


def is_instance(module: nn.Module, library: str, class_name: str) -> bool:
    """`isinstance` without importing `library`. If that was never imported, it has no instances."""
    return library in sys.modules and isinstance(module, getattr(sys.modules[library], class_name))


def is_transformers_model(module: nn.Module) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def is_diffusers_model(module: nn.Module) -> bool:
    return is_instance(module, "diffusers.models.modeling_utils", "ModelMixin")


def initialise_module(module: nn.Module, ancestors: tuple[nn.Module, ...]) -> None:
    """Run `_init_weights` on `module`, from the nearest transformers model among it and its `ancestors`."""
    owner: Any = next(filter(is_transformers_model, (module, *reversed(ancestors))), None)
    if owner is not None:
        owner._init_weights(module)


def constructor_values(model: Any) -> dict[tuple[nn.Module, str], torch.Tensor]:
    """Values that only a constructor sets, such as CLIP's temperature or a table of positions.

    They are taken from a second instance of the model, which is built without memory for its weights.
    """
    if not (is_transformers_model(model) or is_diffusers_model(model)):
        return {key: value for child in model.children() for key, value in constructor_values(child).items()}
    try:
        with _EmptyOnMeta(), register_module_parameter_registration_hook(_drop_if_large):
            config = copy.deepcopy(model.config)
            instance = model.from_config(config) if is_diffusers_model(model) else type(model)(config)
    except Exception:
        # The constructor may need more than a config. The caller reports what stays uninitialised.
        return {}
    modules = dict(model.named_modules())
    return {
        (modules[path], name): value
        for path, module in instance.named_modules()
        for name, value in (
            *module.named_parameters(recurse=False),
            *module.named_buffers(recurse=False),
            *vars(module).items(),
        )
        if path in modules and isinstance(value, torch.Tensor) and not value.is_meta
    }


def fill_plain_attributes(model: nn.Module) -> None:
    """Compute the constants that a model keeps outside its buffers, such as Qwen-Image's rotary table."""
    places = [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if type(value) is torch.Tensor and value.is_meta
    ]
    with torch.random.fork_rng(devices=[]):
        constants = constructor_values(model) if places else {}
    for module, name in filter(constants.__contains__, places):
        vars(module)[name] = constants[module, name]


class _EmptyOnMeta(TorchFunctionMode):
    """Sends `torch.empty`, with which layers allocate their weights, to the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def _drop_if_large(module: nn.Module, name: str, param: nn.Parameter) -> Any:
    large = param.numel() > _LARGEST_CONSTANT and not param.is_meta
    return nn.Parameter(param.to("meta"), param.requires_grad) if large else None


def generation_config_in(model: Any, path: Path | None) -> Any:
    """The checkpoint's settings for `generate`, unless the user has already chosen others."""
    if path is None or not is_transformers_model(model) or not model.can_generate():
        return None
    kind = type(model.generation_config)
    if model.generation_config != kind.from_model_config(model.config):
        return None
    return kind.from_pretrained(path.parent, path.name)


def note_origin(model: Any, name: str, generation_config: Any) -> None:
    """Record the checkpoint's name as `from_pretrained` does. An adapter export names its base by it."""
    if is_transformers_model(model):
        model.name_or_path = model.config.name_or_path = name
        if generation_config is not None:
            model.generation_config = generation_config


def check_saving_options(model: nn.Module, options: Iterable[str]) -> None:
    method = getattr(type(model), "save_pretrained", None)
    known = [name for name in _SAVING_OPTIONS if method and name in inspect.signature(method).parameters]
    for name in (name for name in options if name not in known):
        raise HSDPError(
            f"It has no option {name!r} for a {type(model).__name__}. Leave that out. "
            f"It takes {', '.join(['group', *known])}."
        )


def write(model: Any, state: dict[str, Any], folder: Path, options: dict[str, Any]) -> None:
    """Have a model of transformers, diffusers or PEFT save `state`, from this process alone.

    `state` is no argument: diffusers takes none, and a quantiser or a conversion of adapters drops it.
    """
    own = model.state_dict
    known = set(own())

    def state_dict(*args: Any, **kwargs: Any) -> dict[str, Any]:
        """To convert an adapter, PEFT adds another for a while, and must find that too."""
        return state | {key: value for key, value in own().items() if key not in known}

    with (
        overriding(model, state_dict=state_dict),
        # transformers would write on the job's first rank only, which need not be in the mesh.
        overriding(model, should_save_on_this_rank=lambda is_main_process: is_main_process),
        _keeping_modes(model),
    ):
        if is_diffusers_model(model) and getattr(model, "_hf_peft_config_loaded", False):
            model.save_lora_adapter(str(folder), _only_adapter(model))
        else:
            model.save_pretrained(str(folder), **options)


@contextmanager
def _keeping_modes(model: nn.Module) -> Iterator[None]:
    """Converting an adapter sets the model up for inference, which would stop this rank from training."""
    modes = [(module, module.training) for module in model.modules()]
    trained = [(param, param.requires_grad) for param in model.parameters()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for param, flag in trained:
            if param.requires_grad != flag:
                param.requires_grad_(flag)


def _only_adapter(model: Any) -> str:
    name, *others = model.peft_config
    if others:
        raise HSDPError(
            f"diffusers' file holds one adapter, but this model has {list(model.peft_config)}. "
            "Take their weights from full_state_dict()."
        )
    return name
