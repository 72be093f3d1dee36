"""One choice of mesh and options, in each form that `plan` needs: arguments, code and a configuration."""

from dataclasses import dataclass
from typing import Any

import torch
import yaml

from ..recompute import ActivationCheckpointConfig

#: From the mode that holds most to the one that holds least.
RECOMPUTE = ("off", "selective", "full")


@dataclass(frozen=True)
class Settings:
    replicas: int
    shards: int
    level: int
    #: One of `RECOMPUTE`, or "auto" with a `budget_mib`.
    recompute: str
    offload: bool
    keep_mib: int = 0
    budget_mib: int = 0

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return (self.shards,) if self.replicas == 1 else (self.replicas, self.shards)

    def is_leaner_than(self, other: "Settings") -> bool:
        """Whether it saves memory in every way that `other` does."""
        return (
            self.shards >= other.shards
            and self.level >= other.level
            and RECOMPUTE.index(self.recompute) >= RECOMPUTE.index(other.recompute)
            and self.offload >= other.offload
        )

    def config(self) -> dict[str, Any]:
        """As `Config.from_dict` takes it."""
        budget = {"memory_budget": _size(self.budget_mib)} if self.budget_mib else {}
        return {
            "hsdp": {
                "shard_level": self.level,
                "cpu_offload": self.offload,
                "keep_gathered": _size(self.keep_mib),
            },
            "mixed_precision": {"enabled": True, "param_dtype": "bf16"},
            "activation_checkpoint": {"mode": self.recompute, **budget},
            "optimizer": {"target": "AdamW"},
        }

    def options(self) -> dict[str, Any]:
        """As `hsdp()` takes them, without those that keep their default."""
        options: dict[str, Any] = {"shard_level": self.level, "param_dtype": torch.bfloat16}
        if self.budget_mib:
            options["activation_checkpoint"] = ActivationCheckpointConfig(
                "auto", memory_budget=_size(self.budget_mib)
            )
        elif self.recompute != "off":
            options["activation_checkpoint"] = self.recompute
        others = {"cpu_offload": self.offload, "keep_gathered": _size(self.keep_mib)}
        return options | {name: value for name, value in others.items() if value}

    def code(self) -> str:
        arguments = ", ".join(f"{name}={_literal(value)}" for name, value in self.options().items())
        return (
            f"{self._mesh_code()}\nmodel = hsdp(model, mesh, {arguments})\n"
            "optimizer = build_optimizer(model, torch.optim.AdamW)"
        )

    def as_yaml(self) -> str:
        return (
            "# These settings fit on this mesh. Pass it to config.shard(model, mesh).\n"
            f"#   {self._mesh_code()}\n{yaml.safe_dump(self.config(), sort_keys=False)}"
        )

    def _mesh_code(self) -> str:
        names = '("shard",)' if self.replicas == 1 else '("replicate", "shard")'
        return f"mesh = init_device_mesh(device_type, {self.mesh_shape}, mesh_dim_names={names})"

    def cells(self) -> dict[str, str]:
        """For a table."""
        return {
            "mesh": str(self.mesh_shape),
            "level": str(self.level),
            "recompute": f"auto, {_size(self.budget_mib)}" if self.budget_mib else self.recompute,
            "offload": "yes" if self.offload else "no",
            "keep_gathered": str(_size(self.keep_mib)),
        }

    def __str__(self) -> str:
        return ", ".join(f"{name} {cell}" for name, cell in self.cells().items() if cell not in ("no", "0"))


def _size(mib: int) -> str | int:
    return mib and (f"{mib}MiB" if mib % 256 else f"{mib / 1024:.2f}".rstrip("0").rstrip(".") + "GiB")


def _literal(value: object) -> str:
    if isinstance(value, ActivationCheckpointConfig):
        return f'ActivationCheckpointConfig("auto", memory_budget="{value.memory_budget}")'
    return f'"{value}"' if isinstance(value, str) else str(value)
