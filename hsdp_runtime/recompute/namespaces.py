"""The places where Python keeps a layer's state, each read and written as a dictionary."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from operator import is_
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from torch import nn

from ..compat.checkpointing import MODULE_INTERNALS
from ..compat.modules import parameter_table

Contents = dict[Any, Any]
_MISSING = object()
_EMPTY: Contents = {}


class Namespace(ABC):
    """Names and their values. `write` touches only the names whose values differ."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    @abstractmethod
    def read(self) -> Contents: ...

    @abstractmethod
    def set(self, name: Any, value: Any) -> None: ...

    @abstractmethod
    def delete(self, name: Any) -> None: ...

    def write(self, wanted: Contents, current: Contents) -> None:
        for name in current.keys() - wanted.keys():
            self.delete(name)
        for name, value in wanted.items():
            if current.get(name, _MISSING) is not value:
                self.set(name, value)


class Items(Namespace):
    """The entries of a mapping."""

    owner: MutableMapping[Any, Any]

    def read(self) -> Contents:
        return dict(self.owner)

    def set(self, name: Any, value: Any) -> None:
        self.owner[name] = value

    def delete(self, name: Any) -> None:
        del self.owner[name]

    def write(self, wanted: Contents, current: Contents) -> None:
        # The order of the entries may matter, and one that comes back would come last.
        if list(wanted) != list(current):
            self.owner.clear()
            current = {}
        super().write(wanted, current)


class Tables:
    """The entries of many dictionaries that seldom change, such as the hooks and children of modules."""

    def __init__(self, tables: list[Contents]) -> None:
        self.tables = tables
        self._entries = [dict(table) if table else _EMPTY for table in tables]

    def set_back(self) -> None:
        for table, old in zip(self.tables, self._entries, strict=True):
            if (table or old) and not ([*table] == [*old] and all(map(is_, table.values(), old.values()))):
                table.clear()
                table.update(old)


class Elements(Namespace):
    """The elements of an instance of a subclass of `list`."""

    def read(self) -> Contents:
        return {"elements": list.copy(self.owner)}

    def set(self, name: Any, value: Any) -> None:
        list.__setitem__(self.owner, slice(None), value)

    def delete(self, name: Any) -> None:
        list.clear(self.owner)


class Attributes(Namespace):
    """The `__dict__` of an object."""

    def read(self) -> Contents:
        return vars(self.owner).copy()

    def set(self, name: Any, value: Any) -> None:
        vars(self.owner)[name] = value

    def delete(self, name: Any) -> None:
        vars(self.owner).pop(name, None)


class ModuleAttributes(Attributes):
    """What a module's own code keeps on it. A sharded unit's weights lie there too, and come and go."""

    def read(self) -> Contents:
        attributes, weights = vars(self.owner), parameter_table(self.owner)
        return {
            name: attributes[name] for name in attributes.keys() - MODULE_INTERNALS if name not in weights
        }


class Slots(Namespace):
    """The `__slots__` of an object, by descriptor."""

    def read(self) -> Contents:
        contents = {}
        for slot in slots_of(type(self.owner)):
            with suppress(AttributeError):
                contents[slot] = slot.__get__(self.owner)
        return contents

    def set(self, name: Any, value: Any) -> None:
        name.__set__(self.owner, value)

    def delete(self, name: Any) -> None:
        name.__delete__(self.owner)


class Variable(Namespace):
    """One attribute of a class, one global variable, or the contents of one cell of a closure."""

    def __init__(self, owner: type | CellType | dict[str, Any], name: str = "cell_contents") -> None:
        super().__init__(owner)
        self.name = name

    def read(self) -> Contents:
        try:
            is_global = isinstance(self.owner, dict)
            return {self.name: self.owner[self.name] if is_global else getattr(self.owner, self.name)}
        except (AttributeError, KeyError, ValueError):  # it is unbound
            return {}

    def set(self, name: Any, value: Any) -> None:
        if isinstance(self.owner, dict):
            self.owner[name] = value
        else:
            setattr(self.owner, name, value)

    def delete(self, name: Any) -> None:
        if isinstance(self.owner, dict):
            del self.owner[name]
        else:
            delattr(self.owner, name)


def slots_of(kind: type) -> list[MemberDescriptorType]:
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).values())
    return [member for member in members if isinstance(member, MemberDescriptorType)]


def package_of(kind: type | FunctionType) -> str:
    return str(kind.__module__).partition(".")[0]


class ClassVariables(dict[type, list[Variable]]):
    """For each class of module, its attributes and the outer variables that its methods name."""

    def __reduce__(self) -> tuple[Any, ...]:
        return ClassVariables, ()

    def __missing__(self, kind: type[nn.Module]) -> list[Variable]:
        found = self[kind] = []
        for base in kind.__mro__:
            if package_of(base) in ("torch", "hsdp_runtime", "builtins", "abc", "typing"):
                continue
            for name, value in vars(base).items():
                if isinstance(value, FunctionType):
                    found += outer_variables(inspect.unwrap(value)) if name != "__init__" else ()
                elif not (name.startswith(("__", "_abc_")) or hasattr(type(value), "__get__")):
                    found.append(Variable(base, name))
        return found


def outer_variables(function: Any) -> Iterator[Variable]:
    """The variables of a function's closure and the globals that it names, unless they hold code."""
    if not isinstance(function, FunctionType) or package_of(function) in ("torch", "hsdp_runtime"):
        return
    names = function.__globals__.keys() & function.__code__.co_names
    cells = function.__closure__ or ()
    for variable in (*(Variable(function.__globals__, name) for name in names), *map(Variable, cells)):
        if not isinstance(variable.read().get(variable.name), type | ModuleType | FunctionType):
            yield variable
