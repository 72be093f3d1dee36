"""The sections of a configuration: their keys, types and defaults."""

import re
import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from operator import attrgetter
from typing import Annotated, Any, ClassVar

import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ..errors import HSDPError
from ..optim.elementwise import SWAPPABLE
from ..optim.swap_config import OptimizerSwapConfig, check_swap
from ..options import parse_shard_level
from ..recompute import ActivationCheckpointConfig
from ..recompute.policy import check_op_policy
from . import target as targets
from .reader import parse_scalar
from .values import Count, DType, KeyProblem, Real, folded, listed, nothing, one_of, with_known_keys


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    """Report a failed check of the library's own as a problem with `key`."""
    try:
        yield
    except HSDPError as error:
        raise KeyProblem(key, str(error)) from error


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")
    #: The key that a single value in place of the section stands for.
    shorthand: ClassVar[str | None] = None

    @model_validator(mode="before")
    @classmethod
    def _read(cls, data: Any) -> Any:
        if nothing(data) is None:
            data = {}
        elif cls.shorthand and isinstance(data, str | bool):
            data = {cls.shorthand: data}
        if not isinstance(data, Mapping):
            example = next(iter(cls.model_fields))
            raise ValueError(f"expected keys and values such as '{example}: ...', not {reprlib.repr(data)}.")
        return cls.understand(data)

    @classmethod
    def understand(cls, data: Mapping[Any, Any]) -> dict[str, Any]:
        return with_known_keys(data, cls.model_fields)


def _level(value: Any) -> int:
    try:
        return int(parse_shard_level(value))
    except HSDPError:
        return int(one_of("1", "2", "3", "level1", "level2", "level3")(value)[-1])


def _units(value: Any) -> Any:
    if isinstance(value, str):
        return "auto" if folded(value) == "auto" else (value,)
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) for item in value):
        raise ValueError(
            f"expected auto, or a list of class names and name patterns, not {reprlib.repr(value)}."
        )
    return tuple(value)


class ShardingSection(Section):
    shard_level: Annotated[int, BeforeValidator(_level)] = 3
    units: Annotated[str | tuple[str, ...], BeforeValidator(_units)] = "auto"
    comm_async: bool = True
    prefetch: Annotated[Count, Field(ge=0)] = 1
    grad_scale: Real = 1.0
    cpu_offload: bool = False


class PrecisionSection(Section):
    shorthand = "enabled"
    enabled: bool = False
    param_dtype: DType = "bfloat16"
    reduce_dtype: DType = None
    cast_inputs: bool = True

    @classmethod
    def understand(cls, data: Mapping[Any, Any]) -> dict[str, Any]:
        section = super().understand(data)
        if "enabled" not in section and section.keys() & {"param_dtype", "reduce_dtype"}:
            return {"enabled": True, "param_dtype": None, **section}  # just the dtypes that were named
        return section


def _mode(value: Any) -> str:
    modes = one_of("off", "full", "selective", "auto", false="off", no="off", none="off")
    return "off" if value is None else modes(value)


def _layers(value: Any) -> Any:
    if isinstance(value, str):
        value = parse_scalar(value)
    if isinstance(value, str):
        return one_of("all", "sqrt", "attention")(value)
    return tuple(value) if isinstance(value, list) else value


def _operator(name: str) -> Any:
    if re.fullmatch(r"([a-z]\w*\.){1,2}\w+", path := name.removeprefix("torch.ops.")):
        with suppress(AttributeError, RuntimeError, HSDPError):
            operator = attrgetter(path)(torch.ops)
            check_op_policy([operator])
            return operator
    raise KeyProblem("op_policy", f"there is no operator {reprlib.repr(name)}. Write names such as aten.mm.")


class CheckpointSection(Section):
    shorthand = "mode"
    mode: Annotated[str, BeforeValidator(_mode)] = "off"
    layers: Annotated[Any, BeforeValidator(_layers)] = "all"
    op_policy: Annotated[tuple[str, ...] | None, BeforeValidator(listed)] = None
    swap_inputs: bool = False
    memory_budget: Annotated[Any, BeforeValidator(nothing)] = None

    @model_validator(mode="after")
    def _check(self) -> "CheckpointSection":
        for key in ("layers", "memory_budget"):
            with _blaming(key):
                ActivationCheckpointConfig(**{key: getattr(self, key)})
        with _blaming("mode"):
            self.options()
        return self

    def options(self) -> ActivationCheckpointConfig:
        operators: Any = None if self.op_policy is None else [_operator(name) for name in self.op_policy]
        return ActivationCheckpointConfig(**dict(self, op_policy=operators))


StateKey = Annotated[str, BeforeValidator(one_of(*SWAPPABLE))]


class SwapSection(Section):
    shorthand = "enabled"
    enabled: bool = False
    swap_times: Annotated[Count, Field(ge=1)] = 16
    min_numel: Annotated[Count, Field(ge=0)] = 1024
    state_keys: Annotated[tuple[StateKey, ...] | None, BeforeValidator(listed)] = None
    packed_swap: Annotated[bool | None, BeforeValidator(nothing)] = None

    @classmethod
    def understand(cls, data: Mapping[Any, Any]) -> dict[str, Any]:
        return {"enabled": bool(data), **super().understand(data)}

    @model_validator(mode="after")
    def _check(self) -> "SwapSection":
        with _blaming("state_keys"):
            self.options()
        return self

    def options(self) -> OptimizerSwapConfig:
        return OptimizerSwapConfig(**dict(self))


class OptimizerSection(Section):
    """Its other keys are the arguments of `target`."""

    model_config = ConfigDict(frozen=True, extra="allow")
    shorthand = "target"
    target: str = "torch.optim.AdamW"
    fp32_main_params: bool = False
    swap: SwapSection = Field(default_factory=SwapSection)

    @classmethod
    def understand(cls, data: Mapping[Any, Any]) -> dict[str, Any]:
        own = with_known_keys(data, cls.model_fields, others=True)
        name, optimizer_class = targets.find_optimizer(own.get("target", cls.model_fields["target"].default))
        named, takes_others = targets.parameters_of(optimizer_class)
        section = with_known_keys(own, [*cls.model_fields, *named], takes_others)
        arguments = {key: value for key, value in section.items() if key not in cls.model_fields}
        return {**section, "target": name, **targets.read_arguments(optimizer_class, arguments)}

    @model_validator(mode="after")
    def _check(self) -> "OptimizerSection":
        optimizer_class = targets.find_optimizer(self.target)[1]
        if targets.is_stock(optimizer_class):  # others may need real parameters, and check when built
            targets.try_out(optimizer_class, self.arguments)
        with _blaming("swap.state_keys" if self.swap.state_keys else "swap"):
            check_swap(self.swap.options(), optimizer_class, [self.arguments])
        return self

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class Document(Section):
    hsdp: ShardingSection = Field(default_factory=ShardingSection)
    mixed_precision: PrecisionSection = Field(default_factory=PrecisionSection)
    activation_checkpoint: CheckpointSection = Field(default_factory=CheckpointSection)
    optimizer: OptimizerSection = Field(default_factory=OptimizerSection)
