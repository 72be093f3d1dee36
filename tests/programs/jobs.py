"""Run one command on virtual NPUs, on FSDP2 or under `hsdp run`, and check which of them did the work."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from environments import environment
from launch import VIRTUAL_NPU

SCRIPTS = Path(__file__).with_name("scripts")
#: As the virtual NPU names the issuer of a collective.
THEIRS, OURS = RUNTIMES = "FSDP2", "hsdp_runtime"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_MODE": "disabled",
}


def run(name, runtime, folder, command, ranks=2, **variables):
    """Run `command` in the environment `name`, inside `folder`, which it returns.

    `{port}` in the command stands for a free port.
    """
    commands, port = environment(name), _free_port()
    (folder / "issuers").mkdir(parents=True)
    paths = [VIRTUAL_NPU, variables.pop("PYTHONPATH", None), os.environ.get("PYTHONPATH")]
    variables |= OFFLINE | {
        "PATH": f"{commands}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "PYTHONDONTWRITEBYTECODE": "",  # uv compiles nothing, and compiling takes longer than a job
        "HF_HOME": str(folder / "cache"),
        "MODELSCOPE_CACHE": str(folder / "cache"),
        "VIRTUAL_NPU_ISSUERS": str(folder / "issuers"),
        "ASCEND_RT_VISIBLE_DEVICES": ",".join(map(str, range(ranks))),
        "NPROC_PER_NODE": str(ranks),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    launcher = ["python", "-m", "hsdp_runtime", "run"] if runtime == OURS else []
    words = [*launcher, *(str(word).replace("{port}", port) for word in command)]
    log = folder / "log.txt"
    with log.open("w") as output:
        job = psutil.Popen(
            words, cwd=folder, env=os.environ | variables, stdout=output, stderr=subprocess.STDOUT
        )
    try:
        status = job.wait(timeout=900)
    except psutil.TimeoutExpired:
        status = "nothing in 15 minutes"
        for process in [*job.children(recursive=True), job]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    if status:
        pytest.fail(
            f"{runtime} returned {status}. The end of {log}:\n{log.read_text()[-8000:]}", pytrace=False
        )
    issuers = [json.loads(file.read_text()).keys() & RUNTIMES for file in (folder / "issuers").iterdir()]
    assert issuers == [{runtime}] * ranks, f"each rank's collectives should come from {runtime} alone"
    return folder


def torchrun(*arguments, ranks=2):
    return [
        "torchrun",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        "--master-port={port}",
        *arguments,
    ]


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])
