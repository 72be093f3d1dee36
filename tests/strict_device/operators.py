"""Puts tensor operators on the current stream."""

from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .memory import DeviceError, Region, has_bytes


class OperatorWatcher(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented  # It comes back here with the local tensors.
        if self._device.in_operator or _only_rearranges(func):
            return func(*args, **kwargs)
        if func is torch.ops.aten.copy_.default and all(map(has_bytes, args[:2])):
            return torch.Tensor.copy_(*args, **kwargs)
        reads, writes = _operands(func, args, kwargs)
        return _run(self._device, str(func), lambda: func(*args, **kwargs), reads, writes)


def watched_copy(device):
    """`Tensor.copy_` is patched as well, so that transfers show even where dispatch modes are off."""
    real = torch.Tensor.copy_

    def copy_(target, other, non_blocking=False):
        if device.in_operator or not (has_bytes(target) and has_bytes(other)):
            return real(target, other, non_blocking)
        stream = device.current_stream()
        to_host, from_host = device.is_host(target), device.is_host(other)
        if to_host != from_host or not (to_host or stream is device.timeline.compute):
            direction = "to_host" if to_host else "to_device" if from_host else "on_device"
            device.log("copy", direction, numel=target.numel(), dtype=target.dtype)
        _run(device, "copy_", lambda: real(target, other), [other], [target])
        if to_host != from_host and not non_blocking:
            device.synchronize_with(stream, stream.mark())
        return target

    return copy_


def watched_foreach_copy(device):
    real = torch._foreach_copy_

    def _foreach_copy_(targets, sources, non_blocking=False):
        if len({device.is_host(tensor) for tensor in (*targets, *sources)}) > 1:
            raise DeviceError("_foreach_copy_ between host and device checks neither dtype nor strides")
        return real(targets, sources, non_blocking)

    return _foreach_copy_


def _only_rearranges(func):
    return func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default


def _operands(func, args, kwargs):
    """The tensors whose values `func` reads, and those it writes."""
    name = func.overloadpacket.__name__
    if name.startswith("new_") or name.endswith("_like"):
        return [], []
    reads, writes = [], []
    for index, argument in enumerate(func._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name)
        written = argument.alias_info is not None and argument.alias_info.is_write
        (writes if written else reads).extend(filter(has_bytes, tree_leaves(value)))
    return reads, writes


@contextmanager
def _inside_operator(device):
    device.in_operator = True
    try:
        yield
    finally:
        device.in_operator = False


def _run(device, name, operator, read_tensors, written_tensors):
    timeline, stream = device.timeline, device.current_stream()
    reads, writes = [*map(Region, read_tensors)], [*map(Region, written_tensors)]
    places = {timeline.on_host(region) for region in (*reads, *writes)}
    is_transfer = len(places) == 2 and "copy_" in name
    with _inside_operator(device):
        if True in places and not is_transfer:
            return operator()  # The host's own work, which no stream orders.
        if stream is timeline.compute and not is_transfer:
            output = operator()
            timeline.note(stream, reads, writes, _fresh(output, reads + writes))
            return output
        what = f"{name} on the {stream.name} stream"
        with timeline.running(what, stream, reads, writes):
            output = operator()
            fresh = _fresh(output, reads + writes)
            timeline.note(stream, allocated=fresh)
            timeline.launch(what, stream, reads, [(r, _constant(r.read())) for r in writes + fresh])
        timeline.wait(stream, stream.clock)  # The compute stream never has to wait for itself.
        return output


def _fresh(output, operands):
    regions = [Region(tensor) for tensor in tree_leaves(output) if has_bytes(tensor)]
    return [region for region in regions if all(region.storage() is not old.storage() for old in operands)]


def _constant(value):
    return lambda: value
