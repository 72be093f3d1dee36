"""Notes on a parameter that say whether it still has the base model's values, and whether it was trained.

The first is told by comparing values, since writes through `.data` or a local tensor move no counter.
Throughout, `local` is this rank's part of the parameter.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .compat.subclasses import is_wrapper

_BASE, _TRAINED = "_hsdp_base", "_hsdp_trained"
#: In the place of a checksum, for values that no base model has.
_NO_BASE = "none"
_ROW_WORDS = 251
_ROW_BYTES = 4 * _ROW_WORDS
_CHUNK_BYTES = _ROW_BYTES * 2**14


def note_base(param: Tensor, local: Tensor) -> None:
    """Call it wherever a parameter may have got its first values. An earlier note stays."""
    if _BASE not in vars(param):
        vars(param)[_BASE] = _checksum(local) or _NO_BASE


def note_no_base(param: Tensor) -> None:
    """Its first values come from a checkpoint, which a later save may remove. An earlier note stays."""
    vars(param).setdefault(_BASE, _NO_BASE)


def has_base_note(param: Tensor) -> bool:
    return _BASE in vars(param)


def has_changed(param: Tensor, local: Tensor) -> bool:
    """Whether it is known to differ from the base model's."""
    return has_base_note(param) and vars(param)[_BASE] != _checksum(local)


def note_conversion(param: Tensor, old: Tensor, new: Tensor) -> None:
    """Its local part has been cut or cast, which another job can do to the base model too."""
    if has_base_note(param):
        vars(param)[_BASE] = _NO_BASE if has_changed(param, old) else _checksum(new) or _NO_BASE


def note_trained(params: Iterable[Tensor], trained: bool = True) -> None:
    for param in params:
        vars(param)[_TRAINED] = trained


def was_trained(param: Tensor) -> bool:
    return bool(vars(param).get(_TRAINED))


def is_or_was_trained(param: Tensor) -> bool:
    return param.requires_grad or was_trained(param)


def notes_on(param: Tensor) -> dict[str, Any]:
    return {name: vars(param)[name] for name in (_BASE, _TRAINED) if name in vars(param)}


def forget(param: Tensor) -> None:
    """A new base model is taking the place of the old one."""
    for name in notes_on(param):
        del vars(param)[name]


def _checksum(local: Tensor) -> str | None:
    """A digest of the tensor's bytes, or None if it has no plain ones.

    Its device lays them out as a table and sums the rows and columns, so only those sums go to the host.
    """
    if local.layout != torch.strided or is_wrapper(local) or local.untyped_storage().device.type == "meta":
        return None
    digest = hashlib.sha256()
    if size := local.nbytes:
        raw = local.detach().resolve_conj().contiguous().as_strided([local.numel()], [1]).view(torch.uint8)
        end = size - size % _ROW_BYTES
        parts = [raw[end:]]
        for chunk in raw[:end].split(_CHUNK_BYTES) if end else ():
            aligned = chunk.clone() if chunk.storage_offset() % 4 else chunk
            table = aligned.view(torch.int32).view(-1, _ROW_WORDS)
            parts += [table.sum(dim, dtype=torch.int32).view(torch.uint8) for dim in (0, 1)]
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.hexdigest()[:32]
