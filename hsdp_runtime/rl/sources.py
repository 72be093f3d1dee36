"""What `stream_weights` makes each entry of a state from: a tensor as it is, or a layer with its adapters."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..checkpoint.names import plain_name
from ..compat.modules import (
    CALL,
    COMPILED_CALL,
    CONVERT,
    buffer_table,
    child_table,
    parameter_table,
    set_buffer_table,
    set_parameter_table,
)
from ..errors import HSDPError
from ..huggingface import adapters
from ..huggingface.beside_adapters import trained_beside_adapters
from ..huggingface.models import is_instance, is_transformers_model
from ..model import as_parameter
from .dequantising import is_quantised, is_transposed, shape_of

#: The whole value of each of a model's tensors.
Wholes = Mapping[Tensor, Tensor]
#: What PEFT puts before a model's own names in an adapter's file.
_PEFT_PREFIX = "base_model.model."


class Source(NamedTuple):
    #: The tensor whose shape, and whose claim to stay in fp32, the entry has.
    like: Tensor
    #: The model's tensors that it is made from.
    inputs: tuple[Tensor, ...]
    #: Makes this entry, and perhaps others, from their whole values, which it may overwrite.
    merge: Callable[[Wholes], dict[str, Tensor]] | None = None

    def outline(self) -> Tensor:
        return torch.empty(shape_of(self.like), device="meta")


def _state_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    state = module.state_dict(keep_vars=True)
    tensors = {key: as_parameter(value) for key, value in state.items() if isinstance(value, Tensor)}
    # A 4-bit weight is dequantised, so its scales are left out.
    scales = tuple(f"{key}." for key, value in tensors.items() if is_quantised(value))
    return {prefix + plain_name(key): value for key, value in tensors.items() if not key.startswith(scales)}


def adapter_sources(model: Any) -> dict[str, Source]:
    """The active adapter and what is trained beside it, by their keys in an adapter's file."""
    state = model.state_dict(keep_vars=True)
    if adapters.is_peft_model(model):
        chosen, prefix = adapters.adapter_state(model, ()), ""
    elif is_transformers_model(model) and adapters.exports_adapters(model):
        from peft import get_peft_model_state_dict

        outline = {key: torch.empty(value.shape, device="meta") for key, value in state.items()}
        keys, prefix = {value: key for key, value in outline.items()}, _PEFT_PREFIX
        picked = get_peft_model_state_dict(
            model, outline, model.active_adapters()[0], save_embedding_layers=False
        )
        chosen = {prefix + name: state[keys[value]] for name, value in picked.items()}
    else:
        raise HSDPError(
            f'stream_weights(adapters="only") found no adapter in this {type(model).__name__}. Pass what '
            "get_peft_model() has returned, or leave the option out to get all weights."
        )
    for names in trained_beside_adapters(model):
        if chosen.keys().isdisjoint(prefix + name for name in names):
            chosen |= {prefix + name: state[name] for name in names}
    tensors = {plain_name(name): as_parameter(tensor) for name, tensor in chosen.items()}
    return {name: Source(tensor, (tensor,)) for name, tensor in tensors.items()}


def merged_sources(module: nn.Module, prefix: str = "") -> dict[str, Source]:
    """The state that `module` would have after PEFT's `merge_and_unload()`."""
    wrappers = dict(_outermost_wrappers(module, adapters.added_modules(module), prefix))
    sources: dict[str, Source] = {}
    unwrapped = set()
    for key, tensor in _state_of(module, prefix).items():
        prefixes = (key[: at + 1] for at, letter in enumerate(key) if letter == ".")
        path = next(filter(wrappers.__contains__, (prefix, *prefixes)), None)
        if path is None:
            sources[key] = Source(tensor, (tensor,))
        elif path not in unwrapped:
            unwrapped.add(path)
            sources |= _wrapper_sources(wrappers[path], path)
    return sources


def _outermost_wrappers(module: nn.Module, added: set[nn.Module], path: str) -> Iterator[tuple[str, Any]]:
    if module in added:
        yield plain_name(path), module
        return
    for name, child in child_table(module).items() if added else ():
        if child is not None:
            yield from _outermost_wrappers(child, added, f"{path}{name}.")


def _wrapper_sources(wrapper: Any, path: str) -> dict[str, Source]:
    base = wrapper.get_base_layer() if hasattr(wrapper, "base_layer") else wrapper.original_module
    if wrapper.disable_adapters:
        return merged_sources(base, path)
    if (copies := child_table(wrapper).get("modules_to_save")) is not None:
        trained = (getattr(copies, name) for name in wrapper.active_adapters if hasattr(copies, name))
        return merged_sources(next(trained, base), path)
    inputs = tuple(map(as_parameter, (*wrapper.parameters(), *wrapper.buffers())))
    merge = partial(_merge, wrapper, path)
    return {key: Source(each.like, inputs, merge) for key, each in merged_sources(base, path).items()}


def _merge(wrapper: nn.Module, path: str, wholes: Wholes) -> dict[str, Tensor]:
    """PEFT does the arithmetic, on a twin of the layer that holds the whole tensors."""
    twin = _twin_of(wrapper, wholes)
    weight = getattr(adapters.base_layer_of(wrapper), "weight", None)
    weight = None if weight is None else as_parameter(weight)
    if is_instance(wrapper, "peft.tuners.lora", "LoraLayer") and weight is not None and is_quantised(weight):
        from peft.tuners.lora import Linear

        # Its own class would quantise the sum again, and so round most of the adapter away.
        twin.__class__, twin.fan_in_fan_out = Linear, is_transposed(weight)
    try:
        if hasattr(twin, "unload_and_optionally_merge_module"):
            merged = twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        else:
            twin.merge()
            merged = twin.get_base_layer()
    except (NotImplementedError, AttributeError) as error:
        raise HSDPError(
            f"PEFT cannot merge the adapter of '{path[:-1]}': {error} Use stream_weights(adapters=\"only\")."
        ) from error
    tensors = (*merged.named_parameters(), *merged.named_buffers())
    return {path + name: tensor.detach() for name, tensor in tensors}


def _twin_of(module: nn.Module, wholes: Wholes) -> Any:
    """A plain module that shares no container with `module`, so that changing it leaves that as it is."""
    twin, params = object.__new__(type(module)), parameter_table(module)
    ours = {CALL, COMPILED_CALL, CONVERT, "__call__", "forward", *params}
    for name, value in vars(module).items():
        if name not in ours and value is not params:
            vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    whole = {name: None if x is None else wholes[as_parameter(x)] for name, x in dict.items(params)}
    set_parameter_table(twin, {name: x if x is None else nn.Parameter(x, False) for name, x in whole.items()})
    buffers, children = buffer_table(module).items(), child_table(module).items()
    set_buffer_table(twin, {name: x if x is None else wholes[x] for name, x in buffers})
    child_table(twin).update({name: x if x is None else _twin_of(x, wholes) for name, x in children})
    return twin
