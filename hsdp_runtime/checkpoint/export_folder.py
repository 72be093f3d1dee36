"""The folder that an export goes to. Files are written into a draft inside it, and then moved into place."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import HSDPError
from .folder import sync
from .locks import locked

#: The draft's subfolder for the whole model, such as the joined parts of several stages.
JOINED = "joined"

_DRAFT_PREFIX = ".partial-"
_PART = re.compile(rf"\d{{5}}-\d{{5}}|{JOINED}")
_INDEX = ".safetensors.index.json"
#: The files by which `from_pretrained` finds each kind of export. It applies an adapter to weights beside it.
_KINDS = {
    "an adapter": ("adapter_config.json",),
    "a whole model": (
        "model.safetensors",
        f"model{_INDEX}",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
}


def part_name(stage: int, module: int) -> str:
    """The draft's subfolder for one module of a stage."""
    return f"{stage:05}-{module:05}"


@contextmanager
def new_draft(folder: Path, lock_seconds: float) -> Iterator[Path]:
    """An empty draft, which lasts for the block. Those that killed exports have left are removed first."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder, lock_seconds, exclusive=True):
        for left in folder.glob(f"{_DRAFT_PREFIX}????????"):
            with suppress(OSError):
                if all(_PART.fullmatch(each.name) for each in left.iterdir()):
                    shutil.rmtree(left)
        with tempfile.TemporaryDirectory(None, _DRAFT_PREFIX, folder) as draft:
            yield Path(draft)


@contextmanager
def drafted(folder: Path, lock_seconds: float) -> Iterator[Path]:
    """For one process alone: a folder to make and fill. Its files move into `folder` when the block ends."""
    with new_draft(folder, lock_seconds) as draft:
        yield draft / JOINED
        publish(draft / JOINED, folder)


def publish(draft: Path, folder: Path) -> None:
    """Move the files of `draft` into `folder`, and remove the weights that they replace."""
    _require_one_kind(draft, folder)
    written = [path.relative_to(draft) for path in sorted(draft.rglob("*")) if path.is_file()]
    # PEFT writes an empty model card.
    written = [name for name in written if not (name.name == "README.md" and (folder / name).exists())]
    indexes = [name for name in written if name.name.endswith(_INDEX)]
    replaced = {
        file
        for name in written
        if name in indexes or name.suffix == ".safetensors"
        for file in _weights_named(name.name.partition(".")[0], folder / name.parent)
    }
    for name in written:
        sync(draft / name)
    # With the old index gone first and the new one moved last, a kill leaves no loadable mix of two exports.
    for name in indexes:
        (folder / name).unlink(missing_ok=True)
    for name in sorted(written, key=indexes.__contains__):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(draft / name, folder / name)
    sync(folder)
    for file in replaced.difference(folder / name for name in written):
        file.unlink(missing_ok=True)


def _kinds_in(folder: Path) -> dict[str, str]:
    return {kind: name for kind, names in _KINDS.items() for name in names if (folder / name).exists()}


def _require_one_kind(draft: Path, folder: Path) -> None:
    new = _kinds_in(draft)
    for kind, name in _kinds_in(folder).items():
        if new and kind not in new:
            raise HSDPError(
                f"'{folder}' holds {kind} ({name}), and this export is {next(iter(new))}. from_pretrained() "
                "would mix the two. Export to another folder, or move the earlier export out of this one."
            )


def _weights_named(stem: str, folder: Path) -> list[Path]:
    """The files that a loader would take for the model `stem`: one file, or an index and its shards."""
    index, shards = folder / f"{stem}{_INDEX}", set()
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        shards = set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    own = re.compile(rf"{re.escape(stem)}(\.safetensors)?-\d+-of-\d+\.safetensors")
    return [folder / f"{stem}.safetensors", index, *(folder / name for name in shards if own.fullmatch(name))]
