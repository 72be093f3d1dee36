"""A checkpoint's manifest: the ranks that saved it, and the checksums of its files."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import HSDPError

#: Format 3 leaves out frozen weights. A checkpoint that holds them all is format 2, which more releases read.
FORMAT_VERSION, WHOLE_FORMAT = 3, 2
MANIFEST = "manifest.json"
#: Nothing is ever deleted or read that does not have one of these names.
OUR_FILE = re.compile(r"__[\d_]+\.(distcp|json)|(\.metadata|manifest\.json)(\.tmp)?|hsdp-latest")

# Each block has a checksum of its own, so that a rank that reads a part of a file need not check the rest.
_BLOCK_BYTES = 2**24
_READ_BYTES = 2**20


class DamagedCheckpoint(HSDPError):
    """A file is missing or has changed, so an older checkpoint may be of use."""


def write_synced(file: Path, text: str) -> None:
    with open(file, "w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())


def write_manifest(
    folder: Path,
    dp_ranks: list[int],
    stages: list[int],
    files: dict[str, Any],
    keep: int = 1,
    version: int = WHOLE_FORMAT,
) -> None:
    fields = {"format_version": version, "dp_ranks": dp_ranks, "stages": stages, "files": files}
    fields["keep"] = keep
    # A folder that has a manifest counts as finished, so the file gets its name only when it is whole.
    draft = folder / f"{MANIFEST}.tmp"
    write_synced(draft, json.dumps({**fields, "sha256": _digest(fields)}, indent=1) + "\n")
    draft.rename(folder / MANIFEST)


def recorded_keep(folder: Path) -> int | None:
    """How many checkpoints the path was to hold when `folder` was saved, if its manifest says."""
    with suppress(OSError, HSDPError):
        return _read_fields(folder / MANIFEST).get("keep")
    return None


def checksums(file: Path) -> dict[str, Any]:
    """The file's entry in the manifest."""
    size = file.stat().st_size
    blocks = [sha256_of(file, start, _BLOCK_BYTES) for start in range(0, size, _BLOCK_BYTES)]
    return {"bytes": size, "block_bytes": _BLOCK_BYTES, "sha256": blocks}


def sha256_of(file: Path, start: int, length: int) -> str:
    digest = hashlib.sha256()
    with open(file, "rb") as stream:
        stream.seek(start)
        while part := stream.read(min(length, _READ_BYTES)):
            digest.update(part)
            length -= len(part)
    return digest.hexdigest()


def _digest(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _read_fields(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
        version = fields["format_version"]
        is_newer = version > FORMAT_VERSION
    except FileNotFoundError:
        raise DamagedCheckpoint(f"'{file}' is missing.") from None
    except (ValueError, TypeError, KeyError) as error:
        raise DamagedCheckpoint(f"'{file}' is corrupted: {error!r}.") from error
    # A newer format may use other checksums, so the version is checked first.
    if is_newer:
        raise HSDPError(
            f"'{file}' has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade hsdp_runtime."
        )
    if fields.pop("sha256", None) != _digest(fields):
        raise DamagedCheckpoint(f"'{file}' is corrupted: its checksum does not match.")
    for name in fields["files"]:
        if not OUR_FILE.fullmatch(name):
            raise HSDPError(f"'{file}' lists {name!r}, which is not a file of a checkpoint.")
    return _from_format_1(fields) if version == 1 else fields


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Format 1 has no pipelines, and one checksum for each whole file."""
    files = {
        name: {"bytes": entry["bytes"], "block_bytes": entry["bytes"], "sha256": [entry["sha256"]]}
        for name, entry in fields["files"].items()
    }
    return fields | {"dp_ranks": fields["seats"], "stages": [0] * len(fields["seats"]), "files": files}


class Manifest:
    """Checks the files in `folder` as this host sees them, since each host may have a copy of its own."""

    def __init__(self, folder: Path) -> None:
        fields = _read_fields(folder / MANIFEST)
        self.version: int = fields["format_version"]
        #: For each rank that saved, its data-parallel rank and its pipeline stage.
        self.dp_ranks: list[int] = fields["dp_ranks"]
        self.stages: list[int] = fields["stages"]
        self.files: dict[str, Any] = fields["files"]
        self._folder = folder
        self._verified: set[tuple[str, int]] = set()

    def verify_size(self, name: str) -> None:
        file = self._folder / name
        if name not in self.files:
            raise HSDPError(f"The checkpoint needs {name!r}, for which its manifest has no checksum.")
        if not file.is_file():
            raise DamagedCheckpoint(f"'{file}' is missing.")
        if (size := file.stat().st_size) != (expected := self.files[name]["bytes"]):
            raise DamagedCheckpoint(
                f"'{file}' is truncated or corrupted: it has {size} bytes, not {expected}."
            )

    def verify(self, name: str, start: int = 0, length: int | None = None) -> None:
        """Check the blocks that hold these bytes of a file, by default all of it."""
        if name not in self.files:
            self.verify_size(name)
        file, entry = self._folder / name, self.files[name]
        size, stop = entry["block_bytes"], entry["bytes"] if length is None else start + length
        for block in range(start // size, -(-stop // size)):
            if (name, block) not in self._verified:
                self.verify_size(name)
                if sha256_of(file, block * size, size) != entry["sha256"][block]:
                    raise DamagedCheckpoint(
                        f"'{file}' is corrupted: its checksum does not match the manifest."
                    )
                self._verified.add((name, block))
