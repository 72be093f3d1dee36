"""The bytes behind a tensor, tracked without keeping them alive or moving a version counter."""

import weakref
from contextlib import contextmanager

import torch

POISON = 0xFF


class DeviceError(AssertionError):
    """A race, or a call that the device would refuse."""


@contextmanager
def unobserved():
    """Keep the stand-in's own operators from every mode, selective checkpointing's included."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        yield


def has_bytes(value):
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.is_cpu
        and value.layout is torch.strided
        and value.numel() > 0
    )


class Region:
    """Where a tensor lies. Overlap goes by first and last byte, so interleaved tensors overlap."""

    def __init__(self, tensor):
        storage, itemsize = tensor.untyped_storage(), tensor.itemsize
        self.storage, self._address = weakref.ref(storage), storage.data_ptr()
        self._size = (*tensor.shape, itemsize)
        self._stride = (*(step * itemsize for step in tensor.stride()), 1)
        self._dense = tensor.is_contiguous()
        self.begin = tensor.storage_offset() * itemsize
        self.end = self.begin + 1 + sum((n - 1) * s for n, s in zip(self._size, self._stride, strict=True))

    @property
    def released(self):
        storage = self.storage()
        return storage is None or storage.data_ptr() != self._address or storage.nbytes() < self.end

    def overlaps(self, other):
        return self.storage() is other.storage() and self.begin < other.end and other.begin < self.end

    def covers(self, other):
        return self._dense and self.overlaps(other) and self.begin <= other.begin and other.end <= self.end

    def read(self):
        with unobserved():
            return self._bytes().clone()

    def write(self, content):
        with unobserved():
            torch._C.TensorBase.copy_(self._bytes(), content.reshape(self._size))

    def poison(self):
        with unobserved():
            self._bytes().fill_(POISON)

    def holds(self, content):
        with unobserved():
            return bool(self._bytes().eq(content).all())

    def _bytes(self):
        return torch.empty(0, dtype=torch.uint8).set_(self.storage(), self.begin, self._size, self._stride)
