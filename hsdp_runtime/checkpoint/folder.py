"""The folder at a checkpoint's path: each save has a subfolder, and a pointer file names the latest."""

import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..compat.dcp import METADATA_FILE
from ..errors import HSDPError
from .locks import locked
from .manifest import MANIFEST, OUR_FILE, DamagedCheckpoint, recorded_keep, write_synced

POINTER = "hsdp-latest"
#: The subfolder of a trainer's checkpoint that `save()` writes.
STATE_FOLDER = "hsdp"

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


def _history(path: Path) -> list[Path]:
    """The checkpoints that the path holds, the latest first."""
    with suppress(OSError, HSDPError):
        return [_follow_pointer(path), *older_folders(path)]
    return older_folders(path)


def kept_before(path: Path) -> int:
    """The `keep` of the latest save. If that is not recorded, as many as the path holds."""
    history = _history(path)
    return (recorded_keep(history[0]) or len(history)) if history else 1


@contextmanager
def fresh_folder(path: Path, lock_seconds: float) -> Iterator[Path]:
    """Make a new subfolder of `path`. Unless the block finishes it, it is removed again."""
    with locked(path, lock_seconds, exclusive=True):
        # A killed save may have left files that fill the disk, so remove them first.
        _remove_unfinished(path)
        number = max(map(_number, _subfolders(path)), default=0) + 1
        folder = path / f"hsdp-{number:06}-{secrets.token_hex(8)}"
        folder.mkdir()
        try:
            yield folder
        finally:
            _remove_unfinished(path)


def _remove_unfinished(path: Path) -> None:
    """The manifest is written last, so a subfolder that has one may be a whole checkpoint, and stays."""
    with suppress(OSError):
        history = _history(path)
        for folder in _subfolders(path):
            if folder not in history and not (folder / MANIFEST).exists():
                _remove(folder)


def _remove(folder: Path) -> None:
    with suppress(OSError):
        # The manifest goes first, so that a folder that is removed in part does not count as finished.
        (folder / MANIFEST).unlink(missing_ok=True)
        for file in folder.iterdir():
            if OUR_FILE.fullmatch(file.name):
                file.unlink()
        folder.rmdir()


def publish(folder: Path, keep: int) -> None:
    """Make the finished `folder` the latest checkpoint in one atomic step, and then remove the surplus."""
    path = folder.parent
    kept = [folder, *(each for each in _history(path) if each != folder)][:keep]
    write_synced(folder / POINTER, folder.name + "\n")
    # torch before 2.14 syncs the metadata without flushing it first.
    for each in (folder / METADATA_FILE, folder, path):
        sync(each)
    os.replace(folder / POINTER, path / POINTER)
    sync(path)
    with suppress(OSError):
        for each in _subfolders(path):
            if each not in kept:
                _remove(each)


def sync(path: Path) -> None:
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
