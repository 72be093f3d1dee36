"""Connects some ranks in a tree of sockets, so that each needs at most four however many they are."""

import json
import secrets
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import pairwise
from typing import NamedTuple

import torch.distributed as dist

from ..errors import HSDPError
from .address import CONNECT_SECONDS, REMEDY, Address, own_address, resolve
from .board import look_for, post
from .lobby import Lobby

FAN_OUT = 3
#: A line that starts with this tells a neighbour why the sender hangs up. All other lines are JSON.
NOTICE = b"!"


class Neighbour:
    def __init__(self, rank: int, connection: socket.socket, seconds: float) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.settimeout(seconds)
        self.rank, self.socket, self.lines = rank, connection, connection.makefile("rb")

    def hang_up(self, reason: str | None) -> None:
        with self.socket, self.lines, suppress(OSError):
            self.socket.setblocking(False)
            if reason is not None:
                self.socket.send(NOTICE + json.dumps(reason).encode() + b"\n")
            self.socket.shutdown(socket.SHUT_RDWR)  # a forked data loader may have the socket open too


class Tree(NamedTuple):
    """One rank's part of it."""

    rank: int
    #: The parent, of which the first rank has none.
    above: list[Neighbour]
    children: list[Neighbour]
    address: Address
    store: dist.Store
    #: How long to wait for another rank.
    seconds: float


def relatives(index: int, size: int) -> tuple[int | None, list[int]]:
    """The parent and the children of a node. Each subtree is a range, and so mostly lies on one host."""
    parent, root, end = None, 0, size
    while True:
        below = end - root - 1
        bounds = sorted({root + 1 + below * part // FAN_OUT for part in range(FAN_OUT + 1)})
        if root == index:
            return parent, bounds[:-1]
        parent, (root, end) = root, next(pair for pair in pairwise(bounds) if index < pair[1])


def connect(store: dist.Store, ranks: Sequence[int], rank: int, seconds: float) -> Tree:
    """A collective among `ranks`. If one fails, the others raise here or at their first exchange."""
    tree = Tree(rank, [], [], own_address(store), store, seconds)
    parent, children = relatives(ranks.index(rank), len(ranks))
    with closing(Lobby(tree.address.listen())) as lobby:
        handshake = _Handshake(tree, lobby, None if parent is None else ranks[parent])
        problem = handshake.run([ranks[child] for child in children])
    if problem is not None:
        for neighbour in tree.above + tree.children:
            neighbour.hang_up(problem)
        raise HSDPError(problem)
    tree.children.sort(key=lambda child: child.rank)
    return tree


class _Handshake:
    """After a restart, the store still holds what dead ranks wrote, so no key can be trusted to be fresh.

    A child therefore asks for its parent's address with a random token, and reads only the answer to that.
    """

    def __init__(self, tree: Tree, lobby: Lobby, parent: int | None) -> None:
        self._tree, self._store, self._lobby, self._parent = tree, tree.store, lobby, parent
        self._token = secrets.token_hex(16)
        #: The child behind each token that has been answered.
        self._answered: dict[str, int] = {}
        self._problem: str | None = None
        self._deadline = time.monotonic() + tree.seconds

    def run(self, children: list[int]) -> str | None:
        """Fill in the tree's neighbours. Returns what went wrong, if anything."""
        self._missing, pause = children if self._parent is None else [self._parent, *children], 1e-3
        post(self._store, f"{self._tree.rank}/asks", self._token)
        while self._missing and time.monotonic() < self._deadline:
            for other in list(self._missing):
                self._dial(other) if other == self._parent else self._answer(other)
            pause = min(1.3 * pause, 0.5)
            for connection, token in self._lobby.arrivals(pause if self._missing else 0):
                self._accept(connection, token.decode(errors="replace"))
        if self._missing and self._problem is None:
            return (
                f"Time ran out: rank {self._tree.rank} waited {self._tree.seconds:g} s "
                f"for ranks {self._missing} to connect. Every rank of the mesh must make this call."
            )
        return self._problem

    def _dial(self, parent: int) -> None:
        if answer := look_for(self._store, self._token):
            host, port, source, their_token = json.loads(answer)
            host = resolve(host, self._store)
            try:
                connection = socket.create_connection((host, port), CONNECT_SECONDS)
                connection.sendall(f"{self._token}\n".encode())
            except OSError as error:
                problem = (
                    f"Rank {self._tree.rank} on {socket.gethostname()} cannot connect to rank {parent} at "
                    f"{host}, port {port} ({source}): {error}. {REMEDY}"
                )
                post(self._store, f"{their_token}/{self._tree.rank}/failed", problem)
                self._give_up_on(parent, problem)
            else:
                self._tree.above.append(Neighbour(parent, connection, self._tree.seconds))
                self._missing.remove(parent)

    def _answer(self, child: int) -> None:
        if problem := look_for(self._store, f"{self._token}/{child}/failed"):
            self._give_up_on(child, problem)
        elif (token := look_for(self._store, f"{child}/asks")) and token not in self._answered:
            self._answered[token], (host, source) = child, self._tree.address
            post(self._store, token, json.dumps([host, self._lobby.port, source, self._token]))

    def _accept(self, connection: socket.socket, token: str) -> None:
        child = self._answered.get(token)
        if child is not None and child in self._missing:
            self._tree.children.append(Neighbour(child, connection, self._tree.seconds))
            self._missing.remove(child)
        else:
            connection.close()

    def _give_up_on(self, other: int, problem: str) -> None:
        """The other neighbours get a little more time to connect, so that they can be told."""
        self._missing.remove(other)
        self._problem = self._problem or problem
        self._deadline = min(self._deadline, time.monotonic() + CONNECT_SECONDS)
