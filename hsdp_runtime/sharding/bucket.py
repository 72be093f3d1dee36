"""Parameters that share a flat shard and travel in one all-gather."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from ..comm.accelerator import Accelerator
from ..comm.collectives import Group, Transfer
from ..comm.mesh import Topology
from ..options import Options
from .copies import Copies
from .layout import Layout
from .param import ShardedParam, own_part
from .pool import BufferPool

# From this size on, a parameter's copy out of a shared message costs more than a collective of its own.
_OWN_BUCKET_BYTES = {"host": 2**20, "device": 2**26}

Named = tuple[str, torch.Tensor]


@lru_cache(maxsize=256)
def message_format(
    shapes: tuple[torch.Size, ...], dtype: torch.dtype, rows: int, flags: bool, device: Accelerator
) -> tuple[Layout, Copies]:
    """Repeated blocks share these."""
    layout = Layout(shapes, dtype, rows, flags)
    return layout, Copies(layout, device.device)


def split_into_buckets(originals: Sequence[Named], topology: Topology) -> list[list[Named]]:
    limit = _OWN_BUCKET_BYTES["device" if topology.accelerator.asynchronous else "host"]
    buckets: dict[object, list[Named]] = {}
    for name, original in originals:
        part = own_part(original)
        layout = Layout([part.shape], part.dtype, topology.shard.size)
        alone = part.nbytes >= limit and layout.arrives_unpacked
        buckets.setdefault(name if alone else (part.dtype, part.dim() == 0), []).append((name, original))
    return list(buckets.values())


class Bucket:
    """Holds the shards. Scalars are not split, so a bucket of them gathers from a group of one."""

    def __init__(
        self, originals: Sequence[Named], blank: set[str], topology: Topology, options: Options
    ) -> None:
        first = originals[0][1]
        self.topology = topology
        self.group = topology.shard if first.dim() else Group()
        self.dtype = first.dtype
        # Formats of one byte are quantised storage, which the module decodes itself.
        casts = self.dtype.is_floating_point and self.dtype.itemsize > 1
        self.compute_dtype = (casts and options.param_dtype) or self.dtype
        #: Views of this dtype can be rebuilt from their geometry; a complex one may be lazily conjugated.
        self.viewed_as = None if self.dtype.is_complex else self.compute_dtype
        shapes = tuple(own_part(original).shape for _, original in originals)
        self._formats = {
            dtype: message_format(shapes, dtype, self.group.size, False, topology.accelerator)
            for dtype in (self.dtype, self.compute_dtype)
        }
        layout = self._formats[self.dtype][0]
        self.starts, self.gathered_numel = layout.starts, layout.unpacked_numel
        allocate = topology.accelerator.host_empty if options.cpu_offload else topology.accelerator.empty
        self.shard = allocate(max(layout.width for layout, _ in self._formats.values()), self.dtype).zero_()
        self._is_offloaded = options.cpu_offload and topology.accelerator.asynchronous
        self._rows = {dtype: self.shard[: layout.width] for dtype, (layout, _) in self._formats.items()}
        self.params = [
            ShardedParam(name, original, topology, self.shard[offset:])
            for (name, original), offset in zip(originals, layout.offsets, strict=True)
        ]
        for param, (name, original) in zip(self.params, originals, strict=True):
            param.blank = name in blank
            if not param.blank:
                value = torch.empty(param.shape, dtype=self.dtype, device=topology.device)
                if not original.is_meta:
                    value.copy_(own_part(original).detach())
                topology.broadcast(value, f"the first value of '{name}'")
                param.local.copy_(value[param.rows])

    def start_gather(self, dtype: torch.dtype, pool: BufferPool) -> "Gather":
        layout, copies = self._formats[dtype]
        message = pool.take(layout.rows * layout.width, dtype)
        mine = self._rows[dtype]
        travels = layout.rows > 1 and layout.width > 0
        if self._is_offloaded and dtype is not self.dtype:  # a direct copy from the host cannot cast
            mine = self.topology.accelerator.empty(layout.width, self.dtype).copy_(mine, non_blocking=True)
        if self._is_offloaded or dtype is not self.dtype or not travels:
            start = self.group.rank * layout.width
            mine = message[start : start + layout.width].copy_(mine, non_blocking=True)
        transfer = self.group.all_gather(message, mine) if travels else Transfer()
        return Gather(layout, copies, message, transfer, pool)


class Gather:
    """A bucket on its way."""

    def __init__(
        self, layout: Layout, copies: Copies, message: torch.Tensor, transfer: Transfer, pool: BufferPool
    ) -> None:
        self.layout, self.transfer = layout, transfer
        self._copies, self._message, self._pool = copies, message, pool
        self.traffic = message.nbytes if layout.rows > 1 else 0

    def unpack(
        self, into: torch.Tensor | None, allocate: Callable[[int, torch.dtype], torch.Tensor]
    ) -> torch.Tensor:
        """The gathered buffer, once `transfer` has been waited for."""
        if into is None:
            if self.layout.arrives_unpacked:
                return self._message
            into = allocate(self.layout.unpacked_numel, self.layout.dtype)
        self._copies.unpack(self._message, into)
        self.discard()
        return into

    def discard(self) -> None:
        self._pool.give_back(self._message)
