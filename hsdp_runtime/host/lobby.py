"""Takes connections from a listener and waits for the first line of each, all on one thread."""

import select
import socket
from contextlib import suppress

#: Beyond this many connections that have not sent their line, the oldest is closed.
MOST_WAITING = 128
_LONGEST_LINE = 2**20


class Lobby:
    """A connection that says nothing, such as a port scanner's or a health check's, holds up no other."""

    def __init__(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self.listener, self.port = listener, listener.getsockname()[1]
        self._waiting: dict[socket.socket, bytes] = {}

    def arrivals(self, seconds: float | None) -> list[tuple[socket.socket, bytes]]:
        """Wait up to `seconds` for news. Returns the connections whose line is complete, with that line."""
        sockets, news = {each.fileno(): each for each in (*self._waiting, self.listener)}, select.poll()
        for descriptor in sockets:
            news.register(descriptor, select.POLLIN)
        ready = [sockets[at] for at, _ in news.poll(None if seconds is None else 1000 * seconds)]
        arrived = [(each, line) for each in ready if each is not self.listener and (line := self._read(each))]
        if self.listener in ready and not arrived:  # `accept` may raise, which must lose no arrival
            self._admit()
        return arrived

    def close(self) -> None:
        for each in (self.listener, *self._waiting):
            each.close()

    def _admit(self) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._dismiss(next(iter(self._waiting)))
        with suppress(BlockingIOError, ConnectionError):  # the caller has hung up meanwhile
            connection, _ = self.listener.accept()
            connection.setblocking(False)
            self._waiting[connection] = b""

    def _read(self, connection: socket.socket) -> bytes | None:
        """What follows the line stays in the socket, for whoever takes the connection."""
        part = b""
        with suppress(OSError):
            start, newline, _ = connection.recv(2**16, socket.MSG_PEEK).partition(b"\n")
            part = connection.recv(len(start + newline))
        self._waiting[connection] += part
        if part.endswith(b"\n"):
            if len(self._waiting[connection]) > 1:
                return self._waiting.pop(connection)[:-1]
        elif part and len(self._waiting[connection]) < _LONGEST_LINE:
            return None
        self._dismiss(connection)
        return None

    def _dismiss(self, connection: socket.socket) -> None:
        del self._waiting[connection]
        connection.close()
