"""The files of a checkpoint: a pointer file names a subfolder, and that holds the data and a manifest."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..compat.dcp import METADATA_FILE
from ..errors import HSDPError

FORMAT_VERSION = 1
POINTER = "hsdp-latest"
MANIFEST = "manifest.json"

# Nothing is ever deleted that does not have one of these names.
_OUR_FOLDER = re.compile(r"hsdp-[0-9a-f]{16}")
_OUR_FILE = re.compile(r"__[\d_]+\.(distcp|json)|\.metadata(\.tmp)?|manifest\.json|hsdp-latest")


def as_path(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "://" in text:
        raise HSDPError(f"path must name a folder on a filesystem that all ranks share, not {path!r}.")
    return Path(text).expanduser()


@contextmanager
def locked(path: Path, exclusive: bool) -> Iterator[None]:
    """Lock `path` against other jobs' saves, if the filesystem can. The lock ends with its process."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            # A forked child shares the descriptor, so closing it would not release the lock.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


@contextmanager
def fresh_folder(path: Path) -> Iterator[Path]:
    """Make a new subfolder of `path`.

    If the block publishes it, the older subfolders are removed afterwards. If not, the new one is.
    """
    if path.exists() and not path.is_dir():
        raise HSDPError(f"'{path}' is a file, but a checkpoint is a folder. Choose another path.")
    path.mkdir(parents=True, exist_ok=True)
    with locked(path, exclusive=True):
        # A killed save may have left files that fill the disk, so remove them first.
        _remove_stale(path)
        folder = path / f"hsdp-{secrets.token_hex(8)}"
        folder.mkdir()
        try:
            yield folder
        finally:
            if not (path / POINTER).exists():
                _remove(folder)
            _remove_stale(path)


def _remove_stale(path: Path) -> None:
    """Remove the subfolders that the pointer does not name. If the pointer is damaged, remove nothing."""
    with suppress(OSError, HSDPError):
        current = _follow_pointer(path)
        for folder in path.iterdir():
            if _OUR_FOLDER.fullmatch(folder.name) and folder != current and not folder.is_symlink():
                _remove(folder)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        for file in folder.iterdir():
            if _OUR_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


def publish(folder: Path, contents: dict[str, Any]) -> None:
    """Finish `folder` with its manifest, and make it the checkpoint in one atomic step."""
    manifest = {"format_version": FORMAT_VERSION, **contents}
    write_synced(folder / MANIFEST, json.dumps({**manifest, "sha256": _digest(manifest)}, indent=1) + "\n")
    write_synced(folder / POINTER, folder.name + "\n")
    # torch before 2.14 syncs the metadata without flushing it first.
    for each in (folder / METADATA_FILE, folder, folder.parent):
        _sync(each)
    os.replace(folder / POINTER, folder.parent / POINTER)
    _sync(folder.parent)


def write_synced(file: Path, text: str) -> None:
    with open(file, "w", encoding="utf-8") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())


def _sync(path: Path) -> None:
    with suppress(OSError):  # not every filesystem syncs folders
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _follow_pointer(path: Path) -> Path:
    name = (path / POINTER).read_text("ascii", "replace").strip()
    if not _OUR_FOLDER.fullmatch(name) or not (path / name).is_dir():
        raise HSDPError(
            f"'{path / POINTER}' names the subfolder {name[:40]!r}, which is missing. "
            "The file is damaged, or the checkpoint was copied in part."
        )
    return path / name


def current_folder(path: Path) -> Path:
    """The subfolder that holds the checkpoint at `path`, which may be that subfolder itself."""
    if (path / POINTER).exists():
        return _follow_pointer(path)
    if (path / MANIFEST).exists():
        return path
    raise HSDPError(f"There is no checkpoint at '{path}': '{path / POINTER}' is missing.")


def read_manifest(folder: Path) -> dict[str, Any]:
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
        version = manifest["format_version"]
        is_newer = version > FORMAT_VERSION
    except FileNotFoundError:
        raise HSDPError(f"'{file}' is missing, or on a filesystem that not all ranks share.") from None
    except (ValueError, TypeError, KeyError) as error:
        raise HSDPError(f"'{file}' is corrupted: {error!r}.") from error
    # A newer format may use other checksums, so the version is checked first.
    if is_newer:
        raise HSDPError(
            f"'{file}' has the newer format version {version}; this release reads up to {FORMAT_VERSION}. "
            "Upgrade hsdp_runtime."
        )
    if manifest.pop("sha256", None) != _digest(manifest):
        raise HSDPError(f"'{file}' is corrupted: its checksum does not match.")
    for name in manifest["files"]:
        if not _OUR_FILE.fullmatch(name):
            raise HSDPError(f"'{file}' lists {name!r}, which is not a file of a checkpoint.")
    return manifest


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def checksum(file: Path) -> dict[str, Any]:
    digest, size = hashlib.sha256(), 0
    with open(file, "rb") as stream:
        while block := stream.read(2**20):
            digest.update(block)
            size += len(block)
    return {"bytes": size, "sha256": digest.hexdigest()}


def verify(file: Path, expected: dict[str, Any]) -> None:
    if not file.is_file():
        raise HSDPError(f"'{file}' is missing.")
    if (size := file.stat().st_size) != expected["bytes"]:
        raise HSDPError(f"'{file}' is truncated or corrupted: it has {size} bytes, not {expected['bytes']}.")
    if checksum(file) != expected:
        raise HSDPError(f"'{file}' is corrupted: its checksum does not match the manifest.")
