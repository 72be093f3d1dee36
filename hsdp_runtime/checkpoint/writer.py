"""Collects one rank's state as named tensors, and writes the pieces that fall to this rank."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from ..compat import dcp
from ..errors import HSDPError
from .folder import checksum, write_synced
from .pieces import holders, is_writer, piece_of
from .ranks import ModelRanks
from .values import Node, encode, torch_constant, torch_name

# All of a file's data is in host memory at once, so files are kept to about this size.
_FILE_BYTES = 2**29


def rank_key(key: str, index: int) -> str:
    """The key under which rank `index` stores a tensor whose value differs from the first rank's."""
    return f"rank{index}.{key}" if index else key


def json_tensor(data: Any) -> torch.Tensor:
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


class Writer:
    def __init__(self, ranks: ModelRanks, params: Mapping[str, torch.Tensor]) -> None:
        self._ranks = ranks
        self._tensors: dict[str, torch.Tensor] = {}
        # Keyed by the tensor's id. Holding the tensor keeps Python from reusing that id.
        self._nodes: dict[int, tuple[Node, torch.Tensor]] = {}
        self._params_by_layout: dict[Any, list[str]] = {}
        for name, param in params.items():
            if isinstance(param, DTensor):
                self._params_by_layout.setdefault(_layout(param), []).append(name)

    def encode(self, value: Any, key: str) -> Node:
        return encode(value, key, self.add)

    def add(self, tensor: torch.Tensor, key: str) -> Node:
        """Add a tensor to the checkpoint. A tensor with several names is stored once."""
        if id(tensor) in self._nodes:
            return self._nodes[id(tensor)][0]
        if tensor.is_meta:
            raise HSDPError(f"'{key}' is on the meta device and has no values to save.")
        if tensor.is_quantized or tensor.is_nested:
            raise HSDPError(f"'{key}' is a quantized or nested tensor. Save its parts as plain tensors.")
        while key in self._tensors:
            key += "~"
        node: Node = {"type": "tensor", "key": key}
        self._nodes[id(tensor)] = node, tensor
        if isinstance(tensor, DTensor):
            node["distributed"] = True
            if alike := self._params_by_layout.get(_layout(tensor)):
                node["like"] = next((name for name in alike if key.endswith(f".{name}")), alike[0])
        elif tensor.layout != torch.strided:
            node["layout"], tensor = torch_name(tensor.layout), tensor.to_dense()
        self._tensors[key] = tensor
        return node

    def reduce_partials(self) -> None:
        """Reduce the DTensors that are partial sums. A collective, so all ranks must have come this far."""
        for key, tensor in self._tensors.items():
            if isinstance(tensor, DTensor) and any(each.is_partial() for each in tensor.placements):
                placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
                self._tensors[key] = tensor.redistribute(placements=placements)

    def _owner(self, tensor: torch.Tensor) -> tuple[int, bool]:
        """The index of the first rank that holds this copy of `tensor`, and whether other copies exist."""
        ranks = self._ranks
        holding = holders(tensor, ranks.global_ranks[ranks.index])
        return ranks.global_ranks.index(min(holding)), len(holding) < ranks.size

    def fingerprints(self) -> list[Any]:
        """A digest of each tensor that has a copy on other ranks too, such as a buffer."""
        found = []
        for key, tensor in self._tensors.items():
            owner, has_copies = self._owner(tensor)
            if has_copies:
                local, offset, shape = piece_of(tensor, key)
                flat = torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local).view(-1)
                digest = hashlib.sha256(f"{offset}{shape}{local.dtype}".encode())
                digest.update(flat.view(torch.uint8).numpy().data)
                found.append([key, owner, digest.hexdigest()[:32]])
        return found

    def write(self, folder: Path, fingerprints: list[list[Any]]) -> None:
        """Write this rank's pieces, and a receipt. Copies that equal the first rank's are left out."""
        everyone = [entry for some in fingerprints for entry in some]
        first = {(key, digest) for key, owner, digest in everyone if owner == 0}
        distinct = {(key, owner) for key, owner, digest in everyone if (key, digest) not in first}
        pieces = {}
        for key, tensor in self._tensors.items():
            owner, piece = self._owner(tensor)[0], piece_of(tensor, key)
            if (owner == 0 or (key, owner) in distinct) and is_writer(tensor, key):
                pieces[rank_key(key, owner)] = piece
        locations = [
            location
            for number, batch in enumerate(_batches(pieces))
            for location in dcp.write_pieces(folder, f"__{self._ranks.index}_{number}_", batch)
        ]
        receipt = {
            "tensors": {key: [torch_name(piece.local.dtype), piece.shape] for key, piece in pieces.items()},
            "locations": locations,
            "files": {name: checksum(folder / name) for name in sorted({each.file for each in locations})},
        }
        write_synced(_receipt_file(folder, self._ranks.index), json.dumps(receipt))


def _layout(tensor: DTensor) -> Any:
    return tensor.shape, tensor.device_mesh, tensor.placements


def _batches(pieces: dict[str, dcp.Piece]) -> Iterator[dict[str, dcp.Piece]]:
    batch, size = {}, 0
    for key, piece in pieces.items():
        if piece.local.numel():
            batch[key], size = piece, size + piece.local.nbytes
        if size >= _FILE_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def _receipt_file(folder: Path, index: int) -> Path:
    # Receipts can be large and only the coordinator needs them, so they go through files.
    return folder / f"__{index}.json"


def merge_receipts(folder: Path, rank_count: int) -> dict[str, Any]:
    """Write the metadata of what all ranks wrote, and return the checksum of every file."""
    tensors: dict[str, Any] = {}
    files: dict[str, Any] = {}
    locations = []
    for index in range(rank_count):
        file = _receipt_file(folder, index)
        receipt = json.loads(file.read_bytes())
        file.unlink()
        for key, (dtype, shape) in receipt["tensors"].items():
            if tensors.setdefault(key, (torch_constant(dtype), shape)) != (torch_constant(dtype), shape):
                raise HSDPError(f"The ranks disagree about the shape or dtype of '{key}'.")
        locations += [dcp.Location(*location) for location in receipt["locations"]]
        files |= receipt["files"]
    missing = {key: prod(shape) for key, (_, shape) in tensors.items()}
    for location in locations:
        missing[location.key] -= prod(location.size)
    for key in filter(missing.get, missing):
        raise HSDPError(f"Only some ranks hold their part of '{key}'. Pass the same objects on every rank.")
    dcp.write_metadata(folder, tensors, locations)
    return {dcp.METADATA_FILE: checksum(folder / dcp.METADATA_FILE), **files}
