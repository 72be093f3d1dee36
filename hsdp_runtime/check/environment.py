"""What a rank can say about its host and its software before it talks to any other."""

import os
import platform
import resource
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import torch

from ..comm.cpu.copies import has_native_copies

_SETTINGS = ("HSDP_", "HCCL_", "NCCL_", "GLOO_")


def describe() -> list[str]:
    """A line for each subject, so that ranks which differ in one are listed together in the others."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft, hard = ("unlimited" if limit == resource.RLIM_INFINITY else limit for limit in limits)
    settings = [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_SETTINGS)]
    return [
        _versions(),
        f"descriptor limit {soft} (hard limit {hard})",
        f"settings {', '.join(settings) or 'none'}",
    ]


def _versions() -> str:
    found = {"hsdp_runtime": "not installed", "torch": str(torch.__version__)}
    for package in ("hsdp_runtime", "torch-npu"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    if (home := os.environ.get("ASCEND_HOME_PATH")) or "torch-npu" in found:
        found["CANN"] = _cann_version(Path(home)) if home else "unknown (ASCEND_HOME_PATH is not set)"
    found["Python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    found["C++ extension"] = "in use for CPU tensors" if has_native_copies() else "not in use"
    return ", ".join(f"{name} {version}" for name, version in found.items())


def _cann_version(home: Path) -> str:
    """CANN's `set_env.sh` names `home`, and its installer leaves a record in the architecture's folder."""
    for record in sorted(home.glob("*/ascend_*_install.info")):
        with suppress(OSError):
            for line in record.read_text(errors="replace").splitlines():
                key, _, value = line.partition("=")
                if key.strip() == "version":
                    return value.strip()
    return f"unknown (in {home.resolve()})"
