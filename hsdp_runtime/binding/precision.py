"""Under `param_dtype`, an input keeps its precision until an operator uses it together with a weight.

A call that is given floats of another dtype runs under `CastAtUse`. Unlike autocast, that leaves alone every
operator whose tensors have one dtype, so the model computes as it would if it had been cast as a whole.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..compat.autograd import LastingMode
from ..params.unsharded import UnshardedParameter
from ..tensor.operators import mapped, tensors_among

#: These compute in the dtype of their weight, or with no weight in the narrowest of their dtypes.
_PRODUCTS = frozenset(
    """linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution
    matmul __matmul__ __rmatmul__ mm bmm mv dot inner addmm addbmm baddbmm addmv einsum tensordot grouped_mm
    _grouped_mm embedding_bag prelu multi_head_attention_forward scaled_dot_product_attention lstm gru
    rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell""".split()  # noqa: SIM905
)
_NORMS = frozenset(["layer_norm", "group_norm", "rms_norm"])
#: These update statistics in place, so only their input may be cast.
_NORMS_WITH_STATISTICS = frozenset(["batch_norm", "instance_norm"])


class CastAtUse(LastingMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        floats = [each for each in tensors_among([*args, *kwargs.values()]) if is_castable(each)]
        if all(each.dtype is floats[0].dtype for each in floats):
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if (dtype := _known_dtype(name, floats)) is not None:
            return _call_in(dtype, name, function, args, kwargs)
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        # Most operators promote their operands. The others say that they do not before they write anything.
        writes_first = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        dtypes = sorted({each.dtype for each in floats}, key=lambda dtype: (-dtype.itemsize, str(dtype)))
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if "out" in kwargs or not _is_about_dtypes(error):
                raise
        for dtype in [floats[0].dtype] if writes_first else dtypes:
            try:
                return _call_in(dtype, name, function, args, kwargs)
            except RuntimeError as error:
                if writes_first or dtype is dtypes[-1] or not _is_about_dtypes(error):
                    raise
        return None


def is_castable(tensor: Tensor) -> bool:
    """Floats of one byte are quantised storage, which the module decodes itself."""
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1


def _is_about_dtypes(error: RuntimeError) -> bool:
    return not isinstance(error, torch.OutOfMemoryError) and bool(
        re.search("type", str(error), re.IGNORECASE)
    )


def _known_dtype(name: str, floats: list[Tensor]) -> torch.dtype | None:
    """What an operator is to compute in. None leaves it to the operator."""
    first, widest, narrowest = floats[0].dtype, floats[0].dtype, floats[0].dtype
    for each in floats:
        widest = torch.promote_types(widest, each.dtype)
        narrowest = each.dtype if each.dtype.itemsize < narrowest.itemsize else narrowest
    if name == "scaled_dot_product_attention" and all(each.dtype is first for each in floats[:3]):
        return None  # it takes a mask in fp32
    if name in _PRODUCTS:
        weights = [each.dtype for each in floats if isinstance(each, UnshardedParameter | nn.Parameter)]
        is_autocast = torch.is_autocast_enabled(floats[0].device.type)
        return None if is_autocast else weights[0] if weights else narrowest
    if name in _NORMS_WITH_STATISTICS:
        return narrowest if first is not narrowest else None
    is_loss = name.endswith("_loss") or "cross_entropy" in name
    return widest if is_loss or (name in _NORMS and first is widest) else None


def _call_in(dtype: torch.dtype, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    casts: dict[int, Tensor] = {}  # attention takes a faster path if `query is key`

    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype is dtype or not is_castable(tensor):
            return tensor
        if id(tensor) not in casts:
            casts[id(tensor)] = _saturated(tensor, dtype) if "attention" in name else tensor.to(dtype)
        return casts[id(tensor)]

    return function(*mapped(cast, args), **mapped(cast, kwargs))


def _saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask often holds its dtype's lowest number. As -inf, that would turn a padded row into NaNs."""
    if tensor.requires_grad or dtype.itemsize > tensor.dtype.itemsize:
        return tensor.to(dtype)
    limit = torch.finfo(dtype).max
    return torch.where(tensor.isinf(), tensor, tensor.clamp(-limit, limit)).to(dtype)


CAST_AT_USE = CastAtUse()


def cast_recurrent_input(module: nn.RNNBase, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook. An RNN compares the dtypes itself, before it calls any operator."""
    cast = partial(_like, next(module.parameters()))
    return tree_map_only(Tensor, cast, args), tree_map_only(Tensor, cast, kwargs)


def _like(weight: Tensor, tensor: Tensor) -> Tensor:
    return tensor.to(weight.dtype) if is_castable(tensor) else tensor
