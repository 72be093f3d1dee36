"""`load_pretrained()`: check a checkpoint against the model, then let each rank read its own rows."""

import logging
import os
from collections.abc import Iterable

import torch
from torch import nn

from ..checkpoint.model_tensors import ModelTensors, TensorEntry, listed
from ..errors import HSDPError, printable
from ..first_buffers import note_first_buffers
from ..huggingface import adapters, models
from ..huggingface.base_weights import note_drawn
from ..huggingface.conversion import Conversion, KeyMap, key_map_for
from ..huggingface.weight_files import WeightFiles
from ..model import ShardedParam, box_of, find_sharded
from ..patterns import name_matches
from ..provenance import forget, note_trained
from ..recompute.huggingface import cache_as_given
from .copies import require_equal_copies
from .untying import require_no_optimizer, separable_head, untie
from .weights import adapter_steps, initialise


@torch.no_grad()
def load_pretrained(
    model: nn.Module,
    name_or_folder: str | os.PathLike[str],
    *,
    ignore: str | Iterable[str] = (),
    revision: str | None = None,
    subfolder: str = "",
    variant: str | None = None,
) -> None:
    """Fill `model` from safetensors in a folder or on the hub. Call it on all ranks.

    Heads that the model lacks are skipped. Any other tensor that only one side has is an error, unless the
    model declares it optional or a pattern in `ignore`, such as "classifier.*", matches its name. Whatever
    is then still without values is initialised as by `init_weights()`.
    """
    tensors = ModelTensors(model, "load_pretrained()")
    with tensors.ranks.fail_together():
        tensors.require_shards()
        files = WeightFiles(name_or_folder, revision, subfolder, variant)
    require_equal_copies(tensors.ranks, files.paths, files.name)
    with tensors.ranks.fail_together():
        patterns = [ignore] if isinstance(ignore, str) else list(ignore)
        match = _Match(tensors, files, patterns)
    # Each rank has compared only its own rows of the head and the embedding.
    if (head := match.head) and any(tensors.ranks.distinct(match.head_differs)):
        with tensors.ranks.fail_together():
            require_no_optimizer(head)
        untie(tensors.model, match.base, head)
        tensors = ModelTensors(model, "load_pretrained()")
        with tensors.ranks.fail_together():
            match = _Match(tensors, files, patterns)
        match.notes.append("untied the head from the embedding, since the checkpoint has different values")
    with tensors.ranks.fail_together():
        # An adapter's file has no base weights, so an uninitialised base model must stay uninitialised.
        rest = [
            entry
            for entry in tensors
            if entry.uninitialised and entry not in match.sources and not files.holds_adapter
        ]
        added = adapters.added_modules(tensors.model)
        late = [entry for entry in rest if all(module in added for module, _ in entry.places)]
        early = [entry for entry in rest if any(module not in added for module, _ in entry.places)]
        # Adapters are initialised after loading. Raise now if that will fail, before anything changes.
        adapter_steps(tensors, late)
        with cache_as_given(tensors.model):
            generation = models.generation_config_in(match.base, files.find("generation_config.json"))
    # Buffers need no random numbers. If only they are left, a fixed seed spares the caller's generator.
    draws = any(isinstance(entry.tensor, nn.Parameter) for entry in early)
    initialise(tensors, early, None if draws else 0)
    with tensors.ranks.fail_together():
        for conversion in match.conversions:
            match.load(conversion)
    for entry in () if files.holds_adapter else match.sources:
        forget(entry.tensor)
    tensors.commit([*early, *match.sources])
    if files.holds_adapter:
        note_trained(entry.tensor for entry in match.sources if isinstance(entry.tensor, nn.Parameter))
    note_drawn(entry.tensor for entry in early)
    if late:
        # Committing has replaced the unsharded tensors, so they are looked up again.
        tensors, names = ModelTensors(model, "load_pretrained()"), {entry.name for entry in late}
        late = [entry for entry in tensors if entry.name in names]
        initialise(tensors, late, None)
        tensors.commit(late)
    if not files.holds_adapter:
        match.key_map.remember()
        models.note_origin(match.base, files.name, generation)
        adapters.note_base(tensors.model, files.name)
        models.fill_plain_attributes(tensors.model)
        note_first_buffers(tensors.model)
    if match.notes and tensors.is_first:
        notice = f"load_pretrained() from '{files.name}' {', and '.join(match.notes)}."
        logging.getLogger("hsdp_runtime").warning(printable(notice))


class _Match:
    """Where each of the model's tensors comes from. Making one checks everything and changes nothing."""

    def __init__(self, tensors: ModelTensors, files: WeightFiles, ignore: list[str]) -> None:
        self._files, self._ignore = files, ignore
        self.base = adapters.base_of(tensors.model)
        #: The output layer if it can be untied, and whether this rank has found that it must be.
        self.head, self.head_differs = None if files.holds_adapter else separable_head(self.base), False
        #: The scales of quantised weights, each with its weight and that one's key for it.
        self._scales: dict[str, tuple[ShardedParam, str]] = {}
        if files.holds_adapter:
            state = adapters.adapter_state(tensors.model, files.meta_tensors)
            self.key_map = KeyMap(state)
        else:
            state = adapters.base_state(self.base)
            for name, sharded in [(name, find_sharded(value)) for name, value in state.items()]:
                if sharded is not None:
                    for key, value in sharded.encoding.extra_state().items():
                        state[f"{name}.{key}"], self._scales[f"{name}.{key}"] = value, (sharded, key)
            self.key_map = key_map_for(self.base, state)
        self._state = state
        self._entries = {name: tensors.entry_of(value) for name, value in state.items()}
        #: Each entry that the checkpoint fills, with the name and the conversion that it does so by.
        self.sources: dict[TensorEntry, tuple[str, Conversion]] = {}
        self.conversions: list[Conversion] = []
        self._names: set[str] = set()
        unexpected: list[str] = []
        for conversion in self.key_map.conversions(
            key for key in files.meta_tensors if not self._ignores(key)
        ):
            unexpected += self._add(conversion)
        missing = [
            name
            for name, entry in self._entries.items()
            if entry not in self.sources and name not in self._names and not self._ignores(name)
        ]
        self._check_names(*self.key_map.unexplained(missing, unexpected))
        #: The harmless differences between the checkpoint and the model, in words.
        self.notes = [f"skipped {listed(unexpected)}, which the model has no use for"] if unexpected else []
        self.notes += [f"found no values for the optional {listed(missing)}"] if missing else []

    def _ignores(self, name: str) -> bool:
        return any(name_matches(name, pattern) for pattern in self._ignore)

    def _add(self, conversion: Conversion) -> list[str]:
        """Check and record `conversion`, and return the names for which the model has no place."""
        if conversion.name not in self._state:
            return [] if self._ignores(conversion.name) else [conversion.name]
        try:
            meta_tensors = conversion.run(self._files.meta_tensors.__getitem__)
        except Exception as error:
            if self._ignores(conversion.name):
                return []
            raise HSDPError(
                f"'{conversion.name}' cannot be put together from {listed(conversion.keys)}. Fetch the "
                f"checkpoint again, or leave this tensor out with `ignore`. {error}"
            ) from error
        meta_tensors = {name: meta for name, meta in meta_tensors.items() if not self._ignores(name)}
        for name in filter(self._state.__contains__, meta_tensors):
            self._check_fit(name, meta_tensors[name])
            if name in self._names:
                raise HSDPError(
                    f"'{self._files.name}' has '{name}' twice, once as {listed(conversion.keys)}. Leave one "
                    "of them out with `ignore`, by a name that only the checkpoint has."
                )
            self._names.add(name)
            entry = self._entries[name]
            if entry in self.sources:
                self._check_tie(entry, name, conversion)
            elif entry:
                self.sources[entry] = name, conversion
        self.conversions.append(conversion)
        return [name for name in meta_tensors if name not in self._state]

    def _check_fit(self, name: str, found: torch.Tensor) -> None:
        expected, entry = self._state[name], self._entries[name]
        if entry and entry.can_quantise(found):  # that makes its scales too
            self._names.update(key for key, (owner, _) in self._scales.items() if owner is entry.sharded)
        elif entry and (
            found.shape != expected.shape
            or _is_quantised(found) != _is_quantised(expected)
            or (entry.is_packed and found.dtype != expected.dtype)
        ):
            raise HSDPError(
                f"'{name}' is {found.dtype} {list(found.shape)} in '{self._files.name}' but {expected.dtype} "
                f"{list(expected.shape)} in the model. Build it from the checkpoint's config, or leave "
                "this tensor out with `ignore`."
            )

    def _check_tie(self, entry: TensorEntry, name: str, conversion: Conversion) -> None:
        first_name, first = self.sources[entry]
        rows = entry.sharded.rows if entry.sharded and not entry.sharded.parallel_spec else ...
        ours, theirs = conversion.run(self._files.read)[name], first.run(self._files.read)[first_name]
        if torch.equal(ours[rows], theirs[rows]):
            return
        if (self.head, "weight") in entry.places:
            self.head_differs = True
        else:
            raise HSDPError(
                f"'{first_name}' and '{name}' are tied in the model but differ in '{self._files.name}'. "
                "Build the model without the tie, or leave one of them out with `ignore`."
            )

    def _check_names(self, missing: list[str], unexpected: list[str]) -> None:
        problems = [f"the checkpoint lacks {listed(missing)}"] if missing else []
        problems += [f"the model has no place for {listed(unexpected)}"] if unexpected else []
        if problems or not self._names:
            raise HSDPError(
                f"'{self._files.name}' does not fit this {type(self.base).__name__}: "
                f"{'; '.join(problems) or 'nothing is left to load'}. Where that is intended, as with a new "
                "head, pass patterns for these names, such as ignore=['classifier.*']."
            )

    def load(self, conversion: Conversion) -> None:
        entry = self._entries[conversion.name]
        sharded = entry and self._is_source(conversion.name, conversion) and entry.sharded
        if sharded and conversion.stacks_rows and not sharded.encoding.is_packed:
            box = box_of(sharded.spec)
            for row, place in enumerate(sharded.local, box[0].start):
                place.copy_(conversion.run(self._files.read, row)[conversion.name][0][box[1:]])
            return
        for name, full in conversion.run(self._files.read).items():
            entry = self._entries.get(name)
            if entry and self._is_source(name, conversion):
                entry.write(full)
            elif name in self._scales and name in self._names:
                owner, key = self._scales[name]
                owner.encoding.load_extra_state({key: full})
            elif name in self._names and not entry:  # extra state, which only its module knows how to take
                self.base.load_state_dict({name: full.clone()}, strict=False)

    def _is_source(self, name: str, conversion: Conversion) -> bool:
        entry = self._entries[name]
        return entry is not None and self.sources.get(entry) == (name, conversion)


def _is_quantised(tensor: torch.Tensor) -> bool:
    """Whether `tensor` holds one-byte values. They need their scales, so a cast cannot convert them."""
    return tensor.itemsize == 1 and tensor.dtype != torch.bool
