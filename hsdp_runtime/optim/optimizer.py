"""The optimizer that users hold. It owns the groups and the state; a stock optimizer does the arithmetic."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from inspect import ismethod
from operator import is_
from typing import Any
from weakref import WeakSet

import torch
from torch.autograd.graph import increment_version
from torch.optim import Muon, Optimizer

from ..compat.optimizers import run_load_post_hooks, run_load_pre_hooks, step_without_hooks
from ..model import local_part, require_final_gradients, weights_changed
from ..model.moving import after_moves
from .elementwise import COUNTERS, swappable_keys
from .kernels import step_elementwise
from .loading import MAIN_KEY, check_kind, match_states
from .main_param import sync_main_grad
from .muon import MuonStep, can_have_owner
from .owners import compute_on_owners
from .param_entry import ParamEntry, State
from .partition import SwappedKeys
from .recipe import Recipe
from .spec import Group, OptimizerSpec, settings_of
from .swap import DeviceState, StateSwap
from .unsharded_step import step_unsharded


class ShardedOptimizer(Optimizer):
    """Wraps a stock optimizer, which updates local shards or fp32 copies in place of the parameters.

    `param_groups` and `state` refer to the model's parameters. Fused NPU kernels neither unscale gradients
    nor skip a step after an overflow, so this class never tells `GradScaler` that it does those itself.
    """

    def __init__(self, groups: Sequence[Group], spec: OptimizerSpec) -> None:
        self._spec = spec
        self._swap = StateSwap(spec.swap) if spec.swap.enabled else None
        self._stock, self._entries = spec.build(groups)
        super().__setstate__(
            {"defaults": self._stock.defaults, "state": defaultdict(dict), "param_groups": []}
        )
        self.register_state_dict_post_hook(_add_main_params)
        self._adopt_groups()
        _alive.add(self)

    @property
    def optimizer_class(self) -> type[Optimizer]:
        return self._spec.optimizer_class

    def add_param_group(self, param_group: Group) -> None:
        self._set_stock_groups(self._all_entries())
        self._entries |= self._spec.extend(self._stock, param_group, self._entries)
        self._adopt_groups()

    def _adopt_groups(self) -> None:
        """Take over the groups that the stock optimizer has just accepted, and any state it made for them."""
        by_target = {entry.target: entry for entry in self._entries.values()}
        for group in self._stock.param_groups[len(self.param_groups) :]:
            entries = [by_target[target] for target in group["params"]]
            self.param_groups.append({**group, "params": [entry.param for entry in entries]})
            for entry in entries:
                entry.attach()
            self._take_state(entries)

    def _all_entries(self) -> list[ParamEntry]:
        return [entry for group in self.param_groups for entry in self._entries_in(group)]

    def _entries_in(self, group: Group) -> list[ParamEntry]:
        return [self._entries.get(param) or self._new_entry(param) for param in group["params"]]

    def _new_entry(self, param: torch.Tensor) -> ParamEntry:
        """Make the entry for a parameter that the user put into `param_groups` directly."""
        entry = self._entries[param] = self._spec.entry(param, len(self._entries))
        entry.attach()
        return entry

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if self._spec.steps_on_dtensors:
            arguments = [self._reevaluating(closure)] if closure else []
            return self._with_all_params(step_without_hooks(self._stock))(*arguments, **options)
        loss = self._evaluate(closure) if closure else None
        entries = [entry for entry in self._all_entries() if entry.param.grad is not None]
        with torch.no_grad(), self._updating(entries):
            if self._swap:
                self._plan_swap(self._swap)
                # Ranks partition the state differently, but all must list it in the same order.
                for entry in entries:
                    self.state.setdefault(entry.param, {})
                self._swap.step(entries, self.state, self._update)
            elif self._spec.elementwise:
                self._update(entries, {})
            else:
                self._update_matrices()
        return loss

    def _update_matrices(self) -> None:
        owned = []
        for group in self.param_groups:
            for entry in self._entries_in(group):
                if entry.param.grad is None:
                    continue
                if self._spec.optimizer_class is Muon and can_have_owner(entry, group):
                    owned.append(MuonStep(entry, group, self.state[entry.param]))
                else:
                    with self._delegating([entry], {}):
                        step_unsharded(self._stock, entry)
        self._set_stock_groups(self._all_entries())  # they held the last whole weight
        compute_on_owners(owned)

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            loss = closure()
        require_final_gradients(self._entries, "optimizer.step()")
        return loss

    def _reevaluating(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Wrap `closure` for optimizers, such as LBFGS, that change the weights between its calls."""

        def reevaluate() -> Any:
            entries = self._all_entries()
            _update_weights(entries)
            weights_changed(self._entries)
            loss = self._evaluate(closure)
            _update_targets(entries)
            return loss

        return reevaluate

    def _with_all_params(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            entries = self._all_entries()
            with self._updating(entries), self._delegating(entries, {}):
                return method(*args, **kwargs)

        return call

    def _update(self, entries: Sequence[ParamEntry], device_state: DeviceState) -> None:
        if entries:
            with self._delegating(entries, device_state):
                step_elementwise(self._stock, {entry.target for entry in entries if entry.offloaded})

    @contextmanager
    def _updating(self, entries: Sequence[ParamEntry]) -> Iterator[None]:
        try:
            _update_targets(entries)
            try:
                yield
            finally:
                _update_weights(entries)
        finally:
            for entry in entries:
                entry.clear_target_grad()

    @contextmanager
    def _delegating(self, entries: Sequence[ParamEntry], device_state: DeviceState) -> Iterator[None]:
        """Give the stock optimizer the groups and state of `entries` only, and keep what it changes."""
        self._set_stock_groups(entries)
        given = [entry.inner_state(self.state.get(entry.param, {})) for entry in entries]
        if device_state:
            given = [{**state, **device_state[entry]} for entry, state in zip(entries, given, strict=True)]
        for entry, state in zip(entries, given, strict=True):
            if state:
                self._stock.state[entry.target] = state.copy()
        try:
            yield
        finally:
            self._take_settings()
            self._take_state(entries, given)

    def _set_stock_groups(self, entries: Sequence[ParamEntry]) -> None:
        targets = {id(entry.param): entry.target for entry in entries}
        self._stock.param_groups = [
            {**group, "params": [targets[key] for key in map(id, group["params"]) if key in targets]}
            for group in self.param_groups
        ]

    def _take_settings(self) -> None:
        for group, stock_group in zip(self.param_groups, self._stock.param_groups, strict=True):
            group.update(settings_of(stock_group))

    def _take_state(self, entries: Sequence[ParamEntry], given: Sequence[State] | None = None) -> None:
        """Move the stock optimizer's state into `self.state`.

        `given` is the state that it started from. Tensors that it updated in place are shared with
        `self.state` already, so only values that it added, replaced or removed need work.
        """
        for entry, before in zip(entries, given or [{}] * len(entries), strict=True):
            after = self._stock.state.pop(entry.target, {})
            if len(after) != len(before) or not all(map(is_, after.values(), before.values())):
                state = self.state[entry.param]
                for key, value in after.items():
                    if key not in before or before[key] is not value:
                        state[key] = entry.outer_value(key, value)
                for key in before.keys() - after.keys():
                    del state[key]
        # State that belongs to no parameter stays in the stock optimizer. It is listed here to be saved.
        self.state.update({key: value for key, value in self._stock.state.items() if isinstance(key, str)})

    def _swappable(self) -> SwappedKeys:
        return {
            entry: swappable_keys(self._spec.optimizer_class, group)
            for group in self.param_groups
            for entry in self._entries_in(group)
        }

    def _plan_swap(self, swap: StateSwap) -> None:
        swap.plan(self._swappable(), self.state)

    def swapped_state(self) -> dict[torch.Tensor, tuple[str, ...]]:
        """For each parameter, the keys of the state that the next step would keep on the host."""
        chosen = self._swap.choose(self._swappable(), self.state) if self._swap else {}
        return {entry.param: keys for entry, keys in chosen.items()}

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for param in self._entries:
            sync_main_grad(param)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes DTensors with the parameters' layouts or unsharded tensors, on the host or the device."""
        saved = run_load_pre_hooks(self, state_dict.copy() if isinstance(state_dict, dict) else state_dict)
        entries, elementwise = self._all_entries(), self._spec.elementwise
        states = match_states(saved, [self._entries_in(group) for group in self.param_groups], elementwise)
        check_kind(saved, self._spec.optimizer_class, self.param_groups)
        by_entry = {entry: states[index] for entry, index in zip(entries, _indices(saved), strict=True)}
        mains = {entry: state.pop(MAIN_KEY, None) for entry, state in by_entry.items()}
        # The stock optimizer would move every tensor to the device at once, so it gets only the counters.
        tensors = {entry: _pop_tensors(state) if elementwise else {} for entry, state in by_entry.items()}
        shared = {key: value for key, value in saved["state"].items() if key not in states}
        self._set_stock_groups(entries)
        states = {index: state for index, state in states.items() if state}
        self._spec.load(self._stock, {**saved, "state": shared | states})

        self.state.clear()
        self._take_settings()
        self._take_state(entries)
        for entry in entries:
            entry.load_main(local_part(mains[entry]))
            if tensors[entry]:
                self.state[entry.param].update(tensors[entry])
        if self._swap:
            self._plan_swap(self._swap)
        for entry in entries:
            for key, value in tensors[entry].items():
                if not (self._swap and self._swap.holds(entry, key)):
                    self.state[entry.param][key] = entry.copy_of_state(key, value)
        run_load_post_hooks(self)

    def __getattr__(self, name: str) -> Any:
        """Forward the stock optimizer's other members, such as a schedule-free one's `train()`."""
        if name.startswith("_") or not hasattr(self._stock, name):
            raise AttributeError(f"{type(self).__name__} has no attribute '{name}'")
        member = getattr(self._stock, name)
        return self._with_all_params(member) if ismethod(member) else member

    def __reduce__(self) -> Any:
        return type(self), (self.param_groups, Recipe(**vars(self._spec))), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"{super().__repr__()} around {self._spec.optimizer_class.__name__}"


_alive: WeakSet[ShardedOptimizer] = WeakSet()


def _follow_parameters() -> None:
    for optimizer in _alive:
        for entry in optimizer._entries.values():
            entry.follow()


after_moves.append(_follow_parameters)


@torch.no_grad()
def _update_targets(entries: Sequence[ParamEntry]) -> None:
    for entry in entries:
        entry.update_main()
        entry.set_target_grad()


@torch.no_grad()
def _update_weights(entries: Sequence[ParamEntry]) -> None:
    for entry in entries:
        entry.update_weights()
    # Writing a local tensor does not raise its DTensor's version counter, so raise it here.
    increment_version([entry.param for entry in entries if entry.param.grad is not None])


def _indices(state_dict: dict[str, Any]) -> list[Any]:
    return [index for group in state_dict["param_groups"] for index in group["params"]]


def _pop_tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    keys = [key for key, value in state.items() if isinstance(value, torch.Tensor) and key not in COUNTERS]
    return {key: state.pop(key) for key in keys}


@torch.no_grad()
def _add_main_params(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Add the main parameters to a `state_dict()`.

    They are not kept in `optimizer.state`, because torch's checkpointing expects that to be empty until the
    first step.
    """
    states = state_dict["state"]
    for index, entry in zip(_indices(state_dict), optimizer._all_entries(), strict=True):
        entry.update_main()
        if entry.main is not None:
            states[index] = {**states.get(index, {}), MAIN_KEY: entry.main}
