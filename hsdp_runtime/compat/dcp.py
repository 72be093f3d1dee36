"""The storage layer of `torch.distributed.checkpoint`, driven without its collectives.

Its collectives send pickles over a process group. In a job with no CPU backend they would use the device.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from math import prod
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast

import torch
from torch.distributed.checkpoint import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.filesystem import _StorageInfo, _StoragePrefix
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from ..errors import HSDPError

METADATA_FILE = ".metadata"
#: The suffix of the `state_dict()` key that holds the result of `get_extra_state()`.
EXTRA_STATE = "_extra_state"
#: Modules that torch's wrappers put into the names of the parameters inside them.
WRAPPER_NAMES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})


class Piece(NamedTuple):
    """A rectangular slice of a tensor of `shape`. It starts at `offset`, and `local` holds its values."""

    local: torch.Tensor
    offset: Sequence[int]
    shape: Sequence[int]


class Location(NamedTuple):
    """Where a piece was written, as JSON-ready data."""

    key: str
    offset: Sequence[int]
    size: Sequence[int]
    file: str
    start: int
    length: int


def _chunk(offset: Sequence[int], size: Sequence[int]) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(offset), torch.Size(size))


class _Planner:
    """What the storage layer asks of a planner: the memory behind each item."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        self._pieces = pieces

    def resolve_data(self, item: WriteItem) -> torch.Tensor:
        local = self._pieces[item.index.fqn].local
        # The attributes of a tensor subclass would be pickled with it, so write a plain copy.
        return torch.empty(local.shape, dtype=local.dtype, device="cpu").copy_(local)

    def resolve_tensor(self, item: Any) -> torch.Tensor:
        box = zip(item.dest_offsets, item.lengths, strict=True)
        return self._pieces[item.dest_index.fqn].local[tuple(slice(at, at + length) for at, length in box)]

    def commit_tensor(self, item: Any, tensor: torch.Tensor) -> None:
        """There is nothing to do, because the reader wrote straight into the destination."""


class _Writer(FileSystemWriter):
    def storage_meta(self) -> StorageMeta:
        # torch's own version records the folder's absolute path, which must not be saved.
        return StorageMeta()


@cache
def can_store(dtype: torch.dtype) -> bool:
    """Whether tensors of this dtype can be written and read. torch has some that it only knows by name."""
    try:
        sample = torch.zeros(dtype.itemsize, dtype=torch.uint8, device="cpu").view(dtype)
        torch.save(torch.empty_like(sample).copy_(sample), stream := io.BytesIO())
        sample.copy_(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    except Exception:
        return False
    return True


def write_pieces(folder: Path, prefix: str, pieces: Mapping[str, Piece]) -> list[Location]:
    """Write and sync one file, whose name starts with `prefix`. All its data is in host memory at once."""
    items = [
        WriteItem(
            MetadataIndex(key, offset),
            WriteItemType.SHARD,
            tensor_data=TensorWriteData(
                _chunk(offset, local.shape), TensorProperties(local.dtype), torch.Size(shape)
            ),
        )
        for key, (local, offset, shape) in pieces.items()
    ]
    plan = SavePlan(items, storage_data=_StoragePrefix(prefix))
    locations = []
    for result in (
        _Writer(folder, per_thread_copy_ahead=0).write_data(plan, cast(Any, _Planner(pieces))).wait()
    ):
        key, at = result.index.fqn, result.storage_data
        piece = pieces[key]
        locations.append(
            Location(key, piece.offset, piece.local.shape, at.relative_path, at.offset, at.length)
        )
    return locations


def write_metadata(
    folder: Path, tensors: Mapping[str, tuple[torch.dtype, Sequence[int]]], locations: Iterable[Location]
) -> None:
    entries: dict[str, Any] = {
        key: TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), [])
        for key, (dtype, shape) in tensors.items()
    }
    results = []
    for key, offset, size, file, start, length in locations:
        entries[key].chunks.append(_chunk(offset, size))
        results.append(WriteResult(MetadataIndex(key, offset), length, _StorageInfo(file, start, length)))
    _Writer(folder).finish(Metadata(entries), [results])


class _MetadataUnpickler(pickle.Unpickler):
    """Builds the records that metadata consists of, and calls nothing else."""

    _HELPERS = (
        ("torch", "Size"),
        ("torch.serialization", "_get_layout"),
        (_StorageInfo.__module__, _StorageInfo.__name__),
    )

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._HELPERS:
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # where torch saved it
            return PurePosixPath
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == Metadata.__module__ and name.isidentifier():
            found = super().find_class(module, name)
            if isinstance(found, type) and found.__module__ == module:
                return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which is no part of checkpoint metadata")


#: Takes a file's name, and the start and length of the bytes that are about to be read. It raises on damage.
Verify = Callable[[str, int, int], None]


class Storage:
    """The tensors and pickled objects in a folder."""

    def __init__(self, folder: Path, verify: Verify) -> None:
        with open(folder / METADATA_FILE, "rb") as file:
            metadata = _MetadataUnpickler(file).load()
        self._folder, self._verify = folder, verify
        self._entries: dict[str, Any] = metadata.state_dict_metadata
        self._locations: dict[MetadataIndex, _StorageInfo] = metadata.storage_data
        self.tensors = {
            key: (entry.properties.dtype, entry.size)
            for key, entry in self._entries.items()
            if isinstance(entry, TensorStorageMetadata)
        }
        #: For each key, the keys that led to it in the nested dict that torch flattened.
        self.paths = {key: (metadata.planner_data or {}).get(key, (key,)) for key in self._entries}
        self._reader = FileSystemReader(folder)
        self._reader.set_up_storage_reader(metadata, False)

    def _verified(self, index: MetadataIndex) -> _StorageInfo:
        at = self._locations[index]
        self._verify(at.relative_path, at.offset, at.length)
        return at

    def read(self, key: str, into: Piece) -> None:
        if into.local.numel():
            wanted = [_chunk(into.offset, into.local.shape)]
            items = create_read_items_for_chunk_list(key, self._entries[key], wanted)
            if sum(prod(item.lengths) for item in items) < into.local.numel():
                raise HSDPError(f"The checkpoint holds only a part of '{key}'.")
            for item in items:
                self._verified(item.storage_index)
            self._reader.read_data(LoadPlan(items), cast(Any, _Planner({key: into}))).wait()

    def read_object(self, key: str) -> Any:
        """A value that is not a tensor. It is read with the restrictions of `weights_only`."""
        at = self._verified(MetadataIndex(key))
        with open(self._folder / at.relative_path, "rb") as file:
            file.seek(at.offset)
            return torch.load(io.BytesIO(file.read(at.length)), map_location="cpu", weights_only=True)
