"""Where a unit meets its modules: the attributes and parameter tables that show its weights.

Modules own their unit's binding, and it refers to them weakly. A module that keeps a tensor with history (an
auxiliary loss, say) would otherwise close a cycle through autograd, which the garbage collector cannot see.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from operator import is_
from typing import Any
from weakref import WeakKeyDictionary, getweakrefs, ref

import torch
from torch import nn

from ..comm.mesh import Topology
from ..compat.autograd import in_backward
from ..compat.interpreter import warmed
from ..compat.modules import (
    CALL,
    COMPILED_CALL,
    child_table,
    drop_cached_weights,
    parameter_table,
)
from ..errors import HSDPError
from ..params.param import Scheduler, ShardedParam
from ..params.spec import local_part
from ..params.uninitialised import lacks_values
from ..params.unsharded import UnshardedParameter
from ..scheduler.scheduler import HSDPScheduler
from .span import enter_span


class WeakModule(ref[nn.Module]):
    """A weak reference that a deep copy redirects to the module's copy."""

    __slots__ = ()

    def __new__(cls, module: nn.Module) -> "WeakModule":
        """A module has only one, as with plain weak references."""
        earlier = (each for each in getweakrefs(module) if isinstance(each, WeakModule))
        return next(earlier, None) or super().__new__(cls, module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WeakModule":
        module = self()
        return self if module is None else WeakModule(copy.deepcopy(module, memo))


class UnitBinding:
    """Unsharded weights shadow the shards in each module's `__dict__`; the parameter tables never change."""

    def __init__(self, scheduler: HSDPScheduler, topology: Topology) -> None:
        self.scheduler, self.topology = scheduler, topology
        _bindings[scheduler] = ref(self)
        #: A module, its name for a parameter, and that parameter's index in the unit.
        self.attributes: list[tuple[WeakModule, str, int]] = []
        #: Submodules whose calls are wrapped, except while the unit runs, when that would only cost time.
        self.submodules: list[WeakModule] = []
        self.recurrent: list[WeakModule] = []
        #: The buffers and ignored parameters from the meta device, until they are seen to have values.
        self.meta_tensors: list[tuple[WeakModule, str, str]] = []
        #: How many calls are computing with the weights.
        self.running = 0
        #: Some call has cast its inputs at the weights. A replay of any submodule may then have to as well.
        self.has_cast = False
        self._shown: list[list[torch.Tensor]] = []
        #: While weights are shown: the `__dict__` entries that hold them, and those that held wrappers.
        self._shadows: list[tuple[dict[str, Any], str, int]] = []
        self._unwrapped: list[tuple[dict[str, Any], str, Any]] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnitBinding":
        if self._shown:
            raise HSDPError(
                f"'{self.scheduler.name}' cannot be copied while it is gathered. Copy it between calls."
            )
        twin = memo[id(self)] = UnitBinding(*copy.deepcopy((self.scheduler, self.topology), memo))
        for name in ("attributes", "submodules", "recurrent", "meta_tensors"):
            setattr(twin, name, copy.deepcopy(getattr(self, name), memo))
        return twin

    def show(self, weights: list[torch.Tensor], runs: bool = True) -> Callable[[], None]:
        """Put the weights on the modules, and return what takes them off again."""
        if runs and self.meta_tensors:
            for _, name in self.uninitialised_tensors():
                raise HSDPError(
                    f"'{name}' was built on the meta device and has no values yet. "
                    "Call load_pretrained(), load() or init_weights() first, or assign it."
                )
            self.meta_tensors = []
        self._shown.append(weights)
        self._shadows = shadows = []
        for weak, name, index in warmed(self.attributes):
            if (module := weak()) is not None:
                attributes = module.__dict__
                attributes[name] = weights[index]
                shadows.append((attributes, name, index))
        self.running += runs
        if runs and self.running == 1 and (self.scheduler.runtime.stack or not self.has_cast):
            self._unwrap_submodules()
        return partial(self._hide, weights, runs)

    def _hide(self, weights: list[torch.Tensor], ran: bool) -> None:
        self._shown = [shown for shown in self._shown if shown is not weights]
        if self._shown:
            for attributes, name, index in self._shadows:
                attributes[name] = self._shown[-1][index]
        else:
            for attributes, name, _ in self._shadows:
                attributes.pop(name, None)
            self._shadows = []
        for weak in self.recurrent:
            if isinstance(module := weak(), nn.RNNBase):
                drop_cached_weights(module)
        self.running -= ran
        if not self.running:
            for attributes, name, wrapper in self._unwrapped:
                attributes[name] = wrapper
            self._unwrapped = []

    def _unwrap_submodules(self) -> None:
        for weak in warmed(self.submodules):
            if (module := weak()) is not None:
                attributes = module.__dict__
                if wrapper := attributes.pop(CALL, None):
                    self._unwrapped.append((attributes, CALL, wrapper))
                if COMPILED_CALL in attributes and hasattr(compiled := attributes[COMPILED_CALL], "wrapped"):
                    self._unwrapped.append((attributes, COMPILED_CALL, compiled))
                    attributes[COMPILED_CALL] = compiled.wrapped

    def current_value(self, index: int, shard: Any) -> Any:
        """What code that reads a parameter should get: the unsharded weight while the model computes."""
        scheduler = self.scheduler
        if scheduler.runtime.backward.has_borrowed and not in_backward():
            scheduler.runtime.backward.recover()
        if not (self._shown or enter_span(scheduler, self.show)):
            if not scheduler.is_computing():
                return shard
            scheduler.borrow(self.show)
        return self._shown[-1][index] if shard is scheduler.unit.shards[index] else shard

    def stored_value(self, index: int, value: Any) -> Any:
        """The reverse of `current_value`: the parameter if `value` is its unsharded weight, else `value`."""
        is_weight = any(weights[index] is value for weights in self._shown)
        return self.scheduler.unit.shards[index] if is_weight else value

    def uninitialised_tensors(self) -> list[tuple[torch.Tensor, str]]:
        found = (
            (getattr(module, name, None), full_name)
            for weak, name, full_name in self.meta_tensors
            if (module := weak()) is not None
        )
        return [(each, name) for each, name in found if each is not None and lacks_values(local_part(each))]


_bindings: WeakKeyDictionary[Scheduler, ref[UnitBinding]] = WeakKeyDictionary()


def binding_of(param: ShardedParam) -> UnitBinding:
    scheduler = param.scheduler()
    binding = scheduler and _bindings[scheduler]()
    assert isinstance(binding, UnitBinding)
    return binding


class ParameterTable(dict[str, Any]):
    """A module's parameters. Read while the model computes, they come unsharded, whichever unit owns them."""

    def __init__(self, module: WeakModule, *args: Any) -> None:
        super().__init__(*args)
        self._module = module
        self.owners: dict[str, tuple[UnitBinding, int]] = {}
        #: The names of the parameters in `ignored_params`.
        self.ignored: set[str] = set()

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterTable":
        twin = memo[id(self)] = ParameterTable(self._module)
        twin._module = copy.deepcopy(self._module, memo)
        twin.owners = copy.deepcopy(self.owners, memo)  # first, since the units make the parameters' copies
        twin.ignored = self.ignored.copy()
        dict.update(twin, {name: copy.deepcopy(value, memo) for name, value in super().items()})
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        for binding, _ in self.owners.values():
            return binding.scheduler.__reduce__()  # which explains why not
        return dict, (dict(self),)

    def __getitem__(self, name: str) -> Any:
        value = dict.__getitem__(self, name)
        if value is None or name not in self.owners:
            return value
        binding, index = self.owners[name]
        return binding.current_value(index, value)

    # A running module may take a weight out or swap it for another tensor, and then put it back. Temporary
    # parametrisations do, and so does transformers, to give kernels the local parts of DTensors.
    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        self._stop_shadowing(name)

    def __setitem__(self, name: str, value: Any) -> None:
        if isinstance(value, UnshardedParameter):
            value = value.sharded.param
        elif name in self.owners:
            binding, index = self.owners[name]
            value = binding.stored_value(index, value)
        super().__setitem__(name, value)
        self._stop_shadowing(name)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def _stop_shadowing(self, name: str) -> None:
        """Make reads of the module's attribute come to this table."""
        if (module := self._module()) is not None:
            vars(module).pop(name, None)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)


class StructureWatch:
    """Catches parameters added or replaced after `hsdp()`, which would train unsynchronised or not at all.

    It walks the model only when a quick comparison shows that something was assigned.
    """

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._seen: list[Any] | None = None
        self._frozen_strangers: list[nn.Parameter] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "StructureWatch":
        return StructureWatch()

    def check(self, model: nn.Module) -> None:
        current, seen = list(chain.from_iterable(self._tables)), self._seen
        unchanged = seen is not None and len(current) == len(seen) and all(map(is_, current, seen))
        if unchanged and not any(param.requires_grad for param in self._frozen_strangers):
            return
        tables, strangers = [], []
        for prefix, module in model.named_modules():
            table = parameter_table(module)
            tables += [dict.values(table), child_table(module).values()]
            owners, ignored = (table.owners, table.ignored) if isinstance(table, ParameterTable) else ({}, ())
            for name in dict.fromkeys([*table, *owners]):
                param = table.get(name)
                if name in ignored or (
                    name in owners and param is owners[name][0].scheduler.unit.shards[owners[name][1]]
                ):
                    continue
                if name in owners or (param is not None and param.requires_grad):
                    raise HSDPError(
                        f"Parameter '{prefix + '.' if prefix else ''}{name}' was added, replaced or removed "
                        "after hsdp(). Build the whole model first, and change values in place with copy_()."
                    )
                if param is not None:
                    strangers.append(param)
        self._tables, self._frozen_strangers = tables, strangers
        self._seen = list(chain.from_iterable(tables))
