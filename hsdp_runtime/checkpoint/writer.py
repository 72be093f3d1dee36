"""Collects one rank's state as named tensors, and finds the piece of each that this rank holds."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate

from ..comm.accelerator import PinnedArena, for_device
from ..compat import dcp
from ..errors import HSDPError
from .pieces import is_writer, piece_of
from .ranks import ModelRanks
from .values import Node, decode, encode, layout_fields, restore_layout

# The keys of the JSON that describes the other tensors.
MODEL_KEY, OPTIMIZERS_KEY, EXTRA_KEY = "structure.model", "structure.optimizers", "structure.extra"
_MOST_PADDING_BYTES = 512


def rank_key(key: str, index: int) -> str:
    """The key under which rank `index` stores a tensor whose value differs from the first rank's."""
    return f"rank{index}.{key}" if index else key


def stage_key(key: str, stage: int) -> str:
    """The key of a pipeline stage's own structure."""
    return f"stage{stage}.{key}" if stage else key


def json_tensor(data: Any) -> torch.Tensor:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


class Entry(NamedTuple):
    """This rank's piece of one tensor."""

    key: str
    piece: dcp.Piece
    #: The index of the first rank that holds this copy of the tensor.
    owner: int
    #: Whether other ranks of the stage hold copies, which may differ, as those of a buffer do.
    has_copies: bool
    is_distributed: bool
    #: Of the replicas of a DTensor's piece, one is written.
    is_writer: bool


class Writer:
    def __init__(self, ranks: ModelRanks, params: Mapping[str, torch.Tensor]) -> None:
        self._ranks = ranks
        self._tensors: dict[str, torch.Tensor] = {}
        # Keyed by the tensor's id. Holding the tensor keeps Python from reusing that id.
        self._nodes: dict[int, tuple[Node, torch.Tensor]] = {}
        # The inner dicts are ordered sets of names.
        self._params_by_layout: dict[Any, dict[str, None]] = {}
        for name, param in params.items():
            if isinstance(param, DTensor):
                self._params_by_layout.setdefault(_layout(param), {})[name] = None

    def encode(self, value: Any, key: str) -> Node:
        """Add a value's tensors, and return the rest of it. What `load` could not read is refused."""
        node = encode(value, key, self.add)
        try:
            decode(json.loads(json.dumps(node)), lambda each: self._tensors[each["key"]])
        except Exception as error:
            raise HSDPError(f"'{key}' could not be loaded again, so it is not saved: {error!r}") from error
        return node

    def add_structure(self, data: Any, key: str) -> None:
        """Add the JSON that describes this stage's model or optimizers."""
        self.add(json_tensor(data), stage_key(key, self._ranks.stage))

    def add(self, tensor: torch.Tensor, key: str) -> Node:
        """Add a tensor to the checkpoint. A tensor with several names is stored once."""
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)][0]
        if tensor.is_meta:
            raise HSDPError(f"'{key}' is on the meta device and has no values to save.")
        if tensor.is_quantized or tensor.is_nested:
            raise HSDPError(f"'{key}' is a quantized or nested tensor. Save its parts as plain tensors.")
        if not dcp.can_store(tensor.dtype):
            raise HSDPError(
                f"'{key}' is {tensor.dtype}, which torch cannot save. Save it viewed as integers."
            )
        while key in self._tensors:
            key += "~"
        node: Node = {"type": "tensor", "key": key}
        self._nodes[id(tensor)] = node, tensor
        if isinstance(tensor, DTensor):
            node["distributed"] = True
            if alike := self._params_by_layout.get(_layout(tensor)):
                node["like"] = next(filter(alike.__contains__, _tails(key)), next(iter(alike)))
        elif tensor.layout != torch.strided:
            tensor = _densify(tensor, node)
        self._tensors[key] = tensor
        return node

    def reduce_partials(self) -> None:
        """Reduce the DTensors that are partial sums. A collective, so all ranks must have come this far."""
        for key, tensor in self._tensors.items():
            if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
                placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
                self._tensors[key] = tensor.redistribute(placements=placements)

    def entries(self) -> list[Entry]:
        """The pieces that this rank writes, or compares with other ranks' copies."""
        entries = []
        for key, tensor in self._tensors.items():
            (owner, has_copies), writes = self._ranks.owner_of(tensor), is_writer(tensor, key)
            piece = piece_of(tensor, key)
            if not (writes or has_copies):  # only its key is needed
                piece = piece._replace(local=torch.empty(0, device="cpu"))
            entries.append(Entry(key, piece, owner, has_copies, isinstance(tensor, DTensor), writes))
        return entries


def _tails(key: str) -> list[str]:
    """What follows each dot in `key`, the longest first."""
    parts = key.split(".")
    return [".".join(parts[start:]) for start in range(1, len(parts))]


def _layout(tensor: DTensor) -> Any:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _densify(tensor: torch.Tensor, node: Node) -> torch.Tensor:
    """A sparse tensor is stored dense, with its layout in `node`."""
    try:
        node |= layout_fields(tensor)
        dense = tensor.detach().to_dense()
        restore_layout(dense.cpu(), node)
    except RuntimeError as error:
        raise HSDPError(
            f"'{node['key']}' could not be loaded again as {tensor.layout}. Save it dense, or as its parts. "
            f"{error}"
        ) from error
    return dense


def copy_to_host(entries: list[Entry], device: torch.device) -> list[Entry]:
    """The same entries in host memory of their own, which training does not change.

    The copies from a device run behind its other work, and the host waits once for them all.
    """
    accelerator = for_device(device)
    arena = PinnedArena(accelerator)
    # The arena pads each buffer. If it expected too little, it would make a block for each small tensor.
    arena.expect(sum(entry.piece.local.nbytes + _MOST_PADDING_BYTES for entry in entries))
    parts = [entry.piece.local for entry in entries]
    copies = [arena.take(part.numel(), part.dtype).view(part.shape) for part in parts]
    # The sources are made one at a time, on the stream that copies them, so each is freed before the next.
    sources = (_copyable(part, device) for part in parts)
    accelerator.copy_aside(zip(copies, sources, strict=True)).synchronize()
    return [
        entry._replace(piece=entry.piece._replace(local=copy))
        for entry, copy in zip(entries, copies, strict=True)
    ]


def _copyable(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """An NPU copies directly only what is contiguous. The host's wait covers only `device`."""
    if tensor.is_cpu or tensor.device != device:
        return tensor.cpu()
    return tensor.resolve_conj().resolve_neg().contiguous()
