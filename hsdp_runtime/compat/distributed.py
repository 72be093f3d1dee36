"""Process groups below `torch.distributed`'s functions."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from types import FrameType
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


def collectives_issued() -> dict[str, int]:
    """How many collectives this rank has issued, by "<a group's name> <gloo, or else a device type>"."""
    counts = {}
    groups: list[Any] = list(distributed_c10d._world.pg_names)
    for group in groups:
        for device in group._device_types:
            with suppress(AttributeError, RuntimeError):  # not every backend counts them
                backend = group._get_backend(device)
                kind = "gloo" if isinstance(backend, dist.ProcessGroupGloo) else device.type
                counts[f"{group.group_name} {kind}"] = backend._get_sequence_number_for_group()
    return counts


def group_of_collective(frame: FrameType) -> str | None:
    """The name of the group whose collective `frame` is running, if it is one of `torch.distributed`'s."""
    is_point_to_point = frame.f_code.co_name.removeprefix("i").startswith(("send", "recv"))
    if frame.f_globals is not vars(distributed_c10d) or is_point_to_point or "group" not in frame.f_locals:
        return None
    return getattr(frame.f_locals["group"] or dist.group.WORLD, "group_name", None)
