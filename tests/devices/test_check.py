"""`python -m hsdp_runtime check` on CPU ranks, healthy and with planted faults."""

import io
import os
import re
import resource
import socket
import threading
import time
from contextlib import redirect_stderr, redirect_stdout
from itertools import combinations
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from launch import run_python, run_torchrun
from ranks import on_ranks, run_ranks
from training import make_mesh
from virtual_npu import launcher
from virtual_npu.timeline import HARDWARE, state

from hsdp_runtime.__main__ import main
from hsdp_runtime.check import collectives, environment, rates, speeds, training
from hsdp_runtime.check.site import Site, advised_shape
from hsdp_runtime.comm import mesh
from hsdp_runtime.comm.collectives import Communicator
from hsdp_runtime.comm.cpu.gloo import PointToPointCommunicator
from hsdp_runtime.routes import reduce


@pytest.fixture(autouse=True)
def no_device(mocker):
    """Workers are then forked, and inherit the planted faults."""
    mocker.patch("torch.accelerator.current_accelerator", return_value=None)


def check(*arguments, world=2):
    """The exit status, which all ranks must agree on, and rank 0's output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def command():
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
        )
        launcher.register()
        with redirect_stdout(io.StringIO()) as output, redirect_stderr(output):
            try:
                return main(["check", *map(str, arguments)]), output.getvalue()
            except SystemExit as refusal:
                return refusal.code, output.getvalue()

    statuses, outputs = zip(*run_ranks(command, world, limit=240), strict=True)
    assert len(set(statuses)) == 1, outputs
    return statuses[0], outputs[0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def put_on_hosts(mocker, hosts):
    mocker.patch("socket.gethostname", lambda: hosts[int(os.environ.get("RANK", 0))])


def table(output):
    rows = re.search(r"^check +result\n(.*?)\n\n", output, re.M | re.S)[1]
    return dict(re.split(" {2,}", row)[:2] for row in rows.splitlines())


def failures(output):
    return {name: result for name, result in table(output).items() if result != "passed"}


def plant_in_all_reduce(mocker, fault):
    """Rank 1 calls `fault` before each all-reduce of bfloat16."""
    healthy = Communicator.all_reduce

    def all_reduce(group, transfer, tensor, *rest):
        if group.rank == 1 and tensor.dtype == torch.bfloat16:
            fault(tensor)
        return healthy(group, transfer, tensor, *rest)

    mocker.patch.object(Communicator, "all_reduce", all_reduce)


def test_everything_passes_on_two_ranks(tmp_path):
    status, output = check("--folder", tmp_path)

    assert (status, failures(output)) == (0, {}), output
    for fact in (f"torch {torch.__version__}", "C++ extension", "device cpu", "backend gloo"):
        assert fact in output
    for level in (1, 2, 3):
        for feature in ("mixed precision", "full recompute", "input swap", "optimizer swap", "CPU offload"):
            assert f"mesh 2, level {level}, {feature}" in table(output)
        for feature in ("join", "fp16 with GradScaler", "fp32 main parameters", "meta model that resumes"):
            assert f"mesh 2, level {level}, {feature}" in table(output)
        assert f"mesh 2x1, level {level}, save and load" in table(output)
        assert f"mesh 2, level {level}, large weights" in table(output)
    assert len(re.findall(r"rate of .* GB/s", output)) == 5
    assert "Please report" not in output
    assert not list(tmp_path.iterdir())


def test_four_ranks_try_a_replicated_and_sharded_mesh(monkeypatch):
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")
    status, output = check("--only", "level 3, mixed precision", world=4)
    assert status == 0, output
    assert table(output)["mesh 2x2, level 3, mixed precision"] == "passed"
    assert "standard collectives" in output


@pytest.mark.slow
def test_it_runs_without_a_launcher():
    status, output = run_python("-m", "hsdp_runtime", "check", "--only", "ad")
    assert status == 0, output
    assert table(output)["mesh 1, level 3, save and load"] == "passed"
    assert failures(output) == {"broadcast, uint8": "skipped"}


@pytest.mark.parametrize(
    ("fault", "result", "detail"),
    [
        (lambda tensor: tensor.add_(1), "WRONG", "all 2 ranks: WRONG 1024 of 1024 elements differ"),
        (lambda tensor: tensor.view(7), "RAISED", "RuntimeError: shape '[7]' is invalid"),
        (lambda tensor: os._exit(9), "CRASHED", "rank 1: CRASHED The process ended with exit code 9"),
        (lambda tensor: threading.Event().wait(), "HUNG", "HUNG No result in 5 s"),
    ],
    ids=["wrong", "raises", "crashes", "hangs"],
)
def test_a_fault_on_one_rank_is_reported_and_later_checks_run(fault, result, detail, mocker):
    plant_in_all_reduce(mocker, fault)

    status, output = check("--only", "all-reduce", "--timeout", 5 if result == "HUNG" else 120)

    assert (status, failures(output)) == (1, {"all-reduce sum, bfloat16": result}), output
    assert table(output)["all-reduce sum, float16"] == "passed"
    assert detail in output
    assert "Please report this whole output" in output


@pytest.mark.parametrize(
    ("feature", "scale"),
    [
        ("plain", 1.01),
        ("mixed precision", 1.2),
        slow("join", 1.01),
        slow("fp16 with GradScaler", 1.2),
        slow("fp32 main parameters", 1.2),
    ],
)
def test_gradients_of_the_wrong_scale_are_noticed(feature, scale, mocker):
    healthy = training.hsdp
    mocker.patch.object(
        training, "hsdp", lambda *args, **options: healthy(*args, **options, grad_scale=scale)
    )

    status, output = check("--only", f"mesh 2, level 3, {feature}")

    assert (status, failures(output)) == (1, {f"mesh 2, level 3, {feature}": "WRONG"}), output
    assert "'embed.weight' is off by" in output


@pytest.mark.slow
def test_the_virtual_npu_gives_its_modelled_rates():
    status, output = run_torchrun(2, "-m", "hsdp_runtime", "check", "--only", "all-to-all", virtual_npu=True)
    assert (status, failures(output)) == (0, {}), output
    # Each of two ranks sends half its message, over a seventh of the node's links.
    limit = 2 * HARDWARE["910b"].within_node / 7 / 1e9
    assert 0.75 * limit < float(re.search(r"(\S+) GB/s", output)[1]) < limit
    assert "the sum is not one kernel" in output
    assert "would be faster" not in output


def test_on_a_cluster_the_all_to_all_stays_within_nodes(mocker):
    put_on_hosts(mocker, "aabb")
    plant_in_reduce_scatter(mocker, lambda _, messages: messages)  # which insists on two ranks
    status, output = check("--only", "all-to-all", world=4)
    assert (status, failures(output)) == (0, {}), output


def test_it_describes_a_cluster_and_sums_over_its_nodes(mocker, monkeypatch):
    put_on_hosts(mocker, ["node-a", "node-a", "node-b", "node-b"])
    monkeypatch.setenv("HCCL_BUFFSIZE", "123")
    mocker.patch.object(resource, "getrlimit", lambda _: (99 if os.environ["RANK"] == "3" else 1024, 4096))

    status, output = check("--only", "sum over nodes", world=4)

    assert (status, table(output)["sum over nodes, float32"]) == (0, "passed"), output
    assert "ranks 0, 1: host node-a\nranks 2, 3: host node-b\n" in output
    assert "ranks 0, 1, 2: descriptor limit 1024 (hard limit 4096)\nrank 3: descriptor limit 99 " in output
    assert re.search("^all 4 ranks: settings .*HCCL_BUFFSIZE=123", output, re.M)
    assert "all 4 ranks: host link at 127.0.0.1 (from GLOO_SOCKET_IFNAME)" in output


@pytest.mark.slow
def test_a_cluster_trains_with_whole_nodes_as_shard_groups(mocker):
    put_on_hosts(mocker, "aabbcc")
    status, output = check("--only", "level 3, join", world=6)
    assert (status, table(output)["mesh 3x2, level 3, join"]) == (0, "passed"), output


@pytest.mark.slow
def test_hosts_with_unequal_numbers_of_ranks_are_pointed_out(mocker):
    put_on_hosts(mocker, "aab")
    status, output = check("--only", "rate of each link", world=3)
    assert (status, failures(output)) == (0, {}), output
    assert "No mesh has whole nodes as shard groups" in output


def test_the_advised_mesh():
    shapes = {"a": (1,), "aaaa": (4,), "aabbcc": (3, 2), "abc": (3,), "aaab": (4,), "aabbaabb": (8,)}
    assert {hosts: advised_shape(hosts) for hosts in shapes} == shapes


def test_the_version_of_cann_comes_from_its_installers_record(monkeypatch, tmp_path):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path))
    assert "CANN unknown" in environment.describe()[0]
    (tmp_path / "aarch64-linux").mkdir()
    record = "package_name=Ascend-cann-toolkit\ninnerversion=V100\nversion=8.5.0\n"
    (tmp_path / "aarch64-linux" / "ascend_toolkit_install.info").write_text(record)
    assert "CANN 8.5.0," in environment.describe()[0]


@pytest.mark.parametrize("size", [33, slow(4096)])
@pytest.mark.parametrize(
    ("collective", "dtype"), [(collectives._sum, torch.bfloat16), (collectives._maximum, torch.float32)]
)
def test_every_rank_changes_a_reductions_expected_values(collective, dtype, size):
    """One process plays each rank in turn, to learn what it sends."""

    def run(rank, change):
        def all_reduce(transfer, message, *_):
            change(message)
            return transfer

        group = SimpleNamespace(all_reduce=all_reduce)
        return collective(SimpleNamespace(rank=rank, size=size, device="cpu", group=group), dtype)

    messages = []
    with patch.object(collectives, "_everyones", lambda _: torch.zeros(1, 1024)):
        for rank in range(size):
            run(rank, lambda message: messages.append(message.clone()))
    if collective is collectives._sum:
        total = sum(messages)  # which rounds after each term
        assert all(message.any() for message in messages)
    else:
        (total, second), (winners, _) = torch.stack(messages).topk(2, dim=0)
        assert (total > second).all() and set(winners.tolist()) == set(range(size))
    assert not run(0, lambda message: message.copy_(total)).failed


def test_rounds_cover_each_link_once_and_use_a_rank_once():
    for size in range(2, 10):
        ring = {tuple(sorted((rank, (rank + 1) % size))) for rank in range(size)}
        for rounds, links in (
            (speeds.all_pairs_rounds(size), combinations(range(size), 2)),
            (speeds.ring_rounds(size), ring),
        ):
            assert sorted(pair for pairs in rounds for pair in pairs) == sorted(links)
            assert all(len({*sum(pairs, ())}) == 2 * len(pairs) for pairs in rounds)


def test_a_slow_rank_and_a_slow_link_are_named(mocker):
    """The clock counts only the planted times, so load on the machine does not matter."""
    put_on_hosts(mocker, "aabb")
    times, multiply, exchange = [], torch.Tensor.__matmul__, dist.batch_isend_irecv

    def timed_multiply(*matrices):
        times.append({1: 1.2, 2: 3}.get(dist.get_rank(), 1))
        return multiply(*matrices)

    def timed_exchange(operations):
        # All links between nodes are slower than those within one, and only one end notices the bad one.
        ends = dist.get_rank(), operations[0].peer
        times.append(40 if ends == (3, 1) else 1 if ends[0] // 2 == ends[1] // 2 else 10)
        return exchange(operations)

    mocker.patch.object(rates, "perf_counter", lambda: sum(times))
    mocker.patch.object(speeds, "_TRIES", 1)
    mocker.patch.object(torch.Tensor, "__matmul__", timed_multiply)
    mocker.patch.object(dist, "batch_isend_irecv", timed_exchange)

    status, output = check("--only", "rate of each", world=4)

    assert (status, failures(output)) == (0, {}), output
    named = re.findall("^Slow: (.*) reaches", output, re.M)
    assert named == ["rank 2 on b", "the link of rank 1 on a and rank 3 on b"]


@pytest.mark.slow
def test_an_overflow_that_only_one_rank_sees_is_noticed(mocker):
    healthy = Communicator.all_reduce

    def all_reduce(group, transfer, tensor, operation=dist.ReduceOp.SUM):
        return transfer if operation == dist.ReduceOp.MAX else healthy(group, transfer, tensor, operation)

    mocker.patch.object(Communicator, "all_reduce", all_reduce)
    status, output = check("--only", "level 3, fp16")
    assert (status, failures(output)) == (1, {"mesh 2, level 3, fp16 with GradScaler": "RAISED"}), output
    assert "rank 0 is calling optimizer.step(), while rank 1 is starting a forward" in output


@pytest.mark.slow
@pytest.mark.parametrize("only", ["rate of each", "level 3, fp"])
def test_it_passes_on_the_virtual_npu(only):
    status, output = run_torchrun(
        3, "-m", "hsdp_runtime", "check", "--only", only, "--timeout", 500, virtual_npu=True, limit=600
    )
    assert (status, failures(output)) == (0, {}), output
    assert "Slow:" not in output


def plant_in_reduce_scatter(mocker, fault):
    """`fault` gets the arguments of each reduction that widens, and returns the messages to send."""
    healthy = PointToPointCommunicator.reduce_scatter

    def reduce_scatter(group, transfer, totals, messages, *rest):
        assert group.size == 2
        widens = totals[0].dtype != messages[0].dtype
        healthy(group, transfer, totals, fault(transfer, messages) if widens else messages, *rest)

    mocker.patch.object(PointToPointCommunicator, "reduce_scatter", reduce_scatter)


def test_a_wrong_all_to_all_names_a_remedy_that_works(mocker, monkeypatch):
    def swap_rows_of_large(transfer, messages):
        transfer.buffers += [each.roll(len(each) // 2) if len(each) > 2**16 else each for each in messages]
        return transfer.buffers[-len(messages) :]

    plant_in_reduce_scatter(mocker, swap_rows_of_large)

    status, output = check("--only", "sum, bfloat16")
    assert (status, failures(output)) == (1, {"all-to-all and sum, bfloat16": "WRONG"}), output
    assert "In a gradient" in output
    assert "Set HSDP_STANDARD_COLLECTIVES=1" in output

    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")
    status, output = check("--only", "sum, bfloat16")
    assert (status, failures(output)) == (0, {"all-to-all and sum, bfloat16": "skipped"}), output


@pytest.mark.parametrize("name", ["coalesced all-gather, float32", "cast and all-gather, bfloat16"])
def test_a_gather_that_mixes_up_large_tensors_is_noticed(name, mocker):
    healthy = PointToPointCommunicator.all_gather

    def all_gather(group, transfer, outputs, shards):
        healthy(group, transfer, [outputs[0], *reversed(outputs[1:])], shards)

    mocker.patch.object(PointToPointCommunicator, "all_gather", all_gather)
    status, output = check("--only", name)
    assert (status, failures(output)) == (1, {name: "WRONG"}), output
    assert "In a gathered weight" in output
    assert "HSDP_STANDARD_COLLECTIVES" not in output


def test_a_slow_all_to_all_is_pointed_out(mocker):
    delays = []

    def delay(transfer, messages):
        delays.append(3600)
        return messages

    plant_in_reduce_scatter(mocker, delay)
    mocker.patch.object(rates, "perf_counter", lambda: time.perf_counter() + sum(delays))

    status, output = check("--only", "rate of all-to-all")

    assert status == 0, output
    assert "HSDP_STANDARD_COLLECTIVES=1 would be faster" in output


@pytest.mark.parametrize(
    ("hardware", "costs"),
    [
        ("910b", "keeps 0 MiB outside torch's allocator; the sum is not one kernel: it takes 380 MiB more"),
        ("h100", "keeps 2861 MiB outside torch's allocator; the sum makes no wide copy"),
    ],
)
@on_ranks(8, device="npu", fake=True)
def test_it_says_what_the_all_to_all_costs_and_gains(hardware, costs, monkeypatch):
    state.hardware, state.compute_up_to, nodes = HARDWARE[hardware], 0, make_mesh()
    if hardware == "h100":  # the virtual NPU stands in for a GPU
        monkeypatch.setitem(mesh.ALL_TO_ALL_BYTES, "npu", mesh.ALL_TO_ALL_BYTES["cuda"])
    site = SimpleNamespace(
        device=torch.device("npu", 0), advised_shape=(8,), open_nodes=lambda: mesh.Topology(nodes)
    )
    memory, largest, piece = (run(site).detail for name, run in rates.rate_checks() if "all-to-all" in name)
    assert costs in memory and "for 190 MiB" in largest
    assert ("unless you set HSDP_STANDARD_COLLECTIVES=0" in piece) == (hardware == "h100")
    assert state.counts["largest all-to-all"] == reduce._LARGEST_EXCHANGE_BYTES
    assert f"for {reduce._EXCHANGE_PIECE_BYTES >> 20} MiB" in piece


def test_it_runs_under_the_store_of_torch_npu_run(mocker, monkeypatch):
    monkeypatch.setenv(launcher.VARIABLE, "True")
    plant_in_all_reduce(mocker, lambda tensor: tensor.view(7))
    status, output = check("--only", "all-reduce")
    assert (status, failures(output)) == (1, {"all-reduce sum, bfloat16": "RAISED"}), output


def test_hosts_of_one_name_are_listed_apart(mocker):
    mocker.patch("socket.gethostname", lambda: "localhost")
    mocker.patch("hsdp_runtime.host.nodes._BOOT_ID", SimpleNamespace(read_text=lambda: os.environ["RANK"]))
    status, output = check("--only", "host channel")
    assert status == 0 and "rank 0: host localhost\nrank 1: host localhost (2)\n" in output, output


@on_ranks(6, device="npu")
def test_links_are_timed_only_after_their_groups_have_opened(mocker):
    """Within a node of three ranks, each round leaves one out."""
    state.compute_up_to, nodes = 0, make_mesh(2, 3)
    mocker.patch.object(speeds, "_best_seconds", lambda _, work: work() or 1.0)
    mocker.patch.object(torch, "ones", lambda _, **options: torch.zeros(4, **options))
    site = Site.__new__(Site)
    site.device, site.rank, site.hosts = mesh.current_device("npu"), dist.get_rank(), "aaabbb"
    site.advised_shape, site._meshes, site.channel = (
        (2, 3),
        {(2, 3): nodes},
        mesh.Topology(make_mesh()).channel,
    )
    assert "within a node: median" in speeds._links(site).detail


def test_hccls_ports_are_pointed_out_until_they_are_reserved(monkeypatch, tmp_path):
    monkeypatch.setattr(environment, "_NETWORK", tmp_path)
    (tmp_path / "ip_local_port_range").write_text("32768\t60999\n")
    for reserved, is_exposed in (("\n", True), ("80,60000-60015\n", True), ("80,60000-60031\n", False)):
        (tmp_path / "ip_local_reserved_ports").write_text(reserved)
        assert ("60000-60031" in environment.port_advice()) == is_exposed


def test_ranks_that_cannot_start_end_the_run(mocker):
    mocker.patch("hsdp_runtime.check.site._claim_device", side_effect=RuntimeError("no driver"))
    status, output = check()
    assert (status, table(output)) == (1, {"start the ranks": "RAISED"})
    assert "no driver" in output


def test_ranks_that_share_no_folder(mocker, tmp_path):
    is_dir = Path.is_dir

    def on_another_machine(path):
        return is_dir(path) and not (os.environ.get("RANK") == "1" and path.name.startswith("hsdp-check-"))

    mocker.patch.object(Path, "is_dir", on_another_machine)

    status, output = check("--only", "mesh 2, level 3, save")
    assert (status, failures(output)) == (0, {"mesh 2, level 3, save and load": "skipped"})
    assert "pass --folder" in output

    status, output = check("--folder", tmp_path)
    assert status == 2
    assert "rank 1 does not see what rank 0 writes there" in output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "level 4"], "no check has 'level 4' in its name"),
        (["--timeout", "0"], "--timeout must be a positive"),
        (["--folder", "no/such/folder"], "rank 0 cannot write there"),
    ],
)
def test_bad_options_are_refused(arguments, complaint):
    status, output = check(*arguments)
    assert status == 2
    assert complaint in output
