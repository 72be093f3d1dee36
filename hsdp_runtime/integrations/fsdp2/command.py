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
#: A terminal sends these to the command too.
_FROM_KEYBOARD = signal.SIGINT, signal.SIGQUIT
_PASSED_ON = *_FROM_KEYBOARD, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM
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
    due: list[int] = []
    # The handlers take the signals that come while this thread is not waiting for one.
    handlers = {number: signal.signal(number, lambda caught, _: due.append(caught)) for number in heeded}
    try:
        job = subprocess.Popen(command, env=variables, close_fds=False)
        while job.poll() is None:
            while due:
                job.send_signal(due.pop(0))
            got = signal.sigtimedwait([*heeded, signal.SIGCHLD], 0.2)
            # A positive code means that the kernel has sent it, for the terminal, and no other process.
            if got and got.si_signo in heeded and not (got.si_signo in _FROM_KEYBOARD and got.si_code > 0):
                due.append(got.si_signo)
        return job.returncode
    except OSError as error:
        raise HSDPError(f"cannot run '{command[0]}': {error.strerror}") from None
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
