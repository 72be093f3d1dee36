"""Where the runtime's host time goes: a timer around each stage, less the stages that it calls."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any
from unittest.mock import patch

from step_measure import Case, time_steps

from hsdp_runtime.comm.collectives import Group, Transfer
from hsdp_runtime.scheduler import reducer, scheduler
from hsdp_runtime.scheduler.backward import Backward
from hsdp_runtime.scheduler.post_backward import PostBackwardFunction
from hsdp_runtime.scheduler.structure import StructureWatch
from hsdp_runtime.scheduler.surface import Surface
from hsdp_runtime.sharding.copies import Copies
from hsdp_runtime.sharding.unit import Unit

STAGES: dict[str, list[tuple[Any, str]]] = {
    "calls into torch.distributed": [(Group, "all_gather reduce_scatter"), (Transfer, "wait")],
    "buffers of gathers": [(Unit, "start_gather finish_gather release")],
    "buffers of reductions": [(reducer.Reducer, "reduce synchronise")],
    "copies": [(Copies, "pack unpack")],
    "making gathered weights": [(Unit, "stand_ins")],
    "showing and hiding them": [(Surface, "show hide")],
    "their autograd node": [(scheduler, "connect"), (PostBackwardFunction, "backward")],
    "gradient DTensors": [(reducer, "publish")],
    "checks for edited parameters": [(Unit, "check notice_edits"), (StructureWatch, "check")],
    "hooks and scheduling": [(scheduler.HSDPScheduler, "pre_forward post_forward"), (Backward, "begin end")],
}


def profile_stages(case: Case, device_type: str) -> dict[str, float]:
    """Each stage's seconds over all steps."""
    seconds = dict.fromkeys(STAGES, 0.0)
    in_callees = [0.0]

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            in_callees.append(0)
            start = perf_counter()
            result = function(*args)
            elapsed = perf_counter() - start
            seconds[stage] += elapsed - in_callees.pop()
            in_callees[-1] += elapsed
            return result

        return run

    with ExitStack() as stack:
        for stage, places in STAGES.items():
            for owner, names in places:
                for name in names.split():
                    stack.enter_context(patch.object(owner, name, timed(stage, getattr(owner, name))))
        time_steps(case, device_type)
    return seconds
