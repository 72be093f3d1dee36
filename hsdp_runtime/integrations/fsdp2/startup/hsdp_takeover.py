"""Puts stand-ins in the place of FSDP2's functions. Only a call of one imports our runtime."""

import functools
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_THEIRS, _OURS = "torch.distributed.fsdp", "hsdp_runtime.integrations.fsdp2"
_FUNCTIONS = "fully_shard", "register_fsdp_forward_method", "share_comm_ctx"


def take_over() -> None:
    package = import_module(_THEIRS)
    for name in _FUNCTIONS:
        original = getattr(package, name, None)
        if original is not None and not hasattr(original, "hsdp_stand_in"):
            _replace_everywhere(original, _stand_in(name, original))


def _stand_in(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return getattr(import_module(_OURS), name)(*args, **kwargs)

    vars(stand_in)["hsdp_stand_in"] = True
    if hasattr(original, "state"):
        vars(stand_in)["state"] = lambda module: import_module(_OURS).fully_shard.state(module)
    return stand_in


def _replace_everywhere(old: object, new: object) -> None:
    """`from ... import` has copied the function into other modules, under any name."""
    for module in list(sys.modules.values()):
        # Asking a lazy module for its `__dict__` would import it.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        names.update({name: new for name, value in list(names.items()) if value is old})


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name == "hsdp_runtime":  # the command may start a Python that has another release, or none
            folder = os.path.join(os.path.dirname(os.path.abspath(__file__)), *[os.pardir] * 4)
            return PathFinder.find_spec(name, [os.path.normpath(folder)])
        spec: Any = PathFinder.find_spec(name, path) if name == _THEIRS else None
        if spec is not None:
            spec.loader.exec_module = functools.partial(_import_and_take_over, spec.loader.exec_module)
        return spec


def _import_and_take_over(run: Callable[[ModuleType], None], module: ModuleType) -> None:
    run(module)
    take_over()


def take_over_on_import() -> None:
    sys.meta_path.insert(0, _Finder())
