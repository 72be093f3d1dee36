"""Runs ordinary initialisation code on a sharded model, as if the model were unsharded and on the host."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..checkpoint.model_tensors import ModelTensors, TensorEntry
from ..compat.modules import CALL, buffer_table, parameter_table, set_buffer_table, set_parameter_table
from ..errors import HSDPError
from ..model import lacks_values, poison


class InitContext:
    """Unshards a tensor when code reads it from its module, and reshards it when that `run` ends.

    Every rank runs the same code with the same random numbers, so the result does not depend on the mesh.
    Only writes to the `wanted` entries are kept.
    """

    def __init__(self, tensors: ModelTensors, wanted: Iterable[TensorEntry]) -> None:
        self._tensors = tensors
        #: The entries to fill, and whether each has all its values yet.
        self._filled = dict.fromkeys(wanted, False)
        self._written: set[TensorEntry] = set()
        #: The full tensors that the current `run` has read or assigned.
        self.unsharded: dict[TensorEntry, torch.Tensor] = {}

    def unfilled(self) -> list[TensorEntry]:
        return [entry for entry, filled in self._filled.items() if not filled]

    def unshard(self, entry: TensorEntry) -> torch.Tensor:
        if entry not in self.unsharded:
            like = entry.tensor
            if entry in self._written or not entry.uninitialised:
                full = entry.read()
            elif entry in self._filled:
                full = poison(torch.empty(like.shape, dtype=like.dtype, device="cpu"))
            else:
                full = torch.empty(like.shape, dtype=like.dtype, device="meta")
            self.unsharded[entry] = (
                nn.Parameter(full, like.requires_grad) if isinstance(like, nn.Parameter) else full
            )
        return self.unsharded[entry]

    def run(self, step: Callable[[], Any]) -> None:
        step()
        while self.unsharded:
            entry, full = self.unsharded.popitem()
            if entry in self._filled and not full.is_meta:
                if entry.sharded and full.shape != entry.tensor.shape:
                    raise HSDPError(
                        f"'{entry.name}' cannot change its shape after hsdp(). Build it in that shape."
                    )
                self._filled[entry] = not lacks_values(full)
                # NaNs mark the unwritten elements of a float tensor, so it can be stored half filled.
                if self._filled[entry] or full.is_floating_point():
                    entry.write(full)
                    self._written.add(entry)

    @contextmanager
    def active(self, seed: int) -> Iterator[None]:
        with ExitStack() as stack:
            for module in self._tensors.model.modules():
                for get, put in ((parameter_table, set_parameter_table), (buffer_table, set_buffer_table)):
                    table = get(module)
                    stack.callback(put, module, table)
                    put(module, _Table(self, table, self._tensors))
                # Reading a parametrised weight calls a module. Remove the runtime's wrapper meanwhile, so
                # that the call is a plain one.
                if CALL in vars(module):
                    stack.callback(vars(module).__setitem__, CALL, vars(module).pop(CALL))
            with _seeded(seed), torch.no_grad(), torch.device("cpu"):
                yield


class _Table(dict[str, Any]):
    """Replaces a module's table of parameters or buffers, and unshards each tensor when it is read."""

    def __init__(self, context: InitContext, original: dict[str, Any], tensors: ModelTensors) -> None:
        super().__init__((name, tensors.entry_of(tensor)) for name, tensor in dict.items(original))
        self._context, self._original = context, original

    def __getitem__(self, name: str) -> Any:
        entry = super().__getitem__(name)
        return self._context.unshard(entry) if entry else self._original[name]

    def __setitem__(self, name: str, value: Any) -> None:
        entry = super().setdefault(name, None)
        if entry and value is not None:
            self._context.unsharded[entry] = value
        elif not entry:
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
