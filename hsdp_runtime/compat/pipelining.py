"""What a pipeline stage can find out about the schedule that runs it."""

import inspect

from . import torch_internals

with torch_internals("HSDPStage"):
    from torch.distributed.pipelining.schedules import _ComputationType, _PipelineSchedule


def running_schedule() -> _PipelineSchedule | None:
    """A schedule does not tell its stages about itself, so this looks for it among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(caller, _PipelineSchedule):
            return caller
        frame = frame.f_back
    return None


def splits_backward(schedule: _PipelineSchedule) -> bool:
    """Whether any rank computes the gradients of the weights later than those of the inputs."""
    order = getattr(schedule, "pipeline_order", None) or {}
    actions = (action for own in order.values() for action in own if action is not None)
    return any(action.computation_type is _ComputationType.BACKWARD_WEIGHT for action in actions)
