"""Saved-tensor hooks that fetch from a replay what autograd saved in forward.

They lie on top of the hooks of torch's checkpoint, which still starts the replay, restores the random state
and autocast for it, and stops it early. torch is shown a single empty tensor in place of all the real ones.
That avoids its bookkeeping for each tensor, and lets a call keep a tensor now and drop it later.
"""

import weakref
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointError

from ..compat.autograd import SavedTensorHooks
from ..compat.checkpointing import never_compile
from .saved import Saved
from .selective import Replayer

_EMPTY = torch.empty(0, device="cpu")
_Metadata = tuple[torch.Size, torch.dtype, torch.device]


class Packed:
    """What autograd holds in place of a tensor that it saved."""

    __slots__ = ("__weakref__", "kept", "recomputed")

    def __init__(self) -> None:
        #: The tensor from forward, if the call keeps it.
        self.kept: Saved | None = None
        #: The tensor from the latest replay, until backward takes it.
        self.recomputed: torch.Tensor | None = None


class SavedTensors:
    """The tensors that autograd saved in one call. A replay saves the same ones in the same order."""

    def __init__(self, layer: str) -> None:
        self.layer = layer
        self._entries: list[tuple[weakref.ref[Packed], _Metadata]] = []
        self._packed_empty: Any = None
        self._replayed = 0

    def pack(self, tensor: torch.Tensor, checkpoint_hooks: SavedTensorHooks) -> Packed:
        if not self._entries:
            self._packed_empty = checkpoint_hooks[0](_EMPTY)
        packed = Packed()
        self._entries.append((weakref.ref(packed), _metadata(tensor)))
        return packed

    def unpack(self, packed: Packed, checkpoint_hooks: SavedTensorHooks) -> torch.Tensor:
        if packed.recomputed is None:
            self._replayed = 0
            checkpoint_hooks[1](self._packed_empty)  # this runs the replay
        tensor, packed.recomputed = packed.recomputed, None
        assert tensor is not None
        return tensor

    def drop_kept(self) -> None:
        for reference, _ in self._entries:
            if (packed := reference()) is not None:
                packed.kept = None

    @never_compile  # a compiled submodule calls this hook
    def pack_in_replay(
        self, checkpoint_hooks: SavedTensorHooks, replayer: Replayer | None, tensor: torch.Tensor
    ) -> torch.Tensor:
        if tensor.requires_grad:
            tensor = replayer.detach(tensor) if replayer else tensor.detach()
        index, self._replayed = self._replayed, self._replayed + 1
        if index < len(self._entries):
            reference, expected = self._entries[index]
            if _metadata(tensor) != expected:
                raise self._mismatch(f"saved a tensor of {_metadata(tensor)} where forward saved {expected}")
            if (packed := reference()) is not None:
                packed.recomputed = tensor
        if replayer and self._replayed == len(self._entries):
            replayer.check_counts(self.layer)
        if self._replayed >= len(self._entries):
            # torch now has all that it was shown in forward, so it ends the replay with an exception.
            checkpoint_hooks[0](_EMPTY)
        return tensor

    def check_replay_is_complete(self) -> None:
        if self._replayed < len(self._entries):
            raise self._mismatch(f"saved {self._replayed} tensors where forward saved {len(self._entries)}")

    def _mismatch(self, difference: str) -> CheckpointError:
        return CheckpointError(
            f"The replay of {self.layer} {difference}. A checkpointed layer must run the same operators each "
            "time that it is called with the same arguments."
        )


def _metadata(tensor: torch.Tensor) -> _Metadata:
    return tensor.shape, tensor.dtype, tensor.device
