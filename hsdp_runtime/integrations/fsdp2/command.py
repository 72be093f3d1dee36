"""`hsdp run`: start a command, with our runtime in the place of FSDP2 in each Python process under it."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from ...errors import HSDPError
from .settings import CONFIG_VARIABLE, read_config
from .sharding import MARK_VARIABLE

_STARTUP = Path(__file__).resolve().parent / "startup"
_PASSED_ON = [signal.Signals[f"SIG{name}"] for name in ("INT", "QUIT", "HUP", "TERM", "USR1", "USR2", "ALRM")]
#: For each number that it reads, this program says whether that signal has come, and clears it.
_BYSTANDER = """\
import signal, sys
for number in map(int, sys.stdin):
    print(number in signal.sigpending() and signal.sigwait([number]) == number, flush=True)"""
_NOT_USED = """\
hsdp run: this job did not use hsdp_runtime, since no process here called FSDP2's fully_shard. FSDP1,
DeepSpeed and DDP do not call it. To switch to FSDP2:
  accelerate launch, LlamaFactory   distributed_type: FSDP and fsdp_version: 2 in Accelerate's config file
  Trainer, TRL                      fsdp=True, fsdp_config={"version": 2}, and no deepspeed
  ms-swift                          --fsdp fsdp2, and no --deepspeed
  verl                              strategy=fsdp2
A script that sets PYTHONPATH must keep what is in it. Workers that the command does not start itself, such as
those of a running Ray cluster, need hsdp_runtime.integrations.fsdp2.install()."""


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file whose options add to the program's")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND ...", help="what to run")


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise HSDPError("name a command, as in: hsdp run torchrun --nproc-per-node 8 train.py")
    variables = dict(os.environ)
    if options.config is not None:
        variables[CONFIG_VARIABLE] = read_config(options.config)
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_STARTUP), variables.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="hsdp-run-") as folder:
        mark = Path(variables.setdefault(MARK_VARIABLE, os.path.join(folder, "used")))
        status = _wait_for(command, variables)
        if status == 0 and not mark.exists():
            print(_NOT_USED, file=sys.stderr)
    if status < 0:  # a signal has ended the command, and our caller should see the same
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _wait_for(command: list[str], variables: dict[str, str]) -> int:
    # What we were started to ignore, as under nohup, the command must ignore too.
    heeded = [number for number in _PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]
    due: set[int] = set()
    handlers = {number: signal.signal(number, lambda caught, _: due.add(caught)) for number in heeded}
    try:
        job = _start(command, variables)
        with _start_bystander() as bystander:
            while job.poll() is None:
                caught = [due.pop() for _ in range(len(due))]
                # The wait also gives a scheduler that signals processes one by one the time to reach all.
                with suppress(subprocess.TimeoutExpired):
                    job.wait(0.1)
                for number in caught:
                    if not _has_reached(job, number, bystander):
                        job.send_signal(number)
        return job.returncode
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=variables, close_fds=False)
    except OSError as error:
        raise HSDPError(f"cannot run '{command[0]}': {error.strerror}") from None


def _start_bystander() -> subprocess.Popen[bytes]:
    """A signal does not say whether our whole process group got it. This second member of the group can."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # they stay blocked in the new process
    try:
        program = [sys.executable, "-I", "-S", "-c", _BYSTANDER]
        return subprocess.Popen(program, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _has_reached(job: subprocess.Popen[bytes], number: int, bystander: subprocess.Popen[bytes]) -> bool:
    """Whether the job has had this signal already, as it has had a terminal's Ctrl-C."""
    assert bystander.stdin and bystander.stdout
    with suppress(OSError):  # either process may have ended
        bystander.stdin.write(b"%d\n" % number)
        return bystander.stdout.readline() == b"True\n" and os.getpgid(job.pid) == os.getpgrp()
    return False
