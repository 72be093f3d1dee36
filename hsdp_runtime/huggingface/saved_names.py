"""The names and shapes under which `save_pretrained` writes weights, for callers that never hold them all.

transformers renames, splits and fuses tensors as it saves. A trial on the meta device shows which of the
model's tensors each saved one is made from, so they can then be converted a few at a time.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ..requirements import require
from .models import is_transformers_model

Tensors = dict[str, Tensor]


class SavingStep(NamedTuple):
    #: The keys of the model's `state_dict()` that it needs.
    sources: list[str]
    #: The shape and dtype of what it makes, as meta tensors under their saved names.
    outputs: Tensors
    #: Makes those from the whole tensors of its sources.
    run: Callable[[Tensors], Tensors]


def saving_steps(model: nn.Module, state: Mapping[str, Tensor]) -> list[SavingStep]:
    """`state` need have no values. Tied keys hold one object, which is saved once."""
    inputs = {
        key: torch.empty(state[key].shape, dtype=state[key].dtype, device="meta")
        for key in _saved_keys(model, state)
    }
    convert = _converter(model)
    with _Tracing(inputs) as tracing:
        outputs = convert(dict(inputs))
    places = {key: place for place, key in enumerate(inputs)}
    groups = {key: [key] for key in inputs}
    for output in outputs.values():
        merged = sorted({key for source in tracing.sources[output] for key in groups[source]}, key=places.get)  # type: ignore[arg-type]
        groups |= dict.fromkeys(merged, merged)
    made: dict[str, Tensors] = {}
    for name, output in outputs.items():
        made.setdefault(groups[min(tracing.sources[output])][-1], {})[name] = output
    steps = []
    for last in filter(made.__contains__, inputs):
        is_renamed = all(output is inputs[last] for output in made[last].values())
        run = partial(_renamed, last, list(made[last])) if is_renamed else convert
        steps.append(SavingStep(groups[last], made[last], run))
    return steps


def _renamed(key: str, names: list[str], tensors: Tensors) -> Tensors:
    return dict.fromkeys(names, tensors[key])


def _saved_keys(model: Any, state: Mapping[str, Tensor]) -> list[str]:
    ignored, followers = (), []
    if is_transformers_model(model):
        from transformers.modeling_utils import _get_tied_weight_keys

        ignored, followers = model._keys_to_ignore_on_save or (), _get_tied_weight_keys(model)
    tied: dict[int, list[str]] = {}
    for key in (key for key in state if key not in ignored):
        tied.setdefault(id(state[key]), []).append(key)
    # If all names of a tensor are listed as following another, transformers keeps the last in the alphabet.
    return [
        next((key for key in keys if not any(re.search(each, key) for each in followers)), max(keys))
        for keys in tied.values()
    ]


def _converter(model: Any) -> Callable[[Tensors], Tensors]:
    if not is_transformers_model(model):
        return dict
    if require("transformers").startswith("4."):
        return partial(_renamed_as_in_transformers_4, model)
    from transformers.core_model_loading import revert_weight_conversion

    return partial(revert_weight_conversion, model)


def _renamed_as_in_transformers_4(model: Any, tensors: Tensors) -> Tensors:
    """Its vision-language models go back to the prefixes that their first checkpoints had."""
    from transformers.modeling_utils import VLMS

    is_mapped = any(name in kind.__name__.lower() for kind in type(model).__mro__ for name in VLMS)
    rules = model._checkpoint_conversion_mapping if is_mapped else {}

    def saved_name(key: str) -> str:
        for old, new in {new: old for old, new in rules.items()}.items():
            if re.search(old, key):
                return re.sub(old, re.sub(r"^\^|\(.*\)", "", new), key)
        return key

    return {saved_name(key): tensor for key, tensor in tensors.items()}


class _Tracing(TorchFunctionMode):
    """Notes for each tensor which of the `inputs` it was computed from."""

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()
        self.sources = WeakIdKeyDictionary({tensor: {key} for key, tensor in inputs.items()})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        sources = set().union(*(self.sources.get(each, ()) for each in given))
        for made in tree_leaves(result):
            if isinstance(made, Tensor):
                self.sources[made] = sources
        return result
