"""A virtual NPU. torch loads it, as it loads torch_npu, when the parent folder is on PYTHONPATH."""

import sys
from contextlib import contextmanager
from functools import cache

import torch


@cache
def prepare():
    """Do the slow part of `install`. It adds no device, so the process can still fork ranks of any kind."""
    from . import kernels

    kernels.register()


def install():
    if hasattr(torch, "npu"):
        return
    from . import collectives, device_module, native

    prepare()
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", device_module)
    torch.utils.generate_methods_for_privateuse1_backend()
    native.backend.plug_in()
    collectives.register()
    sys.modules["torch.npu"] = device_module


@contextmanager
def after_fork(index):
    """Run a forked process on device `index`, though its parent has none and may have run a backward."""
    from . import native, timeline

    install()
    native.backend.start_autograd_threads()
    torch.npu.set_device(index % torch.npu.device_count())
    yield
    timeline.finish()
