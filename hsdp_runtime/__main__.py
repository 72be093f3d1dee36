"""`python -m hsdp_runtime check`, alone or under torchrun. docs/verifying.md describes it."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

from .check.command import check
from .errors import HSDPError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m hsdp_runtime")
    summary = "verify the library on these ranks and their devices"
    command = parser.add_subparsers(required=True).add_parser("check", help=summary, description=summary)
    command.add_argument("--folder", type=Path, help="a folder that all ranks share, to try save and load in")
    command.add_argument("--timeout", type=float, default=120, help="seconds for each check (default: 120)")
    command.add_argument("--only", default="", metavar="TEXT", help="run the checks with this in their name")
    options = parser.parse_args(arguments)
    if not 0 < options.timeout < math.inf:
        command.error("--timeout must be a positive number of seconds")
    try:
        return 0 if check(options.folder, options.timeout, options.only) else 1
    except HSDPError as error:
        command.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
