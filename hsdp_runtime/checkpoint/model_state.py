"""A model's part of a checkpoint: its `state_dict()`, and the buffers that this leaves out."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ..compat.dcp import EXTRA_STATE
from ..compat.modules import buffer_table, transient_buffer_names, without_compile_wrapper
from ..errors import HSDPError
from ..first_buffers import digest_of, first_digest, note_first_buffers
from ..huggingface.description import Description, describe
from ..huggingface.models import constructor_values, fill_plain_attributes
from ..model import find_sharded, is_unsharded, local_part, uninitialised_tensors, weights_changed
from ..provenance import forget, note_base, note_no_base, note_trained, was_trained
from ..recompute.huggingface import cache_as_given
from .frozen import is_left_out, with_scales
from .names import listed, name_clash, plain_name
from .pieces import fingerprint, piece_of
from .reader import Reader
from .values import Node, encode, is_tensor
from .writer import MODEL_KEY, Writer

#: The fields of the model's structure that only `hsdp export` reads.
DESCRIPTION, OPAQUE = "huggingface", "opaque"


def _name_of(key: str) -> str:
    """A key starts with its module's position in the rank's list, which is no part of the name."""
    return plain_name(key.partition(".")[2])


class ModelState:
    """A rank's modules, under the names that their contents have without any wrappers."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._model = nn.ModuleList(
            each.module if isinstance(each, DistributedDataParallel) else each for each in modules
        )
        if is_unsharded(self._model):
            raise HSDPError("It works on the shards. Call it outside `with model.unsharded():`.")
        self._uninitialised = set(map(id, uninitialised_tensors(self._model)))
        self.params: dict[str, torch.Tensor] = {}
        for key, param in self._model.named_parameters(remove_duplicate=False):
            if self.params.setdefault(_name_of(key), param) is not param:
                raise name_clash([_name_of(key)])
        # Each module makes its own, since its hooks may not expect a prefix.
        self._states = [module.state_dict(keep_vars=True) for module in self._model]
        self._persistent = [
            (plain_name(key), value) for state in self._states for key, value in state.items()
        ]
        self._transient = [
            (_name_of(f"{prefix}.{name}"), buffer)
            for prefix, module in self._model.named_modules(remove_duplicate=False)
            for name, buffer in buffer_table(module).items()
            if name in transient_buffer_names(module) and buffer is not None
        ]
        self._first_digests = {
            _name_of(f"{prefix}.{name}"): digest
            for prefix, module in self._model.named_modules(remove_duplicate=False)
            for name in sorted(transient_buffer_names(module))
            if (digest := first_digest(module, name))
        }
        self.values = dict(self._persistent)
        self.names = list(self.values)
        #: The frozen weights that `stage` has found the checkpoint to lack, and what it has in their place.
        self.left_out: dict[str, Node] = {}
        #: The non-persistent buffers that `stage` has found to differ from the saved ones.
        self.left_alone: list[str] = []

    def _lacks_values(self, value: Any) -> bool:
        return id(value) in self._uninitialised or (isinstance(value, nn.Parameter) and value.is_meta)

    def require_values(self) -> None:
        for name in (name for name, value in self._persistent if self._lacks_values(value)):
            raise HSDPError(f"'{name}' was built on the meta device and has no values to save yet.")

    def save(self, writer: Writer, left_out: Mapping[str, Node]) -> None:
        self.require_values()
        with_values = [
            (name, buffer)
            for name, buffer in self._transient
            if not (buffer.is_meta or id(buffer) in self._uninitialised)
        ]
        structure: dict[str, Any] = {
            part: {
                name: left_out.get(name) or writer.encode(value, f"model.{name}")
                for name, value in _once_each(values).items()
            }
            for part, values in (("state", self._persistent), ("transient", with_values))
        }
        structure |= {"first": self._first_digests, DESCRIPTION: self._description()}
        structure["trained"] = [name for name, param in self.params.items() if was_trained(param)]
        # Packed bytes mean something without their class only if their scales are saved beside them.
        structure[OPAQUE] = [
            name
            for name, param in self.params.items()
            if (each := find_sharded(param)) and each.encoding.is_packed and not each.encoding.extra_state()
        ]
        writer.add_structure(structure, MODEL_KEY)

    def _description(self) -> Description | None:
        model = without_compile_wrapper(self._model[0])
        with cache_as_given(model):
            return describe(model)

    def stage(self, reader: Reader, all_names: Collection[str], device: torch.device) -> Callable[[], None]:
        """Check and read everything, and return the function that puts it into the model.

        `all_names` also has the names in the other stages of a pipeline.
        """
        stages = reader.json_of_each_stage(MODEL_KEY)
        saved = ChainMap(*(each["state"] for each in stages))
        saved_transient = ChainMap(*(each["transient"] for each in stages))
        saved_first = ChainMap(*(each.get("first", {}) for each in stages))
        self.left_out = self._find_left_out(saved, reader.is_plain_dcp)
        if missing := [name for name in self.names if name not in saved and name not in self.left_out]:
            raise HSDPError(f"The checkpoint is of a different model: it lacks {listed(missing)}.")
        if unknown := [name for name in saved if name not in all_names]:
            raise HSDPError(
                f"The checkpoint is of a different model: this one lacks {listed(unknown)}. "
                "If it is one stage of a pipeline, pass group=."
            )
        staged: dict[int, tuple[str, Node, torch.Tensor]] = {}

        def read(name: str, node: Node, current: torch.Tensor) -> torch.Tensor:
            first, first_node, value = staged.get(id(current), (name, None, current))
            if node == first_node:
                return value
            _check_fit(name, node, current, reader)
            own = reader.tensor(node, current)
            # torch stores tied weights once for each name, and so do the stages of a pipeline.
            if first_node is not None and _fingerprint(own, name) != _fingerprint(value, name):
                raise HSDPError(f"'{name}' is tied to '{first}' in this model, but not in the checkpoint.")
            return staged.setdefault(id(current), (name, node, own))[2]

        states = [state.copy() for state in self._states]
        for state, present in zip(states, self._states, strict=True):
            vars(state).update(vars(present))  # the modules' versions
            for key, current in present.items():
                name = plain_name(key)
                is_free_form = name.endswith(EXTRA_STATE) or not isinstance(current, torch.Tensor)
                if name in self.left_out:
                    del state[key]
                else:
                    state[key] = (
                        reader.decode(saved[name]) if is_free_form else read(name, saved[name], current)
                    )
        transient = self._stage_transient(reader, saved_transient, saved_first)
        trained = {name for each in stages for name in each.get("trained", ())}

        def apply() -> None:
            self._note_provenance(trained, are_left_out_checked=not reader.is_plain_dcp)
            self._apply(states, transient, device)

        return apply

    def _note_provenance(self, trained: Collection[str], are_left_out_checked: bool) -> None:
        """What is read does not become the base, since a later save may remove this checkpoint."""
        for name, param in self.params.items():
            if name not in self.left_out:
                note_no_base(param)
                note_trained([param], name in trained)
            elif are_left_out_checked:
                forget(param)
                note_base(param, local_part(param))

    def _find_left_out(self, saved: Mapping[str, Node], is_plain_dcp: bool) -> dict[str, Node]:
        left_out = {name: saved[name] for name in self.names if is_left_out(saved.get(name))}
        if is_plain_dcp:  # torch's `ignore_frozen_params` leaves no trace
            frozen = {name for name, param in self.params.items() if not param.requires_grad}
            left_out = {name: None for name in with_scales(self.values, frozen) if name not in saved}
        if empty := [name for name in left_out if self._lacks_values(self.values[name])]:
            raise HSDPError(
                f"The checkpoint leaves out the frozen {listed(empty)}, for which this model has no values "
                "yet. First load the base model, as with load_pretrained()."
            )
        return left_out

    def _stage_transient(
        self, reader: Reader, saved: Mapping[str, Node], saved_first: Mapping[str, str]
    ) -> dict[int, torch.Tensor]:
        """New values for the non-persistent buffers that are empty or hold training state, by their ids.

        A model computes the others from its settings, which may have changed since the save.
        """
        empty = {id(each) for _, each in self._transient if each.is_meta or id(each) in self._uninitialised}
        with torch.random.fork_rng(devices=[]):
            constants = constructor_values(self._model) if empty else {}
        values = {
            id(buffer): value
            for (module, name), value in constants.items()
            if id(buffer := buffer_table(module).get(name)) in empty
        }
        for name, buffer in self._transient:
            node, computed = saved.get(name), values.get(id(buffer))
            is_blank = id(buffer) in empty and computed is None
            fits = node and reader.describe(node, buffer) == (buffer.dtype, buffer.shape)
            must_load = is_blank and buffer.is_meta
            if must_load and not node:
                raise HSDPError(f"The buffer '{name}' is on the meta device, and the checkpoint lacks it.")
            if node and (fits or must_load):
                _check_fit(name, node, buffer, reader)
                value, own = reader.tensor(node, buffer), buffer if computed is None else computed
                own_first = self._first_digests.get(name) if computed is None else digest_of(computed)
                if is_blank or _is_state(own, own_first, value, saved_first.get(name)):
                    values[id(buffer)] = value
                elif _fingerprint(value, name) != _fingerprint(own, name):
                    self.left_alone.append(name)
        return values

    @torch.no_grad()
    def _apply(self, states: list[Any], transient: dict[int, torch.Tensor], device: torch.device) -> None:
        for param in self._model.parameters():
            # Swap the contents, so that tied weights stay tied and an optimizer keeps its parameters.
            if param.is_meta:
                real = nn.Parameter(torch.empty_like(param, device=device), param.requires_grad)
                vars(real).update(vars(param))
                torch.utils.swap_tensors(param, real)
        pairs = zip(states, self._states, strict=True)
        values = {id(present[key]): state[key] for state, present in pairs for key in state} | transient
        replaced: dict[int, torch.Tensor] = {}
        for module in self._model.modules():
            table = buffer_table(module)
            for name, buffer in table.items():
                if buffer is not None and id(buffer) in values:
                    if id(buffer) not in replaced:
                        replaced[id(buffer)] = _filled(buffer, values[id(buffer)], device)
                    table[name] = replaced[id(buffer)]
        for module, state in zip(self._model, states, strict=True):
            module.load_state_dict(state, strict=False) if self.left_out else module.load_state_dict(state)
        for sharded in filter(None, map(find_sharded, self.params.values())):
            sharded.uninitialised = False
        fill_plain_attributes(self._model)
        note_first_buffers(self._model)
        weights_changed(self.params.values())


def _fingerprint(tensor: torch.Tensor, name: str) -> str:
    return fingerprint(piece_of(tensor if tensor.layout == torch.strided else tensor.to_dense(), name))


def _is_state(own: torch.Tensor, own_first: str | None, saved: torch.Tensor, saved_first: str | None) -> bool:
    """Whether a buffer started alike in both jobs, and then changed in the one that saved it."""
    if saved_first:
        return (own_first or digest_of(own)) == saved_first != digest_of(saved)
    # Its start is not on record. Counters and sums start at zero, which of a DTensor this rank cannot tell.
    return not isinstance(own, DTensor) and not own.cpu().to_dense().bool().any()


def _once_each(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Several of a rank's modules may have a buffer of one name, if they agree on its value."""
    found: dict[str, Any] = {}
    for name, value in values:
        first = found.setdefault(name, value)
        if first is not value and encode(first, name, _fingerprint) != encode(value, name, _fingerprint):
            raise name_clash([name])
    return found


def _filled(buffer: torch.Tensor, value: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `value` into `buffer` and return that, or return a new tensor if `buffer` cannot take it."""
    if buffer.is_meta or buffer.shape != value.shape or buffer.is_inference():
        return value.to(device if buffer.is_meta else buffer.device, buffer.dtype)
    if buffer.layout == torch.strided and 0 in buffer.stride():  # expanded, as position ids are
        return value.to(buffer.device, buffer.dtype)
    return buffer.copy_(value)


def _check_fit(name: str, node: Node, current: torch.Tensor, reader: Reader) -> None:
    if not is_tensor(node):
        raise HSDPError(f"The checkpoint is of a different model: its '{name}' is not a tensor.")
    dtype, shape = reader.describe(node, current)
    grows = not isinstance(current, nn.Parameter) and current.shape == (0,)  # a buffer yet to be sized
    grows |= ".quant_state." in name  # bitsandbytes keeps a weight's settings there, as text
    # One-byte dtypes and packed weights hold quantised values, which a cast would not convert.
    casts = all(each.is_floating_point and each.itemsize > 1 for each in (dtype, current.dtype))
    casts &= not ((sharded := find_sharded(current)) and sharded.encoding.is_packed)
    if (shape != current.shape and not grows) or (dtype != current.dtype and not casts):
        raise HSDPError(
            f"The checkpoint is of a different model: its '{name}' is {dtype} of shape {list(shape)}, "
            f"but this model's is {current.dtype} of shape {list(current.shape)}."
        )
