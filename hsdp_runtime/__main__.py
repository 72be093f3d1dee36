"""The `hsdp` command. Each subcommand is a module with `add_options(parser)` and `run(options)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from .compat import torch_internals
from .errors import HSDPError, printable

_COMMANDS = {
    "run": (".integrations.fsdp2.command", "run a program that uses FSDP2 on this runtime"),
    "plan": (".planning.command", "find the settings with which a model fits, without a device"),
    "check": (".check.command", "verify the library on these ranks and their devices"),
    "export": (".checkpoint.command", "write Hugging Face's files from a checkpoint, in one process"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print the usage before it."""
        self.exit(2, f"{self.prog}: error: {' '.join(printable(message).split())}\n")


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = _Parser(prog="hsdp")
    commands = parser.add_subparsers(required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in arguments[:1]:  # the other commands import libraries that this one does not need
            with torch_internals(name):
                module = import_module(module_name, __package__)
            module.add_options(command)
            command.set_defaults(run=module.run, refuse=command.error)
    options = parser.parse_args(arguments)
    try:
        return options.run(options)
    except HSDPError as error:
        return options.refuse(str(error))


if __name__ == "__main__":
    sys.exit(main())
