"""The options of activation checkpointing and their checks."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..errors import HSDPError
from ..sizes import parse_bytes
from .policy import OpPolicy, check_op_policy

Layers = str | int | Sequence[int | str] | Callable[[int, str, int], bool]

_MODES = ("off", "full", "selective", "auto")


@dataclass(frozen=True)
class ActivationCheckpointConfig:
    """How to trade activation memory for recomputation.

    Attributes:
        mode: "off", "full", "selective" or "auto".
        layers: "all", "sqrt", "attention", N for every Nth layer, a list of indices and name patterns,
            or a function of a layer's index, its name and the number of layers.
        op_policy: what a selective layer saves: a list of operators, or a function
            `(context, op, *args, **kwargs)` that returns a `CheckpointPolicy`.
        swap_inputs: keep the inputs of checkpointed layers in host memory.
        memory_budget: for "auto", the bytes that the layers may hold, or text such as "12GiB".
            Without it, `hsdp()` gives them what the device has to spare.
    """

    mode: str | None = "off"
    layers: Layers = "all"
    op_policy: OpPolicy | None = None
    swap_inputs: bool = False
    memory_budget: int | float | str | None = None

    def __post_init__(self) -> None:
        if self.mode is None:
            object.__setattr__(self, "mode", "off")
        if self.mode not in _MODES:
            raise HSDPError(f"The activation checkpoint mode must be one of {_MODES}, not {self.mode!r}.")
        if not isinstance(self.swap_inputs, bool):
            raise HSDPError(f"swap_inputs must be True or False, not {self.swap_inputs!r}.")
        _check_layers(self.layers)
        check_op_policy(self.op_policy)
        if self.mode == "full" and self.op_policy is not None:
            raise HSDPError('Mode "full" recomputes every operator. Use mode="selective" with op_policy.')
        if self.memory_budget is not None:
            parse_bytes(self.memory_budget, "memory_budget")
            if self.mode in ("full", "selective"):
                raise HSDPError(f'Mode "{self.mode}" keeps no budget. Use mode="auto" with memory_budget.')


ModeOrConfig = str | ActivationCheckpointConfig | None


def as_config(mode_or_config: ModeOrConfig) -> ActivationCheckpointConfig:
    if isinstance(mode_or_config, ActivationCheckpointConfig):
        return mode_or_config
    return ActivationCheckpointConfig(mode_or_config)


def _check_layers(layers: object) -> None:
    if isinstance(layers, str):
        valid = layers in ("all", "sqrt", "attention")
    elif isinstance(layers, Sequence):
        valid = len(layers) > 0 and all(type(item) in (int, str) for item in layers)
    else:
        valid = callable(layers) or (type(layers) is int and layers > 0)
    if not valid:
        raise HSDPError(
            'layers must be "all", "sqrt", "attention", a positive integer, a list of indices and name '
            f'patterns such as ["*.mlp"], or a function of index, name and count, not {reprlib.repr(layers)}.'
        )
