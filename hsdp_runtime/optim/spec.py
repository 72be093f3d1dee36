"""The arguments of `build_optimizer`, and the calls that pass them on to the stock optimizer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from ..errors import HSDPError
from .elementwise import ELEMENTWISE
from .param_entry import ParamEntry
from .swap_config import OptimizerSwapConfig, check_swap
from .unsharded_step import MATRIXWISE

Group = dict[str, Any]
Entries = dict[torch.Tensor, ParamEntry]


def settings_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key != "params"}


@dataclass(frozen=True)
class OptimizerSpec:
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

    def build(self, groups: Sequence[Group]) -> tuple[Optimizer, Entries]:
        entries: Entries = {}
        translated = [self._translate(group, entries) for group in groups]
        if not entries:
            raise HSDPError("build_optimizer() got no parameters. Was the generator used up already?")
        with self._explaining_errors("these arguments"):
            stock = self.optimizer_class(translated, **self.options)
        if any(group.get("differentiable") for group in stock.param_groups):
            raise HSDPError("build_optimizer() cannot differentiate through a step. Drop `differentiable`.")
        check_swap(self.swap, self.optimizer_class, stock.param_groups)
        return stock, entries

    def extend(self, stock: Optimizer, group: Group, entries: Entries) -> Entries:
        entries = dict(entries)
        translated = self._translate(group, entries)
        with self._explaining_errors("this parameter group"):
            stock.add_param_group(translated)
        return entries

    def load(self, stock: Optimizer, state_dict: dict[str, Any]) -> None:
        try:
            with self._explaining_errors("the saved state"):
                stock.load_state_dict(state_dict)
        except HSDPError:
            stock.state.clear()
            raise

    def entry(self, param: torch.Tensor, index: int) -> ParamEntry:
        if not isinstance(param, torch.Tensor) or not param.is_leaf:
            what = (
                "a tensor that was computed from others" if torch.is_tensor(param) else type(param).__name__
            )
            raise HSDPError(f"An optimizer takes parameters, but number {index} is {what}.")
        entry = ParamEntry(param, f"parameter {index}", self.elementwise, self.fp32_main_params)
        return entry

    def _translate(self, group: Group, entries: Entries) -> Group:
        """`group` with targets in place of its parameters, which are added to `entries`."""
        if not isinstance(group, dict) or "params" not in group:
            raise HSDPError(f"A parameter group must be a dict with the key 'params', not {group!r:.80}.")
        params = [group["params"]] if isinstance(group["params"], torch.Tensor) else group["params"]
        if isinstance(params, set | frozenset):
            raise HSDPError("A set orders parameters differently on each rank. Pass a list.")
        targets: dict[torch.Tensor, Any] = {}
        for item in params:
            *name, param = item if isinstance(item, tuple) else (item,)
            entry = self.entry(param, len(entries)) if not _holds(entries, param) else entries[param]
            entries[param] = entry
            targets.setdefault(param, (*name, entry.target) if name else entry.target)
        return {**group, "params": list(targets.values())}

    @contextmanager
    def _explaining_errors(self, what: str) -> Iterator[None]:
        """Turn the stock optimizer's complaints about its input into an `HSDPError`."""
        try:
            yield
        except (TypeError, ValueError, KeyError, IndexError, RuntimeError) as error:
            raise HSDPError(f"{self.optimizer_class.__name__} refused {what}: {error}") from error


def _holds(entries: Entries, param: object) -> bool:
    return isinstance(param, torch.Tensor) and param in entries
