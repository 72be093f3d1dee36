"""What the planner of `"auto"` sees of the core: the sizes of units, and which of them stay gathered."""

from ..params.weights import Residency
from ..scheduler.runtime import Runtime
from ..scheduler.unit import Unit

__all__ = ["Runtime", "Unit"]


def in_full_precision(unit: Unit) -> bool:
    """Whether the code runs inside an `unsharded()` that covers this unit."""
    return unit.weights.residency is Residency.FULL_PRECISION


def gathered_bytes(unit: Unit) -> int:
    return sum(group.layout.unsharded_numel * group.format.compute_dtype.itemsize for group in unit.groups)


def trained_share(unit: Unit) -> float:
    """Of the unit's weights, the share that gets gradients."""
    sizes = [(param.shape.numel(), param.param.requires_grad) for param in unit.params]
    return sum(size for size, trains in sizes if trains) / max(1, sum(size for size, _ in sizes))
