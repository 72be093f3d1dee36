"""The link between the hosts: what it costs a rank, which address it takes, and how it fails."""

import os
import re
import socket
from contextlib import ExitStack, closing, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import psutil
import pytest
import torch.distributed as dist
from ranks import host_messages, on_ranks, run_ranks
from training import Net, data, loss_of, make_mesh

from hsdp_runtime import HSDPError, hsdp, load, save
from hsdp_runtime.host import address, lobby, tree
from hsdp_runtime.host.channel import host_channel


def sockets():
    return len(psutil.Process().net_connections("tcp"))


def step(model, joins):
    with model.join() if joins else nullcontext():
        loss_of(model(data(0))).backward()


def costs(folder):
    """The sockets that the runtime holds, and the messages and bytes of a plain and of a joined step."""
    mesh = make_mesh(dist.get_world_size() // 4, 4)
    before = sockets()
    model = hsdp(Net(depth=1), mesh)
    step(model, joins=True)
    plain, joined = (host_messages(lambda joins=joins: step(model, joins)) for joins in (False, True))
    save(folder, model)
    save(folder, model, wait=False).result()
    load(folder, model)
    return sockets() - before, len(plain), sum(plain), len(joined), sum(joined)


@pytest.mark.slow
def test_the_cost_to_a_rank_does_not_grow_with_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")  # the CPU shortcut has sockets for the weights
    worst = {}
    for world in (4, 8, 16, 32):
        found = run_ranks(lambda world=world: costs(tmp_path / str(world)), world, limit=600)
        worst[world] = [max(each) for each in zip(*found, strict=True)]
        print(world, "ranks: sockets, then messages and bytes of a step, plain and joined:", worst[world])
    assert worst[32][0] <= 9
    assert [worst[32][at] for at in (0, 1, 3)] == [worst[16][at] for at in (0, 1, 3)]
    for at in (2, 4):  # a message says how many ranks it speaks for, which may take one more digit
        assert worst[32][at] <= worst[16][at] + worst[16][at - 1]


@pytest.mark.slow
def test_twelve_device_ranks_need_few_descriptors(tmp_path):
    def descriptors():
        # The virtual NPU's collectives run over gloo, whose descriptors a device would not take.
        mesh, process = make_mesh(), psutil.Process()
        dist.barrier()
        before = process.num_fds()
        model = hsdp(Net(depth=1), mesh)
        step(model, joins=True)
        save(tmp_path, model, wait=False).result()
        return process.num_fds() - before

    assert max(run_ranks(descriptors, 12, limit=600, device="npu")) <= 12


@pytest.mark.parametrize("size", [1, 2, 5, 64, 1000, 1024])
def test_the_tree_is_shallow_and_reaches_every_rank_once(size):
    depths = {0: 0}
    for index in range(size):
        parent, children = tree.relatives(index, size)
        assert len(children) <= tree.FAN_OUT and not depths.keys() & children
        assert index == 0 or index in tree.relatives(parent, size)[1]
        depths |= dict.fromkeys(children, depths[index] + 1)
    assert len(depths) == size and tree.FAN_OUT ** max(depths.values()) <= tree.FAN_OUT * size


@on_ranks(6)
def test_shared_values_come_back_in_the_order_of_the_ranks():
    channel, rank = host_channel(range(6), dist.group.WORLD, data(0).device), dist.get_rank()
    assert channel.share({"rank": rank, "text": "é\n"}) == [{"rank": r, "text": "é\n"} for r in range(6)]
    assert channel.distinct(rank in (1, 2, 5)) == [(False, [0, 3, 4]), (True, [1, 2, 5])]
    assert channel.maximum([rank, -rank]) == [5, 0]


INTERFACES = {"bond0": "10.0.0.7", "docker0": "172.17.0.1", "eth0": "10.1.0.7", "eth01": "10.2.0.7"}
INTERFACES |= {"backup0": "10.3.0.7", "lo": "127.0.0.1"}  # backup0 is down


@pytest.mark.parametrize(
    ("settings", "route", "expected"),
    [
        ({"GLOO_SOCKET_IFNAME": "eth0", "HCCL_IF_IP": "10.0.0.7"}, None, "10.1.0.7"),
        ({"HCCL_IF_IP": " 10.2.0.7 ", "HCCL_SOCKET_IFNAME": "bond"}, None, "10.2.0.7"),
        ({"HCCL_SOCKET_IFNAME": "ib, eth"}, None, "10.1.0.7"),
        ({"HCCL_SOCKET_IFNAME": "=eth01"}, None, "10.2.0.7"),
        ({"NCCL_SOCKET_IFNAME": "^docker,bond"}, None, "10.1.0.7"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "10.2.0.7", "10.2.0.7"),
        ({"NCCL_SOCKET_IFNAME": "^docker"}, "127.0.0.1", "10.0.0.7"),
        ({"GLOO_SOCKET_IFNAME": "eth0"}, "10.2.0.7", "10.1.0.7"),
        ({"HCCL_SOCKET_IFNAME": "b"}, None, "10.0.0.7"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "10.2.0.7", "10.2.0.7"),
        ({}, "10.0.0.7", "10.0.0.7"),
        ({}, "127.0.1.1", None),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, "10.0.0.7", "127.0.0.1"),
    ],
)
def test_the_choice_of_address(settings, route, expected):
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=at)] for name, at in INTERFACES.items()
    }
    statuses = {name: SimpleNamespace(isup=name != "backup0") for name in INTERFACES}
    with (
        patch.dict(os.environ, settings, clear=True),
        patch.object(psutil, "net_if_addrs", lambda: addresses),
        patch.object(psutil, "net_if_stats", lambda: statuses),
        patch.object(address, "route_to", lambda store: route and (route, "the store")),
    ):
        assert address.own_address(dist.HashStore()).host == expected


@on_ranks(2, backend_timeout=1000)
def test_idle_connections_do_not_stall_the_handshake(monkeypatch):
    """A rank that waited for one of them would outlast the test's limit."""
    listen, idle = address.Address.listen, []

    def listen_among_strangers(self):
        listener = listen(self)
        idle.extend(socket.create_connection(listener.getsockname()) for _ in range(3))
        idle[-1].sendall(b"half a line")
        return listener

    monkeypatch.setattr(tree, "CONNECT_SECONDS", 1000)
    monkeypatch.setattr(address.Address, "listen", listen_among_strangers)
    assert host_channel([0, 1], dist.group.WORLD, data(0).device).share(dist.get_rank()) == [0, 1]


def test_the_lobby_keeps_few_connections_and_takes_only_the_first_line(monkeypatch):
    monkeypatch.setattr(lobby, "MOST_WAITING", 2)
    with closing(lobby.Lobby(socket.create_server(("127.0.0.1", 0)))) as hall, ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection(("127.0.0.1", hall.port))) for _ in range(3)]
        callers[2].sendall(b"first\nsecond\n")
        while not (arrived := hall.arrivals(None)):
            pass
        ((connection, line),) = arrived
        with connection:
            assert (line, connection.recv(99), callers[0].recv(1)) == (b"first", b"second\n", b"")


@on_ranks(5, backend_timeout=1000)
def test_a_connection_that_fails_is_named_on_every_rank(monkeypatch):
    monkeypatch.setattr(tree, "CONNECT_SECONDS", 1000)  # so that a rank that starts late is told too
    mesh = make_mesh()
    refuses = patch.object(socket, "create_connection", side_effect=OSError("No route to host"))
    with refuses if dist.get_rank() == 4 else nullcontext(), pytest.raises(HSDPError) as raised:
        hsdp(Net(), mesh)
    pattern = r"Rank 4 on \S+ cannot connect to rank 3 at 127.0.0.1, port \d+ .*No route.*GLOO_SOCKET_IFNAME"
    assert re.search(pattern, str(raised.value))
