"""Exports unsharded weights: to rank 0's host memory, or to a folder that `from_pretrained` opens."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from ..comm.pipeline import PipelineGroup
from ..compat.subclasses import is_wrapper
from ..errors import HSDPError
from ..huggingface import adapters, models
from ..huggingface.beside_adapters import add_to_adapter_files, trained_beside_adapters
from ..huggingface.overriding import overriding
from ..huggingface.weight_files import WEIGHTS
from ..model import EXPERTS_REMEDY, as_parameter, full_tensors, topologies_in, unshard
from ..recompute.huggingface import cache_as_given
from .export_folder import JOINED, new_draft, part_name, publish
from .export_stages import join_exports
from .folder import becomes_visible
from .locks import lock_timeout
from .model_tensors import ModelTensors, TensorEntry, listed, on_host
from .names import StageNames, plain_name
from .pieces import fingerprint, piece_of
from .ranks import Model, ModelRanks


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The unsharded `state_dict()`, in host memory, on rank 0; the others get `{}`. Call it on all ranks.

    Tied names share one tensor. Buffers are rank 0's. Parameters that differ between ranks are an error.
    """
    return _collect(ModelTensors(model, "full_state_dict()"), lambda tensor: True)


def save_pretrained(
    model: Model, folder: str | os.PathLike[str], *, group: PipelineGroup | None = None, **options: Any
) -> None:
    """Write what `from_pretrained` opens: the adapters of a PEFT model, or else all weights.

    Call it on all ranks. Rank 0 writes, and all return when it is done. `group` joins the stages of a
    pipeline, for which `model` may be a list of this rank's modules. Each stage's first rank then writes.
    `options` go to the model's own `save_pretrained`.
    """
    ranks = ModelRanks(model, "save_pretrained()", group)
    modules = [ModelTensors(module, "save_pretrained()") for module in ranks.modules]
    names = [plain_name(name) for each in modules for name, _ in each.model.named_parameters()]
    stages = StageNames(ranks, (), names)
    # No rank returns or raises before the draft is removed: torchrun would kill the rank that removes it.
    with ranks.fail_together(), ExitStack() as stack:
        with ranks.fail_together():
            stages.require_unique()
            models.check_saving_options(modules[0].model, options)
            target, name = Path(folder).expanduser(), None
            if ranks.is_coordinator:
                # A write that fails must leave an earlier export as it was.
                name = stack.enter_context(new_draft(target, lock_timeout(ranks.device))).name
        draft = target / ranks.broadcast(name)
        own = [part_name(ranks.stage, index) for index in range(len(modules))]
        with ranks.fail_together():
            for tensors, part in zip(modules, own, strict=True):
                _export(tensors, draft / part, options)
        parts = sorted(draft / part for stage in ranks.distinct(own) for part in stage)
        if ranks.is_coordinator:
            for part in parts:
                _require_visible(part)
            whole, *others = parts
            if others:
                join_exports(parts, whole := draft / JOINED)
            publish(whole, target)


def _export(tensors: ModelTensors, folder: Path, options: dict[str, Any]) -> None:
    trained_beside_adapters(tensors.model)  # it may refuse, and should before anything is gathered
    state = _collect(tensors, adapters.export_filter(tensors.model))
    # PEFT runs a prompt encoder to save its output. Only one rank saves, so all ranks unshard it first.
    with unshard(adapters.prompt_encoders(tensors.model)), tensors.ranks.fail_together():
        if tensors.is_first:
            _require_visible(folder.parent)
            write_files(tensors.model, state, folder, **options)


@contextmanager
def whole_on_first_rank(model: nn.Module, action: str, adapters_only: bool = False) -> Iterator[None]:
    """Let other libraries save the model in their own way. All ranks enter the block, and fail together.

    On the first rank, the `state_dict()` of the model and of its parts has whole weights on the host. On the
    others, their `save_pretrained` methods do nothing.
    """
    tensors = ModelTensors(model, action)
    tensors.is_first = tensors.ranks.is_coordinator  # libraries save on rank 0, wherever it lies in the mesh
    is_wanted = adapters.export_filter(tensors.model) if adapters_only else lambda tensor: True
    values = _gather(tensors, tensors.model.state_dict(keep_vars=True), is_wanted)
    with (
        unshard(adapters.prompt_encoders(tensors.model)),
        tensors.ranks.fail_together(),
        ExitStack() as stack,
    ):
        if tensors.is_first:
            for entry in tensors:
                for module, name in entry.places:
                    hook = partial(_show_whole, name, entry.tensor, values.get(entry))
                    stack.enter_context(module.register_state_dict_post_hook(hook))
        else:
            for module in (
                each for each in tensors.model.modules() if hasattr(type(each), "save_pretrained")
            ):
                stack.enter_context(overriding(module, save_pretrained=lambda *args, **kwargs: None))
        yield


def _show_whole(
    name: str, own: torch.Tensor, whole: torch.Tensor | None, _: Any, state: Any, prefix: str, metadata: Any
) -> None:
    # With `keep_vars=True` the caller asks for the parameter itself, as our own collectives do.
    if prefix + name in state and as_parameter(state[prefix + name]) is not own:
        if whole is None:
            del state[prefix + name]
        else:
            state[prefix + name] = whole


def _require_visible(folder: Path) -> None:
    if not becomes_visible(folder):
        raise HSDPError(f"'{folder}' is not here. Export to a filesystem that all stages share.")


@torch.no_grad()
def _collect(tensors: ModelTensors, is_wanted: Callable[[torch.Tensor], bool]) -> dict[str, Any]:
    state = tensors.model.state_dict(keep_vars=True)
    values = _gather(tensors, state, is_wanted)
    for key, entry in [(key, tensors.entry_of(value)) for key, value in state.items()]:
        if entry in values:
            state[key] = values[entry]
        elif entry:
            del state[key]
        elif isinstance(state[key], torch.Tensor):  # extra state, or the work of a state-dict hook
            state[key] = on_host(state[key])
    return state if tensors.is_first else {}


@torch.no_grad()
def _gather(
    tensors: ModelTensors, state: dict[str, Any], is_wanted: Callable[[torch.Tensor], bool]
) -> dict[TensorEntry | None, torch.Tensor]:
    """Whole copies on the first rank's host of the wanted parameters and buffers in `state`."""
    entries = map(tensors.entry_of, state.values())
    wanted = dict.fromkeys(entry for entry in entries if entry and is_wanted(entry.tensor))
    uninitialised = [entry.name for entry in wanted if entry.uninitialised]
    if uninitialised:
        raise HSDPError(
            f"{tensors.action} found no values in {listed(uninitialised)}, built on the meta device. "
            "Call load_pretrained(), load() or init_weights() first."
        )
    if differing := _differing(tensors, wanted):
        raise HSDPError(
            f"{tensors.action} would keep only one rank's {listed(entry.name for entry in differing)}, "
            f"though the ranks have different values. save() keeps them all. {EXPERTS_REMEDY} If they "
            "are meant to be equal, take them out of ignored_params, or broadcast one rank's values first."
        )
    sharded = full_tensors(entry.sharded for entry in wanted if entry.sharded)
    values = {
        tensors.entry_of(param.param): param.encoding.export(full)
        for param, full in sharded
        if tensors.is_first
    }
    return values | {entry: entry.read() for entry in wanted if not entry.sharded}


def _differing(tensors: ModelTensors, entries: Iterable[TensorEntry]) -> list[TensorEntry]:
    """The parameters for which the data-parallel ranks have different values under one name."""
    channels = [topology.channel for topology in topologies_in(tensors.model)]
    # `hsdp()` keeps all others equal: it leaves only those that it ignores, or shards over a smaller mesh.
    suspects = [
        entry
        for entry in entries
        if (entry.sharded.wider_topology if entry.sharded else isinstance(entry.tensor, nn.Parameter))
    ]
    if not (channels and suspects):
        return []
    digests = [fingerprint(piece_of(entry.read(), entry.name)) for entry in suspects]
    found = max(channels, key=lambda channel: len(channel.ranks)).distinct(digests)
    columns = zip(*(digests for digests, _ in found), strict=True)
    mine = [index for index, column in enumerate(columns) if len(set(column)) > 1]
    return [suspects[index] for index in sorted(set().union(*tensors.ranks.distinct(mine)))]


def write_files(model: nn.Module, state: dict[str, Any], folder: Path, **options: Any) -> None:
    """Write the whole weights in `state` into a new folder, from this process alone."""
    folder.mkdir()
    if not adapters.is_peft_model(model):
        for key in (key for key, value in state.items() if is_wrapper(value)):
            raise HSDPError(
                f"'{key}' is a {type(state[key]).__name__}, which safetensors cannot hold. "
                "Use torch.save on the result of full_state_dict()."
            )
    if (
        models.is_transformers_model(model)
        or models.is_diffusers_model(model)
        or adapters.is_peft_model(model)
    ):
        with cache_as_given(model):
            models.write(model, state, folder, options)
        add_to_adapter_files(model, trained_beside_adapters(model), state, folder)
        return
    once: dict[int, str] = {}
    for key, value in state.items():
        if not isinstance(value, torch.Tensor):
            raise HSDPError(f"'{key}' is not a tensor, which safetensors cannot hold. Use full_state_dict().")
        once.setdefault(id(value), key)
    save_file({key: state[key].contiguous() for key in once.values()}, folder / WEIGHTS, {"format": "pt"})
