"""What HCCL, NCCL and their launchers ask of a job before its first step."""

import os
import socket
import sys
import warnings
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from training import Heavy, Net, compare, data, loss_of, make_mesh
from virtual_npu import launcher
from virtual_npu.timeline import state

from hsdp_runtime import HSDPError, build_optimizer, hsdp, save
from hsdp_runtime.comm import mesh as meshes
from hsdp_runtime.host import address
from hsdp_runtime.model import topologies_in
from hsdp_runtime.routes import layout

BF16 = torch.bfloat16
STANDARD_KINDS = {"all_reduce", "broadcast", "all_gather", "reduce_scatter"}


def relaunch(**variables):
    """Leave the tests' process group, and set what a launcher would. Rank 0 serves the launcher's store."""
    rank, size = dist.get_rank(), dist.get_world_size()
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    ports = [None] * size
    dist.all_gather_object(ports, store and store.port)
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), **variables)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]), TORCHELASTIC_USE_AGENT_STORE="True")
    relaunch.store = store


@pytest.mark.parametrize("own_group", [False, True])
@on_ranks(2, device="npu")
def test_a_job_trains_and_saves_under_the_store_of_torch_npu_run(own_group, tmp_path):
    relaunch(**{launcher.VARIABLE: "True"})
    if own_group:
        dist.init_process_group("hccl")
    model = hsdp(Net())
    store = dist.distributed_c10d._get_default_store()
    assert isinstance(address.innermost(store), launcher.ParallelStore)
    assert address.route_to(store) == ("127.0.0.1", "127.0.0.1")
    save(tmp_path, model, wait=False).result()
    compare(lambda t: t.fit(t.net(), steps=2), make_mesh(), levels=(3,))


@pytest.mark.parametrize(
    ("on_device", "asked", "expected"),
    [(None, 777, 777), ("7200", 777, 777), ("0", 777, 777), ("0", None, 1800)],
)
@on_ranks(4, device="npu")
def test_the_jobs_timeout_survives_hccls_rewriting(on_device, asked, expected):
    relaunch(**{"HCCL_EXEC_TIMEOUT": on_device} if on_device else {})
    dist.init_process_group("hccl", timeout=asked and timedelta(seconds=asked))
    mesh = make_mesh(2, 2)

    def timeouts():
        return {group._get_backend(torch.device("npu")).options._timeout for group in mesh.get_all_groups()}

    rewritten = timeouts()
    assert dist.default_pg_timeout not in rewritten
    assert topologies_in(hsdp(Net(depth=1), mesh))[0].channel.link.tree.seconds == expected
    assert timeouts() == ({timedelta(seconds=asked)} if asked else rewritten)


def kinds_on(mesh):
    return [set(state.connected[group.group_name]) for group in mesh.get_all_groups()]


@on_ranks(4, device="npu")
def test_hsdp_opens_every_kind_of_collective_even_for_a_meta_model():
    mesh = make_mesh(2, 2)
    with torch.device("meta"):
        model = Net()
    hsdp(model, mesh)
    opened = kinds_on(mesh)
    assert opened == [STANDARD_KINDS, STANDARD_KINDS | {"all_to_all"}]

    model = hsdp(Net(), mesh, param_dtype=BF16)
    loss_of(model(data(0))).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert kinds_on(mesh) == opened
    accelerator = topologies_in(model)[0].accelerator
    streams = (
        accelerator.transfer_stream,
        accelerator.gather_stream._stream,
        accelerator.reduce_stream._stream,
    )
    assert all(stream.priority < 0 for stream in streams)


@on_ranks(2, device="npu")
def test_where_the_all_to_all_costs_memory_it_must_be_asked_for(monkeypatch):
    assert meshes.standard_collectives_only("cuda") and not meshes.standard_collectives_only("npu")
    monkeypatch.setitem(meshes.ALL_TO_ALL_BYTES, "npu", 1)  # the virtual NPU stands in for a GPU
    mesh = make_mesh()
    for setting, expected in (("", STANDARD_KINDS), ("0", STANDARD_KINDS | {"all_to_all"})):
        monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", setting)
        model = hsdp(torch.nn.Linear(5, 8, bias=False), mesh, param_dtype=BF16)
        model(data(0)).sum().backward()
        build_optimizer(model, torch.optim.Muon).step()
        assert kinds_on(mesh) == [expected]

    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", str(dist.get_rank()))
    with pytest.raises(HSDPError, match="HSDP_STANDARD_COLLECTIVES differs between the ranks"):
        hsdp(Net(), mesh)


@pytest.mark.parametrize("nodes", [1, 2])
@on_ranks(2, device="npu")
def test_hosts_of_one_name_are_not_one_node(nodes, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    monkeypatch.setenv("GROUP_RANK", str(dist.get_rank() % nodes))
    hsdp(Net(), mesh := make_mesh())
    assert ("all_to_all" in kinds_on(mesh)[0]) == (nodes == 1)


@on_ranks(1, device="npu")
def test_torch_npu_2_9_0_is_refused():
    for version in ("2.9.0", "2.9.0rc1", "2.9.0+git1234"):
        sys.modules["torch_npu"].__version__ = version
        with pytest.raises(HSDPError, match=r"torch-npu 2.9.0\S* is not supported.*2.10 or later"):
            hsdp(Net(), make_mesh())
    sys.modules["torch_npu"].__version__ = "2.10.0"
    assert topologies_in(hsdp(Net(), make_mesh()))


@on_ranks(4, device="npu", fake=True)
def test_aiv_mode_is_warned_of_on_a_hybrid_mesh(monkeypatch):
    monkeypatch.setenv("HCCL_OP_EXPANSION_MODE", "AIV")
    with pytest.warns(match="AIV.*deadlock"):
        hsdp(Net(), make_mesh(2, 2))
    warnings.filterwarnings("error", ".*AIV")
    hsdp(Net(), make_mesh())


@pytest.mark.parametrize(("restarts", "own_group"), [("3", True), ("3", False), ("0", True)])
@on_ranks(2)
def test_a_restart_that_would_hang_is_named_in_the_first_attempt(restarts, own_group):
    relaunch(TORCHELASTIC_MAX_RESTARTS=restarts)
    if own_group:
        dist.init_process_group("gloo")
    warnings.filterwarnings("error", ".*max-restarts")
    is_told = own_group and restarts != "0" and os.environ["RANK"] == "0"
    with pytest.warns(match="TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1") if is_told else nullcontext():
        hsdp(Net())


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), "npu"])
def test_a_job_trains_with_torchs_detailed_debugging(device, monkeypatch):
    monkeypatch.setattr(layout, "_large_bytes", lambda *_: 32)  # so that collectives are coalesced

    @on_ranks(4, device=device)
    def run():
        relaunch()
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group({"cpu": "gloo", "npu": "hccl"}[device], timeout=timedelta(seconds=777))
        mesh = make_mesh(2, 2)
        compare(lambda t: t.fit(t.net(), steps=1), mesh, levels=(3,))
        model = hsdp(Net(Heavy, depth=1), mesh, param_dtype=BF16)
        loss_of(model(data(0))).backward()
        assert topologies_in(model)[0].channel.link.tree.seconds == 777
        backend = mesh.get_group(0)._get_backend(torch.device(device)).wrapped_pg
        assert backend.options._timeout == timedelta(seconds=777)

    run()
