"""`torch.distributed.pipelining` for stages that `hsdp()` has sharded."""

from contextlib import ExitStack
from typing import Any, NoReturn

from torch import nn
from torch.distributed.pipelining import PipelineStage

from ..compat.modules import without_compile_wrapper
from ..compat.pipelining import running_schedule, splits_backward
from ..errors import HSDPError
from ..model import HSDPModule

__all__ = ["HSDPStage"]


class HSDPStage(PipelineStage):
    """Takes `PipelineStage`'s arguments, with a sharded module.

    A step's micro-batches run inside `no_sync()`, from the first forward until just before the last backward,
    which finishes the gradients.
    """

    def __init__(self, submodule: nn.Module, *args: Any, **kwargs: Any) -> None:
        sharded = without_compile_wrapper(submodule)
        if not isinstance(sharded, HSDPModule):
            raise HSDPError(
                f"HSDPStage needs a module that hsdp() returned, not a plain {type(sharded).__name__}. "
                "Shard each stage's module over the ranks of that stage."
            )
        super().__init__(submodule, *args, **kwargs)
        if self.dw_builder is not None:
            _refuse_split_backward("dw_builder")
        self._sharded, self._accumulation = sharded, ExitStack()
        self._forwards = 0

    def clear_runtime_states(self) -> None:
        """Every rank calls this as a step begins, so all can refuse before any waits for another."""
        super().clear_runtime_states()
        self._accumulation.close()  # the last step may have failed
        self._forwards = 0
        if (schedule := running_schedule()) is not None and splits_backward(schedule):
            _refuse_split_backward(type(schedule).__name__)

    def forward_one_chunk(self, *args: Any, **kwargs: Any) -> Any:
        if not self._forwards:
            self._accumulation.enter_context(self._sharded.no_sync())
        self._forwards += 1
        output = super().forward_one_chunk(*args, **kwargs)
        if not self.has_backward and self._forwards == len(self.args_recv_info):
            self._accumulation.close()
        return output

    def backward_one_chunk(
        self, bwd_chunk_id: int, loss: Any = None, full_backward: bool = True, last_backward: bool = False
    ) -> None:
        if not full_backward:
            _refuse_split_backward("This schedule")
        if last_backward:
            self._accumulation.close()
        super().backward_one_chunk(bwd_chunk_id, loss, full_backward, last_backward)


def _refuse_split_backward(name: str) -> NoReturn:
    raise HSDPError(
        f"{name} computes the gradients of the weights later than those of the inputs, as zero-bubble "
        "schedules do. A sharded unit needs both in one backward, while its weights are gathered. "
        "Use ScheduleGPipe, Schedule1F1B, ScheduleInterleaved1F1B or ScheduleLoopedBFS."
    )
