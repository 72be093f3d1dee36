"""The commands `check` and `plan`. docs/verifying.md and docs/planning.md describe them."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .check.command import check
from .compat import torch_internals
from .errors import HSDPError, printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, where argparse would print the usage before it."""
        self.exit(2, f"{self.prog}: error: {' '.join(printable(message).split())}\n")


def _check_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--folder", type=Path, help="a folder that all ranks share, to try save and load in")
    command.add_argument("--timeout", type=float, default=120, help="seconds for each check (default: 120)")
    command.add_argument("--only", default="", metavar="TEXT", help="run the checks with this in their name")


def _check(options: argparse.Namespace) -> bool:
    if not 0 < options.timeout < math.inf:
        raise HSDPError("--timeout must be a positive number of seconds")
    return check(options.folder, options.timeout, options.only)


def _plan_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face Hub, a folder or a config.json")
    add("--devices", type=int, required=True, metavar="N", help="the devices of the job")
    add("--per-node", type=int, default=8, metavar="N", help="the devices in a node (default: 8)")
    add("--device-type", choices=("npu", "cuda"), default="npu", help="the kind of device (default: npu)")
    add("--memory", required=True, metavar="SIZE", help="the memory of one device, such as 64GiB")
    add("--seq-len", type=int, metavar="N", help="tokens in a sequence (default: 4096, or the model's limit)")
    add("--batch", type=int, default=1, metavar="N", help="sequences in a device's micro-batch (default: 1)")
    add("--micro-batches", type=int, default=1, metavar="N", help="micro-batches in a step (default: 1)")
    add("--margin", type=percent, default=10, metavar="PERCENT", help="memory to leave free (default: 10)")
    add("--top", type=int, default=5, metavar="N", help="how many settings to show (default: 5)")
    add("--yaml", type=Path, metavar="FILE", help="write the best settings to this file, for Config")
    add("--json", action="store_true", help="print the answer as JSON")


def percent(text: str) -> float:
    return float(text.removesuffix("%"))


def _plan(options: argparse.Namespace) -> bool:
    with torch_internals("plan"):  # it imports parts of torch that the ranks of `check` do not need
        from .planning.command import plan

    return plan(options)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="python -m hsdp_runtime")
    commands = parser.add_subparsers(required=True)
    for name, summary, add_options, run in (
        ("check", "verify the library on these ranks and their devices", _check_options, _check),
        ("plan", "find the settings with which a model fits, without a device", _plan_options, _plan),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run, refuse=command.error)
        add_options(command)
    options = parser.parse_args(arguments)
    try:
        return 0 if options.run(options) else 1
    except HSDPError as error:
        return options.refuse(str(error))


if __name__ == "__main__":
    sys.exit(main())
