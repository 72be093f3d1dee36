"""What the other ranks are told when one dies, never comes, or issues other collectives."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks, vanish
from training import Net, data, loss_of, make_mesh

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.host import watchdog
from hsdp_runtime.model import topologies_in


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, a rank that answers late must not count as frozen."""
    monkeypatch.setattr(watchdog, "ANSWER_SECONDS", 1000)


def wait_for(file):
    while not file.exists():
        time.sleep(0.01)


def errors_of_the_others(misbehave, world=4, **options):
    """Rank 1 misbehaves before a unit in the second step. The mesh has two dimensions."""

    def on_rank():
        model = hsdp(Net(), make_mesh(2, world // 2))
        loss_of(model(data(0))).backward()
        if dist.get_rank() == 1:
            model.layers[0].norm.register_forward_hook(lambda *_: misbehave())
        with pytest.raises(HSDPError) as raised:
            loss_of(model(data(1))).backward()
        return str(raised.value)

    messages = run_ranks(on_rank, world, **options)
    return messages[:1] + messages[2:]


@pytest.mark.parametrize("seconds", ["300", "0"])
def test_a_dead_rank_is_not_blamed_on_the_program(seconds, monkeypatch):
    monkeypatch.setenv("HSDP_WATCHDOG_SECONDS", seconds)
    for message in errors_of_the_others(vanish, backend_timeout=1000):
        assert ("Rank 1 has died" if seconds != "0" else "died") in message
        assert "join()" not in message and "Time ran out" not in message


@on_ranks(4, backend_timeout=1234)
def test_every_wait_takes_the_timeout_of_the_job():
    mesh = make_mesh(2, 2)
    (topology,) = topologies_in(hsdp(Net(), mesh))
    backends = [group._get_backend(torch.device("cpu")) for group in mesh.get_all_groups()]
    assert {each.options._timeout.total_seconds() for each in (*backends, topology.shard._link)} == {1234}
    assert topology.channel.link.tree.seconds == 1234


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)], ids=["on the host link", "in a collective"])
@on_ranks(2)
def test_a_wait_that_runs_out_names_the_late_rank(shape, tmp_path, monkeypatch):
    """The timeout becomes short only once rank 1 has stopped for good."""
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")
    mesh = make_mesh(*shape)
    model = hsdp(Net(), mesh, prefetch=0)
    link = topologies_in(model)[0].channel.link

    def stall(*_):
        if dist.get_rank() == 1:
            (tmp_path / "stalled").touch()
            wait_for(tmp_path / "raised")
            vanish()
        wait_for(tmp_path / "stalled")
        link.tree = link.tree._replace(seconds=0.25)
        mesh.get_group(1).set_timeout(timedelta(seconds=0.25))

    model.layers[0].norm.register_forward_hook(stall)
    with pytest.raises(HSDPError) as raised:
        loss_of(model(data(0))).backward()
    (tmp_path / "raised").touch()
    assert "Time ran out after the job's timeout of 0.25 s" in str(raised.value)
    assert "Rank 1 is late: forward of layers.0" in str(raised.value) and "join()" not in str(raised.value)


@on_ranks(2, backend_timeout=1000)
def test_a_rank_on_another_path_is_advised_to_join():
    model = hsdp(Net(), make_mesh(), prefetch=0)
    with pytest.raises(HSDPError, match=r"different calls.*join\(\)"):
        for _ in range(1 + dist.get_rank()):
            output = model(data(0))
        loss_of(output).backward()


@on_ranks(2, device="npu")
def test_a_device_does_not_go_on_after_different_collectives():
    model = hsdp(Net(run=lambda layers, x: layers[dist.get_rank()](x)), make_mesh())
    with pytest.raises(HSDPError, match=r"different collectives.*join\(\).*restart the job"):
        loss_of(model(data(0))).backward()
    with pytest.raises(HSDPError, match="cannot go on together"):
        model(data(0))
    vanish()  # the device still holds collectives that nothing waits for
