"""`save(wait=False)`: what it holds, and how it ends."""

import multiprocessing
import os
import resource
import threading
from concurrent.futures import TimeoutError
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from launch import run_python, run_torchrun
from ranks import on_ranks, run_ranks
from resume_models import assert_same, net, snapshot, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import AdamW
from virtual_npu import timeline
from virtual_npu.timeline import watch

from hsdp_runtime import HSDPError, OptimizerSwapConfig, build_optimizer, hsdp, load, save
from hsdp_runtime.checkpoint import resume
from hsdp_runtime.comm.accelerator import Accelerator


@contextmanager
def held_back():
    """The writing starts only when the block ends, or when the event that it yields is set."""
    go, write = threading.Event(), resume.write_checkpoint
    resume.write_checkpoint = lambda *args: go.wait() and write(*args)
    try:
        yield go
    finally:
        resume.write_checkpoint = write
        go.set()


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_it_holds_the_step_in_which_it_was_called(tmp_path, device):
    def start(seed):
        model = hsdp(net(seed).bfloat16())
        swap = OptimizerSwapConfig(enabled=True, min_numel=10, swap_times=2)
        return model, build_optimizer(model, AdamW, fp32_main_params=True, swap=swap)

    def run():
        job, extra = start(0), {"steps": [1], "total": torch.ones(2)}
        train(*job, [0])
        expected = snapshot(*job)
        with held_back() as go:
            future = save(tmp_path, *job, extra, wait=False)
            extra["steps"].append(2), extra["total"].add_(1)
            train(*job, [1])
            with pytest.raises(TimeoutError):
                future.result(timeout=0)
            assert not future.cancel() and not (tmp_path / "hsdp-latest").exists()
            dist.barrier()
            go.set()
            train(*job, [2, 3])  # both threads now talk to the other rank
        job = start(1)
        assert_same(load(tmp_path, *job), {"steps": [1], "total": torch.ones(2)})  # it waits for the save
        assert_same(snapshot(*job), expected)
        assert future.done() and future.result() is None

    run_ranks(run, device=device)


@on_ranks(4, device="npu")
def test_a_device_rank_pins_only_what_it_writes_and_waits_once(tmp_path):
    mesh = init_device_mesh("npu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = hsdp(nn.Sequential(*(nn.Linear(200, 500, bias=False) for _ in range(12))), mesh)
    shards, before = sum(param.to_local().nbytes for param in model.parameters()), timeline.pinned_bytes()
    with held_back(), watch() as watched:
        future = save(tmp_path, model, wait=False)
        pinned = timeline.pinned_bytes() - before
    assert len(watched.host_waits) == 1
    assert 0.3 * shards < pinned < 0.75 * shards  # each of the two replicas writes about half
    future.result()
    assert timeline.pinned_bytes() == before


@on_ranks(1, device="npu")
def test_a_transposed_tensor_on_the_device_is_saved_as_it_was(tmp_path):
    model, table = hsdp(nn.Linear(2, 2)), torch.arange(6.0).view(2, 3)
    on_device = table.to("npu").mul_(2)
    with held_back(), watch():
        save(tmp_path, model, extra=on_device.T, wait=False)
        on_device.zero_()
    assert torch.equal(load(tmp_path, model).cpu(), 2 * table.T)


def test_many_small_tensors_share_a_few_blocks_of_host_memory(tmp_path, mocker):
    blocks = mocker.spy(Accelerator, "host_empty")
    save(tmp_path, nn.Sequential(*(nn.Linear(2, 2) for _ in range(200))), wait=False).result()
    assert 0 < blocks.call_count < 20


@contextmanager
def full_disk_on(victim):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == victim:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@on_ranks(2)
def test_a_failure_reaches_every_rank_once(tmp_path, monkeypatch):
    monkeypatch.setattr("hsdp_runtime.checkpoint.background._logger.disabled", True)  # stderr is a file too
    model = hsdp(net())
    save(tmp_path, model, extra="kept", wait=False).result()
    for askers in ([0, 1], [0], []):
        with full_disk_on(1):
            future = save(tmp_path, model, extra="lost", wait=False)
            assert load(tmp_path, model) == "kept"
        if dist.get_rank() in askers:
            with pytest.raises(HSDPError, match=r"on rank 1.*File too large"):
                future.result()
        if len(askers) < 2:
            with pytest.raises(HSDPError, match=r"the save before this one failed.*File too large"):
                save(tmp_path, model, extra="not started")
        assert load(tmp_path, model) == "kept"
        save(tmp_path, model, extra="kept")


def test_saves_in_a_row_finish_in_order_wherever_the_program_goes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("run", net(), extra=1, wait=False, keep=2)
    with held_back():
        future = save("run", net(), extra=2, wait=False, keep=2)
        os.chdir("run")
    future.result()
    assert [load(folder, net()) for folder in sorted((tmp_path / "run").glob("hsdp-0*"))] == [1, 2]


PROGRAM = """
import os, signal, sys, threading
import torch.distributed as dist
from torch import nn
from hsdp_runtime import hsdp, save
from hsdp_runtime.checkpoint import files

path, ending = sys.argv[1:]
model, publish, at_the_end = hsdp(nn.Linear(2, 4)), files.publish, threading.Event()
save(path, model, extra="first")

def publish_late(*args):
    at_the_end.wait()
    os.kill(os.getpid(), signal.SIGKILL) if ending == "kill" else publish(*args)

files.publish = publish_late
save(path, model, extra="second", wait=False)
dist.destroy_process_group()
at_the_end.set()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "expected"), [("exit", "second"), ("kill", "first")])
def test_an_exit_waits_for_it_and_a_kill_keeps_the_last_checkpoint(tmp_path, ending, expected):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    status, output = run_torchrun(2, program, tmp_path / "run", ending)
    assert (status == 0) == (ending == "exit"), output
    assert load(tmp_path / "run", nn.Linear(2, 4)) == expected


@pytest.mark.parametrize("asks", [False, True])
def test_a_worker_that_never_saw_the_failure_exits_with_an_error(tmp_path, asks):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
        future = save(tmp_path, nn.Linear(256, 256), wait=False)
        assert not asks or future.exception()

    worker = multiprocessing.get_context("fork").Process(target=job)
    worker.start()
    worker.join()
    assert worker.exitcode == (0 if asks else 1)


LAST_SAVE = """
import atexit, resource, sys
log = open(sys.argv[1] + "/log", "w")
atexit.register(log.write, "the exit handler ran")
from torch import nn
from hsdp_runtime import save

resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
save(sys.argv[1], nn.Linear(256, 256), wait=False)
"""


@pytest.mark.slow
def test_a_program_that_never_saw_the_failure_cleans_up_and_exits_with_an_error(tmp_path):
    status, output = run_python("-c", LAST_SAVE, tmp_path)
    assert status == 1 and "File too large" in output
    assert (tmp_path / "log").read_text() == "the exit handler ran"
