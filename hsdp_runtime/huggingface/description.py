"""What a checkpoint keeps of a Hugging Face model beside its weights, and the model that is built from it."""

import copy
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import nn

from ..errors import HSDPError
from ..provenance import is_or_was_trained
from ..requirements import require
from .adapters import base_of, exports_adapters, is_peft_model
from .models import is_diffusers_model, is_transformers_model
from .weight_files import finder

CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG = "config.json", "generation_config.json", "adapter_config.json"
#: PEFT's other starts read weights or a tokenizer. The adapters' values come from the checkpoint anyway.
_PLAIN_STARTS = {"init_lora_weights": True, "prompt_tuning_init": "RANDOM"}


class Description(TypedDict, total=False):
    """docs/contributing/checkpoint-format.md explains the fields."""

    library: str
    files: dict[str, str]
    model_class: str | None
    conversions: list[str]
    adapters: dict[str, str]
    active_adapters: list[str]
    is_wrapped: bool
    trained: list[str]
    #: In place of all other fields: what was raised while they were collected.
    error: str


def describe(model: Any) -> Description | None:
    """None for any other module. A config that its library cannot write must not keep a job from saving."""
    try:
        return _describe_base(base_of(model)) | _describe_adapters(model) or None
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def _describe_base(base: Any) -> Description:
    if is_diffusers_model(base):
        return {"library": "diffusers", "files": {CONFIG: base.to_json_string()}}
    if not is_transformers_model(base):
        return {}
    config = copy.deepcopy(base.config)
    config.architectures = [type(base).__name__]
    files = {CONFIG: config.to_json_string()}
    if base.can_generate() and base.generation_config is not None:
        settings = json.loads(base.generation_config.to_json_string())
        settings.pop("compile_config", None)
        files[GENERATION_CONFIG] = as_json(settings)
    own = (kind for kind in type(base).__mro__ if kind.__module__.startswith("transformers.models."))
    name = next((kind.__name__ for kind in own if not kind.__name__.endswith("PreTrainedModel")), None)
    described: Description = {"library": "transformers", "files": files, "model_class": name}
    if (rules := getattr(base, "_weight_conversions", None)) is not None:
        described["conversions"] = list(map(_name_of_rule, rules))
    return described


def _name_of_rule(rule: Any) -> str:
    return f"{getattr(rule, 'scope_prefix', None)} {rule.source_patterns} {rule.target_patterns}"


def _describe_adapters(model: Any) -> Description:
    if not exports_adapters(model):
        return {}
    active = model.active_adapters
    return {
        "adapters": {name: as_json(config.to_dict()) for name, config in model.peft_config.items()},
        "active_adapters": list(active() if callable(active) else active),
        "is_wrapped": is_peft_model(model),
        "trained": [name for name, param in model.named_parameters() if is_or_was_trained(param)],
    }


def as_json(settings: dict[str, Any]) -> str:
    """PEFT keeps names in sets, whose order differs between ranks."""
    return json.dumps(settings, indent=2, sort_keys=True, default=sorted) + "\n"


def read_description(source: str) -> Description:
    """From a config file, the folder that has it, or a model on the hub."""
    path, find = Path(source).expanduser(), finder(source)
    file = path if path.is_file() else find(ADAPTER_CONFIG) or find(CONFIG)
    if file is None:
        raise HSDPError(f"'{source}' has no {CONFIG} or {ADAPTER_CONFIG}. Name the file, or its folder.")
    settings = _read_json(file)
    if "peft_type" not in settings:
        files = {CONFIG: as_json(settings)}
        if "_class_name" in settings:
            return {"library": "diffusers", "files": files}
        if generation := find(GENERATION_CONFIG):
            files[GENERATION_CONFIG] = as_json(_read_json(generation))
        return {"library": "transformers", "files": files}
    base = find(CONFIG) or settings.get("base_model_name_or_path")
    if base is None or (base := finder(os.fspath(base))(CONFIG)) is None:
        raise HSDPError(f"The base model of '{file}' was not found. Put its {CONFIG} beside that file.")
    adapters = {"default": as_json(settings)}
    return read_description(str(base)) | {
        "adapters": adapters,
        "active_adapters": ["default"],
        "is_wrapped": True,
    }


def _read_json(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_bytes())
    except ValueError as error:
        raise HSDPError(f"'{file}' is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise HSDPError(f"'{file}' must hold a JSON object, not a {type(settings).__name__}.")
    return settings


def rebuilt(description: Description) -> Iterator[nn.Module]:
    """The models that the description may stand for, on the meta device, the likeliest first.

    Only classes of transformers itself are built, so neither a checkpoint nor a config can run code.
    """
    if description.get("library") != "transformers":
        return
    require("transformers")
    import transformers

    settings = json.loads(description["files"][CONFIG])
    names = [description["model_class"]] if "model_class" in description else _class_names(settings)
    for name in names:
        kind: Any = getattr(transformers, name or "", None)
        if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel):
            config = _config(kind.config_class, settings)  # type: ignore[attr-defined]
            with torch.device("meta"):
                model = kind(config)
            _adopt_conversions(model, description.get("conversions"))
            yield _with_adapters(model, description) if "adapters" in description else model


def _config(kind: Any, settings: dict[str, Any]) -> Any:
    # The kernels that the job used may not be installed here, and a config can name some on the hub.
    decoded = getattr(kind, "_decode_special_floats", copy.deepcopy)(settings)
    config = kind.from_dict(decoded)
    config._attn_implementation = config._experts_implementation = "eager"
    return config


def _class_names(settings: dict[str, Any]) -> list[str]:
    """A base model's config names its own head, which need not be the one that was trained."""
    from transformers.models.auto import modeling_auto

    tables = [table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES")]
    names = [
        *(settings.get("architectures") or ()),
        *(each.get(settings.get("model_type")) for each in tables),
    ]
    return list(dict.fromkeys(name for name in names if isinstance(name, str)))


def _adopt_conversions(model: Any, used: list[str] | None) -> None:
    """transformers saves under the names that it loaded from. Where those are unknown, it has a default."""
    if used is not None and not require("transformers").startswith("4."):
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = {_name_of_rule(rule): rule for rule in get_model_conversion_mapping(model)}
        if rules.keys() >= set(used):
            model._weight_conversions = [rules[name] for name in used]


def _with_adapters(model: Any, description: Description) -> nn.Module:
    require("peft")
    import peft

    for name, text in description["adapters"].items():
        settings = json.loads(text) | {"inference_mode": False}
        settings.pop("runtime_config", None)
        given = peft.PeftConfig.from_peft_type(**settings)
        config, kept = copy.deepcopy(given), [key for key in _PLAIN_STARTS if key in settings]
        vars(config).update({key: _PLAIN_STARTS[key] for key in kept})
        if is_peft_model(model):
            model.add_adapter(name, config)
        elif description["is_wrapped"]:
            model.name_or_path = given.base_model_name_or_path
            model = peft.get_peft_model(model, config, name)
        else:
            model.add_adapter(config, name)
        for key in settings.keys() & {
            *kept,
            "base_model_name_or_path",
            "modules_to_save",
        }:  # PEFT edits these
            setattr(model.peft_config[name], key, getattr(given, key))
    if not description["is_wrapped"]:  # a wrapped model saves all its adapters, and this one the active
        model.set_adapter(description["active_adapters"])
    return model.eval()
