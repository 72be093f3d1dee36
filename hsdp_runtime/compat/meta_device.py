"""Has torch treat its meta device as an accelerator for a while, and undoes all of that afterwards."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from typing import Any, Protocol
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from .checkpointing import Operator, map_leaves

aten = torch.ops.aten
#: The operators that torch reserves for the fused attention kernel of any device.
ATTENTION = aten._scaled_dot_product_fused_attention_overrideable.default
ATTENTION_BACKWARD = aten._scaled_dot_product_fused_attention_overrideable_backward.default
#: What `.item()` and `bool()` come down to.
READ_NUMBER = aten._local_scalar_dense.default
COPY_TO = aten._to_copy.default

_HALVED_BY_AUTOCAST = """
    linear matmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input scaled_dot_product_attention
"""
_WIDENED_BY_AUTOCAST = """
    softmax.int log_softmax.int layer_norm group_norm exp log pow.Tensor_Scalar rsqrt softplus nll_loss
    mse_loss l1_loss kl_div binary_cross_entropy_with_logits
"""


class _Idle:
    """A stream or an event. Memory is allocated and freed in the host's order, so neither has work to do."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    record = wait = wait_stream = wait_event = synchronize = __init__


class Allocator(Protocol):
    """The figures behind a device's memory statistics, in bytes."""

    capacity: int
    #: What the backend holds, outside torch's allocator.
    outside: int
    allocated: int
    max_allocated: int


class _DeviceModule:
    """Stands where `torch.cuda` or `torch.npu` would."""

    Stream = Event = current_stream = _Idle
    per_node: int
    allocator: Allocator

    def device_count(self) -> int:
        return self.per_node

    def current_device(self) -> None:
        """Meta tensors have no device index."""

    def is_available(self) -> bool:
        return True

    is_initialized = is_available

    def stream(self, stream: object) -> AbstractContextManager[None]:
        return nullcontext()

    def get_rng_state(self, device: object = None) -> Tensor:
        return torch.get_rng_state()

    def memory_allocated(self, device: object = None) -> int:
        return self.allocator.allocated

    memory_reserved = memory_allocated

    def max_memory_allocated(self, device: object = None) -> int:
        return self.allocator.max_allocated

    def reset_peak_memory_stats(self, device: object = None) -> None:
        self.allocator.max_allocated = self.allocator.allocated

    def mem_get_info(self, device: object = None) -> tuple[int, int]:
        allocator = self.allocator
        return allocator.capacity - allocator.outside - allocator.allocated, allocator.capacity

    def synchronize(self, *args: Any) -> None:
        pass

    set_device = set_rng_state = synchronize


_module = _DeviceModule()  # only one, because torch caches the modules of devices


@contextmanager
def fake_process_group(size: int) -> Iterator[None]:
    """Be rank 0 of `size` ranks, of which the others do not exist."""
    with mock.patch.object(sys, "excepthook", sys.excepthook):  # torch replaces it and never puts it back
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
        try:
            yield
        finally:
            dist.destroy_process_group()


@contextmanager
def meta_as_accelerator(per_node: int, allocator: Allocator) -> Iterator[None]:
    """Give the meta device streams, autocast, and the fused kernels that change what a step allocates."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(vars(_module), per_node=per_node, allocator=allocator))
        stack.enter_context(mock.patch.object(torch, "meta", _module, create=True))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in map(import_module, ("torch.optim.optimizer", "torch.utils._foreach_utils")):
            for name in ("_get_foreach_kernels_supported_devices", "_get_fused_kernels_supported_devices"):
                stack.enter_context(
                    mock.patch.object(module, name, partial(_with_meta, getattr(module, name)))
                )
        # The meta device has no autocast state, so that of the CPU serves for every type of device.
        for owner, name, position in (
            (torch.autocast, "__init__", 1),
            (torch, "is_autocast_enabled", 0),
            (torch, "get_autocast_dtype", 0),
        ):
            stack.enter_context(mock.patch.object(owner, name, _for_cpu(getattr(owner, name), position)))
        _replace_kernels(stack.enter_context(torch.library._scoped_library("aten", "IMPL")))
        yield


def hiding_meta() -> AbstractContextManager[Any]:
    """Libraries, ours included, skip or refuse meta tensors. Inside this block they see ordinary ones."""
    return mock.patch.object(Tensor, "is_meta", False)


def _with_meta(devices: Callable[[], list[str]]) -> list[str]:
    return [*devices(), "meta"]


def _for_cpu(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    def call(*args: Any, device_type: str | None = None, **kwargs: Any) -> Any:
        return function(*args[:position], "cpu", *args[position + 1 :], **kwargs)

    return call


def _replace_kernels(library: torch.library.Library) -> None:
    kernels: dict[str, Callable[..., Any]] = {"dropout": _dropout, "scaled_dot_product_attention": _attention}
    for names, dtype in ((_HALVED_BY_AUTOCAST, None), (_WIDENED_BY_AUTOCAST, torch.float32)):
        for name in names.split():
            original = (
                kernels.get(name) or torch.library.get_kernel(f"aten::{name}", "AutogradMeta").call_boxed
            )
            kernels[name] = partial(_autocast, original, dtype)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "AutogradMeta", with_keyset=True)


def _autocast(
    kernel: Callable[..., Any], dtype: torch.dtype | None, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return kernel(keys, *args, **kwargs)

    def cast(tensor: Tensor) -> Tensor:
        is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype("cpu")) if is_eligible else tensor

    with torch._C._DisableAutocast():
        return kernel(keys, *map_leaves(cast, Tensor, args), **kwargs)


def _dropout(keys: Any, tensor: Tensor, p: float, train: bool) -> Tensor:
    """A device saves a mask of one byte an element, where the meta device would save floats."""
    return torch.native_dropout(tensor, p, train)[0] if train and p > 0 else tensor


def _attention(
    keys: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.ndim != 4:  # devices have no fused kernel for these either
        unfused = aten.scaled_dot_product_attention.default.decompose
        return unfused(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = query.new_full(attn_mask.shape, -math.inf).masked_fill_(attn_mask, 0)
    return ATTENTION(query, key, value, attn_mask, dropout_p, is_causal, scale=scale)[0]


def meta_kernel(op: Operator) -> Callable[..., Any]:
    """What gives the shapes of an operator's outputs, as a device would allocate them."""
    return _SHAPES.get(op, op)


def portable_kernel(op: Operator) -> Callable[..., Any]:
    """What runs on a device that has no kernel of its own for the operator."""
    return partial(op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)


def _attention_shapes(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    batch, heads, length, _ = query.shape
    output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
    log_sum_exp = query.new_empty(batch, heads, length, dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return output, log_sum_exp, None, None, length, key.shape[2], seed, offset, None


def _attention_gradient_shapes(grad: Tensor, *args: Any, **kwargs: Any) -> Any:
    *inputs, wanted = args[:5]
    return tuple(
        torch.empty_like(each) if wants else None for each, wants in zip(inputs, wanted, strict=True)
    )


def _grouped_product_shape(left: Tensor, right: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's own rule takes nothing but bf16, though devices take other dtypes too."""
    halves = (
        torch.empty_strided(x.shape, x.stride(), dtype=torch.bfloat16, device="meta") for x in (left, right)
    )
    return aten._grouped_mm.default(*halves, *args, **kwargs).to(left.dtype)


_SHAPES: dict[Operator, Callable[..., Any]] = {
    ATTENTION: _attention_shapes,
    ATTENTION_BACKWARD: _attention_gradient_shapes,
    aten._grouped_mm.default: _grouped_product_shape,
}


def count_results(op: Operator) -> int:
    return len(op._schema.returns)
