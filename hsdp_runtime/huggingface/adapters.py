"""PEFT: which tensors belong to the base model and which to adapters, and how adapters are initialised."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from ..compat.modules import child_table, parameter_table
from ..errors import HSDPError
from ..provenance import is_or_was_trained
from ..requirements import require
from .models import is_instance, is_transformers_model

# The children of PEFT's wrappers that lead to the wrapped module.
_TOWARDS_BASE = ("base_layer", "original_module")
_REMEDY = "Apply PEFT to a model that has its weights, and call hsdp() on the result."
_LOAD_WITH_PEFT = "Open it with PeftModel.from_pretrained(), and call hsdp() on the result."


def is_peft_model(model: nn.Module) -> bool:
    return is_instance(model, "peft.peft_model", "PeftModel")


def _is_tuner(module: nn.Module) -> bool:
    return is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")


def _is_wrapper(module: nn.Module) -> bool:
    return _is_tuner(module) or is_instance(module, "peft.utils.other", "AuxiliaryTrainingWrapper")


def base_of(model: Any) -> nn.Module:
    if not is_peft_model(model):
        return model
    require("peft")
    return model.get_base_model()


def base_layer_of(module: nn.Module) -> nn.Module:
    """The module that was in this place before PEFT."""
    return next(_base_modules(module), (module,))[0]


def _base_modules(module: nn.Module, path: str = "", plain: str = "") -> Iterator[tuple[nn.Module, str, str]]:
    """The base model's modules, each with its present name prefix and the one that it had before PEFT."""
    wraps = _is_wrapper(module)
    if not wraps:
        yield module, path, plain
    for name, child in child_table(module).items():
        if child is not None and (not wraps or name in _TOWARDS_BASE):
            yield from _base_modules(child, f"{path}{name}.", plain if wraps else f"{plain}{name}.")


def added_modules(model: nn.Module) -> set[nn.Module]:
    """PEFT's wrappers, and the adapters in them."""
    inside = {inner for module in model.modules() if _is_wrapper(module) for inner in module.modules()}
    return inside and inside.difference(module for module, _, _ in _base_modules(model))


def base_state(model: nn.Module) -> dict[str, Any]:
    """The `state_dict()` that the model had before PEFT, with the tensors themselves."""
    state = model.state_dict(keep_vars=True)
    if not added_modules(model):
        return state
    prefixes = {path: plain for _, path, plain in _base_modules(model)}
    parts = ((key, key[: key.rfind(".") + 1]) for key in state)
    return {prefixes[path] + key.removeprefix(path): state[key] for key, path in parts if path in prefixes}


def adapter_state(model: Any, saved: Iterable[str]) -> dict[str, Any]:
    """The active adapter's tensors, by their keys in its file, and any embeddings among the `saved` keys."""
    if not is_peft_model(model):
        raise HSDPError(
            "This checkpoint is a PEFT adapter. Apply get_peft_model() with the adapter's config before "
            f"hsdp(), and load the base model's weights first. Otherwise: {_LOAD_WITH_PEFT}"
        )
    if model.active_peft_config.is_prompt_learning:
        return _prompt_state(model, saved)
    from peft import get_peft_model_state_dict

    # PEFT would gather a DTensor, so it is shown meta tensors to choose from.
    state = model.state_dict(keep_vars=True)
    placeholders = {key: torch.empty(value.shape, device="meta") for key, value in state.items()}
    originals = {id(placeholders[key]): value for key, value in state.items()}
    chosen = get_peft_model_state_dict(model, placeholders, model.active_adapter, save_embedding_layers=False)
    adapter = {key: originals[id(value)] for key, value in chosen.items() if id(value) in originals}
    return adapter | {key: state[key] for key in saved if key in state}


def _prompt_state(model: Any, saved: Iterable[str]) -> dict[str, Any]:
    encoder = model.prompt_encoder[model.active_adapter]
    if computes_prompt(encoder):
        raise HSDPError(
            "The file holds the prompt that this model's encoder computed, and not the encoder's weights. To "
            f"go on training, use save() and load(). To use the prompt: {_LOAD_WITH_PEFT}"
        )
    own, state = dict(encoder.named_parameters()), model.state_dict(keep_vars=True)
    own["prompt_embeddings"] = own.pop("embedding.weight")
    # A head that is trained with the prompt is saved without the adapter's name.
    copy = f".modules_to_save.{model.active_adapter}."
    own |= {key.replace(copy, "."): value for key, value in state.items() if copy in key}
    return {key: state[key] for key in saved if key in state} | own


def computes_prompt(encoder: nn.Module) -> bool:
    """Whether it has layers beside its table, whose weights PEFT does not save."""
    return any(name != "embedding" for name, _ in encoder.named_children())


def exports_adapters(model: nn.Module) -> bool:
    """Whether the model's own way of saving leaves out the base model."""
    return is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)


def export_filter(model: Any) -> Callable[[torch.Tensor], bool]:
    """A test of whether an export may need a tensor. An adapter export needs no frozen matrix of a block."""
    base: Any = base_of(model)
    if not exports_adapters(model):
        return lambda tensor: True
    frozen = {
        id(param)
        for module, _, _ in _base_modules(base)
        for param in dict.values(parameter_table(module))
        if param is not None and param.dim() > 1 and not is_or_was_trained(param)
    }
    # PEFT saves an embedding too if it was adapted or resized.
    for embedding in embeddings_of(base):
        frozen -= {
            id(param) for module in embedding.modules() for param in dict.values(parameter_table(module))
        }
    return lambda tensor: id(tensor) not in frozen


def embeddings_of(model: Any) -> list[nn.Module]:
    try:
        found = (
            [model.get_input_embeddings(), model.get_output_embeddings()]
            if is_transformers_model(model)
            else []
        )
    except NotImplementedError:
        return []
    return [module for module in found if isinstance(module, nn.Module)]


def prompt_encoders(model: Any) -> list[nn.Module]:
    return list(getattr(model, "prompt_encoder", {}).values()) if is_peft_model(model) else []


def init_steps(model: Any, uninitialised: set[nn.Module]) -> list[Callable[[], None]]:
    """Steps that initialise the adapters among the `uninitialised` modules. Raises if PEFT cannot."""
    configs: dict[str, Any] = next(
        (vars(each)["peft_config"] for each in model.modules() if "peft_config" in vars(each)), {}
    )
    for name, encoder in (getattr(model, "prompt_encoder", {}) if is_peft_model(model) else {}).items():
        start = getattr(model.peft_config[name], "prompt_tuning_init", "RANDOM")
        if start != "RANDOM" and not uninitialised.isdisjoint(encoder.modules()):
            raise HSDPError(f"A prompt that starts from embeddings cannot be built on meta. {_REMEDY}")
    uninitialised = uninitialised & added_modules(model)
    steps: list[Callable[[], None]] = []
    for path, module in model.named_modules():
        if _is_tuner(module):
            for name, config in configs.items():
                if not uninitialised.isdisjoint(_adapter_modules(module, name)):
                    steps.append(_tuner_init_step(path, module, name, config))
        elif _is_wrapper(module) and "modules_to_save" in child_table(module):
            copies = [
                each
                for each in module.modules_to_save.values()
                if not uninitialised.isdisjoint(each.modules())
            ]
            steps += [partial(_copy, module.original_module, each) for each in copies]
    return steps


def _adapter_modules(layer: nn.Module, adapter: str) -> Iterator[nn.Module]:
    for table in layer.children():
        if isinstance(table, nn.ModuleDict) and adapter in table:
            yield from table[adapter].modules()
        elif isinstance(table, nn.ParameterDict) and adapter in table:
            yield table


def _tuner_init_step(path: str, layer: Any, adapter: str, config: Any) -> Callable[[], None]:
    starts = [value for key, value in vars(config).items() if re.fullmatch(r"init_\w*weights", key)]
    variant = type(getattr(layer, "lora_variant", {}).get(adapter)).__name__
    if config.peft_type == "LORA":
        if starts[0] in (True, False, "gaussian") and variant in ("NoneType", "DoraLinearVariant"):
            return partial(_init_lora, layer, adapter, starts[0])
    elif all(start is True for start in starts):
        resets = [
            getattr(layer, name) for name in dir(type(layer)) if re.fullmatch(r"reset_\w+_parameters", name)
        ]
        if len(resets) == 1 and len(inspect.signature(resets[0]).parameters) == 1:
            return partial(resets[0], adapter)
    raise HSDPError(
        f"The adapter '{adapter}' of '{path}' cannot be initialised after the meta device. {_REMEDY}"
    )


def _init_lora(layer: Any, adapter: str, start: bool | str) -> None:
    for module in _adapter_modules(layer, adapter):
        if isinstance(module, nn.ParameterDict):
            nn.init.normal_(module[adapter])
        elif callable(reset := getattr(module, "reset_parameters", None)):
            reset()
    layer.reset_lora_parameters(adapter, start)
    if adapter in layer.lora_magnitude_vector:  # DoRA starts from the length of each adapted row
        weight = layer.get_base_layer().weight + layer.get_delta_weight(adapter)
        layer.lora_magnitude_vector[adapter].weight.copy_(weight.norm(dim=0 if layer.fan_in_fan_out else 1))


def _copy(original: nn.Module, duplicate: nn.Module) -> None:
    values = dict(original.named_parameters()) | dict(original.named_buffers())
    for name, tensor in (*duplicate.named_parameters(), *duplicate.named_buffers()):
        tensor.copy_(values[name])


def note_base(model: nn.Module, name: str) -> None:
    """An adapter that was made on the meta device does not know the name of its base model yet."""
    for config in getattr(model, "peft_config", {}).values():
        config.base_model_name_or_path = config.base_model_name_or_path or name
