"""What the planner of `"auto"` sees of the core: the sizes of units, and which of them stay gathered."""

from collections.abc import Iterable

from ..params.weights import Residency
from ..scheduler.runtime import Runtime
from ..scheduler.unit import Unit

__all__ = ["Runtime", "Unit"]


def is_unsharded(unit: Unit) -> bool:
    """Whether the code runs inside `unsharded()`."""
    return unit.weights.residency is Residency.FULL_PRECISION


def count_writes(units: Iterable[Unit]) -> int:
    """A number that each optimizer step raises."""
    return sum(group.shard.epoch.value for unit in units for group in unit.groups)


def gathered_bytes(unit: Unit) -> int:
    return sum(group.layout.unsharded_numel * group.format.compute_dtype.itemsize for group in unit.groups)


def trained_share(unit: Unit) -> float:
    """Of the unit's weights, the share that gets gradients."""
    sizes = [(param.shape.numel(), param.param.requires_grad) for param in unit.params]
    return sum(size for size, trains in sizes if trains) / max(1, sum(size for size, _ in sizes))
