"""Run every check on every rank, in step, and agree on how each went."""

import math
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from pathlib import Path

from ..errors import HSDPError
from ..host.nodes import node_names, this_node
from . import environment, report
from .collectives import collective_checks
from .in_place import in_place_checks
from .outcome import Outcome
from .peers import Peers
from .rates import rate_checks
from .site import advised_shape
from .speeds import speed_checks
from .training import training_checks
from .worker import Check, Worker, start

_START = "start the ranks"


def add_options(command: ArgumentParser) -> None:
    command.add_argument("--folder", type=Path, help="a folder that all ranks share, to try save and load in")
    command.add_argument("--timeout", type=float, default=120, help="seconds for each check (default: 120)")
    command.add_argument("--only", default="", metavar="TEXT", help="run the checks with this in their name")


def run(options: Namespace) -> int:
    if not 0 < options.timeout < math.inf:
        raise HSDPError("--timeout must be a positive number of seconds")
    return 0 if check(options.folder, options.timeout, options.only) else 1


def check(folder: Path | None, timeout: float, only: str) -> bool:
    """Whether no check failed. All ranks give the same answer."""
    peers = Peers(patience=timedelta(seconds=timeout, minutes=5))

    def say(text: str, end: str = "\n") -> None:
        if peers.rank == 0:
            print(text, end=end, flush=True)

    results: report.Results = {}
    with closing(peers), _shared_folder(peers, folder) as shared:
        hosts = node_names(peers.share(this_node()))
        shape = advised_shape(hosts)
        kinds = (
            collective_checks(),
            in_place_checks(shape),
            rate_checks(),
            speed_checks(),
            training_checks(shape),
        )
        checks = {name: run for kind in kinds for name, run in kind if only in name}
        if not checks:
            raise HSDPError(f"no check has '{only}' in its name")
        say(report.by_rank([f"host {host}" for host in hosts]))
        if len(shape) == 1 and 1 < len(set(hosts)) < len(hosts):
            say("No mesh has whole nodes as shard groups: each host needs as many ranks, numbered in a row.")
        say(report.line_by_line(peers.share(environment.describe())))
        for name, outcomes in _run({_START: start} | checks, peers, shared, timeout):
            results[name] = outcomes
            failed = report.worst(outcomes).failed
            if name != _START:
                say("F" if failed else ".", end="")
            elif failed:
                break  # the others would all fail for the same reason
            else:
                say(report.line_by_line([outcome.detail.split("\n") for outcome in outcomes]))
        say(f"\n\n{report.summary(results)}")
    return not any(report.worst(outcomes).failed for outcomes in results.values())


def _run(
    checks: dict[str, Check], peers: Peers, folder: Path | None, timeout: float
) -> Iterator[tuple[str, list[Outcome]]]:
    worker = None
    try:
        for name, run in checks.items():
            worker = worker or Worker(folder)
            outcome = worker.run(run, peers, timeout)
            if not outcome.finished:
                peers.raise_alarm()
            outcomes = [Outcome(*fields) for fields in peers.share(outcome)]
            if not all(outcome.finished for outcome in outcomes):
                worker.stop()
                worker = None
            yield name, outcomes
    finally:
        if worker:
            worker.stop()


@contextmanager
def _shared_folder(peers: Peers, parent: Path | None) -> Iterator[Path | None]:
    """A new folder that all ranks see. Only if the user named no `parent` may there be none."""
    with ExitStack() as stack:
        made, problem = None, None
        if peers.rank == 0:
            try:
                inside = parent and parent.expanduser().absolute()
                made = stack.enter_context(tempfile.TemporaryDirectory(prefix="hsdp-check-", dir=inside))
            except OSError as error:
                problem = f"rank 0 cannot write there ({error.strerror})"
        made, problem = peers.share([made, problem])[0]
        seen = peers.share(made is not None and Path(made).is_dir())
        if parent and not all(seen):
            problem = problem or f"rank {seen.index(False)} does not see what rank 0 writes there"
            raise HSDPError(f"--folder {parent}: {problem}")
        yield Path(made) if all(seen) else None
