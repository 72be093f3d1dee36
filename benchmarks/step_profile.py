"""Where the runtime's host time goes: a timer around each stage, less the stages that it calls."""

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any
from unittest.mock import patch

from step_measure import Case, time_steps

from hsdp_runtime.binding.weights import StructureWatch, UnitBinding
from hsdp_runtime.comm.collectives import Communicator, Transfer
from hsdp_runtime.comm.cpu.copies import NativePacking
from hsdp_runtime.params.edits import Edits
from hsdp_runtime.params.reduction import Reduction
from hsdp_runtime.params.weights import Weights
from hsdp_runtime.scheduler.backward import Backward, PostBackwardFunction
from hsdp_runtime.scheduler.reducer import Reducer
from hsdp_runtime.scheduler.scheduler import HSDPScheduler

STAGES: dict[str, list[tuple[Any, str]]] = {
    "calls into the process group": [(Communicator, "all_gather reduce_scatter"), (Transfer, "wait")],
    "buffers of gathers": [(Weights, "start_gather finish_gather reshard")],
    "buffers of reductions": [(Reducer, "reduce synchronise")],
    "copies": [(NativePacking, "pack unpack")],
    "making unsharded weights": [(Weights, "views")],
    "showing and hiding them": [(UnitBinding, "show _hide")],
    "their autograd node": [(Backward, "connect"), (PostBackwardFunction, "backward")],
    "gradient DTensors": [(Reduction, "publish")],
    "checks for edited parameters": [(Weights, "count_writes"), (Edits, "take"), (StructureWatch, "check")],
    "hooks and scheduling": [(HSDPScheduler, "pre_forward post_forward"), (Backward, "open close")],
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
