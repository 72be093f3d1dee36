"""`hsdp export`: Hugging Face's files from a checkpoint, in one process."""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import nn
from tqdm import tqdm  # type: ignore[import-untyped]

from ..errors import HSDPError, printable
from ..huggingface import adapters
from ..huggingface.description import (
    CONFIG,
    GENERATION_CONFIG,
    Description,
    as_json,
    read_description,
    rebuilt,
)
from ..huggingface.saved_names import saving_steps
from ..options import DTYPE_NAMES
from .export import write_files
from .export_folder import drafted
from .folder import STATE_FOLDER, as_path
from .locks import lock_timeout
from .names import listed
from .ranks import ModelRanks
from .safetensors_stream import write_steps
from .saved_weights import SavedWeights
from .source import opened
from .values import torch_name

_IN_A_PROGRAM = "In a program, build the model on its base, and call load() and save_pretrained()."


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a path that save() wrote, or a trainer's checkpoint folder")
    parser.add_argument("folder", help="where the files go")
    parser.add_argument(
        "--dtype",
        type=lambda name: DTYPE_NAMES.get(name, name),
        choices=DTYPE_NAMES.values(),
        help="of the weights, also as fp16, bf16, fp32 or fp64 (default: as they were saved)",
    )
    parser.add_argument(
        "--config",
        help="for a checkpoint without one: config.json or adapter_config.json, its folder, or a hub model",
    )


def run(options: argparse.Namespace) -> int:
    root, folder = as_path(options.checkpoint), as_path(options.folder)
    root = root / STATE_FOLDER if (root / STATE_FOLDER).is_dir() else root
    if root.resolve() == folder.resolve():
        raise HSDPError(f"'{folder}' is the checkpoint itself. Export to another folder.")
    ranks = ModelRanks(nn.Module(), "Exporting")
    with opened(root, ranks, (), {}) as source, ranks.fail_together():
        if source.is_plain_dcp:
            raise HSDPError(
                f"torch wrote '{root}', and does not say which part is the model. {_IN_A_PROGRAM}"
            )
        weights = SavedWeights(source, ranks, options.dtype and getattr(torch, options.dtype))
        description = read_description(options.config) if options.config else _saved_description(weights)
        # A config from the checkpoint itself fits, even if a subclass has added tensors of its own.
        model = _fitting(rebuilt(description), weights, bool(options.config or "adapters" in description))
        notes = weights.check_values(model) + _missing_files(description, model)
        with drafted(folder, lock_timeout(ranks.device)) as draft:
            (_export_adapters if "adapters" in description else _export_all)(
                model, weights, description, draft
            )
    for note in notes:
        print(printable(note), file=sys.stderr)
    print(printable(f"Exported '{root}' to '{folder}'."))
    return 0


def _saved_description(weights: SavedWeights) -> Description:
    """It says at once why a config is missing, since the export may fail for lack of it."""
    description = weights.description or {}
    if "error" not in description:
        return description
    print(printable(f"save() could not store the model's config: {description['error']}"), file=sys.stderr)
    return {}


def _fitting(models: Iterable[nn.Module], weights: SavedWeights, must_fit: bool) -> nn.Module | None:
    problems = []
    for model in models:
        if not (problem := must_fit and weights.misfit(model)):
            return model
        problems.append(f"as a {type(adapters.base_of(model)).__name__}, {problem}")
    if problems:
        raise HSDPError(
            f"The config does not fit the checkpoint: {problems[0]}. Pass that of the trained model, or of "
            f"its adapter, as --config. Otherwise: {_IN_A_PROGRAM}"
        )
    return None


def _missing_files(description: Description, model: nn.Module | None) -> list[str]:
    if not description:
        return ["The checkpoint has no config, so only weights were written. Pass --config to add one."]
    if model is None and description.get("library") == "transformers":
        return ["transformers has no class for this config. Copy the model's Python files into the folder."]
    return []


def _require_held(weights: SavedWeights, names: Iterable[str]) -> None:
    if lacking := [name for name in names if name in weights.left_out]:
        raise HSDPError(f"The checkpoint leaves out the frozen {listed(lacking)}. {_IN_A_PROGRAM}")


def _export_all(
    model: nn.Module | None, weights: SavedWeights, description: Description, folder: Path
) -> None:
    _require_held(weights, weights.left_out)
    weights.require_plain_values()
    folder.mkdir()
    files, library = dict(description.get("files", {})), description.get("library")
    if library == "transformers":
        settings = json.loads(files[CONFIG])
        settings.pop("torch_dtype", None)
        settings["dtype"] = torch_name(weights.dtype_of(model))
        if model is not None and "model_class" not in description:
            settings["architectures"] = [type(model).__name__]
        files[CONFIG] = as_json(settings)
    for name in files.keys() & {CONFIG, GENERATION_CONFIG}:
        (folder / name).write_text(files[name], encoding="utf-8")
    steps = saving_steps(nn.Module() if model is None else model, weights.outline)
    write_steps(
        steps, weights.read, folder / ("diffusion_pytorch_model" if library == "diffusers" else "model")
    )


@torch.no_grad()
def _export_adapters(
    model: nn.Module | None, weights: SavedWeights, description: Description, folder: Path
) -> None:
    """Adapters are small, so PEFT gets them all at once."""
    if model is None:
        raise HSDPError(
            f"Adapters are exported only from a base model that transformers has. {_IN_A_PROGRAM}"
        )
    trained = set(description.get("trained", weights.trained))
    for name, param in model.named_parameters():
        param.requires_grad_(name in trained)
    is_wanted, own = adapters.export_filter(model), model.state_dict(keep_vars=True)
    _require_held(weights, trained)
    names = [name for name, value in own.items() if name in weights.outline and is_wanted(value)]
    state = {name: weights.read(name) for name in tqdm(names, "Reading adapters", unit=" tensors")}
    # PEFT runs a prompt encoder to save its output.
    model.load_state_dict(
        {key: state[key] for key in names if key.startswith("prompt_encoder.")}, False, True
    )
    write_files(model, state, folder)
