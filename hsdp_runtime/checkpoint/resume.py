"""`save` and `load`. docs/contributing/checkpoint-format.md describes the format."""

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
from . import background, frozen
from .between_steps import require_between_steps
from .claims import claim_path
from .files import write_checkpoint
from .folder import as_path, make_root
from .locks import lock_timeout
from .manifest import FORMAT_VERSION, WHOLE_FORMAT
from .model_state import ModelState
from .names import StageNames, listed
from .optimizer_state import as_optimizers, save_optimizers, stage_optimizers
from .random_state import save_random_state, stage_random_state
from .ranks import Model, ModelRanks, modules_of
from .reader import Reader
from .source import opened
from .values import Node
from .writer import EXTRA_KEY, Writer, copy_to_host, json_tensor


def save(
    path: str | os.PathLike[str],
    model: Model,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    extra: Any = None,
    *,
    wait: bool = True,
    keep: int | None = None,
    trainable_only: bool = False,
    group: PipelineGroup | None = None,
) -> Future[None] | None:
    """Add a checkpoint to the folder `path`, atomically, and keep the latest `keep`. Call it on every rank.

    By default the path keeps as many as it did before, and a new path keeps one.
    A checkpoint has the model, the optimizer, and each rank's buffers, random state and `extra`. With
    `wait=False` this returns a future once the state is on the host, and another thread writes the files.
    `trainable_only` leaves out the base model's frozen weights, which the model that loads must have already.
    `group` joins the stages of a pipeline, for which `model` may be a list of this rank's modules.
    """
    action = f"save() to '{path}'"
    require_between_steps(nn.ModuleList(modules_of(model, action)))
    ranks = ModelRanks(model, action, group)
    switches = {"wait": wait, "trainable_only": trainable_only}
    with ranks.fail_together():
        require_final_gradients(ranks.parameters(), "save()")
        background.raise_unreported_failure()
        _check_options(switches, keep)
        root, state, optimizers = as_path(path), ModelState(ranks.modules), as_optimizers(optimizer)
        frozen.note_unwatched_training(state.params.values(), optimizers)
    stages = StageNames(ranks, state.names, state.params)
    passed = ranks.distinct({name: bool(value) for name, value in switches.items()})
    for name in (name for name in switches if passed[0][name] != passed[-1][name]):
        raise HSDPError(f"{action} failed: Some ranks passed {name}=False and others did not.")
    left_out = _leave_out_frozen(state, ranks) if trainable_only else {}
    with ranks.fail_together():
        writer = Writer(ranks, state.params)
        state.save(writer, left_out)
        save_optimizers(writer, optimizers, state.params)
        save_random_state(writer, ranks.device)
        writer.add(json_tensor(writer.encode(extra, "extra")), EXTRA_KEY)
    with ranks.fail_together():
        writer.reduce_partials()
        stages.require_unique()
        if ranks.is_coordinator:
            make_root(root)
            claim_path(root, ranks, state.params)
        entries = writer.entries() if wait else copy_to_host(writer.entries(), ranks.device)
    rest = keep, lock_timeout(ranks.device), FORMAT_VERSION if trainable_only else WHOLE_FORMAT
    if wait:
        write_checkpoint(root, entries, ranks, *rest)
        return None
    return background.start(partial(write_checkpoint, root, entries, ranks.for_another_thread(), *rest))


def _leave_out_frozen(state: ModelState, ranks: ModelRanks) -> dict[str, Node]:
    with ranks.fail_together():
        state.require_values()
        own = frozen.needed_parameters(nn.ModuleList(ranks.modules), state.params)
    unneeded = state.params.keys() - set().union(*ranks.distinct(own))
    return frozen.fingerprints(frozen.with_scales(state.values, unneeded), ranks)


def _check_options(switches: dict[str, Any], keep: Any) -> None:
    for name, value in switches.items():
        if value not in (True, False):
            raise HSDPError(f"{name} must be True or False, not {value!r}.")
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
        if source.version > WHOLE_FORMAT:
            frozen.require_same(state.left_out, {name: state.values[name] for name in state.left_out}, ranks)
        with ranks.fail_together():
            _apply(changes)
    if source.is_plain_dcp and state.left_out and ranks.index == ranks.stage_start:
        logging.getLogger("hsdp_runtime").warning(
            "load() kept this model's own values of the frozen %s, which the checkpoint lacks. It has no "
            "record of them, so check that they are the ones that it was trained on.",
            listed(state.left_out),
        )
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
