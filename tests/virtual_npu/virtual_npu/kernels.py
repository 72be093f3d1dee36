"""Every operator runs its CPU kernel on the device's bytes, and is charged to the current stream."""

import warnings
from functools import partial
from numbers import Number

import torch
from torch._prims_common import make_channels_last_strides_for, make_contiguous_strides_for
from torch.utils.flop_counter import flop_registry

from . import attention, composites, pinned, timeline
from .device_module import generator
from .native import backend
from .timeline import run, state, tensors_in, unseen
from .watching import DeviceError, Entry, log

aten = torch.ops.aten
LIBRARIES = []
#: They only change what a tensor points to, so the CPU's kernel serves any device.
METADATA = {"set_", "is_set_to"}
#: One launch each on a device, although the CPU builds them from smaller operators.
FUSED = {"_chunk_cat", "split_with_sizes_copy", "convolution", "convolution_backward", "native_layer_norm"}
#: A device takes the indices of these from the host.
HOST_INDICES = {"index", "index_put_", "_index_put_impl_"}
#: They touch as many bytes as they return, however large their first argument is.
LOOK_UPS = {"index", "index_select", "gather", "nll_loss_forward"}
WAITS_FOR_VALUES = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
#: What the host is told about tensors that are too large to compute.
WITHOUT_VALUES = {
    "equal": lambda *_: True,
    "_local_scalar_dense": lambda x: torch.zeros((), dtype=x.dtype).item(),
}
HALVED_BY_AUTOCAST = ["linear", "matmul", "mm", "bmm", "addmm", "scaled_dot_product_attention"]


def on_device(tensor):
    return tensor.device.type == "npu"


def mapped(change, value):
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        return {name: mapped(change, item) for name, item in value.items()}
    return type(value)([mapped(change, item) for item in value]) if isinstance(value, list | tuple) else value


def host_view(tensor):
    return backend.host_view(tensor) if on_device(tensor) else tensor


def meta_view(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def empty_strided(size, stride, dtype=None, device=None, **_):
    index = -1 if device is None or device.index is None else device.index
    return timeline.allocated(backend.empty(size, stride, dtype or torch.get_default_dtype(), index))


def empty(size, memory_format=None, **options):
    last = memory_format in (torch.channels_last, torch.channels_last_3d)
    strides = make_channels_last_strides_for if last else make_contiguous_strides_for
    return empty_strided(size, strides(size), **options)


def copy(source, target, non_blocking=False):
    source = source.expand_as(target)
    hardware, devices = state.hardware, [on_device(source), on_device(target)]
    stream, computes = timeline.current_stream(), target.numel() <= state.compute_up_to
    if all(devices):
        moved = source.nbytes + target.nbytes
        run("copy_", hardware.launch + moved / hardware.memory, [source], [target])
    else:
        host = source if devices[1] else target
        direction = "to_device" if devices[1] else "to_host"
        seconds = hardware.launch + host.nbytes / hardware.host_link
        log(Entry("copy", direction, stream.role, numel=host.numel(), dtype=host.dtype))
        run("copy_", seconds, [source], [target], links=[direction], is_kernel=False)
        if not (non_blocking and host.is_pinned()):
            timeline.block_host(stream)
        elif computes and host.numel():
            pinned.start(host, host_view(target if devices[1] else source), devices[0], stream)
            return target
    if computes:
        host_view(target).copy_(host_view(source))
    return target


def kernel(op, *args, **kwargs):
    name, schema = op.overloadpacket.__name__, op._schema
    named = {argument.name: value for argument, value in zip(schema.arguments, args, strict=False)} | kwargs
    inputs = tensors_in(list(named.values()))
    writes = tensors_in([named.get(argument.name) for argument in schema.arguments if argument.is_write])
    if name == "_foreach_copy_" and not all(map(on_device, inputs)):
        raise DeviceError("_foreach_copy_ between host and device checks neither dtype nor strides")
    if name not in HOST_INDICES and any(tensor.dim() and not on_device(tensor) for tensor in inputs):
        raise RuntimeError(f"{op}: expected all tensors to be on the same device, but found npu and cpu")
    device = next((tensor.device for tensor in inputs if on_device(tensor)), kwargs.get("device"))
    computes = all(tensor.numel() <= state.compute_up_to for tensor in inputs)
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    originals = {}

    def view(tensor):
        stand_in = host_view(tensor) if computes else meta_view(tensor)
        if not tensor.numel():  # an `out` that the operator will resize
            stand_in = torch.empty_like(stand_in)
        originals[id(stand_in)] = tensor, stand_in
        return stand_in

    def result_of(stand_in):
        original = originals.get(id(stand_in), [None])[0]
        if original is None:
            original = empty_strided(stand_in.shape, stand_in.stride(), stand_in.dtype, device)
            writes.append(original)
        elif original.shape == stand_in.shape:
            return original
        else:
            original.set_(empty_strided(stand_in.shape, stand_in.stride(), stand_in.dtype, device))
        if computes:
            host_view(original).copy_(stand_in)
        return original

    # Python sees a plain number where C++ had wrapped one in a tensor, which only the packet takes.
    takes = zip(schema.arguments, args, strict=False)
    numbers = any(str(argument.type) == "Tensor" and isinstance(value, Number) for argument, value in takes)
    function = OWN_KERNELS.get(name, op.overloadpacket if numbers else op)
    function = function if computes else WITHOUT_VALUES.get(name, function)
    draws = torch.Tag.nondeterministic_seeded in op.tags
    result = mapped(result_of, _call(function, draws, mapped(view, args), mapped(view, kwargs)))
    reads = [tensor for tensor in inputs if not any(tensor is out for out in tensors_in(kwargs.get("out")))]
    counted = writes * 2 if name in LOOK_UPS else writes if name in ("fill_", "zero_") else reads + writes
    moved = sum(_distinct_bytes(tensor) for tensor in counted)
    if name in attention.KERNELS:
        flops = attention.flops(name, args)
    else:
        flops = formula(*args, out_val=result) if (formula := flop_registry.get(op.overloadpacket)) else 0
    hardware = state.hardware
    run(name, hardware.launch + max(moved / hardware.memory, flops / hardware.flops), reads, writes)
    if name in WAITS_FOR_VALUES:
        timeline.block_host(timeline.current_stream())
    return result


def _distinct_bytes(tensor):
    return (
        tensor.itemsize
        * torch.Size(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step).numel()
    )


def _histc(values, *args):
    """Devices count integers too."""
    return aten.histc(values.float(), *args).to(values.dtype)


OWN_KERNELS = {"histc": _histc, **attention.KERNELS}


def _call(op, draws, args, kwargs):
    """Random operators draw from the device's own generator."""
    if not draws:
        return op(*args, **kwargs)
    host_state = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host_state)


def halve(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype("npu")
    with torch._C._DisableAutocast():
        return op(
            *mapped(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, args), **kwargs
        )


def register():
    device, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    LIBRARIES.extend([device, others])
    special = {
        "empty.memory_format": empty,
        "empty_strided": empty_strided,
        "_copy_from": copy,
        "_copy_from_and_resize": lambda source, target: copy(source, target.resize_(source.shape)),
    }
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, short = full_name.partition("::")
        name, _, overload = short.partition(".")
        fused = name in FUSED or name in OWN_KERNELS or name.startswith("_foreach_")
        if space != "aten" or not (fused or torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CPU")):
            continue
        op = getattr(getattr(aten, name), overload or "default")
        if short in special or short == "set_":
            continue
        if op.is_view or name in METADATA or name == "resize_":
            special[short] = partial(op._op_dk, torch._C.DispatchKey.CPU)
        else:
            special[short] = partial(kernel, op)
    special["set_"] = lambda tensor: tensor.set_(empty([0], dtype=tensor.dtype, device=tensor.device))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, function in special.items():
            device.impl(name, unseen(function), "PrivateUse1")
        composites.register(device)
        device.impl("scaled_dot_product_attention", attention.choose, "AutogradPrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    if not torch._C._dispatch_has_backend_fallback(torch._C.DispatchKey.AutogradPrivateUse1):  # torch 2.9
        others.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")
    for name in HALVED_BY_AUTOCAST:
        device.impl(name, partial(halve, getattr(aten, name).default), "AutocastPrivateUse1")
