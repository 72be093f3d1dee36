"""The Python state that a layer can reach, as one call found it.

Lists, tuples, sets and dictionaries are rebuilt for each replay. Modules and other objects keep their
identity: their attributes are set back for the replay, and forward again after it.

Nothing here may keep an activation's history alive. A layer often stores an auxiliary loss on itself, whose
graph holds that call's state. If that state held the loss of the step before, no step would ever be freed.
"""

import argparse
import ast
import copy
import dataclasses
import enum
import io
import itertools
import queue
import sys
import threading
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from types import BuiltinMethodType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ..compat.checkpointing import structure_tables
from ..compat.modules import buffer_table
from .namespaces import (
    Attributes,
    ClassVariables,
    Contents,
    Elements,
    Items,
    ModuleAttributes,
    Namespace,
    Slots,
    Tables,
    Variable,
    outer_variables,
    package_of,
    slots_of,
)
from .randomness import GENERATORS, RandomStates

# A module may refer to a trainer, and that to a data set. These bound the search: how many containers and
# objects deep it goes, the longest container that it looks into, and the longest nested one that it copies.
_DEPTH, _SEARCHED_LENGTH, _COPIED_LENGTH = 5, 256, 65536
_CONSTANTS = frozenset({int, float, bool, str, bytes, type(None), torch.Size, torch.dtype, torch.device})
_MAPPINGS, _SEQUENCES = (dict, OrderedDict, defaultdict, Counter), (list, tuple, set, deque)
_ITERATORS: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_LIBRARIES = sys.stdlib_module_names | {"hsdp_runtime", "numpy", "torch", "torch_npu", "triton"}
# An object with one of these serves other threads or files, so it must not be set back.
_SHARED = (type(threading.Lock()), type(threading.RLock()), threading.Thread, queue.Queue, io.IOBase)


class Recipe:
    """Stands for a value that each replay makes anew, with `make(*parts)`."""

    __slots__ = ("make", "parts")

    def __init__(self, make: Callable[..., Any], *parts: Any) -> None:
        self.make, self.parts = make, parts


class PythonState:
    """`hold(tensor, is_buffer)` is given each tensor that is found, and returns what stands for it."""

    def __init__(self, randomness: RandomStates) -> None:
        self._randomness = randomness
        self._records: list[tuple[Callable[[Any], Namespace], Any, Contents]] = []
        self._tables = Tables([])

    def record(
        self,
        modules: Iterable[nn.Module],
        values: Iterable[Any],
        variables: ClassVariables,
        hold: Callable[[torch.Tensor, bool], Any],
    ) -> list[Any]:
        """Note the state of `modules` and `values`, and return what stands for the values."""
        search = _Search(self._records.append, self._randomness, variables, hold)
        values = list(values)
        given = [inner for value in values if isinstance(value, nn.Module) for inner in value.modules()]
        search.add_modules([*modules, *given])
        values = [search.freeze(value, 0) for value in values]
        self._tables = Tables(search.tables)
        return values

    @contextmanager
    def restored(self, values: list[Any], made: dict[int, Any]) -> Iterator[list[Any]]:
        """Set the state back, and yield the `values` that `record` returned. `made` has the tensors by id."""
        thaw = partial(_thaw, made)
        spaces = [kind(thaw(owner)) for kind, owner, _ in self._records]
        then = [
            {name: value if type(value) in _CONSTANTS else thaw(value) for name, value in contents.items()}
            for _, _, contents in self._records
        ]
        values = [*map(thaw, values)]
        now, tables_now = [space.read() for space in spaces], Tables(self._tables.tables)
        try:
            self._tables.set_back()
            for space, wanted, current in zip(spaces, then, now, strict=True):
                if wanted or current:
                    space.write(wanted, current)
            yield values
        finally:
            tables_now.set_back()
            for space, wanted in zip(spaces, now, strict=True):
                if (current := space.read()) or wanted:
                    space.write(wanted, current)


class _Search:
    """One walk over the state."""

    def __init__(
        self,
        record: Callable[[tuple[Callable[[Any], Namespace], Any, Contents]], None],
        randomness: RandomStates,
        variables: ClassVariables,
        hold: Callable[[torch.Tensor, bool], Any],
    ) -> None:
        self.record, self.randomness, self.variables, self.hold = record, randomness, variables, hold
        #: What stands for each value, by id. The value is kept too, so that its id is not reused.
        self.seen: dict[int, tuple[Any, Any]] = {}
        self.seen_variables: set[tuple[int, str]] = set()
        #: The dictionaries whose entries are put back as they are.
        self.tables: list[Contents] = []

    def add_modules(self, modules: list[nn.Module], depth: int = 0) -> None:
        new = {id(module): (module, module) for module in modules if id(module) not in self.seen}
        self.seen |= new
        for module, _ in new.values():
            self.tables += structure_tables(module)
            if buffers := buffer_table(module):
                held = {
                    name: buffer if buffer is None or is_lazy(buffer) else self.hold(buffer, True)
                    for name, buffer in buffers.items()
                }
                self.record((Items, buffers, held))
            else:
                self.tables.append(buffers)
        for module, _ in new.values():
            self.add(ModuleAttributes, module, module, depth)
            self.add_variables(self.variables[type(module)], depth)

    def add(self, kind: type[Namespace], owner: Any, stand_in: Any, depth: int) -> None:
        self.record((kind, stand_in, self.freeze_all(kind(owner).read(), depth)))

    def add_variables(self, variables: Iterable[Variable], depth: int) -> None:
        for variable in variables:
            if (key := (id(variable.owner), variable.name)) not in self.seen_variables:
                self.seen_variables.add(key)
                self.record((_same, variable, self.freeze_all(variable.read(), depth)))

    def freeze_all(self, contents: Contents, depth: int) -> Contents:
        for name, value in contents.items():
            if type(value) not in _CONSTANTS:
                contents[name] = self.freeze(value, depth)
        return contents

    def freeze(self, value: Any, depth: int) -> Any:
        """What stands for `value`: a `Recipe`, what `hold` returned, or the value itself."""
        if type(value) in _CONSTANTS:
            return value
        if id(value) not in self.seen:
            if isinstance(value, nn.Module):
                self.add_modules([value] if depth < _DEPTH else [], depth + 1)
                return value
            if depth > _DEPTH:
                return value
            self.seen[id(value)] = value, value  # for a container that contains itself
            self.seen[id(value)] = value, self._freeze_new(value, depth + 1)
        return self.seen[id(value)][1]

    def _freeze_new(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        if kind in _MAPPINGS or kind in _SEQUENCES or (isinstance(value, tuple) and hasattr(kind, "_make")):
            return self._freeze_container(value, depth)
        if isinstance(value, torch.Tensor):
            return value if is_lazy(value) else self.hold(value, False)
        if (kind is np.ndarray and value.size <= _COPIED_LENGTH) or kind in _ITERATORS:
            return Recipe(copy.copy, copy.copy(value))
        if kind is itertools.count:  # only its text tells where it stands
            return Recipe(itertools.count, *ast.literal_eval(repr(value).removeprefix("count")[:-1] + ",)"))
        if isinstance(value, GENERATORS):
            self.randomness.add(value)
        elif kind in (MethodType, BuiltinMethodType):
            self.freeze(value.__self__, depth)
        elif kind is FunctionType:
            self.add_variables(outer_variables(value), depth)
        elif kind is SimpleNamespace:  # it allows no weak reference
            return Recipe(_namespace, self._freeze_container(vars(value), depth))
        elif _holds_state(kind):
            return self._freeze_object(value, depth)
        return value

    def _freeze_container(self, container: Any, depth: int) -> Any:
        kind = type(container)
        if len(container) > _COPIED_LENGTH and depth > 1:
            return container
        if len(container) > _SEARCHED_LENGTH:
            return Recipe(copy.copy, copy.copy(container))
        values = container.values() if kind in _MAPPINGS else container
        parts = [self.freeze(value, depth) for value in values]
        if kind in _MAPPINGS:
            empty: Any = partial(kind, container.default_factory) if kind is defaultdict else kind
            return Recipe(partial(_mapping, empty, list(container)), *parts)
        if issubclass(kind, tuple) and all(part is old for part, old in zip(parts, values, strict=True)):
            return container
        make = partial(deque, maxlen=container.maxlen) if kind is deque else getattr(kind, "_make", kind)
        return Recipe(partial(_sequence, make), *parts)

    def _freeze_object(self, value: Any, depth: int) -> Any:
        kind, spaces = type(value), list[type[Namespace]]()
        if hasattr(value, "__dict__"):
            if len(vars(value)) > _SEARCHED_LENGTH or any(
                isinstance(v, _SHARED) for v in vars(value).values()
            ):
                return value
            spaces.append(Attributes)
        if slots_of(kind):
            spaces.append(Slots)
        if isinstance(value, dict | list) and len(value) <= _SEARCHED_LENGTH:
            spaces.append(Items if isinstance(value, dict) else Elements)
        stand_in = value
        if kind.__new__ is object.__new__ and kind.__weakrefoffset__ and not hasattr(kind, "__del__"):
            stand_in = Recipe(partial(_object, weakref.ref(value), kind))
        self.seen[id(value)] = value, stand_in
        for space in spaces:
            self.add(space, value, stand_in, depth)
        return stand_in


@lru_cache(maxsize=1024)
def _holds_state(kind: type) -> bool:
    """Whether instances are plain objects of the program's, not of Python's, torch's or this package's."""
    if issubclass(kind, type | enum.Enum):
        return False
    # `make_dataclass` leaves its classes in the module `types`.
    is_record = kind is argparse.Namespace or (dataclasses.is_dataclass(kind) and kind.__module__ == "types")
    return is_record or package_of(kind) not in _LIBRARIES


def _thaw(made: dict[int, Any], value: Any) -> Any:
    """What `value` stands for in the replay that has `made` these values so far."""
    if type(value) is Recipe and id(value) not in made:
        made[id(value)] = value.make(*[_thaw(made, part) for part in value.parts])
    return made.get(id(value), value)


def _same(variable: Variable) -> Variable:
    return variable


def _mapping(empty: Callable[[], Any], keys: list[Any], *values: Any) -> Any:
    mapping = empty()
    for key, value in zip(keys, values, strict=True):
        mapping[key] = value
    return mapping


def _sequence(make: Callable[[Iterable[Any]], Any], *values: Any) -> Any:
    return make(values)


def _namespace(attributes: dict[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(**attributes)


def _object(reference: "weakref.ref[Any]", kind: type) -> Any:
    """The object, or a blank one if it has been freed. Either is then given the attributes of that time."""
    value = reference()
    return object.__new__(kind) if value is None else value
