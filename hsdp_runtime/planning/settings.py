"""One choice of mesh and options, in each form that `plan` needs: arguments, code and a configuration."""

from dataclasses import dataclass
from typing import Any

import torch
import yaml

from ..recompute import ActivationCheckpointConfig


@dataclass(frozen=True)
class Settings:
    """What makes a job fit. How much to recompute and to keep gathered is left to "auto"."""

    replicas: int
    shards: int
    level: int = 3
    shard_over_replicas: bool = False
    chunk_loss: bool = False
    swap_inputs: bool = False
    swap_optimizer: bool = False
    cpu_offload: bool = False
    #: What "auto" may fill.
    limit_mib: int = 0

    @property
    def mesh_shape(self) -> tuple[int, ...]:
        return (self.shards,) if self.replicas == 1 else (self.replicas, self.shards)

    def options(self) -> dict[str, Any]:
        """As `hsdp()` takes them, without those that keep their default."""
        return self._fixed_options() | {"activation_checkpoint": self._recompute("auto"), **self._spending()}

    def leanest_options(self) -> dict[str, Any]:
        """What "auto" comes to with no memory to spare."""
        return self._fixed_options() | {"activation_checkpoint": self._recompute("full")}

    def fastest_options(self) -> dict[str, Any]:
        """What "auto" comes to with no limit."""
        return self._fixed_options() | {"shard_level": min(self.level, 2)}

    def _fixed_options(self) -> dict[str, Any]:
        return {"param_dtype": torch.bfloat16, **self._switches()}

    def _switches(self) -> dict[str, Any]:
        names = ("shard_over_replicas", "chunk_loss", "cpu_offload")
        level = {} if self.level == 3 else {"shard_level": self.level}
        return level | {name: True for name in names if getattr(self, name)}

    def _spending(self) -> dict[str, str]:
        keeping = {"keep_gathered": "auto"} if self.level == 3 else {}
        return keeping | {"memory_limit": f"{self.limit_mib}MiB"}

    def _recompute(self, mode: Any) -> str | ActivationCheckpointConfig:
        return ActivationCheckpointConfig(mode, swap_inputs=True) if self.swap_inputs else mode

    def config(self) -> dict[str, Any]:
        """As `Config.from_dict` takes it."""
        plain = {"shard_level": self.level, "cpu_offload": self.cpu_offload}
        return {
            "hsdp": plain | self._switches() | self._spending(),
            "mixed_precision": {"enabled": True, "param_dtype": "bf16"},
            "activation_checkpoint": {"mode": "auto", "swap_inputs": self.swap_inputs},
            "optimizer": {"target": "AdamW", "swap": self.swap_optimizer},
        }

    def code(self) -> str:
        arguments = "".join(f"    {name}={_literal(value)},\n" for name, value in self.options().items())
        swap = ", swap=True" if self.swap_optimizer else ""
        return (
            f"{self._mesh_code()}\nmodel = hsdp(\n    model,\n    mesh,\n{arguments})\n"
            f"optimizer = build_optimizer(model, torch.optim.AdamW{swap})"
        )

    def as_yaml(self) -> str:
        return (
            "# These settings fit on this mesh. Pass it to config.shard(model, mesh), or under `hsdp run`\n"
            "# have the program make it.\n"
            f"#   {self._mesh_code()}\n{yaml.safe_dump(self.config(), sort_keys=False)}"
        )

    def _mesh_code(self) -> str:
        names = '("shard",)' if self.replicas == 1 else '("replicate", "shard")'
        return f"mesh = init_device_mesh(device_type, {self.mesh_shape}, mesh_dim_names={names})"

    def __str__(self) -> str:
        words = [
            f"level {value}" if name == "shard_level" else name for name, value in self._switches().items()
        ]
        words += ["swap_inputs"] * self.swap_inputs + ["optimizer swap"] * self.swap_optimizer
        return " ".join([str(self.mesh_shape), ", ".join(words)]).strip()


def _literal(value: object) -> str:
    if isinstance(value, ActivationCheckpointConfig):
        return f'ActivationCheckpointConfig("{value.mode}", swap_inputs=True)'
    return f'"{value}"' if isinstance(value, str) else str(value)
