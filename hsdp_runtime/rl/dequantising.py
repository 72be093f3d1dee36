"""The values of quantised weights, as the model had them before they were quantised."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from ..model import find_sharded


def _scales_of(tensor: Tensor) -> Any:
    """bitsandbytes' `QuantState`, or None."""
    return vars(tensor).get("quant_state")


def is_quantised(tensor: Tensor) -> bool:
    sharded = find_sharded(tensor)
    return _scales_of(tensor) is not None or (sharded is not None and sharded.encoding.is_packed)


def is_transposed(tensor: Tensor) -> bool:
    """transformers quantises GPT-2's layers too, whose checkpoints hold the weight the other way round."""
    sharded = find_sharded(tensor)
    return sharded is not None and sharded.encoding.is_transposed


def shape_of(tensor: Tensor) -> torch.Size:
    if (scales := _scales_of(tensor)) is not None:
        return torch.Size(scales.shape[::-1] if is_transposed(tensor) else scales.shape)
    sharded = find_sharded(tensor)
    return tensor.shape if sharded is None else sharded.encoding.shape_of_values(tensor)


def dequantised(tensor: Tensor, packed: Tensor) -> Tensor:
    """The values of `tensor`, from all of its `packed` bytes."""
    if (scales := _scales_of(tensor)) is not None:
        scales = copy.copy(scales)  # they may be offloaded, and must stay so
        scales.state2 = copy.copy(scales.state2)
        scales.to(packed.device)
        values = sys.modules["bitsandbytes.functional"].dequantize_4bit(packed, scales)
        return values.T if is_transposed(tensor) else values
    sharded = find_sharded(tensor)
    assert sharded is not None
    weight = sharded.encoding.show(packed)
    return getattr(weight, "get_original_weight", weight.dequantize)()  # torchao's NF4 has the former
