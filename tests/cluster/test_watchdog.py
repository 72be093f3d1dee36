"""The report on a job that stands still."""

import os
import re
import signal
import sys
import threading
import time
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from ranks import host_messages, on_ranks, run_ranks, vanish
from training import Net, compare, data, loss_of, make_mesh

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.model import topologies_in

PREFIX = "hsdp_runtime watchdog: "


class Errors:
    """The standard error of all ranks."""

    def __init__(self, folder):
        self._file = folder / "stderr"
        self._file.touch()

    def watch(self, seconds=2):
        """Call on each rank, before `hsdp()`."""
        os.environ["HSDP_WATCHDOG_SECONDS"] = str(seconds)
        sys.stderr = self._file.open("a")

    def reports(self):
        return self._file.read_text().split(PREFIX)[1:]

    def wait_for(self, text):
        while not any(text in report for report in self.reports()):
            time.sleep(0.05)

    def about(self, text):
        """A busy machine may make other ranks late at other times."""
        (report,) = [report for report in self.reports() if text in report]
        return report


@pytest.fixture
def errors(tmp_path):
    return Errors(tmp_path)


def test_a_slow_rank_is_named_once_and_the_job_goes_on(errors):
    def loop(t):
        model = t.net()

        def read_from_a_slow_disk(*_):
            errors.wait_for("rank 3 is late: forward of layers.1")

        if hasattr(model, "join") and dist.get_rank() == 3:
            model.layers[1].norm.register_forward_hook(read_from_a_slow_disk)
        return t.fit(model, lambda step: loss_of(model(data(step))).backward())

    def train():
        errors.watch()
        compare(loop, make_mesh(), levels=(3,))

    run_ranks(train, 4)
    report = errors.about("rank 3 is late: forward of layers.1")
    assert re.match(
        r"rank 3 is late: forward of layers.1, for \d+ s; 3 ranks wait for the all-gather", report
    )
    assert "Stack of rank 3" in report and "in read_from_a_slow_disk" in report
    assert len(report.splitlines()) < 25


@pytest.mark.slow
@pytest.mark.parametrize("joins", [False, True])
@pytest.mark.parametrize("where", ["backward of layers.1", "outside the model"])
def test_the_report_says_where_the_late_rank_is(errors, where, joins):
    def train():
        errors.watch()
        model = hsdp(Net(), make_mesh(2, 2))

        def stall(here):
            if dist.get_rank() == 0 and here == where:
                errors.wait_for(f"rank 0 is late: {where}")

        model.layers[1].expand.register_full_backward_hook(lambda *_: stall("backward of layers.1"))
        with model.join() if joins else torch.enable_grad():
            stall("outside the model")
            loss_of(model(data(0))).backward()

    run_ranks(train, 4)
    assert "in stall" in errors.about(f"rank 0 is late: {where}")


@pytest.mark.slow
def test_a_rank_on_another_path_is_told_from_a_slow_one(errors):
    def train():
        errors.watch()
        model = hsdp(Net(), make_mesh())
        threading.Thread(target=lambda: (errors.wait_for("another path"), vanish())).start()
        output = model(data(0))
        if dist.get_rank() == 2:
            dist.all_reduce(output.detach(), group=extra)
        loss_of(output).backward()

    def with_a_second_group():
        nonlocal extra
        extra = dist.new_group()
        try:
            train()
        finally:
            vanish()

    extra = None
    run_ranks(with_a_second_group, 3)
    report = errors.about("another path")
    assert report.startswith("rank 2 has taken another path") and "dist.all_reduce" in report


@pytest.mark.slow
def test_a_frozen_rank_is_reported_even_if_it_is_the_first(errors):
    def train():
        errors.watch()
        model, ids = hsdp(Net(), make_mesh()), [None] * 3
        dist.all_gather_object(ids, os.getpid())
        if dist.get_rank() == 0:
            os.kill(ids[0], signal.SIGSTOP)
        elif dist.get_rank() == 1:
            thaw = lambda: (errors.wait_for("does not answer"), os.kill(ids[0], signal.SIGCONT))  # noqa: E731
            threading.Thread(target=thaw).start()
        loss_of(model(data(0))).backward()

    run_ranks(train, 3)
    assert re.match(
        r"rank 0 does not answer: frozen.*; 2 ranks wait for the all-gather", errors.about("answer")
    )


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["rank 1 is late on the device", "rank 1 has died"])
def test_a_device_that_has_not_finished_is_reported_though_its_host_has(errors, fault):
    """The virtual NPU never stands still, so its events are made to, from a different one on each rank."""

    def train():
        errors.watch()
        model = hsdp(Net(), make_mesh())
        waits = topologies_in(model)[0].channel.log.device_waits
        stuck_from = len(waits) + (1 if dist.get_rank() == 1 else 2)

        def synchronize(event):
            if event in [each for _, _, each in waits][stuck_from:]:
                time.sleep(1000)

        model(data(0))
        if dist.get_rank() == 1 and "died" in fault:
            vanish()
        with patch.object(torch.npu.Event, "synchronize", synchronize):
            errors.wait_for(fault)
            vanish()

    run_ranks(train, 3, device="npu")
    assert re.search(r"2 ranks wait for the all-gather of layers.\d", errors.about(fault))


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
