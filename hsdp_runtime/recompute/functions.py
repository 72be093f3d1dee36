"""Torch functions whose operators are known in advance, so that a selective checkpoint can skip them."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F

from ..compat.checkpointing import Arguments, Keywords, overrides_operators

_NAMES = """
    view view_as reshape reshape_as flatten unflatten transpose permute t squeeze unsqueeze expand expand_as
    chunk split unbind narrow __getitem__ contiguous clone detach cat stack repeat repeat_interleave
    to float bfloat16 half type_as
    add sub mul div neg pow square sqrt rsqrt exp log sin cos abs clamp where masked_fill sum mean
    __rsub__ __rdiv__ __pow__ add_ mul_
    relu gelu silu sigmoid tanh softmax log_softmax dropout layer_norm rms_norm group_norm
"""
#: On plain tensors, none of these runs an operator that the default policy saves. A function that is missing
#: here gives the same results, and only takes more host time.
NEVER_SAVED = frozenset(
    getattr(owner, name)
    for owner in (torch, torch.Tensor, F)
    for name in _NAMES.split()
    if hasattr(owner, name)
)

_CONSTANTS = (int, float, str, slice, type(None), type(...), torch.Size, torch.dtype, torch.device)


def are_plain(args: Arguments, kwargs: Keywords) -> bool:
    """False if an argument may be a tensor subclass. A `DTensor` can start a collective in any function."""
    return _all_plain(args) and (not kwargs or _all_plain(kwargs.values()))


def linear_signature(args: Arguments, kwargs: Keywords) -> Hashable | None:
    """What tells a call of `F.linear` from others, or None unless it runs exactly one matrix product."""
    if kwargs or len(args) < 2 or not _all_plain(args) or not (_is_dense(args[0]) and _is_dense(args[1])):
        return None
    return args[1].shape, len(args) > 2 and args[2] is not None


def _is_dense(matrices: Any) -> bool:
    if not isinstance(matrices, torch.Tensor) or matrices.is_nested or matrices.is_meta:
        return False
    return matrices.layout is torch.strided and matrices.ndim >= 2


def _all_plain(values: Any) -> bool:
    for value in values:
        kind: Any = type(value)
        if not _is_plain_type(kind) and not (kind in (tuple, list) and _all_plain(value)):
            return False
    return True


@lru_cache(maxsize=256)
def _is_plain_type(kind: type) -> bool:
    return not overrides_operators(kind) if issubclass(kind, torch.Tensor) else issubclass(kind, _CONSTANTS)
