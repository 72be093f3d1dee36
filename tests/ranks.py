"""Run a function on real ranks, forked so that they start in milliseconds.

With `device="npu"` each rank gets a virtual NPU. The calling process gets none, so such ranks must return
their tensors on the host.
"""

import faulthandler
import functools
import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext, suppress
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import virtual_npu
from torch.testing._internal.distributed.fake_pg import FakeStore

_device = "cpu"
_folder = None


def rank_device():
    """The type of this rank's device: "cpu" or "npu"."""
    return _device


def host_messages(run):
    """The sizes of the messages that this process sends over Python's sockets during `run()`."""
    sizes, send = [], socket.socket.sendall

    def count(connection, data):
        sizes.append(len(data))
        send(connection, data)

    with patch.object(socket.socket, "sendall", count):
        run()
    return sizes


def vanish():
    """End this rank's process at once, as a crash would, without failing the test. Its result is None."""
    torch.save(None, _folder / f"result{dist.get_rank()}")
    (_folder / f"done{dist.get_rank()}").touch()
    os._exit(0)


def _run_rank(function, rank, world, folder, limit, device, init_group):
    global _device, _folder
    _device, _folder = device, folder
    gc.freeze()  # a collection would copy all that the rank shares with its parent
    # Where ranks share cores, a gloo thread that preempts the holder of its lock spins for a time slice.
    with suppress(AttributeError, OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        with open(folder / f"stack{rank}", "w") as stack:
            faulthandler.dump_traceback_later(limit - 1, file=stack)
            with virtual_npu.after_fork(rank) if device == "npu" else nullcontext():
                init_group(rank=rank)
                torch.manual_seed(0)
                torch.save(function(), folder / f"result{rank}")
            # A rank that exits closes its sockets, which its peers may still be reading.
            (folder / f"done{rank}").touch()
            while len(list(folder.glob("done*"))) < world:
                time.sleep(0.002)
    except BaseException:
        (folder / f"error{rank}").write_text(traceback.format_exc())
        sys.stdout.flush()
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def run_ranks(function, world=2, limit=120, backend_timeout=120, device="cpu", fake=False):
    """Call `function()` on `world` ranks and return their results; fail if one fails or time runs out.

    With `fake` only rank 0 runs, and its collectives move no data. That is enough to count on a large mesh.
    """
    if device == "npu":
        if hasattr(torch, "npu"):
            pytest.skip("the virtual NPU cannot be loaded beside another")
        virtual_npu.prepare()
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        init_group = functools.partial(
            dist.init_process_group,
            "fake" if fake else {"cpu": "gloo", "npu": "hccl"}[device],
            timeout=timedelta(seconds=backend_timeout),
            world_size=world,
            **{"store": FakeStore()} if fake else {"init_method": f"file://{folder}/store"},
        )
        world = 1 if fake else world
        ranks = [
            fork.Process(target=_run_rank, args=(function, rank, world, folder, limit, device, init_group))
            for rank in range(world)
        ]
        for rank in ranks:
            rank.start()
        deadline = time.monotonic() + limit
        try:
            while time.monotonic() < deadline and not any(rank.exitcode for rank in ranks):
                running = [rank.sentinel for rank in ranks if rank.exitcode is None]
                if not running:
                    break
                wait(running, timeout=1)
            codes = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()
        if any(code != 0 for code in codes):
            reports = sorted([*folder.glob("error*"), *folder.glob("stack*")])
            details = "".join(f"\n{path.name}:\n{path.read_text()}" for path in reports if path.read_text())
            pytest.fail(f"exit codes {codes}{details}", pytrace=False)
        return [torch.load(folder / f"result{rank}", weights_only=False) for rank in range(world)]


def on_ranks(world=2, **options):
    """Decorate a test whose body runs on every rank."""

    def decorate(test):
        @functools.wraps(test)
        def launch(*args, **kwargs):
            run_ranks(functools.partial(test, *args, **kwargs), world, **options)

        return launch

    return decorate
