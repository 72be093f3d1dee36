"""Gives a head a weight of its own, where the model ties it to the embedding and the checkpoint does not.

`from_pretrained` does the same. Some configs, such as T5's, cannot say that the head is separate.
"""

import gc
import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ..api import hsdp
from ..compat.modules import parameter_table
from ..errors import HSDPError
from ..huggingface.adapters import base_layer_of
from ..huggingface.models import is_transformers_model
from ..model import ShardedParam, find_sharded, join_model_of, leave_unit


def separable_head(model: Any) -> nn.Module | None:
    """The output layer of a transformers model, if `untie` can give it a new weight."""
    head = model.get_output_embeddings() if is_transformers_model(model) else None
    if not isinstance(head, nn.Module):
        return None
    head = base_layer_of(head)
    weight = parameter_table(head).get("weight")
    if weight is not None and (sharded := find_sharded(weight)):
        return None if sharded.parallel_spec or sharded.topology is not sharded.data_parallel else head
    return head if type(weight) is nn.Parameter else None


def require_no_optimizer(head: nn.Module) -> None:
    """One that exists already would never train the new weight."""
    gc.collect()  # so that an optimizer which the program has dropped does not count
    for each in gc.get_objects():
        groups = vars(each).get("param_groups", ()) if issubclass(type(each), Optimizer) else ()
        if any(param is head.weight for group in groups for param in group["params"]):
            raise HSDPError(
                "The checkpoint keeps the head apart from the embedding, so the model needs one more "
                "parameter, which its optimizer would lack. Build the optimizer after load_pretrained()."
            )


def untie(model: nn.Module, base: Any, head: nn.Module) -> None:
    """Give `head` a new weight with no values. `base` is `model` without PEFT's wrapper. A collective."""
    tied = parameter_table(head)["weight"]
    assert tied is not None
    sharded = find_sharded(tied)
    empty = torch.empty(tied.shape, dtype=tied.dtype, device="meta")
    head.weight = nn.Parameter(empty, tied.requires_grad)
    if sharded is not None:
        _shard_like(sharded, head, _name_in(model, head))
    getattr(base, "all_tied_weights_keys", {}).pop(f"{_name_in(base, head)}.weight", None)


def _name_in(model: nn.Module, module: nn.Module) -> str:
    return next(name for name, each in model.named_modules() if each is module)


def _shard_like(tied: ShardedParam, head: nn.Module, name: str) -> None:
    """Take `head` out of the unit that holds `tied`, and make it a unit of the same model."""
    options = leave_unit(head).options
    # In a stand-in for the model, the new parameter gets the name that it has in the real one.
    stand_in = head
    for part in reversed(name.split(".")):
        stand_in = nn.ModuleDict({part: stand_in})
    shared = {key: value for key, value in vars(options).items() if key in inspect.signature(hsdp).parameters}
    hsdp(stand_in, tied.topology.mesh, options.level, units=[head], **shared)
    join_model_of(tied, head, name)
