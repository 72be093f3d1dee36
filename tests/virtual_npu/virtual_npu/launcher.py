"""The store of `torch_npu_run`. With `VARIABLE` set to True, the ranks of torchrun get one like it."""

import os

import torch.distributed as dist
from torch.distributed import distributed_c10d

from .watching import DeviceError

#: torch_npu's launcher tells its ranks in this variable.
VARIABLE = "TORCH_NPU_USE_PARALLEL_TCPSTORE"
_alive = []  # C++ holds a Python store without keeping its methods


class ParallelStore(dist.Store):
    """It is no `TCPStore`, and has no `check`."""

    def __init__(self, inner):
        super().__init__()
        self._inner = inner
        _alive.append(self)

    def set(self, key, value):
        self._inner.set(key, value)

    def get(self, key):
        return self._inner.get(key)

    def add(self, key, amount):
        return self._inner.add(key, amount)

    def compare_set(self, key, expected, value):
        return self._inner.compare_set(key, expected, value)

    def wait(self, keys, *timeout):
        self._inner.wait(keys, *timeout)

    def delete_key(self, key):
        return self._inner.delete_key(key)

    def clone(self):
        return self

    def check(self, keys):
        raise DeviceError("the store of torch_npu_run has no check")


def register():
    """As in torch_npu, only the name that `init_process_group` uses leads to the launcher's store."""
    original = distributed_c10d.rendezvous

    def redirected(url, *args, **kwargs):
        for store, rank, size in original(url, *args, **kwargs):
            yield ParallelStore(store) if _is_launchers(url) else store, rank, size

    def not_redirected(url, *args, **kwargs):
        if _is_launchers(url):
            raise DeviceError("dist.rendezvous expects a TCPStore, which torch_npu_run does not serve")
        return original(url, *args, **kwargs)

    distributed_c10d.rendezvous, dist.rendezvous = redirected, not_redirected


def _is_launchers(url):
    return url == "env://" and os.environ.get(VARIABLE) == "True"
