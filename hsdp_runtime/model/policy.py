"""Steering a unit between calls, and sharding in two stages: cut the parameters now, call `hsdp()` later."""

from collections.abc import Callable
from typing import Any

from torch import nn

from ..binding.calls import wrap_method, wrapper_of
from ..binding.convert import move_as_converted
from ..binding.weights import UnitBinding
from ..options import ShardLevel
from ..params.adopted import Cutting, cut, move_to_host

__all__ = ["Cutting", "UnitControl", "as_forward", "control_of", "cut", "move_as_converted", "move_to_host"]


class UnitControl:
    """All ranks must make the same calls."""

    def __init__(self, binding: UnitBinding) -> None:
        self._binding, self._scheduler = binding, binding.scheduler

    @property
    def reshards_after_forward(self) -> bool:
        return self._scheduler.unit.policy.reshards_after_forward

    def set_reshards_after_forward(self, flag: bool) -> None:
        unit = self._scheduler.unit
        unit.policy.is_kept_by_program = not flag
        self._scheduler.runtime.residency.set_kept(unit, not flag)

    def set_reshards_after_backward(self, flag: bool) -> None:
        self._scheduler.unit.policy.outlasts_backward = not flag

    def set_sums_whole(self, flag: bool) -> None:
        """Have gradients that need not be final added up unsharded, as they always are at level 1."""
        unit = self._scheduler.unit
        unit.policy.reduces_each_backward = not flag and unit.options.level != ShardLevel.SHARD_OPT

    def unshard(self) -> None:
        """Show the weights until the unit's next call, the end of a backward, or `hide()`."""
        self._scheduler.unshard(self._binding.show)

    def hide(self) -> None:
        self._scheduler.end_borrowing()

    def reshard(self) -> None:
        self._scheduler.reshard()

    # These act on the unit's whole model.

    def set_sync(self, flag: bool) -> None:
        self._scheduler.runtime.set_sync(flag)

    def finish_gradients(self) -> None:
        """Put what is pending into `.grad`, as a synchronising backward would have."""
        self._scheduler.runtime.catch_up()
        self._scheduler.runtime.backward.finish_pending()

    def discard_gradients(self) -> None:
        """Clean up after a pass that has failed, and drop what is pending."""
        runtime = self._scheduler.runtime
        runtime.catch_up()
        runtime.reducer.start_afresh()
        runtime.residency.reshard_idle()


def control_of(module: nn.Module) -> UnitControl | None:
    """That of the unit which `module` is or lies in. None if it has no sharded parameters."""
    wrapper = wrapper_of(module)
    return None if wrapper is None else UnitControl(wrapper.binding)


def as_forward(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, which takes its module first, with that module's unit gathered around it."""
    return wrap_method(method, "forward")
