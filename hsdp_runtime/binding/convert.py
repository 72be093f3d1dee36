"""`module.to()`, `half()` and their like, for the modules that hold sharded parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..compat.modules import CONVERT, parameter_table
from ..scheduler.moving import move
from .weights import ParameterTable, WeakModule

Convert = Callable[[torch.Tensor], torch.Tensor]


def move_as_converted(modules: Iterable[nn.Module], convert: Convert) -> None:
    """If `convert` takes the modules' shards to the host or back, move them all at once as `offload` does."""
    tables = (table for table in map(parameter_table, modules) if isinstance(table, ParameterTable))
    params = [each.scheduler.unit.params[index] for table in tables for each, index in table.owners.values()]
    with torch.no_grad():
        kinds = {(param.local.device, param.dtype): param.local for param in params}
        targets = {kind: convert(local.new_empty(0)).device for kind, local in kinds.items()}
    del kinds  # it would keep shards alive
    for to_host in (True, False):
        due = [
            param
            for param in params
            if targets.get((param.local.device, param.dtype))
            == (torch.device("cpu") if to_host else param.topology.device)
        ]
        move(due, to_host, "model.to()")


class Converter:
    """It takes the place of torch's method in the module's `__dict__`, which would replace the parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = WeakModule(module)

    def __call__(self, convert: Convert, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        table = parameter_table(module)
        assert isinstance(table, ParameterTable)
        recurses = args[0] if args else kwargs.get("recurse", True)
        move_as_converted(module.modules() if recurses else [module], convert)
        for binding, index in table.owners.values():
            binding.scheduler.unit.params[index].convert(convert)
        sharded = {name: table.get(name) for name in table.owners if name in table}
        dict.update(table, dict.fromkeys(sharded))  # torch converts the rest
        try:
            return getattr(type(module), CONVERT)(module, convert, *args, **kwargs)
        finally:
            dict.update(table, sharded)
