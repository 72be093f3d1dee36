"""Which ranks share a machine. Its name does not say: many clusters call every host `localhost`."""

import os
import socket
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def this_node() -> tuple[str, str]:
    """The host's name, and what tells it from others of that name: its boot, and the launcher's node."""
    boot = ""
    with suppress(OSError):  # only Linux has it
        boot = _BOOT_ID.read_text().strip()
    return socket.gethostname(), f"{boot} {os.environ.get('GROUP_RANK', '')}"


def node_names(nodes: Iterable[Sequence[str]]) -> list[str]:
    """From each rank's `this_node()`, a name that only its node has, such as "localhost (2)"."""
    numbers: dict[str, dict[str, int]] = {}
    names = []
    for name, identity in nodes:
        namesakes = numbers.setdefault(name, {})
        number = namesakes.setdefault(identity, len(namesakes) + 1)
        names.append(name if number == 1 else f"{name} ({number})")
    return names
