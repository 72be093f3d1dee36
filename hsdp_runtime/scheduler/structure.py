"""Catches parameters added or replaced after `hsdp()`, which would train unsynchronised or not at all."""

from itertools import chain
from operator import is_
from typing import Any

from torch import nn

from ..compat.modules import child_table, parameter_table
from ..errors import HSDPError
from .surface import ParameterTable


class StructureWatch:
    """Walks the model only when a quick comparison shows that something was assigned."""

    def __init__(self) -> None:
        self._tables: list[Any] = []
        self._seen: list[Any] | None = None
        self._frozen_strangers: list[nn.Parameter] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "StructureWatch":
        return StructureWatch()

    def check(self, model: nn.Module) -> None:
        current = list(chain.from_iterable(self._tables))
        unchanged = (
            self._seen is not None and len(current) == len(self._seen) and all(map(is_, current, self._seen))
        )
        if unchanged and not any(param.requires_grad for param in self._frozen_strangers):
            return
        tables, strangers = [], []
        for prefix, module in model.named_modules():
            table = parameter_table(module)
            tables += [dict.values(table), child_table(module).values()]
            owners = table.owners if isinstance(table, ParameterTable) else {}
            for name in dict.fromkeys([*table, *owners]):
                param = table.get(name)
                if name in owners and param is owners[name][0].unit.params[owners[name][1]].param:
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
