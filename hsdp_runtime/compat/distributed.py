"""Process groups below `torch.distributed`'s functions."""

from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d


def open_host_group(name: str, rank: int, size: int, like: dist.ProcessGroup, device: torch.device) -> Any:
    """A gloo group with the timeout of `like`, which only its members have to open.

    `new_group` needs every rank of the job, and shifts the names of the groups that the user makes later.
    """
    timeout = dist.default_pg_timeout
    with suppress(AttributeError, RuntimeError):  # not every backend shows its options
        timeout = like._get_backend(device).options._timeout
    store = dist.PrefixStore(name, distributed_c10d._get_default_store())
    return dist.ProcessGroupGloo(store, rank, size, timeout)
