"""`model.join()`: entering, leaving, and the points inside at which all ranks must meet."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import HSDPError
from .runtime import Runtime
from .turns import Need, Turns


@contextmanager
def joined(turns: Turns) -> Iterator[None]:
    if turns.active:
        yield
        return
    for runtime in _runtimes(turns):
        runtime.catch_up()
    turns.active = True
    try:
        try:
            yield
        except Exception:
            _settle(turns, Need.LEAVE, failed=True)  # the others may still need this rank's shards
            raise
        _settle(turns, Need.LEAVE)
    finally:
        turns.active = False


def meet(turns: Turns) -> None:
    """Inside `join()`, wait for all ranks and finish the gradients, before something that all must do."""
    if turns.active:
        _settle(turns, Need.MEET)


def _runtimes(turns: Turns) -> list[Runtime]:
    return list(dict.fromkeys(scheduler.runtime for scheduler in turns.schedulers.values()))


def _settle(turns: Turns, need: Need, failed: bool = False) -> None:
    runtimes = _runtimes(turns)
    problem = None
    for runtime in runtimes:
        try:
            runtime.catch_up()
        except HSDPError as error:
            problem = error
    if not turns.wait_for_all(need):
        if need == Need.MEET:
            raise HSDPError(
                "Inside join(), this rank stepped, clipped or called unsharded(), while another has already "
                "left the block. Do these after the block, or equally often on every rank."
            )
        while not turns.wait_for_all(need):  # the ranks that wanted to meet are on their way out
            pass
    whole = [unit.id for runtime in runtimes for unit in runtime.reducer.units if unit.gradients.holds_whole]
    due = [unit.id for runtime in runtimes if runtime.reducer.sync for unit in runtime.reducer.units]
    if turns.spoiled:
        turns.spoiled = False
        problem = HSDPError(
            "A backward failed inside join(), so the block's gradients were discarded. "
            "Catch such errors outside the block."
        )
    mine = [failed or problem is not None, whole, due, list(turns.new_pairs)]
    failures, wholes, synchronised, pairs = zip(*turns.channel.share(mine), strict=True)
    turns.learn({(earlier, later) for some in pairs for earlier, later in some})
    if any(failures):
        for runtime in runtimes:
            runtime.reducer.discard_all()
            runtime.residency.release_idle()
        if not failed:
            ranks = [rank for rank, failure in zip(turns.channel.ranks, failures, strict=True) if failure]
            raise problem or HSDPError(
                f"Ranks {ranks} raised an error inside join(); its gradients were discarded."
            )
        return
    # Level 1 keeps gradients whole without telling anyone; from here on all ranks must hold the same.
    for unit_id in {unit_id for some in wholes for unit_id in some}.difference(whole):
        scheduler = turns.schedulers[unit_id]
        scheduler.unit.gradients.plan()
        scheduler.runtime.reducer.stand_by(scheduler.unit, scatter=False)
    unit_ids = sorted({unit_id for some in synchronised for unit_id in some})
    for runtime in dict.fromkeys(turns.schedulers[unit_id].runtime for unit_id in unit_ids):
        runtime.reducer.synchronise()
    for runtime in runtimes:
        runtime.reducer.pause()
        # Ranks may have kept different units, and outside the block all must gather the same.
        runtime.residency.release_idle()
