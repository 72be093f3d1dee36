"""Classify operators and count their FLOPs. They are listed by name, since a build may lack some."""

import math
import re
from typing import Any

import torch

from ..compat.checkpointing import Operator, family_name, tensors_in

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
_COLLECTIVE = re.compile(
    r"^c10d::|all_?reduce|all_?gather|reduce_scatter|all_?to_?all|c10d_functional.*::(broadcast|isend|irecv)"
)
# What torch.distributed's own functions call. They write their result into their first argument.
_IN_PLACE_COLLECTIVE = re.compile(r"c10d::_?(allreduce|allgather|reduce_scatter|alltoall|broadcast)(_base)?_")


def is_matrix_product(op: Operator) -> bool:
    return family_name(op) in _MATRIX_PRODUCTS


def is_attention(op: Operator) -> bool:
    return family_name(op) in _ATTENTION


def is_routing(op: Operator) -> bool:
    return family_name(op) == "aten::topk"


def is_collective(op: Operator) -> bool:
    return _COLLECTIVE.search(family_name(op)) is not None


def is_in_place_collective(op: Operator) -> bool:
    return _IN_PLACE_COLLECTIVE.fullmatch(family_name(op)) is not None


def is_random(op: Operator) -> bool:
    # Attention kernels from outside torch draw numbers for dropout without carrying the tag.
    return torch.Tag.nondeterministic_seeded in op.tags or is_attention(op)


def count_flops(op: Operator, args: tuple[Any, ...], output: Any) -> int:
    """Two for each multiply-add of a product, attention or convolution; else one for each element written."""
    elements = sum(tensor.numel() for tensor in tensors_in(output))
    if is_matrix_product(op):
        return 2 * elements * tensors_in(args[_MATRIX_PRODUCTS[family_name(op)]])[0].shape[-1]
    if is_attention(op):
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
