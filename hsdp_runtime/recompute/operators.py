"""Classify operators and count their FLOPs. They are listed by name, since a build may lack some."""

import math
import re
from typing import Any

import torch

from ..compat.checkpointing import Operator, family_name, is_mutating, tensors_in

# The value is the position of the left factor among the arguments.
_MATRIX_PRODUCTS = {
    "aten::mm": 0,
    "aten::bmm": 0,
    "aten::addmm": 1,
    "aten::baddbmm": 1,
    "aten::matmul": 0,  # NPUs have a kernel for it, so it never becomes mm or bmm there
    "aten::linear": 0,
    "aten::_scaled_mm": 0,
    "aten::_grouped_mm": 0,
    "transformers::grouped_mm_fallback": 0,
    "npu::npu_linear": 0,
    "npu::npu_grouped_matmul": 0,
}
_ATTENTION = {
    "aten::scaled_dot_product_attention",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
    "aten::_scaled_dot_product_fused_attention_overrideable",
    "aten::_flash_attention_forward",
    "aten::_efficient_attention_forward",
    "flash_attn::_flash_attn_forward",
    "flash_attn::_flash_attn_varlen_forward",
    "npu::npu_fusion_attention",
    "npu::npu_fusion_attention_v2",
    "npu::npu_fusion_attention_v3",
}
_WHOLE_GROUP = re.compile(r"all_?reduce|all_?gather|reduce_scatter|all_?to_?all|c10d.*::broadcast")
_COLLECTIVE = re.compile(rf"{_WHOLE_GROUP.pattern}|^c10d::|c10d_functional.*::(isend|irecv)")
# What torch.distributed's own functions call. They write their result into their first argument.
_IN_PLACE_COLLECTIVE = re.compile(r"c10d::_?(allreduce|allgather|reduce_scatter|alltoall|broadcast)(_base)?_")


class OperatorFacts:
    """What a selective checkpoint needs to know about an operator. `traits_of` works it out only once."""

    def __init__(self, op: Operator) -> None:
        name = family_name(op)
        self.op = op
        self.is_matrix_product = name in _MATRIX_PRODUCTS
        self.is_attention = name in _ATTENTION
        self.is_routing = name == "aten::topk"
        self.is_collective = _COLLECTIVE.search(name) is not None
        self.involves_whole_group = _WHOLE_GROUP.search(name) is not None
        self.is_in_place_collective = _IN_PLACE_COLLECTIVE.fullmatch(name) is not None
        self.is_wait = name.endswith("c10d_functional::wait_tensor")
        self.is_mutating = is_mutating(op)
        # Attention kernels from outside torch draw numbers for dropout without carrying the tag.
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags or self.is_attention
        self.can_be_saved = self.is_in_place_collective or not (
            op.is_view or self.is_mutating or op.namespace in ("c10d", "profiler", "prim")
        )
        # Some operators return an alias of an argument although their schema does not say so.
        self.may_return_argument = not (self.is_matrix_product or self.is_in_place_collective)


# By id, because hashing an operator runs Python code. The value keeps its operator, and so the id, alive.
_traits: dict[int, OperatorFacts] = {}


def traits_of(op: Operator) -> OperatorFacts:
    return _traits.get(id(op)) or _traits.setdefault(id(op), OperatorFacts(op))


def left_factor(product: Operator, args: tuple[Any, ...]) -> torch.Tensor:
    return tensors_in(args[_MATRIX_PRODUCTS[family_name(product)]])[0]


def count_flops(op: Operator, args: tuple[Any, ...], output: Any) -> int:
    """Two for each multiply-add of a product, attention or convolution; else one for each element written."""
    elements = sum(tensor.numel() for tensor in tensors_in(output))
    if traits_of(op).is_matrix_product:
        return 2 * elements * left_factor(op, args).shape[-1]
    if traits_of(op).is_attention:
        query, key = args[:2]
        return 4 * query.numel() * _key_length(op, args, key)
    if family_name(op) == "aten::convolution":
        return 2 * elements * math.prod(args[1].shape[1:])
    return 0 if op.is_view else elements


def _key_length(op: Operator, args: tuple[Any, ...], key: torch.Tensor) -> int:
    if "scaled_dot_product" in family_name(op):
        return key.shape[-2]
    # NPU kernels spell out their layout, such as "BNSD" or "TND". The others put the heads after the tokens.
    layout = next((arg for arg in args if isinstance(arg, str)), "BSND"[-key.ndim :])
    return key.shape[max(layout.find("S"), 0)]
