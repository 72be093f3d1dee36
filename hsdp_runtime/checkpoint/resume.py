"""`save` and `load`. docs/checkpoints.md describes the format."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..errors import HSDPError
from ..model import require_final_gradients
from .folder import as_path, current_folder, fresh_folder, locked, publish, read_manifest, verify
from .model_state import ModelState
from .optimizer_state import as_optimizers, save_optimizers, stage_optimizers
from .random_state import save_random_state, stage_random_state
from .ranks import ModelRanks
from .reader import Reader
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
    ranks = ModelRanks(model, f"save() to '{path}'")
    with ExitStack() as stack:
        with ranks.fail_together():
            require_final_gradients(model.parameters(), "save()")
            root, state = as_path(path), ModelState(model)
            writer = Writer(ranks, state.params)
            state.save(writer)
            save_optimizers(writer, as_optimizers(optimizer), state.params)
            save_random_state(writer, ranks.device)
            writer.add(json_tensor(writer.encode(extra, "extra")), _EXTRA_KEY)
        with ranks.fail_together():
            writer.reduce_partials()
            fingerprints = writer.fingerprints()
            name = stack.enter_context(fresh_folder(root)).name if ranks.is_coordinator else None
        names, dp_ranks, all_fingerprints = zip(
            *ranks.all_gather([name, ranks.dp_rank, fingerprints]), strict=True
        )
        folder = root / names[0]
        with ranks.fail_together():
            if not folder.is_dir():
                raise HSDPError(
                    f"The first rank made '{folder.name}', but it is not in '{root}' here. "
                    "Pass the same path on every rank, on a filesystem that they share."
                )
            writer.write(folder, list(all_fingerprints))
        with ranks.fail_together():
            if ranks.is_coordinator:
                publish(folder, {"seats": dp_ranks, "files": merge_receipts(folder, ranks.size)})
                # Remove the old files inside this block, so that no rank returns before they are gone.
                stack.close()


def load(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> Any:
    """Restore what `save` wrote, on any number of ranks, and return `extra`. Call it on every rank.

    All ranks check and read everything before any of them changes the model or the optimizer.
    """
    ranks = ModelRanks(model, f"load() from '{path}'")
    with ExitStack() as stack, torch.inference_mode(False):
        with ranks.fail_together():
            require_final_gradients(model.parameters(), "load()")
            root, state, optimizers = as_path(path), ModelState(model), as_optimizers(optimizer)
            name = None
            if ranks.is_coordinator:
                stack.enter_context(locked(root, exclusive=False))
                name = str(current_folder(root).relative_to(root))
        names, dp_ranks = zip(*ranks.all_gather([name, ranks.dp_rank]), strict=True)
        folder = root / names[0]
        with ranks.fail_together():
            manifest = read_manifest(folder)
            for file in sorted(manifest["files"])[ranks.index :: ranks.size]:
                verify(folder / file, manifest["files"][file])
        with ranks.fail_together():
            reader = Reader(folder, manifest, ranks, list(dp_ranks), state.params)
            changes = [
                state.stage(reader, ranks.device),
                *stage_optimizers(reader, optimizers, state.params),
                *stage_random_state(reader, ranks.device),
            ]
            extra = reader.decode(reader.json(_EXTRA_KEY))
        with ranks.fail_together():
            _apply(changes)
    return extra


def _apply(changes: list[Callable[[], None]]) -> None:
    try:
        while changes:
            # Drop each change as soon as it is applied, to free its host memory.
            changes.pop(0)()
    except Exception as error:
        raise HSDPError(
            f"The model or the optimizer refused its state, and is now loaded in part: {error!r}"
        ) from error
