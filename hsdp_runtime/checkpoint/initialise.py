"""`init_weights()`: values for what was built on the meta device, from the modules' own recipes."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..compat.modules import RESET_METHODS
from ..errors import HSDPError
from ..integrations import adapters, models
from .initialise_bench import Bench
from .pretrained_tensors import ModelTensors, Slot, listed


def init_weights(
    model: nn.Module, init: Callable[[nn.Module], Any] | None = None, *, seed: int | None = None
) -> None:
    """Initialise the parameters and buffers that have no values yet, alike on any mesh. Call it on all ranks.

    Each module gets its `reset_parameters()` and what transformers or PEFT would give it. Then `init` is
    called with each, as by `Module.apply`. The seed defaults to a draw from rank 0's generator.
    """
    tensors = ModelTensors(model, "init_weights()")
    blank = [slot for slot in tensors if slot.blank]
    with tensors.team.together():
        tensors.require_shards()
        if init is not None and not callable(init):
            raise HSDPError(f"init must be a function that takes a module, not {init!r}.")
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
            raise HSDPError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}.")
        if not blank:
            raise HSDPError("It fills what was built on the meta device, but all of this model has values.")
    initialise(tensors, blank, seed, init)
    tensors.commit(blank)


def initialise(
    tensors: ModelTensors, slots: list[Slot], seed: int | None, init: Callable[[nn.Module], Any] | None = None
) -> None:
    """Fill all of `slots`, or raise. Committing them is left to the caller."""
    if not slots:
        return
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    model, bench = tensors.model, Bench(tensors, slots)
    owners = _owners(slots).difference(adapters.added_modules(model))
    with bench.opened(tensors.from_first(seed)), tensors.team.together():
        for module, around in _children_first(model):
            if not owners.isdisjoint(module.modules()):  # a parent often refines its children's values
                bench.run(partial(_construct, module, around))
        if not owners.isdisjoint(_owners(bench.unfilled())):
            bench.run(partial(_take_constants, model, bench))
        for step in adapter_steps(tensors, slots):
            bench.run(step)
        if init is not None:
            for module, _ in _children_first(model):
                bench.run(partial(init, module))
        if unfilled := bench.unfilled():
            raise HSDPError(
                f"Nothing gives values to {listed(slot.name for slot in unfilled)}, built on the meta "
                "device. Fill each in a reset_parameters() method of its module or in the `init` of "
                "init_weights(), or create it on a real device."
            )


def adapter_steps(tensors: ModelTensors, slots: Iterable[Slot]) -> list[Callable[[], None]]:
    """What PEFT would have done for `slots`. These steps may read the base model's weights."""
    return adapters.recipes(tensors.model, _owners(slots))


def _owners(slots: Iterable[Slot]) -> set[nn.Module]:
    return {module for slot in slots for module, _ in slot.places}


def _children_first(
    module: nn.Module, around: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[nn.Module, tuple[nn.Module, ...]]]:
    for child in module.children():
        if child not in around:
            yield from _children_first(child, (*around, module))
    yield module, around


def _construct(module: nn.Module, around: tuple[nn.Module, ...]) -> None:
    # Looked up on the class: wrappers forward unknown attributes to what they wrap.
    reset = next((getattr(module, name) for name in RESET_METHODS if hasattr(type(module), name)), None)
    if reset is not None:
        parametrised: Any = module.parametrizations if parametrize.is_parametrized(module) else ()
        with parametrize.cached():  # so that such a weight keeps what is written to it
            reset()
            weights = {name: getattr(module, name) for name in parametrised}
        for name, weight in weights.items():
            setattr(module, name, weight)
    models.initialise_module(module, around)


def _take_constants(model: nn.Module, bench: Bench) -> None:
    constants = models.constructor_values(model)
    for slot in bench.unfilled():
        for value in (constants[place] for place in slot.places if place in constants):
            bench.in_hand[slot] = value
