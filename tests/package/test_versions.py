"""Releases of torch and of optional libraries that this package does not know."""

import re
import subprocess
import sys

import pytest
import torch
from launch import ROOT
from ranks import on_ranks
from torch import nn

from hsdp_runtime import HSDPError, build_optimizer, hsdp, requirements
from hsdp_runtime.compat import TESTED_TORCH, private_function, torch_internals

RENAMES = """
import torch, torch.optim._muon
del torch.optim._muon._adjust_lr
kept = torch._chunk_cat
del torch._chunk_cat
try:
    import hsdp_runtime
except ImportError as error:
    print(error)
torch._chunk_cat = kept
import hsdp_runtime
import torch.distributed.checkpoint.filesystem as filesystem
del filesystem._StoragePrefix
try:
    hsdp_runtime.save
except hsdp_runtime.HSDPError as error:
    print(error)
"""


def test_a_private_name_that_torch_has_dropped_stops_only_what_needs_it():
    job = subprocess.run([sys.executable, "-c", RENAMES], capture_output=True, text=True, check=True)
    core, checkpoints = job.stdout.splitlines()
    assert re.fullmatch(f"Sharding needs .*_chunk_cat.*torch {TESTED_TORCH}.*", core)
    assert re.fullmatch(f"save needs .*_StoragePrefix.*torch {TESTED_TORCH}.*", checkpoints)


@on_ranks(2)
def test_muon_looks_up_its_parts_when_it_steps(monkeypatch):
    monkeypatch.delattr("torch.optim._muon._adjust_lr")
    optimizer = build_optimizer(model := hsdp(nn.Linear(4, 4, bias=False)), torch.optim.Muon)
    model(torch.ones(1, 4)).sum().backward()
    with pytest.raises(HSDPError, match=f"Muon needs .*_adjust_lr.*torch {TESTED_TORCH}"):
        optimizer.step()


def test_a_private_function_that_is_gone_raises_when_it_is_called():
    assert private_function("This", "torch.nn.functional", "relu") is nn.functional.relu
    for module in ("torch.nn.functional", "torch._gone"):
        function = private_function("This", module, "_gone")
        with pytest.raises(HSDPError, match=f"This needs .*_gone.*torch {TESTED_TORCH}"):
            function(1)


def test_other_missing_names_are_not_blamed_on_torch():
    with pytest.raises(AttributeError), torch_internals("This"):
        _ = sys.no_such_name
    with pytest.raises(ModuleNotFoundError), torch_internals("This"):
        __import__("torchnothing")


def test_the_declared_releases_are_those_that_are_checked():
    assert f"torch {TESTED_TORCH}" in (ROOT / "README.md").read_text()
    for library in ("transformers", "accelerate", "peft"):
        assert f'"{library}{requirements.RELEASES[library]}"' in (ROOT / "pyproject.toml").read_text()


def test_a_library_that_is_missing_or_too_old(monkeypatch):
    monkeypatch.setattr(requirements, "RELEASES", {"pytest": ">=1000", "not-installed": ">=1"})
    with pytest.raises(HSDPError, match="pip install 'pytest>=1000'"):
        requirements.require("pytest")
    with pytest.raises(ImportError, match="none is installed"):
        requirements.require("not-installed")
