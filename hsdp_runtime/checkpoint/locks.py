"""Makes the jobs that use one folder take turns."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from ..compat.distributed import job_timeout
from ..errors import HSDPError


def lock_timeout(device: torch.device) -> float:
    """Seconds to wait for a lock. It is less than the job's timeout, so the other ranks hear the cause."""
    world = dist.group.WORLD
    return 0.9 * (dist.default_pg_timeout if world is None else job_timeout(world, device)).total_seconds()


@contextmanager
def locked(path: Path, seconds: float, exclusive: bool) -> Iterator[None]:
    """Lock the folder `path`, if the filesystem can. The lock ends with its process."""
    with ExitStack() as stack:
        with suppress(ImportError, OSError):
            import fcntl

            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            deadline = time.monotonic() + seconds
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH))
                    break
                if time.monotonic() > deadline:
                    raise HSDPError(
                        f"Another process has held the lock on '{path}' for {seconds:g} s, nearly all of "
                        "this job's timeout. End the job that is using that folder, or choose another path."
                    )
                time.sleep(0.02)
            # A forked child shares the descriptor, so closing it would not release the lock.
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
