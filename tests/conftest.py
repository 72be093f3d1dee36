import gc
import os
import sys

# Before torch loads: ranks are forked, which is safe only while no thread pool has started.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_OFFLINE"] = "1"

import pytest
import torch._dynamo  # noqa: F401  optimizers import it; once here instead of once in every rank
from launch import ROOT, VIRTUAL_NPU, device_count

# Only now, or torch would have found the virtual NPU and given this process a device.
sys.path.append(str(VIRTUAL_NPU))
# Tests in other folders borrow models from these.
sys.path += [str(ROOT / "tests" / folder) for folder in ("huggingface", "tensor")]

# These install other people's programs, so they run only when named, as by `make test-programs`.
collect_ignore = ["programs"]


def pytest_collection_finish():
    gc.freeze()  # or each later collection would walk through all the libraries that the tests import


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and not device_count():
        pytest.skip("no CUDA or NPU device")


@pytest.fixture(params=["shortcut", "standard"])
def collectives(request, monkeypatch):
    """Run a test with gloo's point-to-point shortcut and with the backend's own collectives."""
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1" if request.param == "standard" else "0")
    return request.param
