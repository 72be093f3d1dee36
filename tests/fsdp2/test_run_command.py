"""`hsdp run`, in fresh processes."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest
from launch import ROOT, run_python

from hsdp_runtime.__main__ import main

HSDP_RUN = [sys.executable, "-m", "hsdp_runtime", "run"]
PROGRAM = """
import torch
from torch.distributed._composable.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(4, 4))
print("computes in", model(torch.ones(4)).dtype, "on", type(model.weight).__module__)
"""


def test_the_command_gets_its_arguments_and_gives_its_status(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.was_customised = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import json, sys; print(json.dumps([sys.was_customised, 'torch' in sys.modules, *sys.argv[1:]]))"
    arguments = ["--config", "a b", "$HOME;*", "", "--", "-h"]
    assert main(["run", sys.executable, "-c", f"{code}; sys.exit(7)", *arguments]) == 7
    output = capfd.readouterr()
    assert json.loads(output.out) == [True, False, *arguments] and not output.err


def test_a_job_that_never_calls_fully_shard_is_told_so(capfd):
    assert main(["run", "--", "true"]) == 0
    assert "fsdp_version: 2" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a command"),
        (["no-such-program"], "cannot run"),
        (["--config", "absent.yaml", "true"], "absent"),
    ],
)
def test_bad_input(arguments, message, capfd):
    with pytest.raises(SystemExit):
        main(["run", *arguments])
    assert message in capfd.readouterr().err


@pytest.mark.slow
def test_signals_reach_the_command_and_its_death_shows():
    code = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]); print(flush=True);"
        "print(signal.sigwait([signal.SIGUSR1]).name, flush=True); signal.pause()"
    )
    with subprocess.Popen([*HSDP_RUN, sys.executable, "-c", code], cwd=ROOT, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == b"SIGUSR1\n"
        job.terminate()
        assert job.wait() == -signal.SIGTERM and job.stdout.read() == b""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["pass", "os.setpgid(0, 0)"])
def test_a_signal_to_the_whole_group_reaches_the_command_once(start):
    code = f"""
import os, signal
{start}
heeded = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
signal.pthread_sigmask(signal.SIG_BLOCK, heeded)
signal.alarm(100)
print(flush=True)
while (got := signal.sigwait(heeded)) != signal.SIGUSR2:
    print(got.name, flush=True)
"""
    # Like macOS, this process has no `sigtimedwait`.
    ours = (
        "import runpy, signal; vars(signal).pop('sigtimedwait', None);"
        "signal.signal(signal.SIGINT, signal.SIG_DFL); runpy.run_module('hsdp_runtime', run_name='__main__')"
    )
    command = [sys.executable, "-c", ours, "run", sys.executable, "-c", code]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        job.stdout.readline()
        for number in (signal.SIGTERM, signal.SIGINT):
            os.killpg(job.pid, number)
            assert job.stdout.readline() == f"{number.name}\n"
            # A second copy would come before the answer to this later signal.
            job.send_signal(signal.SIGUSR1)
            assert job.stdout.readline() == "SIGUSR1\n"
            job.send_signal(number)
            assert job.stdout.readline() == f"{number.name}\n"
        job.send_signal(signal.SIGUSR2)
        assert job.stdout.read() == "" and job.wait() == 0


@pytest.mark.slow
def test_an_interrupt_from_another_process_reaches_a_command_in_a_terminal():
    code = "import time; print('ready', flush=True); time.sleep(200)"
    pid, terminal = pty.fork()
    if not pid:
        os.chdir(ROOT)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execv(sys.executable, [*HSDP_RUN, sys.executable, "-c", code])
    with open(terminal, "rb") as output:
        next(line for line in output if b"ready" in line)
        os.kill(pid, signal.SIGINT)
        assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGINT


@pytest.mark.slow
def test_the_ranks_of_a_launcher_use_our_runtime_and_the_config(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    (tmp_path / "fast.yaml").write_text("mixed_precision: {param_dtype: bf16}")
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    options = ["--config", tmp_path / "fast.yaml"]
    status, output = run_python(*HSDP_RUN[1:], *options, sys.executable, *launcher, tmp_path / "train.py")
    assert status == 0, output
    assert output.count("torch.bfloat16") == output.count("hsdp_runtime.tensor") == 2
    assert output.count("hsdp run:") == 1 and "HSDP_RUN_CONFIG" not in os.environ


def test_importing_the_package_changes_nothing():
    from torch.distributed.fsdp import fully_shard

    assert fully_shard.__wrapped__.__code__.co_filename.endswith("_fully_shard.py")
    assert not hasattr(fully_shard, "hsdp_stand_in")
