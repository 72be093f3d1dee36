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
_NETWORK = Path("/proc/sys/net/ipv4")
_HCCL_PORTS = 32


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


def port_advice() -> str:
    """HCCL listens on fixed ports, which the system may already have given to some other connection."""
    with suppress(OSError, ValueError):
        first = int(os.environ.get("HCCL_IF_BASE_PORT", 60000))
        exposed = set(range(first, first + _HCCL_PORTS)) & _ports(_NETWORK / "ip_local_port_range")
        if exposed - _ports(_NETWORK / "ip_local_reserved_ports"):
            return (
                f"Other connections may take HCCL's ports {first}-{first + _HCCL_PORTS - 1}. On each host, "
                "add them to the sysctl net.ipv4.ip_local_reserved_ports."
            )
    return ""


def _ports(setting: Path) -> set[int]:
    """The file has ranges such as `1024 4999` or `80,8000-8010`."""
    ranges = [part.replace("-", " ").split() for part in setting.read_text().split(",")]
    return {port for ends in ranges if ends for port in range(int(ends[0]), int(ends[-1]) + 1)}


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
