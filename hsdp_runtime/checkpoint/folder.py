"""The folder at a checkpoint's path: each save has a subfolder, and a pointer file names the latest."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..compat.dcp import METADATA_FILE
from ..errors import HSDPError
from .manifest import MANIFEST, OUR_FILE, DamagedCheckpoint, write_synced

POINTER = "hsdp-latest"

# Nothing is ever deleted from a folder with another name. In format 1, saves had no numbers.
_OUR_FOLDER = re.compile(r"hsdp-(?:(?P<number>[0-9]{6,})-)?[0-9a-f]{16}")
_VISIBLE_WITHIN_SECONDS = 10.0


def as_path(path: Any) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "://" in text:
        raise HSDPError(f"path must name a folder on a filesystem that all ranks share, not {path!r}.")
    return Path(text).expanduser().absolute()


def make_root(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise HSDPError(f"'{path}' is a file, but a checkpoint is a folder. Choose another path.")
    path.mkdir(parents=True, exist_ok=True)


def becomes_visible(path: Path) -> bool:
    """Whether a file or folder that another rank has made or seen shows on this host within some seconds.

    NFS remembers for a while that a name was missing. Opening a folder makes it ask the server again.
    """
    deadline, pause = time.monotonic() + _VISIBLE_WITHIN_SECONDS, 0.01
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, 1.0))
        for parent in reversed(path.parents):
            with suppress(OSError):
                os.close(os.open(parent, os.O_RDONLY))
    return True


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


def _number(folder: Path) -> int:
    match = _OUR_FOLDER.fullmatch(folder.name)
    return int((match and match["number"]) or 0)


def _subfolders(path: Path) -> list[Path]:
    """The latest first."""
    found = (each for each in path.iterdir() if _OUR_FOLDER.fullmatch(each.name) and not each.is_symlink())
    return sorted(found, key=_number, reverse=True)


def older_folders(path: Path) -> list[Path]:
    """The finished saves before the latest, the latest first. If the pointer is damaged, all of them."""
    finished = [folder for folder in _subfolders(path) if (folder / MANIFEST).exists()]
    with suppress(OSError, HSDPError):
        latest = _follow_pointer(path)
        return [folder for folder in finished if folder != latest and _number(folder) <= _number(latest)]
    return finished


@contextmanager
def fresh_folder(path: Path, keep: int) -> Iterator[Path]:
    """Make a new subfolder of `path`. Unless the block publishes it, it is removed again."""
    with locked(path, exclusive=True):
        # A killed save may have left files that fill the disk, so remove them first.
        _keep_latest(path, keep)
        number = max(map(_number, _subfolders(path)), default=0) + 1
        folder = path / f"hsdp-{number:06}-{secrets.token_hex(8)}"
        folder.mkdir()
        try:
            yield folder
        finally:
            if not (path / POINTER).exists():
                _remove(folder)
            _keep_latest(path, keep)


def _keep_latest(path: Path, keep: int) -> None:
    """Remove all but the latest `keep` finished saves. If the pointer is damaged, remove nothing."""
    with suppress(OSError, HSDPError):
        kept = [_follow_pointer(path), *older_folders(path)][:keep]
        for folder in _subfolders(path):
            if folder not in kept:
                _remove(folder)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        # The manifest goes first, so that a folder that is removed in part does not count as finished.
        (folder / MANIFEST).unlink(missing_ok=True)
        for file in folder.iterdir():
            if OUR_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


def publish(folder: Path) -> None:
    """Make the finished `folder` the latest checkpoint, in one atomic step."""
    write_synced(folder / POINTER, folder.name + "\n")
    # torch before 2.14 syncs the metadata without flushing it first.
    for each in (folder / METADATA_FILE, folder, folder.parent):
        _sync(each)
    os.replace(folder / POINTER, folder.parent / POINTER)
    _sync(folder.parent)


def _sync(path: Path) -> None:
    with suppress(OSError):  # not every filesystem syncs folders
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _follow_pointer(path: Path) -> Path:
    name = (path / POINTER).read_text("utf-8-sig", "replace").strip()
    if not _OUR_FOLDER.fullmatch(name) or not (path / name).is_dir():
        raise DamagedCheckpoint(
            f"'{path / POINTER}' names the subfolder {name[:40]!r}, which is missing. "
            "The file is damaged, or the checkpoint was copied in part."
        )
    return path / name


def current_folder(path: Path) -> Path:
    """The folder that holds the data of the checkpoint at `path`: its latest subfolder, or `path` itself."""
    if (path / POINTER).exists():
        return _follow_pointer(path)
    if (path / MANIFEST).exists() or (path / METADATA_FILE).exists():
        return path
    kind = DamagedCheckpoint if path.is_dir() and older_folders(path) else HSDPError
    raise kind(f"There is no checkpoint at '{path}': '{path / POINTER}' is missing.")
