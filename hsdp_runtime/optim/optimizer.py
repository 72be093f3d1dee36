"""The optimizer that users hold. It owns the groups and the state, and lends them to a stock optimizer."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from inspect import ismethod
from operator import is_
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.optim import Optimizer

from ..compat.optimizers import run_load_post_hooks, run_load_pre_hooks, step_without_hooks
from ..scheduler.optimizer_guard import require_final_gradients, weights_changed
from ..sharding.param import own_part
from .elementwise import COUNTERS, swappable_keys
from .loading import MAIN_KEY, check_kind, match_states
from .main_param import clear_mirror
from .recipe import Group, Recipe, settings_of
from .slot import Slot, State
from .swap import StandIns, StateSwap
from .whole import step_on_whole


class ShardedOptimizer(Optimizer):
    """`param_groups` and `state` speak of the model's parameters; the stock optimizer sees their targets.

    It never tells `GradScaler` that it can unscale and skip by itself: fused NPU kernels would do neither.
    """

    def __init__(self, groups: Sequence[Group], recipe: Recipe) -> None:
        self._recipe = recipe
        self._swap = StateSwap(recipe.swap) if recipe.swap.enabled else None
        self._stock, self._slots = recipe.build(groups)
        super().__setstate__(
            {"defaults": self._stock.defaults, "state": defaultdict(dict), "param_groups": []}
        )
        self.register_state_dict_post_hook(_add_main_params)
        self._adopt_groups()

    @property
    def optimizer_class(self) -> type[Optimizer]:
        return self._recipe.optimizer_class

    def add_param_group(self, param_group: Group) -> None:
        self._lend_groups(self._all_slots())
        self._slots |= self._recipe.extend(self._stock, param_group, self._slots)
        self._adopt_groups()

    def _adopt_groups(self) -> None:
        """Take over the groups that the stock optimizer has just accepted, and any state it made for them."""
        by_target = {slot.target: slot for slot in self._slots.values()}
        for group in self._stock.param_groups[len(self.param_groups) :]:
            slots = [by_target[target] for target in group["params"]]
            self.param_groups.append({**group, "params": [slot.param for slot in slots]})
            for slot in slots:
                slot.attach()
            self._take_state(slots)

    def _all_slots(self) -> list[Slot]:
        return [slot for group in self.param_groups for slot in self._slots_in(group)]

    def _slots_in(self, group: Group) -> list[Slot]:
        return [self._slots.get(param) or self._new_slot(param) for param in group["params"]]

    def _new_slot(self, param: torch.Tensor) -> Slot:
        """For a parameter that was put into `param_groups` directly."""
        slot = self._slots[param] = self._recipe.slot(param, len(self._slots))
        slot.attach()
        return slot

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:
        if self._recipe.steps_on_dtensors:
            arguments = [self._reevaluating(closure)] if closure else []
            return self._on_all(step_without_hooks(self._stock))(*arguments, **options)
        loss = self._evaluate(closure) if closure else None
        slots = [slot for slot in self._all_slots() if slot.param.grad is not None]
        with torch.no_grad(), self._updating(slots):
            if self._swap:
                self._plan_swap(self._swap)
                for slot in slots:  # ranks differ in their partitions, but must list the state in one order
                    self.state.setdefault(slot.param, {})
                self._swap.step(slots, self.state, self._update)
            elif self._recipe.elementwise:
                self._update(slots, {})
            else:
                for slot in slots:
                    with self._lending([slot], {}):
                        step_on_whole(self._stock, slot)
        return loss

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            loss = closure()
        require_final_gradients(self._slots, "optimizer.step()")
        return loss

    def _reevaluating(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """For optimizers that move the weights between evaluations."""

        def reevaluate() -> Any:
            slots = self._all_slots()
            _update_weights(slots)
            weights_changed(self._slots)
            loss = self._evaluate(closure)
            _update_targets(slots)
            return loss

        return reevaluate

    def _on_all(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            slots = self._all_slots()
            with self._updating(slots), self._lending(slots, {}):
                return method(*args, **kwargs)

        return call

    def _update(self, slots: Sequence[Slot], stand_ins: StandIns) -> None:
        if slots:
            with self._lending(slots, stand_ins):
                step_without_hooks(self._stock)()

    @contextmanager
    def _updating(self, slots: Sequence[Slot]) -> Iterator[None]:
        try:
            _update_targets(slots)
            try:
                yield
            finally:
                _update_weights(slots)
        finally:
            for slot in slots:
                slot.take_gradient_back()

    @contextmanager
    def _lending(self, slots: Sequence[Slot], stand_ins: StandIns) -> Iterator[None]:
        """Show the stock optimizer only `slots`, and keep what it changes."""
        self._lend_groups(slots)
        lent = [slot.inner_state(self.state.get(slot.param, {})) for slot in slots]
        if stand_ins:
            lent = [{**state, **stand_ins[slot]} for slot, state in zip(slots, lent, strict=True)]
        for slot, state in zip(slots, lent, strict=True):
            if state:
                self._stock.state[slot.target] = state.copy()
        try:
            yield
        finally:
            self._take_settings()
            self._take_state(slots, lent)

    def _lend_groups(self, slots: Sequence[Slot]) -> None:
        targets = {id(slot.param): slot.target for slot in slots}
        self._stock.param_groups = [
            {**group, "params": [targets[key] for key in map(id, group["params"]) if key in targets]}
            for group in self.param_groups
        ]

    def _take_settings(self) -> None:
        for group, lent in zip(self.param_groups, self._stock.param_groups, strict=True):
            group.update(settings_of(lent))

    def _take_state(self, slots: Sequence[Slot], lent: Sequence[State] | None = None) -> None:
        """Keep the entries that differ from those that were lent. What changed in place is ours already."""
        for slot, before in zip(slots, lent or [{}] * len(slots), strict=True):
            after = self._stock.state.pop(slot.target, {})
            if len(after) != len(before) or not all(map(is_, after.values(), before.values())):
                state = self.state[slot.param]
                for key, value in after.items():
                    if key not in before or before[key] is not value:
                        state[key] = slot.outer_value(key, value)
                for key in before.keys() - after.keys():
                    del state[key]
        # What belongs to no parameter stays with the stock optimizer, and is saved with the rest.
        self.state.update({key: value for key, value in self._stock.state.items() if isinstance(key, str)})

    def _plan_swap(self, swap: StateSwap) -> None:
        swappable = {}
        for group in self.param_groups:
            keys = swappable_keys(self._recipe.optimizer_class, group)
            swappable.update(dict.fromkeys(self._slots_in(group), keys))
        swap.plan(swappable, self.state)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for param in self._slots:
            clear_mirror(param)

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes DTensors with the parameters' layouts or whole tensors, on the host or the device."""
        saved = run_load_pre_hooks(self, state_dict.copy() if isinstance(state_dict, dict) else state_dict)
        slots, elementwise = self._all_slots(), self._recipe.elementwise
        states = match_states(saved, [self._slots_in(group) for group in self.param_groups], elementwise)
        check_kind(saved, self._recipe.optimizer_class, self.param_groups)
        by_slot = {slot: states[index] for slot, index in zip(slots, _indices(saved), strict=True)}
        mains = {slot: state.pop(MAIN_KEY, None) for slot, state in by_slot.items()}
        # The stock optimizer would move every tensor to the device at once, so it gets only the counters.
        tensors = {slot: _pop_tensors(state) if elementwise else {} for slot, state in by_slot.items()}
        shared = {key: value for key, value in saved["state"].items() if key not in states}
        self._lend_groups(slots)
        states = {index: state for index, state in states.items() if state}
        self._recipe.load(self._stock, {**saved, "state": shared | states})

        self.state.clear()
        self._take_settings()
        self._take_state(slots)
        for slot in slots:
            slot.load_main(own_part(mains[slot]))
            if tensors[slot]:
                self.state[slot.param].update(tensors[slot])
        if self._swap:
            self._plan_swap(self._swap)
        for slot in slots:
            for key, value in tensors[slot].items():
                if not (self._swap and self._swap.holds(slot, key)):
                    self.state[slot.param][key] = slot.own_copy(key, value)
        run_load_post_hooks(self)

    def __getattr__(self, name: str) -> Any:
        """What else the stock optimizer offers, such as `train()` and `eval()` of schedule-free ones."""
        if name.startswith("_") or not hasattr(self._stock, name):
            raise AttributeError(f"{type(self).__name__} has no attribute '{name}'")
        member = getattr(self._stock, name)
        return self._on_all(member) if ismethod(member) else member

    def __reduce__(self) -> Any:
        return type(self), (self.param_groups, self._recipe), self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def __repr__(self) -> str:
        return f"{super().__repr__()} around {self._recipe.optimizer_class.__name__}"


@torch.no_grad()
def _update_targets(slots: Sequence[Slot]) -> None:
    for slot in slots:
        slot.update_main()
        slot.lend_gradient()


@torch.no_grad()
def _update_weights(slots: Sequence[Slot]) -> None:
    for slot in slots:
        slot.update_weights()
    # A write to a local tensor does not count as one to its DTensor.
    increment_version([slot.param for slot in slots if slot.param.grad is not None])


def _indices(state_dict: dict[str, Any]) -> list[Any]:
    return [index for group in state_dict["param_groups"] for index in group["params"]]


def _pop_tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    keys = [key for key, value in state.items() if isinstance(value, torch.Tensor) and key not in COUNTERS]
    return {key: state.pop(key) for key in keys}


@torch.no_grad()
def _add_main_params(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """They stay out of `optimizer.state`, which torch's checkpointing expects to be empty until a step."""
    states = state_dict["state"]
    for index, slot in zip(_indices(state_dict), optimizer._all_slots(), strict=True):
        slot.update_main()
        if slot.main is not None:
            states[index] = {**states.get(index, {}), MAIN_KEY: slot.main}
