"""What `build_optimizer` was asked for, and every call in which the stock optimizer may refuse its input."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..errors import HSDPError
from .elementwise import ELEMENTWISE
from .slot import Slot
from .swap_config import OptimizerSwapConfig, check_swap
from .whole import MATRIXWISE

Group = dict[str, Any]
Slots = dict[torch.Tensor, Slot]


def settings_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "params"}


@dataclass(frozen=True)
class Recipe:
    optimizer_class: type[Optimizer]
    options: Mapping[str, Any]
    fp32_main_params: bool
    swap: OptimizerSwapConfig

    @property
    def elementwise(self) -> bool:
        return self.optimizer_class in ELEMENTWISE

    @property
    def steps_on_dtensors(self) -> bool:
        return self.optimizer_class not in (*ELEMENTWISE, *MATRIXWISE)

    def build(self, groups: Sequence[Group]) -> tuple[Optimizer, Slots]:
        slots: Slots = {}
        translated = [self._translate(group, slots) for group in groups]
        if not slots:
            raise HSDPError("build_optimizer() got no parameters. Was the generator used up already?")
        with self._refusals("these arguments"):
            stock = self.optimizer_class(translated, **self.options)
        if any(group.get("differentiable") for group in stock.param_groups):
            raise HSDPError("build_optimizer() cannot differentiate through a step. Drop `differentiable`.")
        check_swap(self.swap, self.optimizer_class, stock.param_groups)
        return stock, slots

    def extend(self, stock: Optimizer, group: Group, slots: Slots) -> Slots:
        slots = dict(slots)
        translated = self._translate(group, slots)
        with self._refusals("this parameter group"):
            stock.add_param_group(translated)
        return slots

    def load(self, stock: Optimizer, state_dict: dict[str, Any]) -> None:
        try:
            with self._refusals("the saved state"):
                stock.load_state_dict(state_dict)
        except HSDPError:
            stock.state.clear()
            raise

    def slot(self, param: torch.Tensor, index: int) -> Slot:
        if not isinstance(param, torch.Tensor) or not param.is_leaf:
            what = (
                "a tensor that was computed from others" if torch.is_tensor(param) else type(param).__name__
            )
            raise HSDPError(f"An optimizer takes parameters, but number {index} is {what}.")
        slot = Slot(param, f"parameter {index}", self.elementwise, self.fp32_main_params)
        if slot.offloaded and self.steps_on_dtensors and not _communicates_on_host(param):
            raise HSDPError(
                f"{self.optimizer_class.__name__} steps on DTensors, but '{slot.name}' is offloaded and its "
                "process group cannot send host memory. Turn cpu_offload off, or add a CPU backend, as in "
                'init_process_group("cpu:gloo,npu:hccl").'
            )
        return slot

    def _translate(self, group: Group, slots: Slots) -> Group:
        """`group` with targets in place of its parameters, which are added to `slots`."""
        if not isinstance(group, dict) or "params" not in group:
            raise HSDPError(f"A parameter group must be a dict with the key 'params', not {group!r:.80}.")
        params = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
        if isinstance(params, set | frozenset):
            raise HSDPError("A set orders parameters differently on each rank. Pass a list.")
        targets: dict[torch.Tensor, Any] = {}
        for item in params:
            *name, param = item if isinstance(item, tuple) else (item,)
            slot = self.slot(param, len(slots)) if not _holds(slots, param) else slots[param]
            slots[param] = slot
            targets.setdefault(param, (*name, slot.target) if name else slot.target)
        return {**group, "params": list(targets.values())}

    @contextmanager
    def _refusals(self, what: str) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise HSDPError(f"{self.optimizer_class.__name__} refused {what}: {error}") from error


def _holds(slots: Slots, param: object) -> bool:
    return isinstance(param, torch.Tensor) and param in slots


def _communicates_on_host(param: Any) -> bool:
    assert isinstance(param, DTensor)
    return all("cpu:" in dist.get_backend_config(group) for group in param.device_mesh.get_all_groups())
