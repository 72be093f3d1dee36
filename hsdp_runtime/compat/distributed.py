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


def job_timeout(group: dist.ProcessGroup, device: torch.device) -> timedelta:
    """That of `group` if the program chose it, and otherwise the one given to `init_process_group`."""
    own = _timeout_of(group, device)
    if own not in (None, dist.default_pg_timeout, dist.constants.default_pg_nccl_timeout):
        return own
    return _timeout_of(dist.group.WORLD, device) or default_store().timeout  # type: ignore[attr-defined]


def adopt_job_timeout(group: dist.ProcessGroup, device: torch.device) -> None:
    """A mesh makes its groups with the backend's default timeout, whatever the job's is."""
    if (timeout := job_timeout(group, device)) != _timeout_of(group, device):
        with suppress(AttributeError, RuntimeError):  # not every backend can change it
            group.set_timeout(timeout)


def _timeout_of(group: Any, device: torch.device) -> Any:
    with suppress(AttributeError, RuntimeError):  # not every backend shows its options
        return group._get_backend(device).options._timeout
    return None


def open_gloo_group(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """A group that only its members have to open.

    `new_group` needs every rank of the job, and shifts the names of the groups that the user makes later.
    """
    return dist.ProcessGroupGloo(dist.PrefixStore(name, default_store()), rank, size, timeout)
