"""Offloads what is not sharded and no buffer: ignored parameters, and the scales of 4-bit weights.

Nothing fetches these while the model computes, so their modules refuse to run until they are back. The
shards of a model that `hsdp()` has yet to take over move here too, and can be fetched once it has.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ..comm.accelerator import Accelerator
from ..comm.mover import Mover
from ..compat.modules import parameter_table
from ..compat.moving import point_at
from ..compat.optimizers import allow_wide_grad, assign_grad
from ..errors import HSDPError
from ..model import find_sharded, local_part
from ..model.moving import after_moves, deferred_in

#: The attribute of a module that holds the handle of its refusing hook.
_REFUSAL = "_hsdp_offloaded"
#: The tensors that are here because of `offload`. The program may keep others on the host by choice.
_offloaded = WeakIdKeyDictionary()
_movers = WeakIdKeyDictionary()


def _whole_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, param in dict.items(parameter_table(module)):
        if param is not None and find_sharded(param) is None:
            yield name, param
        scales = getattr(param, "quant_state", None)
        for state in filter(None, (scales, getattr(scales, "state2", None))):
            yield name, state.absmax


def offload_whole_tensors(model: nn.Module, accelerator: Accelerator) -> None:
    due = {}
    for prefix, module in model.named_modules():
        for name, tensor in _whole_tensors(module):
            if tensor.device == accelerator.device:
                due[id(tensor)] = tensor
                refuse = partial(_refuse, f"{prefix}.{name}".removeprefix("."))
                # A parent may read the tensor without calling its module.
                for each in (each for each in (model, module) if _REFUSAL not in vars(each)):
                    vars(each)[_REFUSAL] = each.register_forward_pre_hook(refuse)
    _offloaded.update((tensor, None) for tensor in due.values())
    _move(model, list(due.values()), True, accelerator)


def reload_whole_tensors(model: nn.Module, accelerator: Accelerator) -> None:
    found = (tensor for module in model.modules() for _, tensor in _whole_tensors(module))
    due = {id(tensor): tensor for tensor in found if tensor.is_cpu and tensor in _offloaded}
    due |= {id(shard): shard for each in deferred_in(model) for shard in each.shards if shard.is_cpu}
    _move(model, list(due.values()), False, accelerator)
    for module in model.modules():
        if (handle := vars(module).pop(_REFUSAL, None)) is not None:
            handle.remove()
    if all(buffer.is_cpu for buffer in model.buffers()):  # as after `model.to("cpu")`
        _move(model, list(model.buffers()), False, accelerator)


def _refuse(name: str, module: nn.Module, args: Any) -> None:
    if any(x.is_cpu and x in _offloaded for each in module.modules() for _, x in _whole_tensors(each)):
        raise HSDPError(
            f"'{name}' is offloaded, and only shards can be fetched from the host. "
            "Call hsdp_runtime.reload(model) before running the model."
        )


@torch.no_grad()
def _move(model: nn.Module, tensors: list[Tensor], to_host: bool, accelerator: Accelerator) -> None:
    grads = [(tensor, tensor.grad) for tensor in tensors if tensor.grad is not None]
    mains = [vars(tensor)["main_param"] for tensor in tensors if "main_param" in vars(tensor)]
    due = [*tensors, *(grad for _, grad in grads), *mains]
    try:
        copies = _movers.setdefault(model, Mover(accelerator)).copies_of([*map(local_part, due)], to_host)
        for tensor, _ in grads:
            tensor.grad = None
        for tensor, copy in zip(due, copies, strict=True):
            point_at(tensor, copy)
        for tensor in (tensor for tensor in tensors if "main_param" in vars(tensor)):
            allow_wide_grad(tensor)
        for tensor, grad in grads:
            assign_grad(tensor, grad)
    finally:
        accelerator.finish_host_copies()
    for notice in after_moves if due else ():
        notice()
