"""Finds a checkpoint's safetensors files, on disk or on the hub, and reads single tensors from them."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from ..errors import HSDPError

WEIGHTS = "model.safetensors"
ADAPTER = "adapter_model.safetensors"
#: Where a checkpoint starts. transformers prefers a single file to an index, and diffusers the reverse.
_MAIN_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
# Opening a file parses its whole header, but the pages that were read stay in memory until it is closed.
# So files stay open until this much has been read from them.
_MOST_MAPPED_BYTES = 2**24


class WeightFiles:
    """Opening one checks every file's header and length, but reads no weights."""

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        revision: str | None,
        subfolder: str = "",
        variant: str | None = None,
    ) -> None:
        if not isinstance(name_or_folder, str | os.PathLike):
            raise HSDPError(f"Pass a folder or the name of a model on the hub, not {name_or_folder!r}.")
        self.name = os.fspath(name_or_folder)
        path = Path(self.name).expanduser()
        find = finder(self.name, revision)
        #: The path of a file that lies beside the weights, if there is one.
        self.find: Callable[[str], Path | None] = lambda name: find(Path(subfolder, name).as_posix())
        #: Each tensor's shape and dtype, as a meta tensor.
        self.meta_tensors: dict[str, torch.Tensor] = {}
        self._paths: dict[str, Path] = {}
        self._opened: dict[Path, Any] = {}
        self._mapped_bytes = 0
        names = [*(_with_variant(name, variant) for name in _MAIN_FILES), ADAPTER]
        main = path if path.is_file() else next(filter(None, map(self.find, names)), None)
        if main is None and not subfolder and self.find("model_index.json"):
            raise HSDPError(
                f"'{self.name}' is a diffusers pipeline. Name one of its models, such as subfolder='unet'."
            )
        if main is None and not path.exists():
            raise HSDPError(
                f"'{self.name}' is not a folder, and no safetensors weights of that name were found on the "
                "hub or in its cache."
            )
        if main is None:
            raise HSDPError(
                f"'{Path(self.name, subfolder)}' has none of {', '.join(names)}. Only safetensors are read: "
                "convert other formats with from_pretrained() and save_pretrained(), and use load() for "
                "what save() wrote."
            )
        self.holds_adapter = main.name == ADAPTER
        if main.suffix == ".json":
            self._open_index(main)
        else:
            self._open(main, None)
        #: The files that hold the tensors.
        self.paths = list(dict.fromkeys(self._paths.values()))

    def _open_index(self, index: Path) -> None:
        by_file: dict[str, list[str]] = {}
        try:
            for key, name in json.loads(index.read_text(encoding="utf-8"))["weight_map"].items():
                by_file.setdefault(name, []).append(key)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise HSDPError(f"'{index}' is not an index of safetensors files: {error!r}") from error
        for name, keys in by_file.items():
            path = None if Path(name).is_absolute() or ".." in Path(name).parts else self.find(name)
            if path is None:
                raise HSDPError(f"'{index}' lists '{name}', which is not in its folder.")
            self._open(path, keys)

    def _open(self, path: Path, keys: list[str] | None) -> None:
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys() if keys is None else keys:
                    part = file.get_slice(key)
                    shape = part.get_shape()
                    dtype = (part[:0] if shape and all(shape) else file.get_tensor(key)).dtype
                    self.meta_tensors[key] = torch.empty(shape, dtype=dtype, device="meta")
                    self._paths[key] = path
        except (SafetensorError, OSError) as error:
            raise HSDPError(f"'{path}' is damaged, incomplete or not a safetensors file: {error}") from error

    def read(self, key: str) -> torch.Tensor:
        """A memory-mapped tensor. Only the rows that are used get read."""
        path = self._paths[key]
        if path not in self._opened:
            self._opened[path] = safe_open(path, "pt")
        tensor = self._opened[path].get_tensor(key)
        self._mapped_bytes += tensor.nbytes
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._opened, self._mapped_bytes = {}, 0
        return tensor


def _with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return f"{stem}.{variant}.{suffix}" if variant else name


def finder(name: str, revision: str | None = None) -> Callable[[str], Path | None]:
    """What gives the path of a file in the folder or hub model `name`, or beside the file `name`."""
    path = Path(name).expanduser()
    return _on_disk(path) if path.exists() else _on_hub(name, revision)


def _on_disk(path: Path) -> Callable[[str], Path | None]:
    folder = path.parent if path.is_file() else path
    return lambda name: folder / name if (folder / name).is_file() else None


def _on_hub(repository: str, revision: str | None) -> Callable[[str], Path | None]:
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError
    except ImportError as error:
        raise HSDPError(
            f"'{repository}' is not a folder, and the hub needs huggingface_hub: {error}"
        ) from error

    def find(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except EntryNotFoundError:  # also when offline, with the file not in the cache
            return None
        except Exception as error:
            raise HSDPError(
                f"'{repository}' is not a folder, and the hub cannot serve it: {error}"
            ) from error

    return find
