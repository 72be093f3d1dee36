"""The options of optimizer state swap and their checks."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ..errors import HSDPError
from .elementwise import ELEMENTWISE, SWAPPABLE, swappable_keys


@dataclass(frozen=True)
class OptimizerSwapConfig:
    """How optimizer state is kept in host memory between steps.

    Attributes:
        enabled: whether to swap at all.
        swap_times: the number of partitions. At most two are on the device at a time.
        min_numel: tensors with fewer elements on this rank stay on the device.
        state_keys: the state to swap; `None` is all that the optimizer has and that can be swapped.
        packed_swap: move a partition at once through a staging buffer. `None` means `True`.
    """

    enabled: bool = False
    swap_times: int = 16
    min_numel: int = 1024
    state_keys: Collection[str] | None = None
    packed_swap: bool | None = None

    def __post_init__(self) -> None:
        self._require("enabled", isinstance(self.enabled, bool), "True or False")
        self._require("packed_swap", isinstance(self.packed_swap, bool | None), "True, False or None")
        for name, least in (("swap_times", 1), ("min_numel", 0)):
            value = getattr(self, name)
            self._require(name, type(value) is int and value >= least, f"an integer from {least} up")
        keys = self.state_keys
        if keys is not None:
            is_list = isinstance(keys, list | tuple | set | frozenset) and len(keys) > 0
            valid = is_list and all(key in SWAPPABLE for key in keys)
            self._require("state_keys", valid, f"None or a list of some of {', '.join(SWAPPABLE)}")
            object.__setattr__(self, "state_keys", tuple(key for key in SWAPPABLE if key in keys))

    def _require(self, name: str, valid: bool, expected: str) -> None:
        if not valid:
            raise HSDPError(f"{name} must be {expected}, not {getattr(self, name)!r}.")


def as_swap_config(swap: object) -> OptimizerSwapConfig:
    if isinstance(swap, OptimizerSwapConfig):
        return swap
    if swap is None or isinstance(swap, bool):
        return OptimizerSwapConfig(enabled=bool(swap))
    raise HSDPError(f"swap must be True, False, None or an OptimizerSwapConfig, not {swap!r}.")


def check_swap(
    config: OptimizerSwapConfig, optimizer_class: type[Optimizer], groups: Iterable[Mapping[str, Any]]
) -> None:
    """Raise unless this optimizer, with these settings, has the state that `config` asks to swap."""
    if not config.enabled:
        return
    name = optimizer_class.__name__
    if optimizer_class not in ELEMENTWISE:
        raise HSDPError(
            f"swap updates a few shards at a time, which is not known to be right for {name}. Turn it off, "
            f"or use one of torch.optim's {', '.join(each.__name__ for each in ELEMENTWISE)}."
        )
    present = dict.fromkeys(key for group in groups for key in swappable_keys(optimizer_class, group))
    if not present:
        raise HSDPError(
            f"With these settings {name} has none of the state that can be swapped "
            f"({', '.join(SWAPPABLE)}). Turn swap off."
        )
    for key in config.state_keys or ():
        if key not in present:
            raise HSDPError(
                f"state_keys names '{key}', which {name} lacks with these settings. "
                f"Choose from {', '.join(present)}."
            )
