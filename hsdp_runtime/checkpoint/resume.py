"""`save` and `load`. docs/checkpoints.md describes the format."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import HSDPError
from ..scheduler.optimizer_guard import require_final_gradients
from .folder import as_path, current_folder, fresh_folder, locked, publish, read_manifest, verify
from .model_state import ModelState
from .optimizer_state import as_optimizers, save_optimizers, stage_optimizers
from .random_state import save_random_state, stage_random_state
from .reader import Reader
from .team import Team
from .writer import Writer, json_tensor, merge_receipts

_EXTRA_KEY = "structure.extra"


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    extra: Any = None,
) -> None:
    """Write a checkpoint into the folder `path`, atomically replacing the one there. Call it on every rank.

    It holds the model, the optimizer, and each rank's buffers, random state and `extra`.
    """
    team = Team(model, f"save() to '{path}'")
    with ExitStack() as stack:
        with team.together():
            require_final_gradients(model.parameters(), "save()")
            root, state = as_path(path), ModelState(model)
            writer = Writer(team, state.params)
            state.save(writer)
            save_optimizers(writer, as_optimizers(optimizer), state.params)
            save_random_state(writer, team.device)
            writer.add(json_tensor(writer.encode(extra, "extra")), _EXTRA_KEY)
        with team.together():
            writer.finish_sums()
            fingerprints = writer.fingerprints()
            name = stack.enter_context(fresh_folder(root)).name if team.leads else None
        names, seats, everyones = zip(*team.share([name, team.seat, fingerprints]), strict=True)
        folder = root / names[0]
        with team.together():
            if not folder.is_dir():
                raise HSDPError(
                    f"The first rank made '{folder.name}', but it is not in '{root}' here. "
                    "Pass the same path on every rank, on a filesystem that they share."
                )
            writer.write(folder, list(everyones))
        with team.together():
            if team.leads:
                publish(folder, {"seats": seats, "files": merge_receipts(folder, team.size)})
                stack.close()  # so that on no rank the call returns while old files are being removed


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> Any:
    """Restore what `save` wrote, on any number of ranks, and return `extra`. Call it on every rank.

    All ranks check and read everything before any of them changes the model or the optimizer.
    """
    team = Team(model, f"load() from '{path}'")
    with ExitStack() as stack, torch.inference_mode(False):
        with team.together():
            require_final_gradients(model.parameters(), "load()")
            root, state, optimizers = as_path(path), ModelState(model), as_optimizers(optimizer)
            name = None
            if team.leads:
                stack.enter_context(locked(root, exclusive=False))
                name = str(current_folder(root).relative_to(root))
        names, seats = zip(*team.share([name, team.seat]), strict=True)
        folder = root / names[0]
        with team.together():
            manifest = read_manifest(folder)
            for file in sorted(manifest["files"])[team.index :: team.size]:
                verify(folder / file, manifest["files"][file])
        with team.together():
            reader = Reader(folder, manifest, team, list(seats), state.params)
            changes = [
                state.stage(reader, team.device),
                *stage_optimizers(reader, optimizers, state.params),
                *stage_random_state(reader, team.device),
            ]
            extra = reader.decode(reader.json(_EXTRA_KEY))
        with team.together():
            _apply(changes)
    return extra


def _apply(changes: list[Callable[[], None]]) -> None:
    try:
        while changes:
            changes.pop(0)()  # dropped one by one, to free its host memory
    except Exception as error:
        raise HSDPError(
            f"The model or the optimizer refused its state, and is now loaded in part: {error!r}"
        ) from error
