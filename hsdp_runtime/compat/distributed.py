"""Process groups below `torch.distributed`'s functions."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

# The functions of `torch.distributed` check their arguments anew in every call, which triples the host's
# cost. These methods take the group first, and return at once with a `Work`.
_Methods: Any = dist.ProcessGroup
all_gather, all_gather_many = _Methods._allgather_base, _Methods.allgather_into_tensor_coalesced
reduce_scatter, reduce_scatter_many = _Methods._reduce_scatter_base, _Methods.reduce_scatter_tensor_coalesced
all_to_all = _Methods.alltoall_base
default_store: Callable[[], dist.Store] = distributed_c10d._get_default_store


def open_host_group(name: str, rank: int, size: int, like: dist.ProcessGroup, device: torch.device) -> Any:
    """A gloo group with the timeout of `like`, which only its members have to open.

    `new_group` needs every rank of the job, and shifts the names of the groups that the user makes later.
    """
    timeout = dist.default_pg_timeout
    with suppress(AttributeError, RuntimeError):  # not every backend shows its options
        timeout = like._get_backend(device).options._timeout
    store = dist.PrefixStore(name, default_store())
    return dist.ProcessGroupGloo(store, rank, size, timeout)


def hang_up(group: Any) -> None:
    """Close a gloo group's connections, so that ranks waiting on it raise. gloo does that on a timeout."""
    unused_tag = 2**20
    for peer in range(group.size()):
        if peer != group.rank():
            with suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, unused_tag).wait(timedelta(milliseconds=1))
