"""Process groups below `torch.distributed`'s functions."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

# The functions of `torch.distributed` check their arguments anew in every call, which triples the host's
# cost. These methods take the group first, and return at once with a `Work`.
_Methods: Any = dist.ProcessGroup
all_gather, reduce_scatter = _Methods._allgather_base, _Methods._reduce_scatter_base
all_to_all = _Methods.alltoall_base
default_store: Callable[[], dist.Store] = distributed_c10d._get_default_store

_LONGEST_TIMEOUT = timedelta(days=36500)
#: What CANN takes for `HCCL_EXEC_TIMEOUT` if it is not set, today and in older releases.
_HCCL_EXEC_SECONDS = (1836, 1800)


class _Works(NamedTuple):
    works: list[Any]

    def wait(self) -> None:
        for work in self.works:
            work.wait()


def _coalesced(one: Any, many: Any, group: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> Any:
    """`TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps each backend, and torch 2.10's wrapper cannot coalesce."""
    if dist.get_debug_level() != dist.DebugLevel.DETAIL:
        return many(group, outputs, inputs)
    return _Works([one(group, output, source) for output, source in zip(outputs, inputs, strict=True)])


all_gather_many = partial(_coalesced, all_gather, _Methods.allgather_into_tensor_coalesced)
reduce_scatter_many = partial(_coalesced, reduce_scatter, _Methods.reduce_scatter_tensor_coalesced)


def launchers_store(timeout: timedelta) -> tuple[dist.Store, int, int]:
    """With this rank and the number of ranks. torch_npu redirects only this name to its own store."""
    return next(distributed_c10d.rendezvous("env://", timeout=timeout))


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
        with suppress(AttributeError, RuntimeError):  # torch 2.10's debugging wrapper does not pass it on
            _backend_of(group, device).set_timeout(timeout)


def _timeout_of(group: Any, device: torch.device) -> Any:
    """The timeout that the group was made with. HCCL rewrites the default one, which this undoes."""
    try:
        timeout = _backend_of(group, device).options._timeout
    except (AttributeError, RuntimeError):  # not every backend shows its options
        return None
    except OverflowError:
        return dist.default_pg_timeout
    # With HCCL_EXEC_TIMEOUT=0 it is the greatest number that C++ has, which overflows on its way here.
    if not timedelta(0) < timeout < _LONGEST_TIMEOUT or (device.type == "npu" and _is_hccls_default(timeout)):
        return dist.default_pg_timeout
    return timeout


def _is_hccls_default(timeout: timedelta) -> bool:
    on_device = (timeout - dist.default_pg_timeout).total_seconds()
    with suppress(KeyError, ValueError):
        return on_device == int(float(os.environ["HCCL_EXEC_TIMEOUT"]))
    return on_device in _HCCL_EXEC_SECONDS


def _backend_of(group: Any, device: torch.device) -> Any:
    """Without the wrapper that `TORCH_DISTRIBUTED_DEBUG=DETAIL` puts around it."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def open_gloo_group(name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """A group that only its members have to open.

    `new_group` needs every rank of the job, and shifts the names of the groups that the user makes later.
    """
    return dist.ProcessGroupGloo(dist.PrefixStore(name, default_store()), rank, size, timeout)


#: The groups in which this rank has sent or received point to point.
_with_messages: WeakSet[Any] = WeakSet()


def _note_messages(method: str) -> None:
    original = getattr(dist.ProcessGroup, method)

    def noting(group: Any, *args: Any, **kwargs: Any) -> Any:
        _with_messages.add(group)
        return original(group, *args, **kwargs)

    setattr(dist.ProcessGroup, method, noting)


def _note_batched_message(operation: Any, *args: Any, **kwargs: Any) -> None:
    """HCCL sends a batch without calling the group's own methods."""
    _describe_message(operation, *args, **kwargs)
    _with_messages.add(operation.group)


for _method in ("send", "recv", "recv_anysource"):
    _note_messages(_method)
_describe_message = dist.P2POp.__init__
dist.P2POp.__init__ = _note_batched_message  # type: ignore[assignment,method-assign]


def collectives_issued() -> dict[str, int]:
    """How many collectives this rank has issued, by "<a group's name> <gloo, or else a device type>".

    Some backends count a message between two ranks as a collective, so groups with those are left out.
    """
    counts = {}
    groups: list[Any] = [
        group for group in list(distributed_c10d._world.pg_names) if group not in _with_messages
    ]
    for group in groups:
        for device in group._device_types:
            with suppress(AttributeError, RuntimeError):  # not every backend counts them
                backend = _backend_of(group, device)
                kind = "gloo" if isinstance(backend, dist.ProcessGroupGloo) else device.type
                counts[f"{group.group_name} {kind}"] = backend._get_sequence_number_for_group()
    return counts


def group_of_collective(frame: FrameType) -> str | None:
    """The name of the group whose collective `frame` is running, if it is one of `torch.distributed`'s."""
    if frame.f_globals is not vars(distributed_c10d) or "group" not in frame.f_locals:
        return None
    return getattr(frame.f_locals["group"] or dist.group.WORLD, "group_name", None)
