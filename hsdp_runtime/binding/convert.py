"""`module.to()`, `half()` and their like, for the modules that hold sharded parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.modules import CONVERT, parameter_table
from .weights import ParameterTable, WeakModule


class Converter:
    """It takes the place of torch's method in the module's `__dict__`, which would replace the parameters."""

    def __init__(self, module: nn.Module) -> None:
        self._module = WeakModule(module)

    def __call__(self, convert: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        table = parameter_table(module)
        assert isinstance(table, ParameterTable)
        for binding, index in table.owners.values():
            binding.scheduler.unit.params[index].convert(convert)
        sharded = {name: table.get(name) for name in table.owners if name in table}
        dict.update(table, dict.fromkeys(sharded))  # torch converts the rest
        try:
            return getattr(type(module), CONVERT)(module, convert, *args, **kwargs)
        finally:
            dict.update(table, sharded)
