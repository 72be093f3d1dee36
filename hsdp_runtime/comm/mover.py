"""Moves many tensors between the device and pinned memory, at the rate of the host link."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..compat.tensors import copy_all, storage_id
from .accelerator import ALIGNMENT_BYTES, Accelerator, PinnedArena
from .packing import round_up

# The host takes about as long to issue a copy as the link takes for this many bytes. Smaller tensors share
# a copy, through a buffer on the device of at most `_BUNDLE_BYTES`.
_SMALL_BYTES = 2**22
_BUNDLE_BYTES = 2**26
#: A tensor on the host, and its twin on the device.
Pair = tuple[Tensor, Tensor]


class Mover:
    """It keeps its pinned memory, so that the next move of the same tensors allocates none.

    The copies run on the current stream. Call `Accelerator.finish_host_copies` before the program goes on.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        # `torch.save` refuses tensors of two dtypes in one storage.
        self._arenas: dict[torch.dtype, PinnedArena] = defaultdict(lambda: PinnedArena(accelerator, True))

    @torch.no_grad()
    def copies_of(self, tensors: Sequence[Tensor], on_host: bool) -> list[Tensor]:
        """A copy of each tensor on the other side of the link."""
        device = torch.device("cpu") if on_host else self._accelerator.device
        plain = [each for each in tensors if _is_plain(each)]
        plain.sort(key=lambda each: -each.nbytes)  # while the large ones travel, the host issues the rest
        targets = self._on_host(plain) if on_host else [torch.empty_like(x, device=device) for x in plain]
        self._accelerator.has_host_copies |= bool(plain)
        pairs = zip(targets, plain, strict=True) if on_host else zip(plain, targets, strict=True)
        for bundle in _bundles(list(pairs)):
            self._copy(bundle, on_host)
        copies = dict(zip(map(id, plain), targets, strict=True))
        return [copies[id(each)] if id(each) in copies else each.to(device) for each in tensors]

    def _on_host(self, tensors: list[Tensor]) -> list[Tensor]:
        targets: dict[int, Tensor] = {}
        for dtype in {each.dtype for each in tensors}:
            arena, alike = self._arenas[dtype], [each for each in tensors if each.dtype is dtype]
            arena.expect(sum(round_up(each.nbytes or 1, ALIGNMENT_BYTES) for each in alike))
            targets |= {id(each): arena.take(each.numel(), dtype).view(each.shape).data for each in alike}
            arena.expect(0)
        return [targets[id(each)] for each in tensors]

    def _copy(self, bundle: list[Pair], to_host: bool) -> None:
        hosts, twins = map(list, zip(*bundle, strict=True))
        host, staged, parts = hosts[0], twins[0], []
        if len(bundle) > 1:
            starts = [each.storage_offset() - host.storage_offset() for each in hosts]
            host = host.as_strided((starts[-1] + hosts[-1].numel(),), (1,))
            staged = self._accelerator.empty(len(host), host.dtype)
            parts = [staged[at : at + x.numel()].view(x.shape) for at, x in zip(starts, hosts, strict=True)]
        if to_host:
            if parts:
                copy_all(parts, twins)
            host.copy_(staged, non_blocking=True)
        else:
            staged.copy_(host, non_blocking=True)
            if parts:
                copy_all(twins, parts)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return is_dense and tensor.is_contiguous()


def _bundles(pairs: list[Pair]) -> Iterator[list[Pair]]:
    """Each large tensor by itself, and then the runs of small ones that are neighbours on the host."""
    yield from ([pair] for pair in pairs if pair[0].nbytes >= _SMALL_BYTES)
    small = [pair for pair in pairs if 0 < pair[0].nbytes < _SMALL_BYTES]
    bundle: list[Pair] = []
    end, size = None, 0
    for pair in sorted(small, key=lambda pair: (storage_id(pair[0]), pair[0].storage_offset())):
        host = pair[0]
        memory, start = (storage_id(host), host.dtype), host.storage_offset() * host.itemsize
        if bundle and ((memory, start) != end or size + host.nbytes > _BUNDLE_BYTES):
            yield bundle
            bundle, size = [], 0
        bundle.append(pair)
        room = round_up(host.nbytes, ALIGNMENT_BYTES)
        end, size = (memory, start + room), size + room
    if bundle:
        yield bundle
