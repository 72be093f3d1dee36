"""Runs ordinary initialisation code on a sharded model, as if the model were whole and on the host."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..compat.modules import CALL, buffer_table, parameter_table, set_buffer_table, set_parameter_table
from ..errors import HSDPError
from ..sharding.poison import lacks_values, poison
from .pretrained_tensors import ModelTensors, Slot


class Bench:
    """Makes a tensor whole when code reads it from its module, and shards it again after that call.

    Every rank runs the same code with the same random numbers, so the result does not depend on the mesh.
    Only writes to the `wanted` slots are kept.
    """

    def __init__(self, tensors: ModelTensors, wanted: Iterable[Slot]) -> None:
        self._tensors = tensors
        #: The wanted slots, and whether each has all its values by now.
        self._filled = dict.fromkeys(wanted, False)
        self._written: set[Slot] = set()
        self.in_hand: dict[Slot, torch.Tensor] = {}

    def unfilled(self) -> list[Slot]:
        return [slot for slot, filled in self._filled.items() if not filled]

    def take(self, slot: Slot) -> torch.Tensor:
        if slot not in self.in_hand:
            like = slot.tensor
            if slot in self._written or not slot.blank:
                whole = slot.read()
            elif slot in self._filled:
                whole = poison(torch.empty(like.shape, dtype=like.dtype, device="cpu"))
            else:
                whole = torch.empty(like.shape, dtype=like.dtype, device="meta")
            self.in_hand[slot] = (
                nn.Parameter(whole, like.requires_grad) if isinstance(like, nn.Parameter) else whole
            )
        return self.in_hand[slot]

    def run(self, step: Callable[[], Any]) -> None:
        step()
        while self.in_hand:
            slot, whole = self.in_hand.popitem()
            if slot in self._filled and not whole.is_meta:
                if slot.sharded and whole.shape != slot.tensor.shape:
                    raise HSDPError(f"'{slot.name}' cannot change its shape after hsdp().")
                self._filled[slot] = not lacks_values(whole)
                if (
                    self._filled[slot] or whole.is_floating_point()
                ):  # NaNs carry the mark over to the next call
                    slot.write(whole)
                    self._written.add(slot)

    @contextmanager
    def opened(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._tensors.model.modules():
                for get, put in ((parameter_table, set_parameter_table), (buffer_table, set_buffer_table)):
                    table = get(module)
                    stack.callback(put, module, table)
                    put(module, _Table(self, table, self._tensors))
                if CALL in vars(module):  # a parametrisation runs when its weight is read
                    stack.callback(vars(module).__setitem__, CALL, vars(module).pop(CALL))
            with _seeded(seed), torch.no_grad(), torch.device("cpu"):
                yield


class _Table(dict[str, Any]):
    """Stands in for a module's table of parameters or buffers."""

    def __init__(self, bench: Bench, original: dict[str, Any], tensors: ModelTensors) -> None:
        super().__init__((name, tensors.slot_of(tensor)) for name, tensor in dict.items(original))
        self._bench, self._original = bench, original

    def __getitem__(self, name: str) -> Any:
        slot = super().__getitem__(name)
        return self._bench.take(slot) if slot else self._original[name]

    def __setitem__(self, name: str, value: Any) -> None:
        slot = super().setdefault(name, None)
        if slot and value is not None:
            self._bench.in_hand[slot] = value
        elif not slot:
            self._original[name] = value

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (self[name] for name in self)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
