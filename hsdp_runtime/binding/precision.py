"""Under `param_dtype`, an input keeps its precision until an operator uses it together with a weight.

A call that is given floats of another dtype runs under `CastAtUse`. Unlike autocast, that leaves alone every
operator whose tensors have one dtype, so the model computes as it would if it had been cast as a whole.
"""

import math
from collections.abc import Callable, Iterable
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..compat.autograd import LastingMode, number_of
from ..params.unsharded import UnshardedParameter
from ..tensor.operators import mapped, tensors_among


class Rule(IntEnum):
    """In which dtype an operator computes when its operands differ."""

    OWN = 0  # most operators promote their operands themselves
    WEIGHT = 1  # its weight's, or with no weight the narrowest
    ATTENTION = 2  # the same, and masks saturate
    WIDEST = 3
    NORM = 4  # its input's, if that is the widest
    STATISTICS = 5  # that of the running statistics, which it updates in place
    FIRST = 6  # that of the tensor which it writes


_NAMED = {
    Rule.WEIGHT: """linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
        convolution matmul __matmul__ __rmatmul__ mm bmm mv dot inner addmm addbmm baddbmm addmv einsum
        tensordot grouped_mm _grouped_mm embedding_bag prelu lstm gru rnn_tanh rnn_relu lstm_cell gru_cell
        rnn_tanh_cell rnn_relu_cell""",
    Rule.ATTENTION: "multi_head_attention_forward scaled_dot_product_attention",
    Rule.WIDEST: """index_add index_copy index_put scatter scatter_add scatter_reduce masked_scatter lerp
        cdist grid_sample cross_entropy binary_cross_entropy binary_cross_entropy_with_logits""",
    Rule.NORM: "layer_norm group_norm rms_norm",
    Rule.STATISTICS: "batch_norm instance_norm",
    Rule.FIRST: """__setitem__ index_add_ index_copy_ index_put_ scatter_ scatter_add_ scatter_reduce_
        masked_scatter_ lerp_ addmm_ addbmm_ baddbmm_ addmv_""",
}
_RULES = {name: rule for rule, names in _NAMED.items() for name in names.split()}
_FILLS = ("masked_fill", "masked_fill_", "index_fill", "index_fill_", "fill_", "where", "__setitem__")


@torch.compiler.assume_constant_result
def _rule_of(function: Any) -> tuple[int, bool]:
    """The rule, and whether the function fills a tensor with a number."""
    name = getattr(function, "__name__", "")
    return int(Rule.WIDEST if name.endswith("_loss") else _RULES.get(name, Rule.OWN)), name in _FILLS


class CastAtUse(LastingMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, (rule, fills) = kwargs or {}, _rule_of(function)
        floats = [each for each in tensors_among([*args, *kwargs.values()]) if is_castable(each)]
        if fills and floats:  # a mask's number is often the lowest of the input's dtype
            limit = torch.finfo(floats[0].dtype).max
            args = [_within(each, limit) for each in args]
        if all(each.dtype is floats[0].dtype for each in floats):
            return function(*args, **kwargs)
        if (dtype := _dtype_by(rule, floats)) is not None:
            dtype = kwargs["out"].dtype if isinstance(kwargs.get("out"), Tensor) else dtype
            return _call_in(dtype, rule == Rule.ATTENTION, function, args, kwargs)
        if torch.compiler.is_compiling() or "out" in kwargs:
            return function(*args, **kwargs)
        return _call_in_any(floats, function, args, kwargs)


def _call_in_any(floats: list[Tensor], function: Any, args: Any, kwargs: Any) -> Any:
    """An operator that does not promote its operands says so before it writes anything."""
    name = getattr(function, "__name__", "")
    dtypes = sorted({each.dtype for each in floats}, key=lambda dtype: (-dtype.itemsize, str(dtype)))
    *earlier, last = [None, floats[0].dtype] if name.endswith("_") and name[:2] != "__" else [None, *dtypes]
    for dtype in earlier:
        try:
            return (
                function(*args, **kwargs) if dtype is None else _call_in(dtype, True, function, args, kwargs)
            )
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "type" not in str(error).lower():
                raise
    assert last is not None
    return _call_in(last, True, function, args, kwargs)


def is_castable(tensor: Tensor) -> bool:
    """Floats of one byte are quantised storage, which the module decodes itself."""
    return tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1


def _within(value: Any, limit: float) -> Any:
    return max(-limit, min(value, limit)) if type(value) is float and limit < abs(value) < math.inf else value


def _dtype_by(rule: int, floats: list[Tensor]) -> torch.dtype | None:
    """None leaves it to the operator."""
    first, widest, narrowest = floats[0].dtype, floats[0].dtype, floats[0].dtype
    for each in floats:
        widest = torch.promote_types(widest, each.dtype)
        narrowest = each.dtype if each.dtype.itemsize < narrowest.itemsize else narrowest
    if rule == Rule.ATTENTION and len(floats) == 4 and all(each.dtype is first for each in floats[:3]):
        return None  # scaled dot-product attention takes a mask in fp32
    if rule in (Rule.WEIGHT, Rule.ATTENTION):
        weights = [each.dtype for each in floats if _is_weight(each)]
        is_autocast = torch.is_autocast_enabled(floats[0].device.type)
        return None if is_autocast else weights[0] if weights else narrowest
    if rule == Rule.STATISTICS:
        statistics = [each.dtype for each in floats[1:] if not (_is_weight(each) or each.requires_grad)]
        is_usual = first is narrowest and all(each.dtype is widest for each in floats[1:])
        return None if is_usual else statistics[0] if statistics else widest
    if rule == Rule.FIRST:
        return first
    return widest if rule == Rule.WIDEST or (rule == Rule.NORM and first is widest) else None


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, (UnshardedParameter, nn.Parameter))


def _call_in(
    dtype: torch.dtype, saturates: bool, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    casts: dict[int, Tensor] = {}  # attention takes a faster path if `query is key`

    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype is dtype or not is_castable(tensor):
            return tensor
        if torch.compiler.is_compiling() or id(tensor) not in casts:
            result = _saturated(tensor, dtype) if saturates else tensor.to(dtype)
            return result if torch.compiler.is_compiling() else casts.setdefault(id(tensor), result)
        return casts[id(tensor)]

    return function(*mapped(cast, args), **mapped(cast, kwargs))


def _saturated(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask often holds its dtype's lowest number. As -inf, that would turn a padded row into NaNs."""
    if tensor.requires_grad or dtype.itemsize > tensor.dtype.itemsize:
        return tensor.to(dtype)
    limit = torch.finfo(dtype).max
    return torch.where(tensor.isinf(), tensor, tensor.clamp(-limit, limit)).to(dtype)


CAST_AT_USE = CastAtUse()


def cast_in_backward(outputs: Iterable[Tensor], first_node: int) -> None:
    """Turn the mode on in each node that a call has made, for replays and for a Function's own backward.

    Autograd turns it off again when the node is done.
    """
    nodes: list[Any] = [tensor.grad_fn for tensor in outputs]
    seen = {None}
    while nodes:
        if (node := nodes.pop()) not in seen and node.next_functions and number_of(node) >= first_node:
            seen.add(node)
            node.register_prehook(_start_casting)
            nodes += [following for following, _ in node.next_functions]


def _start_casting(grads: Any) -> None:
    CAST_AT_USE.start()


def cast_recurrent_input(module: nn.RNNBase, args: Any, kwargs: Any) -> Any:
    """A forward pre-hook. An RNN compares the dtypes itself, before it calls any operator."""
    cast = partial(_like, next(module.parameters()))
    return tree_map_only(Tensor, cast, args), tree_map_only(Tensor, cast, kwargs)


def _like(weight: Tensor, tensor: Tensor) -> Tensor:
    return tensor.to(weight.dtype) if is_castable(tensor) else tensor
