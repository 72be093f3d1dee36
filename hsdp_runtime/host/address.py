"""The address at which the other hosts can reach this one."""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch.distributed as dist

REMEDY = (
    "Set GLOO_SOCKET_IFNAME on every host to the network interface that joins the hosts, "
    "and let TCP connections between them through any firewall."
)
CONNECT_SECONDS = 10.0
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


class Address(NamedTuple):
    #: None stands for the host of the job's store, which each peer knows by a name of its own.
    host: str | None
    #: How it was chosen.
    source: str

    def __str__(self) -> str:
        return f"{self.host or 'every interface'} ({self.source})"

    def listen(self) -> socket.socket:
        """On a free port. Where peers look the host up by a name, that may lead to any interface."""
        if self.host is not None and self.host != socket.gethostname():
            family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
            return socket.create_server((self.host, 0), family=family, backlog=socket.SOMAXCONN)
        both = socket.has_dualstack_ipv6()
        return socket.create_server(
            ("", 0), family=_FAMILIES[both], backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )


def own_address(store: dist.Store) -> Address:
    """What the user has set for any backend comes first, and then this host's route to the store."""
    route = route_to(store)
    for variable in ("GLOO_SOCKET_IFNAME", "HCCL_IF_IP", "HCCL_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        if allowed := _allowed_by(variable):
            is_on_route = route is not None and route[0] in allowed and not is_loopback(route[0])
            return Address(route[0] if route and is_on_route else allowed[0], f"from {variable}")
    if os.environ.get("LOCAL_WORLD_SIZE", "unset") == os.environ.get("WORLD_SIZE"):
        return Address("127.0.0.1", "all ranks are on one host")
    if route is None:
        return Address(socket.gethostname(), "the host's name")
    if is_loopback(route[0]):
        return Address(None, "this host has the job's store")
    return Address(route[0], "the route to the job's store")


def resolve(host: str | None, store: dist.Store) -> str:
    """Where this rank finds a peer that gave `host` as its address."""
    if host is None and (server := _host_of(store)):
        return server
    return "127.0.0.1" if host is None or host == socket.gethostname() else host


def route_to(store: dist.Store) -> tuple[str, str] | None:
    """The addresses of this host and of the store's, or None if the store is not on the network."""
    server = _host_of(store)
    for family in _FAMILIES if server else ():
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((server, 1))  # this sends nothing, and only has the system choose a route
            return probe.getsockname()[0], probe.getpeername()[0]
    return None


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def interface_with(host: str) -> str | None:
    return next((name for name, address in _interfaces() if address == host), None)


def innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _host_of(store: dist.Store) -> str | None:
    """A launcher's own kind of store, such as that of `torch_npu_run`, does not say where it is."""
    store = innermost(store)
    if isinstance(store, dist.TCPStore):
        return store.host
    return None if isinstance(store, dist.FileStore | dist.HashStore) else os.environ.get("MASTER_ADDR")


def _allowed_by(variable: str) -> list[str]:
    """The addresses of this host that the variable names."""
    if not (setting := os.environ.get(variable, "").strip()):
        return []
    names = f"={setting}" if variable == "GLOO_SOCKET_IFNAME" else setting  # gloo takes whole names
    return [host for name, host in _interfaces() if host == setting or _matches(name, names)]


def _interfaces() -> list[tuple[str, str]]:
    """Each working interface's name with each of its addresses, in an order that puts the likeliest first."""
    down = {name for name, status in psutil.net_if_stats().items() if not status.isup}
    found = [
        (is_loopback(entry.address), _FAMILIES.index(entry.family), name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        if name not in down
        for entry in entries
        if entry.family in _FAMILIES and "%" not in entry.address  # a link-local one means nothing elsewhere
    ]
    return [(name, address) for *_, name, address in sorted(found)]


def _matches(interface: str, setting: str) -> bool:
    """HCCL's notation is a list of prefixes, where `=` asks for whole names and `^` for all others."""
    names = [name.strip() for name in setting.lstrip("^=").split(",") if name.strip()]
    is_listed = interface in names if "=" in setting[:2] else interface.startswith(tuple(names))
    return is_listed != setting.startswith("^")
