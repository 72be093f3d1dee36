"""`Config`: the arguments of `hsdp()` and `build_optimizer()`, from a file or a dict."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from ..api import hsdp
from ..errors import HSDPError
from ..model import HSDPModule
from ..optim.build import build_optimizer
from ..patterns import name_matches
from .reader import read_yaml
from .sections import CheckpointSection, Document, OptimizerSection, PrecisionSection, ShardingSection
from .target import find_optimizer
from .values import explain, suggest


@dataclass(frozen=True)
class Config:
    """docs/reference.md lists the keys. `Config()` has the defaults."""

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
            return cls(**dict(Document.model_validate(data)))
        except ValidationError as error:
            raise HSDPError("\n".join(map(explain, error.errors()[:10]))) from None

    def to_dict(self) -> dict[str, Any]:
        """Every key, in plain types that JSON and YAML can hold and `from_dict` reads back."""
        return {name: section.model_dump(mode="json") for name, section in vars(self).items()}

    def shard(
        self, model: nn.Module, mesh: DeviceMesh | None = None, expert_mesh: DeviceMesh | None = None
    ) -> HSDPModule:
        """`hsdp(model, mesh, ...)` with these options. `param_meshes` names dimensions of `expert_mesh`."""
        options, precision = dict(self.hsdp), self.mixed_precision
        ignored, meshes = options.pop("ignored_params"), options.pop("param_meshes")
        if isinstance(model, nn.Module):  # hsdp() refuses anything else.
            if self.hsdp.units != "auto":
                options["units"] = _units_named(model, self.hsdp.units)
            if ignored:
                parameters = dict(model.named_parameters(remove_duplicate=False))
                options["ignored_params"] = _matching("ignored_params", ignored, parameters)
            if meshes:
                options["param_meshes"] = _meshes_named(model, meshes, expert_mesh or mesh)
        if precision.enabled:
            for name in ("param_dtype", "reduce_dtype"):
                dtype = getattr(precision, name)
                options[name] = dtype and getattr(torch, dtype)
            options["cast_inputs"] = precision.cast_inputs
            options["uncast_inputs"] = precision.uncast_inputs or ()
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


def _units_named(model: nn.Module, entries: Iterable[str | tuple[str, ...]]) -> list[Any]:
    """A name gives one unit for each module that it matches. An inner list gives one for all of them."""
    modules = dict(model.named_modules())
    units: list[Any] = []
    for entry in dict.fromkeys(entries):
        matches = _matching("units", [entry] if isinstance(entry, str) else entry, modules)
        units += matches if isinstance(entry, str) else [tuple(matches)]
    return list(dict.fromkeys(units))


def _meshes_named(
    model: nn.Module, entries: Mapping[str, tuple[str, ...]], source: Any
) -> dict[Any, DeviceMesh]:
    named = dict(model.named_modules()) | dict(model.named_parameters(remove_duplicate=False))
    known, meshes = getattr(source, "mesh_dim_names", None) or (), dict[Any, DeviceMesh]()
    for pattern, dims in entries.items():
        if dims != tuple(name for name in known if name in dims):
            raise HSDPError(
                f"hsdp.param_meshes: {list(dims)} must be among the mesh's dimensions {list(known)}, in "
                "their order. Pass the mesh that has them as config.shard(model, mesh, expert_mesh)."
            )
        for match in _matching("param_meshes", [pattern], named):
            if meshes.setdefault(match, source[dims]) != source[dims]:
                raise HSDPError(f"hsdp.param_meshes: '{pattern}' matches what has another mesh already.")
    return meshes


def _matching(key: str, patterns: Iterable[str], named: Mapping[str, Any]) -> list[Any]:
    """A module also matches by its class. What lies inside a match of a pattern is no further match."""
    classes = {name: type(each).__name__ for name, each in named.items() if isinstance(each, nn.Module)}
    chosen = []
    for pattern in patterns:
        found = {name for name in named if name_matches(name, pattern)}
        # Stored files keep their meaning: those of the first releases had a `*` that stopped at a dot.
        found = {name for name in found if name.count(".") == pattern.count(".")} or found
        matches = [
            each
            for name, each in named.items()
            if classes.get(name) == pattern or (name in found and found.isdisjoint(_parents(name)))
        ]
        if not matches:
            hint = suggest(pattern, dict.fromkeys(["auto", *classes.values()] if classes else named))
            raise HSDPError(f"hsdp.{key}: '{pattern:.200}' matches nothing. {shorten(hint, 500)}")
        chosen += matches
    return list(dict.fromkeys(chosen))


def _parents(name: str) -> list[str]:
    return [name[:index] for index, letter in enumerate(name) if letter == "."]
