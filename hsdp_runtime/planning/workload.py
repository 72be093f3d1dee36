"""The step that `plan` simulates: a language model of transformers, from its config.json alone."""

import copy
import inspect
import json
import re
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import HSDPError
from ..requirements import require
from .depth import Depths, find_depths, with_depth
from .limits import limited_building, limited_forward

_LARGEST_CONFIG_BYTES = 2**24
_MOST_PARAMETERS = 10**13
#: Some configs give a special token the number -1.
_TOKEN_KEYS = re.compile(r".*_(id|idx|index)")
#: These choose kernels, which transformers might download. The plan counts fused attention in any case.
_KERNEL_KEYS = re.compile(r"_?(attn|experts)_implementation\w*")
_DEFAULT_LENGTH = 4096


@dataclass(frozen=True)
class Workload:
    model_class: Any
    config: Any
    parameters: int
    seq_len: int
    batch: int
    micro_batches: int
    #: The rank of the adapters, if only those are trained.
    lora: int | None = None
    four_bit: bool = False
    #: None if no shallow copies can stand for the model.
    depths: Depths | None = None

    def with_depth(self, depth: int) -> "Workload":
        return replace(self, config=with_depth(self.config, depth), depths=None)

    def build(self) -> nn.Module:
        model = _build(self.model_class, self.config)
        if self.lora is None:
            return model
        import peft

        model = _in_four_bits(model.bfloat16()) if self.four_bit else model.bfloat16()
        adapters = peft.LoraConfig(r=self.lora, target_modules="all-linear")
        return peft.get_peft_model(model, adapters)

    def run(self, model: nn.Module) -> torch.Tensor:
        device = next(model.parameters()).device_mesh.device_type  # type: ignore[attr-defined]
        tokens = torch.ones(self.batch, self.seq_len, dtype=torch.int64, device=device)
        with limited_forward():
            return model(input_ids=tokens, labels=tokens).loss


def load_workload(
    name: str,
    seq_len: int | None,
    batch: int,
    micro_batches: int,
    lora: int | None = None,
    four_bit: bool = False,
) -> Workload:
    """`name` is a config.json, its folder, or a model on the Hugging Face Hub."""
    require("transformers")
    if lora:
        require("peft")
        import_module("peft")  # now, or what it makes on import would be on the simulated device
    if four_bit and not lora:
        raise HSDPError("--load-in-4bit freezes the weights, so it needs adapters to train. Add --lora RANK")
    if four_bit and not find_spec("bitsandbytes"):
        raise HSDPError("--load-in-4bit needs bitsandbytes. Run: pip install bitsandbytes")
    import transformers

    try:
        settings = _read(_find(name))
        kind = _model_type(transformers, settings)
        config_class = transformers.CONFIG_MAPPING[kind]
        with limited_building():
            config = config_class.from_dict(settings | {"model_type": kind})
        _refuse_negative_counts(config)
        model_class = _language_model(transformers, config)
        with torch.device("meta"), limited_building():
            model = _build(model_class, config)
        _require_layers(model)
        parameters = sum(param.numel() for param in model.parameters())
        if parameters > _MOST_PARAMETERS:
            raise HSDPError(
                f"this model has {parameters:.1e} parameters, and plan takes {_MOST_PARAMETERS:.0e}"
            )
    except Exception as error:  # transformers has no one type for a config that it cannot build
        cause = error if isinstance(error, HSDPError) else f"{type(error).__name__}: {error}"
        raise HSDPError(f"{name}: {cause}") from error
    positions = _learned_positions(model, config)
    if seq_len and positions and seq_len > positions:
        raise HSDPError(f"--seq-len is {seq_len}, but {name} has embeddings for only {positions} positions")
    seq_len = seq_len or min(positions or _DEFAULT_LENGTH, _DEFAULT_LENGTH)
    with torch.device("meta"):
        depths = find_depths(model, config, partial(_build, model_class))
    return Workload(model_class, config, parameters, seq_len, batch, micro_batches, lora, four_bit, depths)


def _find(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(name).expanduser()
    if path.is_dir():
        path /= "config.json"
        if not path.exists():
            raise HSDPError("this folder has no config.json")
    if path.exists():
        return path
    if path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise HSDPError("there is no such file or folder")
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        raise HSDPError(
            "there is no such file or folder, and the Hub gave no config.json for it. Check the name, and "
            f"log in if the model is gated. {type(error).__name__}: {error}"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_LARGEST_CONFIG_BYTES + 1)
    if len(data) > _LARGEST_CONFIG_BYTES:
        raise HSDPError(f"it is over {_LARGEST_CONFIG_BYTES >> 20} MiB, so it is no config.json")
    try:
        settings = json.loads(data, object_pairs_hook=_checked)
    except ValueError as error:
        raise HSDPError(f"its config is not valid JSON: {error}") from error
    if not isinstance(settings, dict):
        raise HSDPError(f"its config must be a JSON object, not a {type(settings).__name__}")
    return settings


def _checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in pairs:
        if key in settings and settings[key] != value:
            raise HSDPError(f"its config gives {key!r:.80} twice, with different values")
        if not _KERNEL_KEYS.fullmatch(key):
            settings[key] = value
    return settings


def _model_type(transformers: Any, settings: dict[str, Any]) -> str:
    """Some models have a type of their own, but name a class of transformers in `architectures`."""
    kind, names = settings.get("model_type"), settings.get("architectures")
    if isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        return kind
    for name in names if isinstance(names, list) else ():
        config_class = getattr(getattr(transformers, str(name), None), "config_class", None)
        if config_class and config_class.model_type in transformers.CONFIG_MAPPING:
            return config_class.model_type
    if not isinstance(kind, str):
        raise HSDPError('its config has no "model_type", so it is not that of a transformers model')
    raise HSDPError(
        f"transformers {transformers.__version__} has no model type {kind!r:.80} and none of its "
        '"architectures", and plan runs no remote code. Upgrade transformers, or use hsdp_runtime.estimate()'
    )


def _refuse_negative_counts(config: Any) -> None:
    """`range(-1)` is empty, so transformers would build a model without those layers and say nothing."""
    negative = {key: value for key, value in vars(config).items() if type(value) is int and value < 0}
    for key, value in negative.items():
        usual = getattr(inspect.signature(type(config)).parameters.get(key), "default", None)
        if type(usual) is int and usual > 0 and not _TOKEN_KEYS.fullmatch(key):
            raise HSDPError(f"its config has {key} = {value}, which must be positive, like {usual}")
    for part in vars(config).values():
        if hasattr(part, "model_type"):
            _refuse_negative_counts(part)


def _require_layers(model: nn.Module) -> None:
    for name, module in model.named_modules():
        lists = [each for each in module.children() if isinstance(each, nn.ModuleList)]
        if (
            lists and not any(lists) and not re.search(r"\.\d+(\.|$)", name)
        ):  # a layer may have optional parts
            raise HSDPError(f"its config leaves '{name}' without layers. Give it a positive number of them")


def _language_model(transformers: Any, config: Any) -> Any:
    """The class that the config names if that trains on tokens, or else such a class for its type."""
    kinds = ["SEQ_TO_SEQ_CAUSAL_LM"]
    if not getattr(config, "is_encoder_decoder", False):
        kinds += ["MASKED_LM", "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"]
    tables = (getattr(transformers, f"MODEL_FOR_{kind}_MAPPING") for kind in kinds)
    classes = [table[type(config)] for table in tables if type(config) in table]
    if not classes:
        raise HSDPError(
            f"plan takes language models, and '{config.model_type}' is none. Use hsdp_runtime.estimate()"
        )
    return next((each for each in classes if each.__name__ in (config.architectures or ())), classes[0])


def _build(model_class: Any, config: Any) -> nn.Module:
    """With fp32 weights, whatever the checkpoint has, and without the cache that only generation needs."""
    config = copy.deepcopy(config)
    config.get_text_config().use_cache = config.use_cache = False
    return model_class(config).float()


def _in_four_bits(model: Any) -> Any:
    """With the layers that `from_pretrained` would swap in."""
    from transformers import BitsAndBytesConfig
    from transformers.quantizers import AutoHfQuantizer

    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    AutoHfQuantizer.from_config(nf4).preprocess_model(model, device_map=None)
    model.is_loaded_in_4bit = True  # by which PEFT chooses its layers
    return model


def _learned_positions(model: Any, config: Any) -> int | None:
    """How many positions the model has a table for. Some tables have two more rows, for padding."""
    positions = getattr(config.get_text_config(), "max_position_embeddings", None)
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    tables = [each for each in tables if each.weight is not model.get_input_embeddings().weight]
    return (
        positions if positions and any(0 <= each.num_embeddings - positions <= 2 for each in tables) else None
    )
