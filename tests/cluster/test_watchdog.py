"""The report on a job that stands still."""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from ranks import host_messages, on_ranks, run_ranks, vanish
from training import Net, compare, data, loss_of, make_mesh

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.host import watchdog
from hsdp_runtime.host.position import Position
from hsdp_runtime.model import topologies_in

PREFIX = "hsdp_runtime watchdog: "


def watch_of(model):
    return topologies_in(model)[0].channel.link.lookout


class Errors:
    """The standard error of all ranks. Their watchdogs' clock stands still until `await_report` moves it."""

    def __init__(self, folder):
        self._file, self._later = folder / "stderr", folder / "later"
        self._file.touch()

    def watch(self):
        """Call on each rank, before `hsdp()`."""
        os.environ["HSDP_WATCHDOG_SECONDS"] = "1"
        sys.stderr = self._file.open("a")
        watchdog.time = SimpleNamespace(monotonic=lambda: 300 * self._later.exists(), sleep=time.sleep)
        watchdog.ANSWER_SECONDS, watchdog.PROBE_SECONDS = 1000, 0.05

    def await_report(self, model, state):
        """Let time pass once the ranks have come to rest in `state`, a pattern for the diagnosis."""
        while not all(re.match(state, watch_of(model).diagnose()) for _ in range(2)):
            time.sleep(0.02)
        self._later.touch()
        self.await_text()

    def await_text(self):
        while PREFIX not in self._file.read_text():
            time.sleep(0.02)

    def report(self):
        (report,) = self._file.read_text().split(PREFIX)[1:]
        return report


@pytest.fixture
def errors(tmp_path):
    return Errors(tmp_path)


def test_a_slow_rank_is_named_once_and_the_job_goes_on(errors):
    state = r"rank 3 is late: forward of layers.1, for \d+ s; 3 ranks wait for the all-gather of layers.2"

    def loop(t):
        model = Net()
        model = t.shard(model, units=list(model.layers), prefetch=0)

        def read_from_a_slow_disk(*_):
            hook.remove()
            errors.await_report(model, state)

        if hasattr(model, "join") and dist.get_rank() == 3:
            hook = model.layers[1].norm.register_forward_hook(read_from_a_slow_disk)
        return t.fit(model, lambda step: loss_of(model(data(step))).backward())

    def on_rank():
        errors.watch()
        compare(loop, make_mesh(), levels=(3,))

    run_ranks(on_rank, 4)
    report = errors.report()
    assert re.match(state, report) and "for 300 s" in report
    assert "Stack of rank 3" in report and "in read_from_a_slow_disk" in report
    assert len(report.splitlines()) < 25


@pytest.mark.slow
@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("where", ["backward of layers.1", "outside the model"])
def test_the_report_says_where_the_late_rank_is(errors, where, joins):
    def on_rank():
        errors.watch()
        model = hsdp(Net(), make_mesh(2, 2))

        def stall(here):
            if dist.get_rank() == 0 and here == where:
                errors.await_report(model, f"rank 0 is late: {where}, for 0 s; ")

        model.layers[1].expand.register_full_backward_hook(lambda *_: stall("backward of layers.1"))
        with model.join() if joins else torch.enable_grad():
            stall("outside the model")
            loss_of(model(data(0))).backward()

    run_ranks(on_rank, 4)
    assert f"rank 0 is late: {where}" in errors.report() and "in stall" in errors.report()


@pytest.mark.slow
def test_a_rank_on_another_path_is_told_from_a_slow_one(errors):
    def on_rank():
        errors.watch()
        model = hsdp(Net(), make_mesh())
        state = "rank 2 has taken another path.*; 2 ranks wait"
        wait = partial(errors.await_report, model, state) if dist.get_rank() == 0 else errors.await_text
        threading.Thread(target=lambda: (wait(), vanish())).start()
        output = model(data(0))
        if dist.get_rank() == 2:
            dist.all_reduce(output.detach(), group=extra)
        loss_of(output).backward()

    def with_a_second_group():
        nonlocal extra
        extra = dist.new_group()
        try:
            on_rank()
        finally:
            vanish()

    extra = None
    run_ranks(with_a_second_group, 3)
    report = errors.report()
    assert report.startswith("rank 2 has taken another path") and "dist.all_reduce" in report


@pytest.mark.slow
def test_a_frozen_rank_is_reported_even_if_it_is_the_first(errors):
    def on_rank():
        errors.watch()
        model, ids = hsdp(Net(), make_mesh()), [None] * 3
        dist.all_gather_object(ids, os.getpid())
        frozen, connect = watch_of(model).contacts[0][:2], socket.create_connection
        socket.create_connection = lambda to, seconds: connect(to, 0.05 if to == frozen else seconds)

        def thaw():
            errors.await_report(model, state)
            reports.append(errors.report())
            os.kill(ids[0], signal.SIGCONT)

        if dist.get_rank() == 0:
            os.kill(ids[0], signal.SIGSTOP)
        elif dist.get_rank() == 1:
            threading.Thread(target=thaw).start()
        loss_of(model(data(0))).backward()
        return reports

    state, reports = "rank 0 does not answer: frozen.*; 2 ranks wait for the other ranks", []
    assert re.match(state, run_ranks(on_rank, 3)[1][0])


@on_ranks(2)
def test_a_question_is_dropped_once_its_asker_has_given_up():
    watch = watch_of(model := hsdp(Net(), make_mesh()))
    question = watch._watchdog.token + json.dumps([topologies_in(model)[0].channel.name, "found", "a cause"])
    for has_given_up in (True, False):
        asker, connection = socket.socketpair()
        if has_given_up:
            asker.close()
        watch._watchdog._serve(connection, question.encode())
        assert watch._failure == (None if has_given_up else "a cause")


def block_device(model, after):
    """The virtual NPU never stands still, so its events are made to, from `after` waits on."""
    waits, healthy = topologies_in(model)[0].channel.log.device_waits, torch.npu.Event.synchronize
    stuck_from = len(waits) + after

    def synchronize(event):
        healthy(event)  # it raises on a thread that has not set its device
        if event in [each for _, _, each in waits][stuck_from:]:
            threading.Event().wait()

    torch.npu.Event.synchronize = synchronize


@pytest.mark.parametrize("fault", ["rank 1 is late on the device", "rank 1 has died"])
def test_a_device_that_has_not_finished_is_reported_though_its_host_has(errors, fault):
    state = rf"{fault}.*; 2 ranks wait for the all-gather of layers.\d"

    def on_rank():
        errors.watch()
        model = hsdp(Net(), make_mesh())
        block_device(model, after=1 if dist.get_rank() == 1 else 2)
        model(data(0))
        topologies_in(model)[0].channel.meet("ending")
        if dist.get_rank() == 0:
            errors.await_report(model, state)
        elif dist.get_rank() == 2 or "died" not in fault:
            errors.await_text()
        vanish()

    run_ranks(on_rank, 3, device="npu")
    assert re.match(state, errors.report())


@on_ranks(2, device="npu")
def test_one_thread_answers_at_once_whatever_blocks(monkeypatch):
    """Neither the device, a diagnosis nor idle callers may hold up an answer, or the test would not end."""
    monkeypatch.setenv("HSDP_WATCHDOG_SECONDS", "0")
    watchdog.ANSWER_SECONDS = watchdog.PROBE_SECONDS = 1000
    model = hsdp(Net(), make_mesh())
    block_device(model, after=0)
    model(data(0))
    channel, watch = topologies_in(model)[0].channel, watch_of(model)
    channel.meet("beginning")
    own = watch.contacts[dist.get_rank()]
    idle = [socket.create_connection(own[:2]) for _ in range(200)]
    behind = channel.link.entered + 1, {}, Position([channel.log.comparisons, channel.log.count - 1], {})
    for _ in range(50):
        assert watch._ask(own, "explain") is None and watch._ask(own, "probe") is True
        assert isinstance(watch._ask(own, "status"), list)
    assert watch._ask(own, "witness", behind) == "has gone on to gather or reduce a unit"
    names = sorted(thread.name for thread in threading.enumerate() if thread.daemon)
    assert [name for name in names if "Pool" not in name] == ["hsdp-diagnosis", "hsdp-probe", "hsdp-watchdog"]
    assert idle[0].recv(1) == b""


def test_a_healthy_step_sends_nothing_for_the_watchdog(monkeypatch):
    def messages():
        model = hsdp(Net(), make_mesh())
        sizes = host_messages(lambda: loss_of(model(data(0))).backward())
        return sizes, sum(thread.name == "hsdp-watchdog" for thread in threading.enumerate())

    watched = run_ranks(messages)
    monkeypatch.setenv("HSDP_WATCHDOG_SECONDS", "0")
    for (sizes, threads), (sizes_without, threads_without) in zip(watched, run_ranks(messages), strict=True):
        assert sizes == sizes_without and (threads, threads_without) == (2, 1)


@on_ranks(2)
def test_a_malformed_time_is_refused(monkeypatch):
    for text in ("5min", "-1", "nan"):
        monkeypatch.setenv("HSDP_WATCHDOG_SECONDS", text)
        with pytest.raises(HSDPError, match=f"HSDP_WATCHDOG_SECONDS must be a number of seconds.*{text}"):
            hsdp(Net(), make_mesh())
