"""The random generators that a layer may draw from. torch's checkpoint restores torch's default ones."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATORS = (
    torch.Generator,
    random.Random,
    np.random.Generator,
    np.random.RandomState,
    np.random.BitGenerator,
)
# These modules have the methods of the global generators behind them.
_GLOBAL = (random, np.random)


class RandomStates:
    """The states that generators had before one forward drew from them."""

    def __init__(self) -> None:
        self._states: dict[int, tuple[Any, Any]] = {}
        for generator in _GLOBAL:
            self.add(generator)

    def add(self, generator: Any) -> None:
        if isinstance(generator, np.random.Generator):
            generator = generator.bit_generator
        if id(generator) not in self._states and not isinstance(generator, random.SystemRandom):
            self._states[id(generator)] = generator, get_state(generator)

    def finish(self) -> None:
        """Forget the global generators that forward left alone. Other threads may be using them."""
        for generator in _GLOBAL:
            if _are_equal(get_state(generator), self._states[id(generator)][1]):
                del self._states[id(generator)]

    @contextmanager
    def restored(self) -> Iterator[None]:
        current = [(generator, get_state(generator)) for generator, _ in self._states.values()]
        try:
            # A generator may have been added under two names. The earlier state is the one to keep.
            for generator, state in reversed(self._states.values()):
                set_state(generator, state)
            yield
        finally:
            for generator, state in current:
                set_state(generator, state)


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two states of one generator. Those of numpy are dictionaries with arrays inside."""
    if isinstance(first, dict):
        return all(_are_equal(value, second.get(key)) for key, value in first.items())
    return np.array_equal(first, second) if isinstance(first, np.ndarray) else first == second


def get_state(generator: Any) -> Any:
    """The state of a generator that `RandomStates` holds, or of the default generator of a device."""
    if isinstance(generator, torch.device):
        if generator.type == "cpu":
            return torch.get_rng_state()
        return torch.get_device_module(generator.type).get_rng_state(generator)
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.device):
        if generator.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(generator.type).set_rng_state(state, generator)
    elif isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)
