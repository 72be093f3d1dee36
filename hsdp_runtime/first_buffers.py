"""Remembers how each non-persistent buffer started, so that `load` can tell training state from a table."""

import hashlib

import torch
from torch import nn

from .compat.modules import buffer_table, transient_buffer_names

_FIRST_DIGESTS = "_hsdp_first_digests"


def digest_of(buffer: torch.Tensor) -> str | None:
    """None unless it is a plain, dense tensor that has values."""
    if type(buffer) is not torch.Tensor or buffer.layout != torch.strided or buffer.device.type == "meta":
        return None
    flat = torch.empty(buffer.shape, dtype=buffer.dtype, device="cpu").copy_(buffer.detach()).view(-1)
    return hashlib.sha256(flat.view(torch.uint8).numpy().data).hexdigest()[:32]


def note_first_buffers(model: nn.Module) -> None:
    """Call it wherever buffers may have got their first values. An earlier note stays."""
    for module in model.modules():
        for name in transient_buffer_names(module):
            buffer = buffer_table(module).get(name)
            if buffer is not None and not first_digest(module, name) and (digest := digest_of(buffer)):
                vars(module).setdefault(_FIRST_DIGESTS, {})[name] = digest


def first_digest(module: nn.Module, name: str) -> str | None:
    return vars(module).get(_FIRST_DIGESTS, {}).get(name)
