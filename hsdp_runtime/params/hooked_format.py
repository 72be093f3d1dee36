"""The format of tensor subclasses that say what travels, with the methods that they have for FSDP."""

import inspect
from bisect import bisect_right
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..comm.accelerator import BufferPool
from ..errors import HSDPError
from ..options import Options
from ..routes.layout import ShardLayout, layout_for
from .format import Format
from .param import ShardedParam


class HookedFormat(Format):
    """Shards are kept as `storage` keeps them. What `fsdp_pre_all_gather` makes of them travels as bytes, and
    `fsdp_post_all_gather` makes the weights from those. A gather in the shards' own dtype skips both.
    """

    def __init__(self, storage: Format, params: Sequence[ShardedParam], options: Options) -> None:
        super().__init__(storage.dtype, storage.compute_dtype, storage.accelerator)
        self._storage, self._params, self.on_host = storage, params, storage.on_host
        mesh = params[0].topology.mesh
        self._mesh = mesh if mesh.ndim == 1 else mesh.from_group(mesh.get_group(1), mesh.device_type)
        self._policy = SimpleNamespace(
            param_dtype=self.compute_dtype,
            reduce_dtype=options.reduce_dtype,
            output_dtype=None,
            cast_forward_inputs=options.cast_inputs is not False,
        )
        #: Of the latest gather: its layout, what each of its parts is, and each parameter's metadata.
        self._layout: ShardLayout
        self._parts: list[tuple[ShardedParam, torch.dtype, torch.Size]] = []
        self._metadata: list[Any] = []

    def allocate(self, numel: int, pool: BufferPool) -> Tensor:
        return self._storage.allocate(numel, pool)

    def store_gradient(self, total: Tensor, pool: BufferPool) -> Tensor:
        return self._storage.store_gradient(total, pool)

    def casts_for(self, dtype: torch.dtype) -> list[torch.dtype] | None:
        return self._storage.casts_for(dtype)

    def encode(self, shard: Tensor, layout: ShardLayout) -> tuple[Tensor, ShardLayout]:
        """The bytes that travel in place of the flat `shard`, and where their tensors lie."""
        dtype = torch.uint8
        # The hooks may agree on scales with collectives, which must not stall the compute stream.
        stream, ranks = self.accelerator.gather_stream, self._mesh.size()
        parts = stream.run(self._call_hooks, shard, layout)
        shapes = [torch.Size([ranks, part.nbytes]) for part in parts]
        self._layout = layout_for(shapes, (dtype,), ranks, self.accelerator.device)
        message = self.accelerator.empty(self._layout.width, dtype)
        stream.run(self._pack, parts, message)
        return message, self._layout

    @torch.no_grad()
    def _call_hooks(self, shard: Tensor, layout: ShardLayout) -> list[Tensor]:
        shard = shard.to(self.accelerator.device, non_blocking=True)
        parts, self._parts, self._metadata = [], [], []
        for param, offset, chunk in zip(self._params, layout.offsets, layout.chunks, strict=True):
            # With its padding, the shard has one shape on all ranks and is never empty.
            encoding: Any = param.encoding
            hook = encoding.show(
                shard[offset : offset + chunk].view(-1, *param.shape[1:])
            ).fsdp_pre_all_gather
            more = (param.shape, param.stride, encoding.module(), self._policy)
            tensors, metadata = hook(self._mesh, *more[: len(inspect.signature(hook).parameters) - 1])
            if not all(isinstance(each, Tensor) and each.dim() for each in tensors):
                raise HSDPError(f"fsdp_pre_all_gather of '{param.name}' must return tensors that have rows.")
            parts += tensors
            self._parts += [(param, each.dtype, each.shape) for each in tensors]
            self._metadata.append(metadata)
        return parts

    def _pack(self, parts: list[Tensor], message: Tensor) -> None:
        for part, offset in zip(parts, self._layout.offsets, strict=True):
            message[offset : offset + part.nbytes].copy_(part.contiguous().view(-1).view(torch.uint8))

    @torch.no_grad()
    def decode(self, buffer: Tensor) -> list[Tensor]:
        """The weights, from the gathered bytes."""
        ranks, gathered = self._mesh.size(), {param: list[Tensor]() for param in self._params}
        for (param, dtype, shape), start in zip(self._parts, self._layout.starts, strict=True):
            whole = (
                buffer[start : start + ranks * shape.numel() * dtype.itemsize]
                .view(dtype)
                .view(-1, *shape[1:])
            )
            has_padded_rows = shape[0] == -(-param.shape[0] // ranks)
            gathered[param].append((whole[: param.shape[0]] if has_padded_rows else whole).data)
        weights = []
        for (param, parts), metadata in zip(gathered.items(), self._metadata, strict=True):
            local: Any = param.encoding.show(param.local)
            weights.append(local.fsdp_post_all_gather(tuple(parts), metadata, self.compute_dtype)[0])
            if weights[-1].shape != param.shape:
                raise HSDPError(
                    f"fsdp_post_all_gather gave '{param.name}' the shape {list(weights[-1].shape)}, not "
                    f"{list(param.shape)}. Its rows may have to divide by the {ranks} ranks."
                )
        return weights

    def param_at(self, offset: int) -> ShardedParam:
        starts, positions = self._layout.by_start
        return self._parts[positions[bisect_right(starts, offset) - 1]][0]
