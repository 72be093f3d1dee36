"""The sections of a configuration: their keys, types and defaults."""

import re
import reprlib
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from ..errors import HSDPError
from ..optim.elementwise import SWAPPABLE
from ..optim.swap_config import OptimizerSwapConfig, check_swap
from ..options import DTYPE_NAMES, parse_shard_level
from ..recompute import ActivationCheckpointConfig
from ..recompute.policy import check_op_policy
from ..sizes import parse_bytes, parse_limit
from .reader import parse_scalar
from .target import find_optimizer, read_arguments
from .values import LIST, NUMBER, OPTIONAL, KeyProblem, checked, checked_by, folded, one_of, with_keys

_dtype_name = one_of(*DTYPE_NAMES, *DTYPE_NAMES.values(), half="fp16", float="fp32", double="fp64")
_level_name = one_of("1", "2", "3", "level1", "level2", "level3")
_layers_name = one_of("all", "sqrt", "attention")
_mode = one_of("off", "full", "selective", "auto", false="off", no="off", none="off")
_BUDGET = checked_by(lambda size: ActivationCheckpointConfig(memory_budget=size))
_LIMIT = checked_by(lambda limit: limit is None or parse_limit(limit))


def _level(value: Any) -> int:
    with suppress(HSDPError):
        return int(parse_shard_level(value))
    return int(_level_name(value)[-1])


def _kept(value: Any) -> Any:
    if folded(value) == "auto":
        return "auto"
    return checked(value, lambda size: parse_bytes(size, "keep_gathered", allow_zero=True))


def _units(value: Any) -> Any:
    if isinstance(value, str):
        return "auto" if folded(value) == "auto" else (value,)
    if isinstance(value, list | tuple):
        groups = [entry if isinstance(entry, list | tuple) else [entry] for entry in value]
        if all(group and all(isinstance(name, str) for name in group) for group in groups):
            return value
    raise ValueError("expected auto, or a list of classes and name patterns such as [Block, [norm, head]]")


def _param_meshes(value: Any) -> Any:
    if isinstance(value := {} if value is None else value, Mapping):
        dims = {key: (names,) if isinstance(names, str) else names for key, names in value.items()}
        if all(
            isinstance(names, list | tuple)
            and 0 < len(names) < 3
            and all(type(each) is str for each in (key, *names))
            for key, names in dims.items()
        ):
            return dims
    raise ValueError(
        'expected patterns with one or two mesh dimensions each, such as {"layers.*.experts": efsdp}'
    )


def _dtype(value: Any) -> str:
    name = _dtype_name(folded(value).removeprefix("torch."))
    return DTYPE_NAMES.get(name, name)


def _layers(value: Any) -> Any:
    if isinstance(value, str) and isinstance(value := parse_scalar(value), str):
        return _layers_name(value)
    value = tuple(value) if isinstance(value, list) else value
    return checked(value, lambda layers: ActivationCheckpointConfig(layers=layers))


def _operator(name: str) -> Any:
    if re.fullmatch(r"([a-z]\w*\.){1,2}\w+", path := name.removeprefix("torch.ops.")):
        with suppress(AttributeError, RuntimeError, HSDPError):
            check_op_policy([operator := attrgetter(path)(torch.ops)])
            return operator
    raise KeyProblem(f"there is no operator {reprlib.repr(name)}. Write names such as aten.mm.", "op_policy")


class Section(BaseModel, frozen=True):
    #: The key that a single value in place of the section stands for.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if cls.shorthand and isinstance(data, str | bool) and folded(data) != "none":
            data = {cls.shorthand: data}
        return cls.complete(with_keys(data, cls.model_fields, cls.model_config.get("extra") == "allow"))

    @classmethod
    def complete(cls, section: dict[str, Any]) -> dict[str, Any]:
        """Add what follows from the keys that are given."""
        return section


class ShardingSection(Section, frozen=True):
    shard_level: Annotated[int, BeforeValidator(_level)] = 3
    units: Annotated[str | tuple[str | tuple[str, ...], ...], BeforeValidator(_units)] = "auto"
    ignored_params: Annotated[tuple[str, ...] | None, LIST] = ()
    param_meshes: Annotated[dict[str, tuple[str, ...]], BeforeValidator(_param_meshes)] = {}
    comm_async: bool = True
    prefetch: Annotated[int, Field(ge=0), NUMBER] = 1
    keep_gathered: Annotated[Any, BeforeValidator(_kept)] = 0
    memory_limit: Annotated[Any, OPTIONAL, _LIMIT] = None
    grad_scale: Annotated[float, NUMBER] = 1.0
    cpu_offload: bool = False
    shard_over_replicas: bool = False
    chunk_loss: bool = False

    def __hash__(self) -> int:
        return hash(tuple((dict(self) | {"param_meshes": frozenset(self.param_meshes.items())}).values()))


class PrecisionSection(Section, frozen=True):
    shorthand = "enabled"
    enabled: bool = False
    param_dtype: Annotated[Annotated[str, BeforeValidator(_dtype)] | None, OPTIONAL] = "bfloat16"
    reduce_dtype: Annotated[Annotated[str, BeforeValidator(_dtype)] | None, OPTIONAL] = None
    cast_inputs: bool | None = None
    uncast_inputs: Annotated[tuple[str, ...] | None, LIST] = ()

    @classmethod
    def complete(cls, section: dict[str, Any]) -> dict[str, Any]:
        if "enabled" not in section and section.keys() & {"param_dtype", "reduce_dtype"}:
            return {"enabled": True, "param_dtype": None, **section}  # Only the dtypes that are named change.
        return section


class CheckpointSection(Section, frozen=True):
    shorthand = "mode"
    mode: Annotated[str, BeforeValidator(_mode)] = "off"
    layers: Annotated[Any, BeforeValidator(_layers)] = "all"
    op_policy: Annotated[tuple[str, ...] | None, LIST] = None
    swap_inputs: bool = False
    memory_budget: Annotated[Any, OPTIONAL, _BUDGET] = None

    @model_validator(mode="after")
    def _check(self) -> Any:
        return checked(self, CheckpointSection.options, "mode")

    def options(self) -> ActivationCheckpointConfig:
        operators: Any = None if self.op_policy is None else [_operator(name) for name in self.op_policy]
        return ActivationCheckpointConfig(**dict(self, op_policy=operators))


class SwapSection(Section, frozen=True):
    shorthand = "enabled"
    enabled: bool = False
    swap_times: Annotated[int, Field(ge=1), NUMBER] = 16
    min_numel: Annotated[int, Field(ge=0), NUMBER] = 1024
    state_keys: Annotated[tuple[Annotated[str, BeforeValidator(one_of(*SWAPPABLE))], ...] | None, LIST] = None
    packed_swap: Annotated[bool | None, OPTIONAL] = None

    @classmethod
    def complete(cls, section: dict[str, Any]) -> dict[str, Any]:
        return {"enabled": bool(section), **section}

    def options(self) -> OptimizerSwapConfig:
        return OptimizerSwapConfig(**dict(self))


class OptimizerSection(Section, frozen=True, extra="allow"):
    """Its other keys are the arguments of `target`."""

    shorthand = "target"
    target: str = "torch.optim.AdamW"
    fp32_main_params: bool = False
    swap: SwapSection = SwapSection()

    @classmethod
    def complete(cls, section: dict[str, Any]) -> dict[str, Any]:
        name, optimizer_class = find_optimizer(section.get("target", cls.model_fields["target"].default))
        return read_arguments(optimizer_class, section, cls.model_fields) | {"target": name}

    @model_validator(mode="after")
    def _check(self) -> Any:
        target = find_optimizer(self.target)[1]
        key = "swap" if self.swap.state_keys is None else "swap.state_keys"
        return checked(self, lambda _: check_swap(self.swap.options(), target, [self.arguments]), key)

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Document(Section, frozen=True):
    hsdp: ShardingSection = Field(default_factory=ShardingSection)
    mixed_precision: PrecisionSection = Field(default_factory=PrecisionSection)
    activation_checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
