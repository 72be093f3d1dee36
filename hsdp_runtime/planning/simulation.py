"""`estimate()`: the real runtime takes a few steps on a simulated device, as rank 0 of a fake group."""

import math
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer

from ..api import hsdp
from ..comm.accelerator import PinnedArena
from ..comm.mesh import ALL_TO_ALL_BYTES, standard_collectives_only
from ..compat.meta_device import fake_process_group, hiding_meta, meta_as_accelerator
from ..errors import HSDPError
from ..model import HSDPModule, assume_initialised, topologies_in
from ..sizes import format_bytes, parse_bytes, parse_limit
from ..statistics import stats
from .device import is_program
from .ledger import Role
from .observer import ObservedDevice
from .program import build_model, on_device
from .report import BACKEND, Estimate, highest
from .values import UnknownValues

MOST_RANKS = 2**17
DEVICE_TYPES = ("npu", "cuda")
_DEFAULT_MEMORY = 64 * 2**30


def estimate(
    build: Callable[[], nn.Module],
    run: Callable[[Any], Tensor],
    mesh_shape: int | Sequence[int],
    optimizer: Callable[[Any], Optimizer] | None = None,
    *,
    micro_batches: int = 1,
    per_node: int = 8,
    device_type: str = "npu",
    memory: int | str | None = None,
    **hsdp_options: Any,
) -> Estimate:
    """What one rank will need in a steady step. It takes no device and allocates none of the model's memory.

    Args:
        build: makes the model, not yet sharded.
        run: takes the sharded model, and returns the loss of one rank's batch.
        mesh_shape: `(shard,)` or `(replicate, shard)`.
        optimizer: takes the sharded model, and makes its optimizer. With None, a step ends after backward.
        micro_batches: how often a step calls `run`, all but the last time inside `no_sync()`.
        per_node: the devices in a node, which decides how gradients travel.
        device_type: "npu" or "cuda", which decides that too, and what an all-to-all costs.
        memory: that of a device, of which "auto" fills a share unless `memory_limit` is a size.
        hsdp_options: passed to `hsdp()`. `ignored_params` is a function that takes the model.
    """
    shape = tuple(mesh_shape) if isinstance(mesh_shape, Sequence) else (mesh_shape,)
    if len(shape) not in (1, 2) or not all(map(_is_count, shape)) or math.prod(shape) > MOST_RANKS:
        raise HSDPError(
            f"mesh_shape must be (shard,) or (replicate, shard), with 1 to {MOST_RANKS} ranks in all, "
            f"not {mesh_shape!r:.80}."
        )
    for name, count in (("micro_batches", micro_batches), ("per_node", per_node)):
        if not _is_count(count):
            raise HSDPError(f"{name} must be an integer from 1 up, not {count!r:.80}.")
    if device_type not in DEVICE_TYPES:
        raise HSDPError(f'device_type must be "npu" or "cuda", not {device_type!r:.80}.')
    for name, function, example in (
        ("build", build, "lambda: Model(config)"),
        ("run", run, "lambda model: model(batch).loss"),
        ("optimizer", print if optimizer is None else optimizer, "lambda model: AdamW(model.parameters())"),
    ):
        if not callable(function) or isinstance(function, nn.Module):
            raise HSDPError(
                f"{name} must be a function such as `{example}`, not a {type(function).__name__}."
            )
    capacity = None if memory is None else parse_bytes(memory, "memory")
    return simulate(
        build, run, shape, optimizer, micro_batches, per_node, device_type, hsdp_options, capacity
    )


def _is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def simulate(
    build: Callable[[], nn.Module],
    run: Callable[[Any], Tensor],
    mesh_shape: tuple[int, ...],
    make_optimizer: Callable[[Any], Optimizer] | None,
    micro_batches: int,
    per_node: int,
    device_type: str,
    options: dict[str, Any],
    memory: int | None = None,
    pins_blocks: bool = True,
) -> Estimate:
    """Without `pins_blocks`, pinned buffers count by themselves, so that they grow evenly with a model."""
    if dist.is_initialized():
        raise HSDPError(
            "estimate() starts a fake process group of its own. Call it before init_process_group() and "
            "hsdp(), or in another process."
        )
    device = ObservedDevice()
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        meta_as_accelerator(per_node, device.ledger),
        mock.patch.dict(
            os.environ, HSDP_STANDARD_COLLECTIVES=str(int(standard_collectives_only(device_type)))
        ),
        fake_process_group(math.prod(mesh_shape)),
        nullcontext() if pins_blocks else mock.patch.object(PinnedArena, "take", device.host_buffer),
        _naming_the_line(),
    ):
        torch.default_generator.manual_seed(0)
        mesh = init_device_mesh("meta", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
        with device, device.noticing_logits():
            model = _shard(build_model(build, device), mesh, options)
            device.follow(model)
            exchanges = any(each.shard.size > 1 and each.shard.widens for each in topologies_in(model))
            device.ledger.outside = ALL_TO_ALL_BYTES.get(device_type, 0) if exchanges else 0
            is_tuned = stats(model).memory is not None
            if is_tuned:
                device.ledger.capacity = memory or _default_memory(options.get("memory_limit"), device)
            with hiding_meta():
                device.begin(Role.OPTIMIZER_STATE, "before the first step")
                optimizer = make_optimizer(model) if make_optimizer else None
                # The first step allocates the optimizer's state, and learns the order in which to prefetch.
                # "auto" measures in that step, and corrects its plan in the next.
                for count in [micro_batches] * 2 if is_tuned else [1]:
                    _step(model, run, optimizer, count, device)
                device.restart()
                _step(model, run, optimizer, micro_batches, device)
        return _report(model, device, optimizer)


def _default_memory(limit: object, device: ObservedDevice) -> int:
    if limit is not None and isinstance(size := parse_limit(limit), int):
        return size + device.ledger.outside
    device.assumptions[f"a device of {format_bytes(_DEFAULT_MEMORY)}, since `memory` was not given"] += 1
    return _DEFAULT_MEMORY


def _shard(model: nn.Module, mesh: Any, options: dict[str, Any]) -> HSDPModule:
    if callable(options.get("ignored_params")):
        options = options | {"ignored_params": options["ignored_params"](model)}
    model = hsdp(model, mesh, **options)
    assume_initialised(model)
    return model


def _step(
    model: HSDPModule,
    run: Callable[[Any], Tensor],
    optimizer: Optimizer | None,
    micro_batches: int,
    device: ObservedDevice,
) -> None:
    # The micro-batches between the first and the last are all alike, so one stands for them.
    repeats = [1] * micro_batches if micro_batches <= 3 else [1, micro_batches - 2, 1]
    for index, count in enumerate(repeats, start=1):
        device.begin(Role.ACTIVATIONS, "before forward")
        model.set_requires_grad_sync(index == len(repeats))
        with on_device(device):
            loss = run(model)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            what = f"one of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise HSDPError(f"run(model) must return the loss, a scalar tensor with a graph, not {what}.")
        loss.backward()
        del loss
        device.count_work(model, count)
    device.assign(Role.GRADIENTS, [param.grad for param in model.parameters()])
    if optimizer is not None:
        device.begin(Role.OPTIMIZER_TEMPORARIES, "in the optimizer's step")
        optimizer.step()
        device.ledger.reassign(Role.OPTIMIZER_TEMPORARIES, Role.OPTIMIZER_STATE)
        optimizer.zero_grad()
        device.count_work(model, 1)
    model.zero_grad()


def _report(model: nn.Module, device: ObservedDevice, optimizer: Optimizer | None) -> Estimate:
    outside = {BACKEND: device.ledger.outside} if device.ledger.outside else {}
    peaks = {place: parts | outside for place, parts in device.ledger.peaks(on_host=False).items()}
    on_host = device.ledger.peaks(on_host=True).values()
    return Estimate(
        parts=peaks[highest(peaks)],
        peak_at=highest(peaks),
        peaks=peaks,
        host_bytes=max((sum(parts.values()) for parts in on_host), default=0),
        checkpointed_bytes=sum(layer.held_bytes for layer in stats(model).layers.values()),
        assumptions=(*device.assumptions, *(["no optimizer"] if optimizer is None else [])),
        **device.totals,
    )


@contextmanager
def _naming_the_line() -> Iterator[None]:
    try:
        yield
    except UnknownValues as error:
        frames = [
            (frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_program(frame)
        ]
        where = f"{frames[-1][0].f_code.co_filename}:{frames[-1][1]}" if frames else "The step"
        raise HSDPError(
            f"{where} needs values that only a real run has, and estimate() computes nothing that depends "
            "on weights. For the estimate, give that line the largest size that it may meet."
        ) from error
