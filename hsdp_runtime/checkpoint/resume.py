"""`save` and `load`. docs/checkpoints.md describes the format."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..comm.pipeline import PipelineGroup
from ..errors import HSDPError
from ..model import require_final_gradients
from . import background
from .between_steps import require_between_steps
from .claims import claim_path
from .files import write_checkpoint
from .folder import as_path, make_root
from .locks import lock_timeout
from .model_state import ModelState
from .names import StageNames, listed
from .optimizer_state import as_optimizers, save_optimizers, stage_optimizers
from .random_state import save_random_state, stage_random_state
from .ranks import Model, ModelRanks, modules_of
from .reader import Reader
from .source import opened
from .writer import EXTRA_KEY, Writer, copy_to_host, json_tensor


def save(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    extra: Any = None,
    *,
    wait: bool = True,
    keep: int | None = None,
    group: PipelineGroup | None = None,
) -> Future[None] | None:
    """Add a checkpoint to the folder `path`, atomically, and keep the latest `keep`. Call it on every rank.

    By default the path keeps as many as it did before, and a new path keeps one.
    A checkpoint has the model, the optimizer, and each rank's buffers, random state and `extra`. With
    `wait=False` this returns a future once the state is on the host, and another thread writes the files.
    `group` joins the stages of a pipeline, for which `model` may be a list of this rank's modules.
    """
    action = f"save() to '{path}'"
    require_between_steps(nn.ModuleList(modules_of(model, action)))
    ranks = ModelRanks(model, action, group)
    with ranks.fail_together():
        require_final_gradients(ranks.parameters(), "save()")
        background.raise_unreported_failure()
        _check_options(wait, keep)
        root, state = as_path(path), ModelState(ranks.modules)
        writer = Writer(ranks, state.params)
        state.save(writer)
        save_optimizers(writer, as_optimizers(optimizer), state.params)
        save_random_state(writer, ranks.device)
        writer.add(json_tensor(writer.encode(extra, "extra")), EXTRA_KEY)
    stages, waits = StageNames(ranks, state.names, state.params), ranks.distinct(bool(wait))
    with ranks.fail_together():
        writer.reduce_partials()
        if len(waits) > 1:
            raise HSDPError("Some ranks passed wait=False and others did not.")
        stages.require_unique()
        if ranks.is_coordinator:
            make_root(root)
            claim_path(root, ranks, state.params)
        entries = writer.entries() if wait else copy_to_host(writer.entries(), ranks.device)
    seconds = lock_timeout(ranks.device)
    if wait:
        write_checkpoint(root, entries, ranks, keep, seconds)
        return None
    return background.start(
        partial(write_checkpoint, root, entries, ranks.for_another_thread(), keep, seconds)
    )


def _check_options(wait: Any, keep: Any) -> None:
    if wait not in (True, False):
        raise HSDPError(f"wait must be True or False, not {wait!r}.")
    if keep is not None and (not isinstance(keep, Integral) or isinstance(keep, bool) or keep < 1):
        raise HSDPError(f"keep must be a number of checkpoints, 1 or more, not {keep!r}.")


def load(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    group: PipelineGroup | None = None,
) -> Any:
    """Restore what `save` wrote, on any number of ranks, and return `extra`. Call it on every rank.

    `path` may also be a folder that `torch.distributed.checkpoint` wrote from `get_state_dict`.
    All ranks check and read everything before any of them changes the model or the optimizer.
    """
    ranks = ModelRanks(model, f"load() from '{path}'", group)
    with torch.inference_mode(False):
        with ranks.fail_together():
            require_final_gradients(ranks.parameters(), "load()")
            background.wait()
            root, state, optimizers = as_path(path), ModelState(ranks.modules), as_optimizers(optimizer)
        stages = StageNames(ranks, state.names, state.params)
        with opened(root, ranks, stages.names, state.params) as source:
            reader = Reader(source, ranks, state.params)
            with ranks.fail_together():
                stages.require_unique()
                changes = [
                    state.stage(reader, stages.names, ranks.device),
                    *stage_optimizers(reader, optimizers, state.params),
                    *stage_random_state(reader, ranks.device),
                ]
                extra = reader.decode(reader.json(EXTRA_KEY))
        with ranks.fail_together():
            _apply(changes)
    if state.left_alone and ranks.index == ranks.stage_start:
        logging.getLogger("hsdp_runtime").warning(
            "load() kept this model's own values of the non-persistent %s, which differ from the saved ones. "
            "A buffer that holds training state must be persistent.",
            listed(state.left_alone),
        )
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
