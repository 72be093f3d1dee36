"""Finds the checkpoint at a path and opens it on every rank. If it is damaged, looks for a whole one."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..compat import dcp
from ..errors import HSDPError
from .folder import becomes_visible, current_folder, older_folders
from .locks import lock_timeout, locked
from .manifest import MANIFEST, DamagedCheckpoint, Manifest, sha256_of
from .plain_dcp import structure_of, verify_archive
from .ranks import ModelRanks
from .writer import MODEL_KEY


class Source:
    """An open checkpoint. Its storage verifies whatever this rank reads."""

    def __init__(self, folder: Path, index_file: str, ranks: ModelRanks) -> None:
        #: Whether `torch.distributed.checkpoint` wrote it alone, so that it has no manifest.
        self.is_plain_dcp = index_file != MANIFEST
        #: The parts of the structure that are not stored in the checkpoint, but were worked out.
        self.structure: dict[str, Any] = {}
        if self.is_plain_dcp:
            self.dp_ranks, self.stages, self.version = [0], [0], 0
            self.storage = _open_storage(folder, partial(verify_archive, folder))
            if MODEL_KEY in self.storage.tensors:
                raise DamagedCheckpoint(f"'{folder / MANIFEST}' is missing.")
        else:
            manifest = Manifest(folder)
            self.dp_ranks, self.stages, self.version = manifest.dp_ranks, manifest.stages, manifest.version
            for name in sorted(manifest.files)[ranks.index :: ranks.size]:
                manifest.verify_size(name)
            manifest.verify(dcp.METADATA_FILE)
            self.storage = _open_storage(folder, manifest.verify)


def _open_storage(folder: Path, verify: dcp.Verify) -> dcp.Storage:
    try:
        return dcp.Storage(folder, verify)
    except Exception as error:
        raise HSDPError(f"'{folder / dcp.METADATA_FILE}' cannot be read: {error}.") from error


@contextmanager
def opened(
    root: Path, ranks: ModelRanks, names: Collection[str], params: Mapping[str, torch.Tensor]
) -> Iterator[Source]:
    """Open the latest checkpoint at `root`, for a model whose `state_dict()` has these `names`."""
    with ExitStack() as stack:
        try:
            with ranks.fail_together():
                found = None
                if ranks.is_coordinator:
                    stack.enter_context(locked(root, lock_timeout(ranks.device), exclusive=False))
                    file = _index_file(current_folder(root))
                    found = str(file.relative_to(root)), _identity(file)
            name, identity = ranks.broadcast(found)
            with ranks.fail_together():
                _require_same(file := root / name, identity)
                source = Source(file.parent, file.name, ranks)
                if source.is_plain_dcp:
                    source.structure = structure_of(source.storage, names, params)
            yield source
        except DamagedCheckpoint as error:
            if (whole := _first_whole(root, ranks)) is None:
                raise
            raise DamagedCheckpoint(f"{error} '{whole}' is whole: pass that path to load it.") from error


def _index_file(folder: Path) -> Path:
    """The file that lists the others: our manifest, or else torch's metadata."""
    for name in (MANIFEST, dcp.METADATA_FILE):
        if (folder / name).exists():
            return folder / name
    raise DamagedCheckpoint(f"'{folder / MANIFEST}' is missing.")


def _identity(file: Path) -> str:
    return sha256_of(file, 0, file.stat().st_size)


def _require_same(file: Path, identity: str) -> None:
    if not becomes_visible(file):
        raise HSDPError(f"'{file}' is missing, or on a filesystem that not all ranks share.")
    if _identity(file) != identity:
        raise DamagedCheckpoint(
            f"'{file}' differs from the first rank's. One of them is corrupted, or is of another checkpoint."
        )


def _first_whole(root: Path, ranks: ModelRanks) -> Path | None:
    """The latest of the older checkpoints whose files all match their checksums. The ranks share the work."""
    names = []
    with suppress(OSError):
        names = [folder.name for folder in older_folders(root)] if ranks.is_coordinator else []
    for name in ranks.broadcast(names):
        with suppress(HSDPError):
            with ranks.fail_together():
                manifest = Manifest(root / name)
                for file in sorted(manifest.files)[ranks.index :: ranks.size]:
                    manifest.verify(file)
            return root / name
    return None
