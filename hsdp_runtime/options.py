"""The options of `hsdp()` and their checks."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from numbers import Real
from typing import Any

import torch

from .errors import HSDPError

#: The dtypes of weights: the short names that files and commands take too, and torch's own.
DTYPE_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
FLOATS: tuple[torch.dtype, ...] = tuple(getattr(torch, name) for name in DTYPE_NAMES.values())


class ShardLevel(IntEnum):
    """What stays sharded within a step: optimizer state, then gradients too, then parameters too."""

    SHARD_OPT = 1
    SHARD_OPT_GRAD = 2
    SHARD_OPT_GRAD_PARAM = 3


def parse_shard_level(value: Any) -> ShardLevel:
    for level in ShardLevel:
        spellings = (str(level.value), f"level{level.value}", level.name.lower())
        if isinstance(value, ShardLevel) and value is level:
            return level
        if type(value) in (int, str) and str(value).lower() in spellings:
            return level
    raise HSDPError(f'shard_level must be 1, 2, 3, "level1" to "level3" or a ShardLevel, not {value!r}.')


@dataclass
class Policy:
    """A unit's settings that may change between steps, on all ranks alike. `Options` gives the first ones."""

    reshards_after_forward: bool
    #: False at level 1, where the gradients inside `no_sync()` are added up unsharded.
    reduces_each_backward: bool
    prefetch: int
    grad_scale: float
    #: An FSDP2 program has asked to keep it gathered. As on FSDP2, it then also stays after a forward that
    #: has no backward, and a loss term on its parameters counts as one on the gathered weights.
    is_kept_by_program: bool = False
    #: If it is kept after forward, it also stays from one micro-batch to the next.
    outlasts_backward: bool = True


@dataclass(frozen=True)
class Options:
    level: ShardLevel
    param_dtype: torch.dtype | None
    reduce_dtype: torch.dtype | None
    #: True casts at a unit's edge, None where a weight is used, and False nowhere.
    cast_inputs: bool | None
    uncast_inputs: Collection[str]
    comm_async: bool
    prefetch: int
    grad_scale: float
    cpu_offload: bool
    #: In bytes.
    keep_gathered: int
    shard_over_replicas: bool
    chunk_loss: bool

    def __post_init__(self) -> None:
        for name in ("param_dtype", "reduce_dtype"):
            value = getattr(self, name)
            valid = value is None or (isinstance(value, torch.dtype) and value in FLOATS)
            self._require(name, valid, f"None or one of {', '.join(map(str, FLOATS))}")
        self._require("cast_inputs", isinstance(self.cast_inputs, bool | None), "None, True or False")
        for name in ("comm_async", "cpu_offload", "shard_over_replicas", "chunk_loss"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        names = [self.uncast_inputs] if isinstance(self.uncast_inputs, str) else self.uncast_inputs
        are_names = isinstance(names, Collection) and all(isinstance(name, str) for name in names)
        self._require("uncast_inputs", are_names, 'a list of argument names, such as ["timestep"]')
        object.__setattr__(self, "uncast_inputs", tuple(sorted(names)))
        self._require("prefetch", type(self.prefetch) is int and self.prefetch >= 0, "an integer from 0 up")
        scale: Any = self.grad_scale
        is_number = isinstance(scale, Real) and not isinstance(scale, bool)
        self._require("grad_scale", is_number and math.isfinite(scale), "a finite number")

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise HSDPError(f"{name} must be {expected}, not {getattr(self, name)!r}.")
