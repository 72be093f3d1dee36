"""Measure one case of step.py: on ranks started here, or on those that torchrun started."""

import ctypes
import gc
import math
import pickle
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._dynamo  # optimizers import it, which must not count as their memory
import torch.distributed as dist
from step_workloads import FSDP2, UNSHARDED, VOCABULARY, Trainer, Workload
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.multiprocessing.spawn import start_processes

WARM_UP_ROUNDS = 2


@dataclass(frozen=True)
class Case:
    workload: Workload
    runtimes: tuple[str, ...]
    level: int
    mesh: tuple[int, ...]
    #: One CPU process plays rank 0, and collectives do nothing.
    fake: bool = False
    #: Whether the optimizer steps. Its first step on thousands of DTensors is very slow.
    updates: bool = True


class Step(NamedTuple):
    """Seconds for forward and backward, and for the whole step."""

    gradients: float
    whole: float


Steps = dict[str, list[Step]]
Measure = Callable[[Case, str], Any]


def time_steps(case: Case, device_type: str) -> Steps:
    """Runtimes take turns, so that the steps of one round meet the same noise."""
    mesh = _mesh(device_type, case.mesh)
    trainers = {name: Trainer(name, case.workload, case.level, mesh) for name in case.runtimes}
    generator = torch.Generator().manual_seed(dist.get_rank())
    shape = (case.workload.batch, case.workload.length)
    tokens = torch.randint(VOCABULARY, shape, generator=generator).to(device_type)

    def now() -> float:
        torch.get_device_module(device_type).synchronize()
        return time.perf_counter()

    steps: Steps = {name: [] for name in trainers}
    losses = {}
    for index in range(WARM_UP_ROUNDS + case.workload.rounds):
        if case.fake and index == WARM_UP_ROUNDS:
            gc.freeze()  # or a scan of all the models falls to the same runtime in every round
        for name, trainer in trainers.items():
            dist.barrier()
            start = now()
            losses[name] = trainer.compute_gradients(tokens)
            middle = now()
            if case.updates:
                trainer.optimizer.step()
            trainer.optimizer.zero_grad()
            steps[name].append(Step(middle - start, now() - start))
    if FSDP2 in losses and not case.fake:
        for name in losses.keys() - {UNSHARDED}:
            if not math.isclose(losses[name].item(), losses[FSDP2].item(), rel_tol=1e-3, abs_tol=1e-4):
                raise RuntimeError(f"{name} and {FSDP2} did not train alike. Final losses: {losses}")
    return {name: series[WARM_UP_ROUNDS:] for name, series in steps.items()}


def peak_bytes(case: Case, device_type: str) -> int:
    """What building and training add to a rank: tensors on a device, or a fresh CPU process's memory."""
    _mesh(device_type, case.mesh)
    if device_type != "cpu":
        gc.collect()
        module = torch.get_device_module(device_type)
        module.reset_peak_memory_stats()
        before = module.memory_allocated()
        time_steps(case, device_type)
        return module.max_memory_allocated() - before
    if sys.platform == "linux":  # glibc then returns freed tensors at once, so resident memory is live memory
        m_mmap_threshold = -3
        ctypes.CDLL(None).mallopt(m_mmap_threshold, 2**16)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    time_steps(case, device_type)
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return added if sys.platform == "darwin" else 1024 * added


def on_cpu_ranks(measure: Measure, case: Case) -> Any:
    """Rank 0's result from fresh processes."""
    # A fork spares importing torch again, but device runtimes and process groups do not survive one.
    method = "spawn" if torch.accelerator.current_accelerator() or dist.is_initialized() else "fork"
    count = 1 if case.fake else math.prod(case.mesh)
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_cpu_rank, (measure, case, Path(folder)), count, start_method=method)
        return pickle.loads(Path(folder, "result").read_bytes())


def _cpu_rank(rank: int, measure: Measure, case: Case, folder: Path) -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    size = math.prod(case.mesh)
    if case.fake:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    else:
        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
    result = measure(case, "cpu")
    dist.barrier()
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


@cache
def _mesh(device_type: str, shape: tuple[int, ...]) -> DeviceMesh:
    """Made once, as each communicator holds device memory."""
    return init_device_mesh(device_type, shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
