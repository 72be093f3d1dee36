"""Run a function on real gloo ranks, forked so that they start in milliseconds."""

import faulthandler
import functools
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def _run_rank(function, rank, world, folder, limit, backend_timeout):
    try:
        with open(folder / f"stack{rank}", "w") as stack:
            faulthandler.dump_traceback_later(limit - 1, file=stack)
            timeout = timedelta(seconds=backend_timeout)
            dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)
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


def run_ranks(function, world=2, limit=120, backend_timeout=120):
    """Call `function()` on `world` ranks and return their results; fail if one fails or time runs out."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ranks = [
            fork.Process(target=_run_rank, args=(function, rank, world, folder, limit, backend_timeout))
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
