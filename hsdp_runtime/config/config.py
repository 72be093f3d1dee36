"""`Config`: the arguments of `hsdp()` and `build_optimizer()`, from a file or a dict."""

import os
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ..api import hsdp
from ..errors import HSDPError
from ..module import HSDPModule
from ..optim.build import build_optimizer
from .reader import read_yaml
from .sections import CheckpointSection, Document, OptimizerSection, PrecisionSection, ShardingSection
from .target import find_optimizer
from .values import KeyProblem, suggest


@dataclass(frozen=True)
class Config:
    """docs/configuration.md lists the keys. `Config()` has the defaults."""

    hsdp: ShardingSection = field(default_factory=ShardingSection)
    mixed_precision: PrecisionSection = field(default_factory=PrecisionSection)
    activation_checkpoint: CheckpointSection = field(default_factory=CheckpointSection)
    optimizer: OptimizerSection = field(default_factory=OptimizerSection)

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "Config":
        if not isinstance(path, str | os.PathLike):
            raise HSDPError(f"Config.from_yaml() takes the path of a file, not {type(path).__name__}.")
        try:
            return cls.from_dict(read_yaml(path))
        except HSDPError as error:
            lines = [f"{os.fspath(path)}: {line}" for line in str(error).splitlines()]
            raise HSDPError("\n".join(lines)) from None

    @classmethod
    def from_dict(cls, data: Mapping[str, Any] | None) -> "Config":
        try:
            return cls(**dict(Document.model_validate({} if data is None else data)))
        except ValidationError as error:
            raise HSDPError("\n".join(map(_explain, error.errors()[:10]))) from None

    def to_dict(self) -> dict[str, Any]:
        """Every key, in plain types that JSON and YAML can hold and `from_dict` reads back."""
        return {name: section.model_dump(mode="json") for name, section in vars(self).items()}

    def shard(self, model: nn.Module, mesh: DeviceMesh | None = None) -> HSDPModule:
        """`hsdp(model, mesh, ...)` with these options."""
        options, precision = dict(self.hsdp), self.mixed_precision
        if self.hsdp.units != "auto" and isinstance(model, nn.Module):
            options["units"] = _modules_named(model, self.hsdp.units)
        if precision.enabled:
            for name in ("param_dtype", "reduce_dtype"):
                dtype = getattr(precision, name)
                options[name] = dtype and getattr(torch, dtype)
            options["cast_inputs"] = precision.cast_inputs
        return hsdp(model, mesh, activation_checkpoint=self.activation_checkpoint.options(), **options)

    def build_optimizer(self, model_or_param_groups: nn.Module | Iterable[Any]) -> Optimizer:
        """`build_optimizer(model_or_param_groups, ...)` with these options. Call it after `shard`."""
        section = self.optimizer
        return build_optimizer(
            model_or_param_groups,
            find_optimizer(section.target)[1],
            fp32_main_params=section.fp32_main_params,
            swap=section.swap.options(),
            **section.arguments,
        )


def _explain(error: Any) -> str:
    cause = error.get("ctx", {}).get("error")
    path = [*error["loc"], *([cause.key] if isinstance(cause, KeyProblem) else [])]
    message = (
        str(cause) if cause else f"{error['msg'].removeprefix('Input ')}, not {reprlib.repr(error['input'])}."
    )
    if error["type"].startswith("bool_"):
        message = f"expected true or false, not {reprlib.repr(error['input'])}."
    return f"{'.'.join(map(str, path)) or 'top level'}: {message}"


def _modules_named(model: nn.Module, entries: Iterable[str]) -> list[nn.Module]:
    """By class name, or by a pattern whose `*` stands for part of one level of a module's name."""
    modules = dict(model.named_modules())
    chosen: dict[nn.Module, None] = {}
    for entry in entries:
        matches = [
            module
            for name, module in modules.items()
            if type(module).__name__ == entry
            or (fnmatchcase(name, entry) and name.count(".") == entry.count("."))
        ]
        if not matches:
            classes = dict.fromkeys(["auto", *(type(module).__name__ for module in modules.values())])
            raise HSDPError(
                f"hsdp.units: '{entry}' matches no module's class or name. {suggest(entry, classes)}"
            )
        chosen.update(dict.fromkeys(matches))
    return list(chosen)
