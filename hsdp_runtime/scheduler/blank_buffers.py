"""Buffers from the meta device. Some operators take them without complaint, and return garbage."""

import torch
from torch import nn

from ..compat.modules import buffer_table
from ..errors import HSDPError
from ..sharding.poison import lacks_values, poison
from .surface import WeakModule


class BlankBuffers:
    """The buffers of one unit that had no values when it was sharded, until they are seen to have some."""

    def __init__(self) -> None:
        self._waiting: list[tuple[WeakModule, str, str]] = []

    def add(self, module: nn.Module, prefix: str) -> None:
        for name, buffer in buffer_table(module).items():
            if buffer is not None and buffer.is_meta:
                self._waiting.append((WeakModule(module), name, f"{prefix}.{name}" if prefix else name))

    def remaining(self) -> list[tuple[torch.Tensor, str]]:
        found = (
            (buffer_table(module).get(name), full_name)
            for weak, name, full_name in self._waiting
            if (module := weak()) is not None
        )
        return [(buffer, name) for buffer, name in found if buffer is not None and lacks_values(buffer)]

    def check(self) -> None:
        if self._waiting:
            for _, name in self.remaining():
                raise HSDPError(
                    f"The buffer '{name}' was built on the meta device and has no values yet. "
                    "Call load_pretrained(), load() or init_weights() first, or assign it."
                )
            self._waiting = []


def allocate_buffers(model: nn.Module, device: torch.device, recurse: bool) -> None:
    """Give memory to the buffers that have none, marked so that they still count as blank."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules() if recurse else [model]:
        table = buffer_table(module)
        for name, buffer in table.items():
            if buffer is not None and buffer.is_meta:
                if buffer not in made:
                    made[buffer] = poison(torch.empty(buffer.shape, dtype=buffer.dtype, device=device))
                table[name] = made[buffer]
