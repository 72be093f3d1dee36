"""Copy saved tensors to host memory during forward, and back one layer before backward needs them."""

import weakref
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..comm import accelerator
from .copies import is_dense, span_length
from .saved import Saved

_TAG = "hsdp_runtime.swapper"
_NEARBY_NODES = 32


class Swapper:
    """The host buffers and the order of transfers that the layers of one model share."""

    def __init__(self, shared: bool) -> None:
        self.shared = shared
        self.pool: defaultdict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)
        self.latest: weakref.ref[HostCopy] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Swapper, (self.shared,)

    def send(self, tensors: list[Saved]) -> "HostCopy | None":
        """Start one layer's copies to the host, and free the memory of the layer before."""
        if not tensors:
            return None
        previous = self.latest() if self.latest else None
        transfer = HostCopy(tensors, self, self.latest)
        self.latest = weakref.ref(transfer)
        if previous is not None:
            previous.release()
        # The next layer normally frees this memory, so that its compute overlaps the copies. With no next
        # layer, or no side stream, nothing can overlap them, so free it now.
        if not self.shared or not transfer.device.asynchronous:
            transfer.release()
        return transfer

    def tag_outputs(self, outputs: list[torch.Tensor]) -> None:
        for output in outputs:
            if output.grad_fn is not None:
                output.grad_fn.metadata[_TAG] = self  # type: ignore[index]

    def find_upstream(self, inputs: list[torch.Tensor]) -> "Swapper":
        """The swapper of the layer that produced `inputs`, or else this one.

        Layers that are wrapped one by one start with a swapper each. Each tags its outputs, so that the
        next layer can find its swapper in the autograd graph and share it.
        """
        nodes: deque[Any] = deque(tensor.grad_fn for tensor in inputs if not self.shared)
        for _ in range(_NEARBY_NODES):
            if nodes and (node := nodes.popleft()) is not None:
                if _TAG in node.metadata:
                    node.metadata[_TAG].shared = True
                    return node.metadata[_TAG]
                nodes.extend(parent for parent, _ in node.next_functions)
        return self


def can_swap(tensor: torch.Tensor, device: torch.device) -> bool:
    return is_dense(tensor) and tensor.device == device


class HostCopy:
    """One layer's tensors on their way to the host and back."""

    def __init__(
        self, tensors: list[Saved], swapper: Swapper, previous: "weakref.ref[HostCopy] | None"
    ) -> None:
        self.event: accelerator.Event = None
        self.buffers: list[torch.Tensor] = []
        self.tensors, self.pool, self.previous = tensors, swapper.pool, previous
        self.device = accelerator.for_device(tensors[0].value.device)
        self.layouts = [(saved.value.shape, saved.value.stride()) for saved in tensors]
        # The owners of `tensors` may drop them while a copy still reads them, so hold the memory here too.
        self.on_device = [_span(saved.value) for saved in tensors]
        self.buffers = [self._take_buffer(span) for span in self.on_device]
        self.on_host = [host[: len(span)] for host, span in zip(self.buffers, self.on_device, strict=True)]
        self.bytes = sum(host.nbytes for host in self.on_host)
        self.fetched = False
        self.event = self.device.copy_aside(zip(self.on_host, self.on_device, strict=True))

    def __del__(self) -> None:
        self._wait()
        # A copy may still be using these buffers. Reuse is safe, because all copies run on one stream.
        for buffer in self.buffers:
            self.pool[len(buffer), buffer.dtype].append(buffer)

    def release(self) -> None:
        # The allocator reuses freed memory on the compute stream, so that stream waits for the copy first.
        self._wait()
        self.on_device = []
        for saved in self.tensors:
            saved.evict()

    def fetch(self) -> None:
        if self.on_device:
            return
        self.on_device = [self.device.empty(len(host), host.dtype) for host in self.on_host]
        self.event = self.device.copy_aside(zip(self.on_device, self.on_host, strict=True))
        self.fetched = True
        for saved, span, layout in zip(self.tensors, self.on_device, self.layouts, strict=True):
            saved.value = span.as_strided(*layout)

    def fetch_previous(self) -> None:
        if self.previous and (previous := self.previous()):
            previous.fetch()

    @contextmanager
    def fetched_for_replay(self) -> Iterator[None]:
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
        # Sizes are rounded up to a power of two. Otherwise every new batch length would grow the pool.
        size = 1 << (len(span) - 1).bit_length()
        free = self.pool[size, span.dtype]
        return free.pop() if free else self.device.host_empty(size, span.dtype)

    def _wait(self) -> None:
        if self.event is not None:
            self.device.wait(self.event)
            self.event = None


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The memory from a tensor's first element to its last: only flat copies are asynchronous on NPUs."""
    return tensor.as_strided((span_length(tensor.shape, tensor.stride()),), (1,))
