"""Writes the pieces that fall to each rank into files, and makes those one checkpoint.

With `wait=False` this runs on another thread, so it uses no device, no mesh and no process group.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from math import prod
from pathlib import Path
from typing import Any

from ..compat import dcp
from ..errors import HSDPError
from .folder import becomes_visible, fresh_folder, kept_before, publish
from .manifest import checksums, write_manifest, write_synced
from .pieces import fingerprint
from .ranks import ModelRanks
from .values import torch_constant, torch_name
from .writer import Entry, rank_key

# All of a file's data is in host memory at once, so files are kept to about this size.
_FILE_BYTES = 2**29


def write_checkpoint(
    root: Path, entries: list[Entry], ranks: ModelRanks, keep: int | None, lock_seconds: float, version: int
) -> None:
    with ExitStack() as stack:
        with ranks.fail_together():
            digests = {entry.key: fingerprint(entry.piece) for entry in entries if entry.has_copies}
            name = (
                stack.enter_context(fresh_folder(root, lock_seconds)).name if ranks.is_coordinator else None
            )
        folder = root / ranks.broadcast(name)
        pieces = _own_pieces(entries, digests, ranks)
        with ranks.fail_together():
            if not becomes_visible(folder):
                raise HSDPError(
                    f"The first rank made '{folder.name}', but it is not in '{root}' here. "
                    "Pass the same path on every rank, on a filesystem that they share."
                )
            _write_pieces(folder, pieces, ranks)
        with ranks.fail_together():
            if ranks.is_coordinator:
                keep = int(keep or kept_before(root))
                _merge_receipts(folder, ranks.size, keep, version)
                publish(folder, keep)
                # Release the lock inside this block, so that no rank returns while it is held.
                stack.close()


def _own_pieces(entries: list[Entry], digests: dict[str, str], ranks: ModelRanks) -> dict[str, dcp.Piece]:
    """This rank's pieces, under the keys that they are stored by. A collective.

    The first copy of a tensor gets the plain key: that is the one on the first rank of the first stage that
    has it. Another copy is left out if it is equal, and else gets its owner's index in its key. Only the
    digests of first copies travel, so the message does not grow with the number of ranks.
    """
    offered = [
        [entry.key, ranks.stage_start, digests.get(entry.key)]
        for entry in entries
        if entry.owner == ranks.stage_start and (entry.has_copies or ranks.index == ranks.stage_start)
    ]
    first_owners: dict[str, int] = {}
    known = set()
    for key, owner, digest in (offer for some in ranks.distinct(offered) for offer in some):
        first_owners[key] = min(owner, first_owners.get(key, owner))
        known.add((key, owner, digest))
    others = [entry for entry in entries if entry.owner != first_owners.get(entry.key)]
    differing = {
        (key, owner)
        for key, _, owner, has_copies, *_ in others
        if not has_copies or (key, first_owners.get(key), digests[key]) not in known
    }
    # A copy that is spread over ranks is written by all of them, even if only one's piece differs.
    spread = [(each.key, each.owner) for each in others if each.has_copies and each.is_distributed]
    for some in ranks.distinct([each for each in spread if each in differing]):
        differing.update((key, owner) for key, owner in some)
    pieces = {}
    for key, piece, owner, *_ in (entry for entry in entries if entry.is_writer):
        if owner == first_owners.get(key):
            pieces[key] = piece
        elif (key, owner) in differing:
            pieces[rank_key(key, owner)] = piece
    return pieces


def _write_pieces(folder: Path, pieces: dict[str, dcp.Piece], ranks: ModelRanks) -> None:
    locations = [
        location
        for number, batch in enumerate(_batches(pieces))
        for location in dcp.write_pieces(folder, f"__{ranks.index}_{number}_", batch)
    ]
    receipt = {
        "dp_rank": ranks.dp_rank,
        "stage": ranks.stage,
        "tensors": {key: [torch_name(piece.local.dtype), piece.shape] for key, piece in pieces.items()},
        "locations": locations,
        "files": {name: checksums(folder / name) for name in sorted({each.file for each in locations})},
    }
    write_synced(_receipt_file(folder, ranks.index), json.dumps(receipt))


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


def _merge_receipts(folder: Path, rank_count: int, keep: int, version: int) -> None:
    """Write the metadata and the manifest of what all ranks wrote."""
    tensors: dict[str, Any] = {}
    files: dict[str, Any] = {}
    locations, dp_ranks, stages = [], [], []
    for index in range(rank_count):
        if not becomes_visible(file := _receipt_file(folder, index)):
            raise HSDPError(
                f"Another rank wrote '{file}', but it does not show here. Use a shared filesystem."
            )
        receipt = json.loads(file.read_bytes())
        file.unlink()
        for key, (dtype, shape) in receipt["tensors"].items():
            if tensors.setdefault(key, (torch_constant(dtype), shape)) != (torch_constant(dtype), shape):
                raise HSDPError(f"The ranks disagree about the shape or dtype of '{key}'.")
        locations += [dcp.Location(*location) for location in receipt["locations"]]
        files |= receipt["files"]
        dp_ranks.append(receipt["dp_rank"])
        stages.append(receipt["stage"])
    missing = {key: prod(shape) for key, (_, shape) in tensors.items()}
    for location in locations:
        missing[location.key] -= prod(location.size)
    for key in filter(missing.get, missing):
        raise HSDPError(f"Only some ranks hold their part of '{key}'. Pass the same objects on every rank.")
    dcp.write_metadata(folder, tensors, locations)
    files[dcp.METADATA_FILE] = checksums(folder / dcp.METADATA_FILE)
    write_manifest(folder, dp_ranks, stages, files, keep, version)
