"""What the other ranks are told when one dies, never comes, or issues other collectives."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks, vanish
from training import Net, data, loss_of, make_mesh

from hsdp_runtime import HSDPError, hsdp


def errors_of_the_others(misbehave, world=4, **options):
    """Rank 1 misbehaves before a unit in the second step. The mesh has two dimensions."""

    def train():
        model = hsdp(Net(), make_mesh(2, world // 2))
        loss_of(model(data(0))).backward()
        if dist.get_rank() == 1:
            model.layers[0].norm.register_forward_hook(lambda *_: misbehave())
        with pytest.raises(HSDPError) as raised:
            loss_of(model(data(1))).backward()
        return str(raised.value)

    messages = run_ranks(train, world, **options)
    return messages[:1] + messages[2:]


@pytest.mark.parametrize("watchdog", ["300", "0"])
def test_a_dead_rank_is_not_blamed_on_the_program(watchdog, monkeypatch):
    monkeypatch.setenv("HSDP_WATCHDOG_SECONDS", watchdog)
    for message in errors_of_the_others(vanish, backend_timeout=1000):
        assert ("Rank 1 has died" if watchdog != "0" else "died") in message
        assert "join()" not in message and "Time ran out" not in message


@pytest.mark.slow
def test_every_wait_takes_the_timeout_of_the_job(tmp_path):
    def stall():
        time.sleep(30)
        vanish()

    for message in errors_of_the_others(stall, backend_timeout=10):
        assert "Time ran out after the job's timeout of 10 s" in message
        assert "Rank 1 is late: forward of layers.0" in message and "join()" not in message


@pytest.mark.slow
@on_ranks(2, backend_timeout=10)
def test_a_rank_that_blocks_on_another_path_is_advised_to_join():
    model = hsdp(Net(), make_mesh(), prefetch=0)
    with pytest.raises(HSDPError, match=r"taken another path.*join\(\)"):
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


@on_ranks(4, device="npu")
def test_communicators_open_in_hsdp_even_for_a_meta_model(monkeypatch):
    mesh, used, all_reduce = make_mesh(2, 2), [], dist.all_reduce
    monkeypatch.setattr(dist, "all_reduce", lambda *args: used.append(args[2]) or all_reduce(*args))
    with torch.device("meta"):
        model = Net()
    hsdp(model, mesh)
    assert used == mesh.get_all_groups()
