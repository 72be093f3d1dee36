"""Which weights `save(trainable_only=True)` leaves out, and the fingerprints that stand in for them.

A fingerprint is a sum over a tensor's elements, so the ranks' parts add up to the same on any mesh.
"""

from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from ..compat.dcp import Piece
from ..compat.subclasses import is_wrapper
from ..errors import HSDPError
from ..huggingface.base_weights import not_from_files
from ..model import local_part
from ..provenance import has_base_note, has_changed, is_or_was_trained, note_trained
from .names import listed
from .pieces import is_writer, piece_of
from .ranks import ModelRanks
from .values import Node

_CHUNK_ELEMENTS = 2**18


def is_left_out(node: Node) -> bool:
    return isinstance(node, dict) and node.get("type") == "frozen"


def note_unwatched_training(params: Iterable[torch.Tensor], optimizers: Iterable[Optimizer]) -> None:
    """Of a model that was never sharded, a save is the only chance to see which parameters are trained."""
    stepped = {
        id(param) for each in optimizers for param, state in getattr(each, "state", {}).items() if state
    }
    note_trained(
        param
        for param in params
        if not has_base_note(param) and (param.requires_grad or id(param) in stepped)
    )


def needed_parameters(model: nn.Module, params: Mapping[str, torch.Tensor]) -> list[str]:
    """The names of those that are trained, have been, or that another job could not load from elsewhere."""
    needed = not_from_files(model)
    return [
        name
        for name, param in params.items()
        if is_or_was_trained(param)
        or id(param) in needed
        or not _has_fingerprint(local_part(param))
        or has_changed(param, local_part(param))
    ]


def _has_fingerprint(local: torch.Tensor) -> bool:
    return local.layout == torch.strided and not (local.is_complex() or is_wrapper(local))


def with_scales(state: Mapping[str, Any], names: Collection[str]) -> dict[str, torch.Tensor]:
    """These parameters of `state`, and what quantised ones keep under their own name."""

    def belongs(key: str) -> bool:
        return bool(key) and (key in names or belongs(key.rpartition(".")[0]))

    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor) and belongs(key)}


def fingerprints(tensors: Mapping[str, torch.Tensor], ranks: ModelRanks) -> dict[str, Node]:
    """What a checkpoint holds in the place of this rank's copy of each tensor. A collective."""
    # Ranks may have different copies under one name, such as experts. Each mesh adds up its own.
    copies = {name: f"{ranks.owner_of(tensor)[0]} {name}" for name, tensor in tensors.items()}
    with ranks.fail_together():
        own = {
            name: _weighted_sum(piece_of(tensor, name))
            for name, tensor in tensors.items()
            if is_writer(tensor, name)
        }
    totals = ranks.totals({copies[name]: own[name] for name in own if isinstance(tensors[name], DTensor)})
    sums = own | {name: totals[copy] for name, copy in copies.items() if copy in totals}
    return {
        name: {"type": "frozen", "shape": list(tensor.shape), "fingerprint": f"{sums[name] % 2**64:016x}"}
        for name, tensor in tensors.items()
    }


def require_same(saved: Mapping[str, Node], tensors: Mapping[str, torch.Tensor], ranks: ModelRanks) -> None:
    """Raise on all ranks unless `tensors` are the ones that the checkpoint has left out. A collective."""
    found = fingerprints(tensors, ranks)
    with ranks.fail_together():
        if differing := [name for name in tensors if found[name] != saved[name]]:
            raise HSDPError(
                f"The checkpoint was trained on other frozen weights than this model's {listed(differing)}, "
                "and does not hold them. First load the same base model as that job did, in the same dtype "
                "and quantisation, or build it from the same seed."
            )


def _weighted_sum(piece: Piece) -> int:
    """Each element's bits, times one odd number for its row and one for its column, modulo 2**64."""
    local, offset, shape = piece
    if not local.numel():
        return 0
    if not shape:
        local, offset, shape = local[None], [0], [1]
    rows, total = local.reshape(-1, local.shape[-1]), 0
    step = max(_CHUNK_ELEMENTS // rows.shape[1], 1)
    for first in range(0, rows.shape[1], _CHUNK_ELEMENTS):
        part = rows[:, first : first + _CHUNK_ELEMENTS]
        by_column = _scrambled(2 * (np.arange(part.shape[1]) + first + offset[-1]))
        for start in range(0, len(part), step):
            bits = _bits(part[start : start + step])
            numbers = _row_numbers(np.arange(start, start + len(bits)), Piece(local, offset, shape))
            total += int(bits @ by_column @ _scrambled(2 * numbers + 1))
    return total % 2**64


def _row_numbers(local_rows: np.ndarray, piece: Piece) -> np.ndarray:
    """Where rows of the piece lie in the whole tensor, with all dimensions but the last flattened."""
    numbers = np.zeros_like(local_rows)
    for dim in reversed(range(len(piece.shape) - 1)):
        local_rows, index = np.divmod(local_rows, piece.local.shape[dim]) if dim else (local_rows, local_rows)
        numbers += (index + piece.offset[dim]) * prod(piece.shape[dim + 1 : -1])
    return numbers


def _bits(values: torch.Tensor) -> np.ndarray:
    """Floats count as fp32, so that a base model loaded in a wider dtype is still the same."""
    values = torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)
    whole_numbers = values.float().view(torch.int32) if values.is_floating_point() else values
    return whole_numbers.long().numpy().view(np.uint64)


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    """Odd numbers that look random. This is part of the format."""
    mixed = numbers.astype(np.uint64) + np.uint64(1)
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return mixed | np.uint64(1)
