"""Train one side of a row of device.py or jobs.py for a few steps, and take its figures."""

import gc
import math
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch._dynamo  # optimizers import it; once here instead of once in every fork
import torch.distributed as dist
from device_models import Kernels, ModelledKernels, Parts, build_on_meta
from device_workloads import Run
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard

from hsdp_runtime import build_optimizer, hsdp
from hsdp_runtime.host.channel import HostChannel

# The first step allocates the optimizer's state, and the second is the first to prefetch.
_WARM_UP_STEPS = 2


class Figures(NamedTuple):
    milliseconds: float
    peak_bytes: int
    #: On the device between steps.
    idle_bytes: int
    #: Of the shards and their gradients, with each allocation rounded up as torch's allocator does.
    pinned_bytes: int
    #: Only the virtual NPU can count how often the host waits for the device.
    host_waits: int | None
    host_exchanges: int


@cache
def _expert_mesh(device_type: str, ranks: int, expert_parallel: int) -> DeviceMesh:
    shape = ranks // expert_parallel, expert_parallel
    return init_device_mesh(device_type, shape, mesh_dim_names=("expert_shard", "ep"))


def spread_experts(parts: Parts, mesh: DeviceMesh, run: Run) -> DeviceMesh | None:
    """Returns the mesh to shard the experts over, if they have one of their own."""
    if run.expert_parallel == 1:
        return None
    both = _expert_mesh(mesh.device_type, mesh.size(), math.gcd(run.expert_parallel, mesh.size()))
    for block in parts.blocks:
        block.experts.spread(both["ep"])
    return both["expert_shard"]


def _fsdp2_placement(mesh: DeviceMesh, expert_mesh: DeviceMesh | None) -> Callable[[nn.Parameter], Any]:
    """Experts get their own mesh, or dimension 1 if there are more ranks than experts."""
    if expert_mesh is None:
        return lambda param: Shard(1) if param.dim() == 3 and len(param) < mesh.shape[-1] else None
    # Per-parameter meshes are newer than torch 2.9, and their types are not public yet.
    from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

    own = ShardPlacementResult(Shard(0), FSDPMeshInfo(expert_mesh, shard_mesh_dim=0))
    return lambda param: own if param.dim() == 3 else None


def shard_with_fsdp2(parts: Parts, mesh: DeviceMesh, expert_mesh: DeviceMesh | None, run: Run) -> None:
    """torchtitan's units, and forward prefetch on top."""
    options = {
        "mesh": mesh,
        "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
        "offload_policy": CPUOffloadPolicy() if run.cpu_offload else OffloadPolicy(),
        "shard_placement_fn": _fsdp2_placement(mesh, expert_mesh),
    }
    tied = run.architecture.tied  # tied modules must share a unit, which is then the root
    units = parts.blocks if tied else [parts.embedding, *parts.blocks]
    for unit in units:
        fully_shard(unit, reshard_after_forward=run.level == 3, **options)
    if not tied:
        fully_shard([parts.norm, parts.head], reshard_after_forward=False, **options)
    fully_shard(parts.model, **options)
    for unit, following in pairwise([parts.model, *units] if tied else [*units, parts.norm]):
        unit.set_modules_to_forward_prefetch([following])


class Training:
    """Both runtimes hold fp32 shards, compute in bf16 and sum gradients in fp32."""

    def __init__(self, run: Run, mesh: DeviceMesh, kernels: Kernels) -> None:
        self._run, self._kernels, self._device_type = run, kernels, mesh.device_type
        parts = build_on_meta(run.architecture, kernels, run.recompute)
        model = self.model = parts.model
        expert_mesh = spread_experts(parts, mesh, run)
        if run.fsdp2:
            shard_with_fsdp2(parts, mesh, expert_mesh, run)
        else:
            dtype = None if run.autocast else torch.bfloat16
            options = {
                "cpu_offload": run.cpu_offload,
                "keep_gathered": run.keep_gathered,
                "shard_over_replicas": run.shard_over_replicas,
            }
            options["param_meshes"] = None if expert_mesh is None else {"*.experts": expert_mesh}
            hsdp(model, mesh, run.level, param_dtype=dtype, **options)
        model.to_empty(device="cpu" if run.cpu_offload else mesh.device_type)
        with torch.no_grad():
            for tensor in [*_local_tensors(model), *model.buffers()]:
                kernels.initialise(tensor)
        if run.build_optimizer:
            self._optimizer = build_optimizer(model, torch.optim.AdamW)
        else:
            self._optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self._tokens = torch.randint(run.architecture.vocabulary, (1, run.tokens)).to(mesh.device_type)

    def step(self) -> None:
        """It leaves the gradients in place."""
        run, model = self._run, self.model
        set_sync = model.set_requires_all_reduce if run.fsdp2 else model.set_requires_gradient_sync
        for index in range(run.micro_batches):
            set_sync(index == run.micro_batches - 1)
            with model.join() if run.join else nullcontext():
                with torch.autocast(self._device_type, torch.bfloat16, enabled=run.autocast):
                    loss = self._kernels.loss(model(self._tokens)[0], self._tokens)
                loss.backward()
        if not run.cpu_offload:
            self._optimizer.step()


@torch.no_grad()
def _local_tensors(model: nn.Module) -> list[Tensor]:
    tensors = [tensor for param in model.parameters() for tensor in (param, param.grad)]
    return [tensor.to_local() for tensor in tensors if tensor is not None]


def _pinned_bytes(model: nn.Module) -> int:
    storages = [each.untyped_storage() for each in _local_tensors(model) if each.is_cpu and each.is_pinned()]
    sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
    return sum(2 ** (size - 1).bit_length() for size in sizes.values())


@contextmanager
def _host_exchanges() -> Iterator[list[mock.Mock]]:
    """Each call of this method is one exchange."""
    with mock.patch.object(HostChannel, "reduce", autospec=True, side_effect=HostChannel.reduce) as reduce:
        yield [reduce]


def _measure(training: Training, device_type: str, steps: int) -> Figures:
    device, times = torch.get_device_module(device_type), []
    for _ in range(_WARM_UP_STEPS + steps):
        start, end = device.Event(enable_timing=True), device.Event(enable_timing=True)
        with _host_exchanges() as exchanges:
            device.synchronize()
            device.reset_peak_memory_stats()
            start.record()
            training.step()
            device.synchronize()
            end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
        pinned = _pinned_bytes(training.model)
        training.model.zero_grad()
    memory = device.max_memory_allocated(), device.memory_allocated(), pinned
    return Figures(median(times[-steps:]), *memory, None, sum(each.call_count for each in exchanges))


@cache
def _mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    """Made once, as each communicator holds device memory."""
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])


def on_devices(run: Run, device_type: str, steps: int, train: type = Training) -> Figures:
    """Call it on every rank that torchrun started."""
    gc.collect()  # the model before
    torch.get_device_module(device_type).empty_cache()
    return _measure(train(run, _mesh(device_type, run.mesh), Kernels()), device_type, steps)


def on_virtual_npu(run: Run, train: type = Training) -> Figures:
    """A process of its own plays rank 0 of a fake group, and times operators without computing them."""
    import virtual_npu

    virtual_npu.prepare()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_model, run, train).result()


def _model(run: Run, train: type) -> Figures:
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from virtual_npu import after_fork, timeline

    with after_fork(0):
        state = timeline.state
        state.hardware, state.compute_up_to = timeline.HARDWARE[run.hardware], 0
        dist.init_process_group("fake", rank=0, world_size=math.prod(run.mesh), store=FakeStore())
        training = train(run, _mesh("npu", run.mesh), ModelledKernels())
        step, waits = training.step, []

        def counted_step() -> None:
            state.counts.clear()
            step()
            waits.append(state.counts["host waits"])

        training.step = counted_step
        return _measure(training, "npu", steps=1)._replace(host_waits=waits[-1])
