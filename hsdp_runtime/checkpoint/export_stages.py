"""Joins the exports that the stages of a pipeline have written, each into a folder of its own."""

import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file, save_file

from ..errors import HSDPError


def join_exports(parts: list[Path], folder: Path) -> None:
    """Move the files of `parts` into `folder`. Of those that are not weights, the first part's are taken."""
    is_whole_model = (parts[0] / "config.json").exists()
    weights: dict[Path, list[Path]] = defaultdict(list)
    for part in parts:
        for file in sorted(each for each in part.rglob("*") if each.is_file()):
            target = folder / file.relative_to(part)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file.suffix == ".safetensors":
                weights[target.with_name(target.stem.partition("-")[0])].append(file)
            elif target.exists():
                _require_same_adapter(target, file)
            elif not file.name.endswith(".safetensors.index.json"):
                os.replace(file, target)
    for stem, files in weights.items():
        # transformers and diffusers read many files, so their weights need not pass through one rank.
        (index_files if is_whole_model else _concatenate)(files, stem)


def index_files(files: list[Path], stem: Path) -> None:
    """Make `files` the numbered shards of the weights `stem`, with an index."""
    places: dict[str, str] = {}
    size = sum(file.stat().st_size for file in files)
    for number, file in enumerate(files, 1):
        name = f"{stem.name}-{number:05}-of-{len(files):05}.safetensors"
        with safe_open(file, "pt") as weights:
            places = dict.fromkeys(weights.keys(), name) | places
        os.replace(file, stem.with_name(name))
    index = {"metadata": {"total_size": size}, "weight_map": places}
    stem.with_suffix(".safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))


def _concatenate(files: list[Path], stem: Path) -> None:
    with safe_open(files[0], "pt") as first:
        metadata = first.metadata()
    tensors = {key: tensor for file in reversed(files) for key, tensor in load_file(file).items()}
    save_file(tensors, stem.with_suffix(".safetensors"), metadata)


def _require_same_adapter(first: Path, other: Path) -> None:
    if first.name == "adapter_config.json" and _settings(first) != _settings(other):
        raise HSDPError(
            "The stages' adapters have different configs. Apply PEFT to the whole model, and then split it."
        )


def _settings(file: Path) -> dict[str, Any]:
    """PEFT writes its sets as lists, in any order."""
    config = json.loads(file.read_bytes())
    return {key: sorted(map(str, each)) if isinstance(each, list) else each for key, each in config.items()}
