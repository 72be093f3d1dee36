"""The state of a rank's global random generators, as one tensor of bytes for each."""

import json
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from .reader import Reader
from .writer import Writer, json_tensor

Generator = tuple[Callable[[], torch.Tensor], Callable[[torch.Tensor], None]]


def _set_python(state: torch.Tensor) -> None:
    version, words, gaussian = json.loads(state.numpy().tobytes())
    random.setstate((version, tuple(words), gaussian))


def _get_numpy() -> torch.Tensor:
    state = np.random.get_state(legacy=False)
    return json_tensor(json.loads(json.dumps(state, default=np.ndarray.tolist)))


def _set_numpy(state: torch.Tensor) -> None:
    np.random.set_state(json.loads(state.numpy().tobytes()))


def _generators(device: torch.device) -> dict[str, Generator]:
    generators: dict[str, Generator] = {
        "random.python": (lambda: json_tensor(random.getstate()), _set_python),
        "random.numpy": (_get_numpy, _set_numpy),
        "random.cpu": (torch.get_rng_state, torch.set_rng_state),
    }
    if device.type != "cpu":
        module: Any = torch.get_device_module(device.type)
        generators[f"random.{device.type}"] = (
            partial(module.get_rng_state, device),
            partial(module.set_rng_state, device=device),
        )
    return generators


def save_random_state(writer: Writer, device: torch.device) -> None:
    for key, (get, _) in _generators(device).items():
        writer.add(get(), key)


def stage_random_state(reader: Reader, device: torch.device) -> list[Callable[[], None]]:
    """Read the saved states, and return the functions that restore them.

    A rank that did not exist at the save keeps its own state, so that it does not repeat another rank's
    random numbers. If all ranks had the same state, it takes that one too.
    """
    return [
        partial(restore, reader.tensor({"key": key}))
        for key, (_, restore) in _generators(device).items()
        if reader.has(key) and (not reader.is_new_rank or reader.was_common(key))
    ]
