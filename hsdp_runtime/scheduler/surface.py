"""Where a unit meets its modules: the attributes that show its weights, and the calls that need them.

Modules own their scheduler and it refers to them weakly. A module that keeps a tensor with history (an
auxiliary loss, say) would otherwise close a cycle through autograd, which the garbage collector cannot see.
"""

import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any
from weakref import ref

import torch
from torch import nn

from ..compat.modules import CALL, COMPILED_CALL, drop_cached_weights, parameter_table
from ..sharding.stand_in import GatheredWeight

if TYPE_CHECKING:
    from .scheduler import HSDPScheduler


class WeakModule(ref[nn.Module]):
    """A weak reference that a deep copy redirects to the module's copy."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeakModule":
        module = self()
        return self if module is None else WeakModule(copy.deepcopy(module, memo))


class Surface:
    """Gathered weights shadow the shards in each module's `__dict__`; the parameter tables never change."""

    def __init__(self) -> None:
        #: A module, its name for a parameter, and that parameter's index in the unit.
        self.slots: list[tuple[WeakModule, str, int]] = []
        #: Submodules whose calls are intercepted, except while the unit runs, when that would only cost time.
        self.inner: list[WeakModule] = []
        self.recurrent: list[WeakModule] = []
        self._shown: list[list[torch.Tensor]] = []
        self._running = 0
        self._lifted: list[tuple[dict[str, Any], str, Any]] = []

    @property
    def weights(self) -> list[torch.Tensor] | None:
        return self._shown[-1] if self._shown else None

    @property
    def is_running(self) -> bool:
        return self._running > 0

    def show(self, weights: list[torch.Tensor], running: bool) -> None:
        self._shown.append(weights)
        self._write(weights)
        if running:
            self._running += 1
            if self._running == 1:
                self._lift_interception()

    def hide(self, weights: list[torch.Tensor], running: bool) -> None:
        self._shown = [shown for shown in self._shown if shown is not weights]
        self._write(self.weights)
        for weak in self.recurrent:
            if isinstance(module := weak(), nn.RNNBase):
                drop_cached_weights(module)
        if running:
            self._running -= 1
            if not self._running:
                for attributes, name, entrance in self._lifted:
                    attributes[name] = entrance
                self._lifted = []

    def _write(self, weights: list[torch.Tensor] | None) -> None:
        for weak, name, index in self.slots:
            module = weak()
            if module is None:
                continue
            if weights is None:
                module.__dict__.pop(name, None)
            else:
                module.__dict__[name] = weights[index]

    def _lift_interception(self) -> None:
        for weak in self.inner:
            module = weak()
            if module is not None:
                attributes = module.__dict__
                if CALL in attributes:
                    self._lifted.append((attributes, CALL, attributes.pop(CALL)))
                compiled = attributes.get(COMPILED_CALL)
                if compiled is not None and hasattr(compiled, "intercepted"):
                    self._lifted.append((attributes, COMPILED_CALL, compiled))
                    attributes[COMPILED_CALL] = compiled.intercepted


class ParameterTable(dict[str, Any]):
    """A module's parameters. Read while the model computes, they come gathered, whichever unit owns them."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.owners: dict[str, tuple[HSDPScheduler, int]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterTable":
        twin = memo[id(self)] = ParameterTable()
        twin.owners = copy.deepcopy(self.owners, memo)  # first: the units make the parameters' copies
        twin.update((name, copy.deepcopy(value, memo)) for name, value in super().items())
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return next(iter(self.owners.values()))[0].__reduce__()  # which explains why not

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        if value is None or name not in self.owners:
            return value
        scheduler, index = self.owners[name]
        return scheduler.current_value(index, value)

    # A module may take a weight out while it runs and put it back, as a temporary parametrisation does.
    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        if name in self.owners:
            for weak, slot, _ in self.owners[name][0].surface.slots:
                if slot == name and (module := weak()) is not None and parameter_table(module) is self:
                    module.__dict__.pop(name, None)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value.sharded.param if isinstance(value, GatheredWeight) else value)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)
