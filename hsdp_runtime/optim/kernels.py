"""Chooses the kernels of an element-wise step, where the user has not chosen them.

torch's default on a device is `foreach`, which passes over the state several times and allocates temporaries
as large as all parameters of a group together. AdamW's fused kernel does neither, so it is used where it can
be. Other parameters step in batches, which keeps the temporaries small.

On the host the default is a loop of single operators, and under `cpu_offload` the device waits for it. So
offloaded shards get the host's fused kernels. A job on CPU ranks keeps the default and its exact results.

The choice is made anew in each step and leaves no trace in the groups or the state. A checkpoint is therefore
the same whichever kernel ran.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn, optim

from ..compat.optimizers import step_without_hooks
from ..errors import HSDPError
from .param_entry import State
from .spec import Group

#: A batch has at most this many elements, unless it is a single larger tensor.
_BATCH_NUMEL = 2**25
#: The optimizers whose fused kernels are used, by where a parameter is. On NPUs only AdamW is known to have
#: one. `estimate()` simulates a device on "meta".
_FUSED = dict.fromkeys(("npu", "cuda", "meta"), (optim.AdamW,)) | {"offloaded": (optim.AdamW, optim.Adam)}


def refuse_npu_fused(optimizer_class: type[optim.Optimizer]) -> None:
    """torch_npu's fused optimizers would go on stepping a buffer that is no longer the shards."""
    if any(kind.__name__.startswith("NpuFused") for kind in optimizer_class.__mro__):
        raise HSDPError(
            f"{optimizer_class.__name__} moves the storage of all parameters into one buffer, which sharded "
            "parameters cannot follow. Use an optimizer of torch.optim. With build_optimizer(model, "
            "torch.optim.AdamW), an NPU runs its fused kernel too."
        )


def step_elementwise(stock: optim.Optimizer, offloaded: Collection[torch.Tensor] = ()) -> None:
    """One step of `stock`, which is one of torch's element-wise optimizers.

    `offloaded` is the set of its parameters that belong to a model on a device, but are kept on the host.
    """
    groups = stock.param_groups
    batches: list[Group] = []
    all_fused: list[torch.Tensor] = []
    for group in groups:
        is_chosen = group.get("fused") is not None or group.get("foreach") is not None
        if is_chosen or not (offloaded or any(not param.is_cpu for param in group["params"])):
            batches.append(group)
            continue
        fused: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        may_fuse = _settings_allow_fusing(group)
        for param in group["params"]:
            has_kernel = type(stock) in _FUSED.get(
                "offloaded" if param in offloaded else param.device.type, ()
            )
            fits = may_fuse and has_kernel and _fits_kernel(param, stock.state.get(param, {}))
            (fused if fits else others).append(param)
        if fused:
            batches.append({**group, "params": fused, "fused": True})
        batches += [{**group, "params": batch} for batch in _in_batches(others)]
        all_fused += fused
    stock.param_groups = batches
    try:
        with _counters_on_device(all_fused, stock.state):
            step_without_hooks(stock)()
    finally:
        stock.param_groups = groups


def _settings_allow_fusing(group: Group) -> bool:
    """An NPU's fused kernel takes its settings as plain numbers."""
    settings = group["lr"], *group.get("betas", ())
    return not (group.get("capturable") or any(map(torch.is_tensor, settings)))


def _fits_kernel(param: torch.Tensor, state: State) -> bool:
    """The kernel pairs elements by their place in memory. Only fp32 is relied on."""
    tensors: list[Any] = [param, param.grad, *(value for key, value in state.items() if key != "step")]
    return param.numel() > 0 and all(
        type(tensor) in (torch.Tensor, nn.Parameter)
        and (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
        and tensor.is_contiguous()
        for tensor in tensors
    )


def _in_batches(params: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    batch: list[torch.Tensor] = []
    numel = 0
    for param in params:
        if batch and numel + param.numel() > _BATCH_NUMEL:
            yield batch
            batch, numel = [], 0
        batch.append(param)
        numel += param.numel()
    if batch:
        yield batch


@contextmanager
def _counters_on_device(
    params: Sequence[torch.Tensor], states: Mapping[torch.Tensor, State]
) -> Iterator[None]:
    """Give the fused kernel step counters on the device, and count the step in those on the host.

    The state keeps its counters on the host, where the other kernels need them. The device's are filled with
    the same numbers and then dropped, so nothing is copied and the host never waits.
    """
    on_host: dict[torch.Tensor, torch.Tensor] = {}
    by_count: dict[tuple[torch.device, float], list[torch.Tensor]] = defaultdict(list)
    for param in params:
        if state := states.get(param):
            on_host[param] = state["step"]
            by_count[param.device, float(state["step"])].append(param)
        else:
            on_host[param] = torch.zeros((), dtype=torch.float32, device="cpu")
    try:
        for (device, count), alike in by_count.items():
            counters = torch.full((len(alike),), count, dtype=torch.float32, device=device)
            for param, counter in zip(alike, counters.unbind(), strict=True):
                states[param]["step"] = counter
        yield
        for counter in on_host.values():
            counter.add_(1)
    finally:
        for param, counter in on_host.items():
            if state := states.get(param):
                state["step"] = counter
