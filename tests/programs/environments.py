"""An environment for each file in requirements/. All of them link to this environment's torch."""

import fcntl
import hashlib
import subprocess
import sys
import sysconfig
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from launch import ROOT

REQUIREMENTS = Path(__file__).with_name("requirements")
FOLDER = ROOT / ".venv-programs"
#: The project's own environment, which has the newest Accelerate, transformers, PEFT and TRL.
NEWEST = "newest"


@cache
def environment(name):
    """The folder of an environment's commands. It is built again whenever what it comes from has changed."""
    if name == NEWEST:
        return Path(sys.executable).parent
    folder, torch = FOLDER / name, distribution("torch")
    files = [REQUIREMENTS / f"{name}.txt", REQUIREMENTS / "excluded.txt", ROOT / "pyproject.toml"]
    sources = [sys.executable, torch.version, *(file.read_text() for file in files)]
    stamp = folder / hashlib.sha256(repr(sources).encode()).hexdigest()
    with files[0].open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists():
            _build(folder, torch, *files)
            stamp.touch()
    return folder / "bin"


def _build(folder, torch, wanted, excluded, project):
    def uv(*arguments):
        subprocess.run([sys.executable, "-m", "uv", "--quiet", "--system-certs", *arguments], check=True)

    python = folder / "bin" / "python"
    torch_needs = [need for need in torch.requires if "extra ==" not in need]
    uv("venv", "--clear", "--python", sys.executable, folder)
    uv(
        "pip",
        "install",
        "--python",
        python,
        "--excludes",
        excluded,
        "-r",
        wanted,
        "-r",
        project,
        *torch_needs,
    )
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for top in {file.parts[0] for file in torch.files} - {".."}:
        (packages / top).symlink_to(torch.locate_file(top))
    (packages / "hsdp_runtime.pth").write_text(f"{ROOT}\n")
    torchrun = folder / "bin" / "torchrun"
    torchrun.write_text('#!/bin/sh\nexec "$(dirname "$0")/python" -m torch.distributed.run "$@"\n')
    torchrun.chmod(0o755)
