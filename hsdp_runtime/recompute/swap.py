"""Move saved tensors to host memory behind forward, and back one layer ahead of backward."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..comm import accelerator
from ..compat.checkpointing import is_weight
from .saved import Saved

_TAG = "hsdp_runtime.swapper"
_NEARBY_NODES = 32


class Swapper:
    """The host buffers and the order of transfers that the layers of one model share."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared
        self.pool: defaultdict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        self.latest: weakref.ref[Transfer] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Swapper, (self.shared,)

    def send(self, tensors: list[Saved]) -> "Transfer | None":
        """Start one layer's copies to the host, and free the memory of the layer before."""
        if not tensors:
            return None
        previous = self.latest() if self.latest else None
        transfer = Transfer(tensors, self, self.latest)
        self.latest = weakref.ref(transfer)
        if previous is not None:
            transfer.sent |= previous.sent
            previous.release()
        # With no layer to follow, or no second stream, there is nothing to hide the copies behind.
        if not self.shared or not transfer.device.asynchronous:
            transfer.release()
        return transfer

    def was_sent(self, tensor: torch.Tensor) -> bool:
        """Whether an earlier layer of this step took the same tensor, which then stays for the others."""
        latest = self.latest() if self.latest else None
        return latest is not None and tensor.untyped_storage() in latest.sent

    def sign(self, outputs: list[torch.Tensor]) -> None:
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.metadata[_TAG] = self  # type: ignore[index]

    def upstream(self, inputs: list[torch.Tensor]) -> "Swapper":
        """The swapper that signed these inputs, or this one: layers wrapped one by one meet this way."""
        nodes: deque[Any] = deque(tensor.grad_fn for tensor in inputs if not self.shared)
        for _ in range(_NEARBY_NODES):
            if nodes and (node := nodes.popleft()) is not None:
                if _TAG in node.metadata:
                    node.metadata[_TAG].shared = True
                    return node.metadata[_TAG]
                nodes.extend(parent for parent, _ in node.next_functions)
        return self


def can_swap(tensor: torch.Tensor, device: torch.device) -> bool:
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.device == device and tensor.numel() > 0 and not is_weight(tensor)


class Transfer:
    """One layer's tensors on their way to the host and back."""

    def __init__(
        self, tensors: list[Saved], swapper: Swapper, previous: "weakref.ref[Transfer] | None"
    ) -> None:
        self.event: accelerator.Event = None
        self.buffers: list[torch.Tensor] = []
        self.tensors, self.pool, self.previous = tensors, swapper.pool, previous
        self.device = accelerator.for_device(tensors[0].value.device)
        self.layouts = [(saved.value.shape, saved.value.stride()) for saved in tensors]
        # Kept apart from `tensors`, whose owners may drop them while a copy still reads this memory.
        self.on_device = [_span(saved.value) for saved in tensors]
        self.buffers = [self._take_buffer(span) for span in self.on_device]
        self.on_host = [host[: len(span)] for host, span in zip(self.buffers, self.on_device, strict=True)]
        self.bytes = sum(host.nbytes for host in self.on_host)
        self.sent = weakref.WeakSet(span.untyped_storage() for span in self.on_device)
        self.fetched = False
        self._copy(self.on_host, self.on_device)

    def __del__(self) -> None:
        self._wait()
        # The next user copies on the same stream, so it cannot overtake a copy still under way.
        for buffer in self.buffers:
            self.pool[len(buffer), buffer.dtype].append(buffer)

    def release(self) -> None:
        # The allocator hands freed memory to the compute stream, which must not overtake the copy.
        self._wait()
        self.on_device = []
        for saved in self.tensors:
            saved.evict()

    def fetch(self) -> None:
        if self.on_device:
            return
        self.on_device = [self.device.empty(len(host), host.dtype) for host in self.on_host]
        self._copy(self.on_device, self.on_host)
        self.fetched = True
        for saved, span, layout in zip(self.tensors, self.on_device, self.layouts, strict=True):
            saved.value = span.as_strided(*layout)

    def fetch_previous(self) -> None:
        if self.previous and (previous := self.previous()):
            previous.fetch()

    @contextmanager
    def present(self) -> Iterator[None]:
        """Have the tensors on the device for a replay, while those of the layer before start to arrive."""
        self.fetch()
        self.fetch_previous()
        if self.fetched:
            self._wait()
        try:
            yield
        finally:
            self.release()

    def _take_buffer(self, span: torch.Tensor) -> torch.Tensor:
        # Powers of two, so that batches of ever new lengths do not grow the pool without end.
        size = 1 << (len(span) - 1).bit_length()
        free = self.pool[size, span.dtype]
        return free.pop() if free else self.device.host_empty(size, span.dtype)

    def _copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        # Compute may still be writing a source, or using the memory that a new target was given.
        ready = self.device.record()
        with self.device.use(self.device.transfer_stream):
            self.device.wait(ready)
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
            self.event = self.device.record()

    def _wait(self) -> None:
        if self.event is not None:
            self.device.wait(self.event)
            self.event = None


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last: only flat copies are asynchronous on NPUs."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((length,), (1,))
