"""`init_weights()`: fills what was built on the meta device, with the modules' own initialisers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ..checkpoint.model_tensors import ModelTensors, TensorEntry, listed
from ..compat.modules import RESET_METHODS
from ..errors import HSDPError
from ..first_buffers import note_first_buffers
from ..huggingface import adapters, models
from .context import InitContext


def init_weights(
    model: nn.Module, init: Callable[[nn.Module], Any] | None = None, *, seed: int | None = None
) -> None:
    """Initialise the parameters and buffers that have no values yet, alike on any mesh. Call it on all ranks.

    Each module gets its `reset_parameters()` and what transformers or PEFT would give it. Then `init` is
    called with each, as by `Module.apply`. The seed defaults to a draw from rank 0's generator.
    """
    tensors = ModelTensors(model, "init_weights()")
    uninitialised = [entry for entry in tensors if entry.uninitialised]
    with tensors.ranks.fail_together():
        tensors.require_shards()
        if init is not None and not callable(init):
            raise HSDPError(f"init must be a function that takes a module, not {init!r}.")
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**63):
            raise HSDPError(f"seed must be an integer from 0 to 2**63 - 1, not {seed!r}.")
        if not uninitialised:
            raise HSDPError(
                "It fills what was built on the meta device, but all of this model has values. Leave the "
                'call out, or build the model inside `with torch.device("meta"):`.'
            )
    initialise(tensors, uninitialised, seed, init)
    tensors.commit(uninitialised)
    models.fill_plain_attributes(tensors.model)
    note_first_buffers(tensors.model)


def initialise(
    tensors: ModelTensors,
    entries: list[TensorEntry],
    seed: int | None,
    init: Callable[[nn.Module], Any] | None = None,
) -> None:
    """Fill all of `entries`, or raise. Committing them is left to the caller."""
    if not entries:
        return
    if packed := [entry.name for entry in entries if entry.is_packed]:
        raise HSDPError(
            f"The quantised {listed(packed)} cannot be initialised at random. Fill them with "
            "load_pretrained() or load(), or quantise a model that has its weights."
        )
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    model, context = tensors.model, InitContext(tensors, entries)
    owners = _owners(entries).difference(adapters.added_modules(model))
    with context.active(tensors.broadcast(seed)), tensors.ranks.fail_together():
        for module, ancestors in _children_first(model):
            if not owners.isdisjoint(module.modules()):  # a parent often refines its children's values
                context.run(partial(_construct, module, ancestors))
        if not owners.isdisjoint(_owners(context.unfilled())):
            context.run(partial(_take_constants, model, context))
        for step in adapter_steps(tensors, entries):
            context.run(step)
        if init is not None:
            for module, _ in _children_first(model):
                context.run(partial(init, module))
        if unfilled := context.unfilled():
            raise HSDPError(
                f"Nothing gives values to {listed(entry.name for entry in unfilled)}, built on the meta "
                "device. Fill each in a reset_parameters() method of its module or in the `init` of "
                "init_weights(), or create it on a real device."
            )


def adapter_steps(tensors: ModelTensors, entries: Iterable[TensorEntry]) -> list[Callable[[], None]]:
    """The steps that initialise the adapters among `entries`. They may read the base model's weights."""
    return adapters.init_steps(tensors.model, _owners(entries))


def _owners(entries: Iterable[TensorEntry]) -> set[nn.Module]:
    return {module for entry in entries for module, _ in entry.places}


def _children_first(
    module: nn.Module, ancestors: tuple[nn.Module, ...] = ()
) -> Iterator[tuple[nn.Module, tuple[nn.Module, ...]]]:
    for child in module.children():
        if child not in ancestors:
            yield from _children_first(child, (*ancestors, module))
    yield module, ancestors


def _construct(module: nn.Module, ancestors: tuple[nn.Module, ...]) -> None:
    # Wrappers forward unknown attributes to the module inside, so look the method up on the class.
    reset = next((getattr(module, name) for name in RESET_METHODS if hasattr(type(module), name)), None)
    if reset is not None:
        parametrised: Any = module.parametrizations if parametrize.is_parametrized(module) else ()
        # A parametrised weight is recomputed on each read. Cache it, so that it keeps what `reset` writes.
        with parametrize.cached():
            reset()
            weights = {name: getattr(module, name) for name in parametrised}
        for name, weight in weights.items():
            setattr(module, name, weight)
    models.initialise_module(module, ancestors)


def _take_constants(model: nn.Module, context: InitContext) -> None:
    constants = models.constructor_values(model)
    for entry in context.unfilled():
        for value in (constants[place] for place in entry.places if place in constants):
            context.unsharded[entry] = value
