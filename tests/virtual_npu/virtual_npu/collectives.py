"""A backend named "hccl": gloo moves the bytes, and the group's own stream is charged the time."""

import itertools
import os
import warnings
from collections import deque
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from . import refusals
from .kernels import LIBRARIES, host_view, mapped
from .timeline import Stream, block_host, current_stream, forget_freed, run, state, tensors_in, unseen
from .watching import DeviceError, Entry, callers, honours, log, report

#: For each operator: its kind, and the positions of its output and its input.
OPERATORS = {
    "allreduce_": ("all_reduce", 0, 0),
    "allreduce_coalesced_": ("all_reduce", 0, 0),
    "broadcast_": ("broadcast", 0, 0),
    "reduce_": ("broadcast", 0, 0),
    "barrier": ("barrier", 0, 0),
    "allgather_": ("all_gather", 0, 1),
    "_allgather_base_": ("all_gather", 0, 1),
    "allgather_into_tensor_coalesced_": ("all_gather", 0, 1),
    "gather_": ("all_gather", 0, 1),
    "reduce_scatter_": ("reduce_scatter", 0, 1),
    "_reduce_scatter_base_": ("reduce_scatter", 0, 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 0, 1),
    "scatter_": ("all_gather", 0, 1),
    "alltoall_": ("all_to_all", 0, 1),
    "alltoall_base_": ("all_to_all", 0, 1),
    "send": ("send", None, 0),
    "recv_": ("receive", 0, None),
}
#: These parts of torch average, send empty tensors and leave their buffers to the allocator, and they work
#: on HCCL. So the rules that only keep a caller on the safe side are not applied to them.
TRUSTED = tuple(f"torch.distributed.{part}" for part in ("_functional_collectives", "fsdp", "tensor"))
_streams = {}
_numbers = itertools.count()
_alive = deque(maxlen=100_000)  # C++ holds a Python Work without keeping its methods
_recent = deque(maxlen=64)  # gloo's thread must not be the one to drop a Work: it would need the GIL


class Work(dist.Work):
    """It keeps `tensors` alive until it is waited for. `pending` is gloo's own Work."""

    def __init__(self, issue, stream, tensors, pending, strict):
        super().__init__()
        self._issue, self._event, self._place = issue, stream.record_event(), (stream, stream.position)
        self._tensors, self._pending, self._strict = tensors, pending, strict
        _alive.append(self)
        if strict:
            state.unwaited[self._place] = f"{issue.kind} {issue.number} on ranks {issue.ranks}"

    def wait(self, timeout=None):
        if self._strict and self._tensors is None:
            report(DeviceError(f"{self._issue.kind} was waited for a second time"))
        forget_freed()
        state.unwaited.pop(self._place, None)
        if self._pending is not None:
            self._pending.wait()
        stream = current_stream()
        if honours(replace(self._issue, action="wait", stream=stream.role)):
            stream.follow(self._event)
        self._tensors = self._pending = None
        return True

    def is_completed(self):
        return self._event.query()


def cost(kind, size, calls, ranks):
    """Seconds, and the links that are busy meanwhile. `size` is the larger of input and output, in bytes."""
    hardware, count = state.hardware, len(ranks)
    here = sum(rank // hardware.node == dist.get_rank() // hardware.node for rank in ranks)
    nodes = count // here
    within = hardware.within_node * ((here - 1) / (hardware.node - 1) if hardware.full_mesh else 1)
    size *= 2 if kind == "all_reduce" else 1
    if kind == "all_to_all":
        shares = (here - 1) / count, (count - here) / count
    else:  # within each node, and between nodes over every rank's own link, at the same time
        shares = (here - 1) / here, (nodes - 1) / nodes / here
    seconds = max(shares[0] * size / within if here > 1 else 0, shares[1] * size / hardware.between_nodes)
    waiting = (hardware.latency + hardware.hop * (here + nodes - 2)) * (1 if hardware.coalesces else calls)
    return seconds + waiting, [link for link, share in zip(("node", "network"), shares, strict=True) if share]


@contextmanager
def _without_saved_tensor_hooks():
    """gloo's Work copies the thread's hooks, and `_recent` would then keep the model that they refer to."""
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for hooks in reversed(stack):
            autograd._push_saved_tensors_default_hooks(*hooks)


def collective(name, original, *args, **kwargs):
    kind, output, source = OPERATORS[name]
    schema = getattr(torch.ops.c10d, name).default._schema
    named = {argument.name: value for argument, value in zip(schema.arguments, args, strict=False)} | kwargs
    outputs, inputs = (tensors_in(None if at is None else args[at]) for at in (output, source))
    group = dist.ProcessGroup.unbox(named["process_group"])
    strict = not any(module.startswith(TRUSTED) for module, _ in callers())
    refusals.check(name, kind, outputs, inputs, named, group, strict)

    ranks = dist.get_process_group_ranks(group)
    if kind in ("send", "receive"):
        ranks = [dist.get_rank(), ranks[args[2]]]
    message = max(inputs, outputs, key=lambda tensors: sum(tensor.nbytes for tensor in tensors))
    size, numel = sum(tensor.nbytes for tensor in message), sum(tensor.numel() for tensor in message)
    issue = Entry("issue", kind, current_stream().role, tuple(ranks), numel, message[0].dtype, next(_numbers))
    log(issue)

    if group.group_name not in _streams:
        _streams[group.group_name] = Stream(name=f"group {group.group_name}")
    stream = _streams[group.group_name]
    stream.follow(current_stream().record_event())
    seconds, links = cost(kind, size, len(inputs) if "coalesced" in name else 1, ranks)
    sends_only = name == "broadcast_" and named["root_rank"] == group.rank()
    run(kind, seconds, inputs, [] if sends_only else outputs, stream, links, False, guarded=not strict)
    state.counts["collectives"] += 1
    state.counts["collective bytes"] += size * (len(ranks) > 1)
    if kind == "barrier":
        block_host(stream)

    pending = None
    if dist.get_backend(group) != "fake":
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1)
        on_host = mapped(host_view, args)
        if name == "_allgather_base_":  # gloo minds the shapes, and a device's backend only the sizes
            on_host = mapped(torch.flatten, on_host)
        with _without_saved_tensor_hooks():
            result = original.call_boxed(keys, *on_host, **kwargs)
        pending = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        _recent.append(pending)
        if kind not in ("send", "receive"):
            pending.wait()
    # HCCL's Work keeps its outputs alive but not its inputs. gloo reads a sent tensor until the wait.
    kept = outputs if strict and kind != "send" else outputs + inputs
    work = Work(issue, stream, kept, pending, strict).boxed()
    return (args[0], work) if len(schema.returns) == 2 else work


def register():
    library = torch.library.Library("c10d", "IMPL")
    LIBRARIES.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in OPERATORS:
            original = torch.library.get_kernel(f"c10d::{name}", "PrivateUse1")
            library.impl(name, unseen(partial(collective, name, original)), "PrivateUse1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])
    dist.Backend.default_device_backend_map["npu"] = "hccl"
