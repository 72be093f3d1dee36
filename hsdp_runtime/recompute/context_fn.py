"""Selective checkpointing in the form that `torch.utils.checkpoint` and `torch.compile` take."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch.utils import checkpoint as torch_checkpoint

from ..compat.checkpointing import is_tracing
from .policy import OpPolicy, check_op_policy, start_policy
from .selective import Recorder, Replayer, Results
from .swap import Swapper, Transfer

Contexts = tuple[AbstractContextManager[Any], AbstractContextManager[Any]]


def make_selective_checkpoint_context_fn(op_policy: OpPolicy | None = None) -> Callable[[], Contexts]:
    """A `context_fn` that gives `torch.utils.checkpoint` the "selective" policy, or `op_policy`.

    Use one for all layers of a model, so that swapped tensors share buffers and are fetched ahead.
    """
    check_op_policy(op_policy)
    return partial(selective_contexts, op_policy, Swapper(shared=True))


def selective_contexts(policy: OpPolicy | None, swapper: Swapper | None = None) -> Contexts:
    if is_tracing():
        return _traced_contexts(policy)
    replay = _ReplayContext()
    return _RecordContext(Recorder(policy), swapper or Swapper(shared=False), replay), replay


def _traced_contexts(policy: OpPolicy | None) -> Contexts:
    """torch's own contexts, which annotate a traced graph. The compiler cannot swap, so MUST_SWAP saves."""
    decide = start_policy(policy)

    def translate(*args: Any, **kwargs: Any) -> torch_checkpoint.CheckpointPolicy:
        return torch_checkpoint.CheckpointPolicy[decide(*args, **kwargs).name.replace("SWAP", "SAVE")]

    return torch_checkpoint.create_selective_checkpoint_contexts(translate, allow_cache_entry_mutation=True)


class _ReplayContext(ExitStack):
    """Each backward of a retained graph enters this context again, which `contextmanager` forbids."""

    results: Results
    transfer: Transfer | None = None

    def __enter__(self) -> "_ReplayContext":
        if self.transfer is not None:
            self.enter_context(self.transfer.fetched_for_replay())
        self.enter_context(Replayer(self.results))
        return self


class _RecordContext(ExitStack):
    def __init__(self, recorder: Recorder, swapper: Swapper, replay: _ReplayContext) -> None:
        super().__init__()
        self.recorder, self.swapper, self.replay = recorder, swapper, replay
        replay.results = recorder.results

    def __enter__(self) -> "_RecordContext":
        self.callback(self._send)
        self.enter_context(self.recorder)
        return self

    def _send(self) -> None:
        self.replay.transfer = self.swapper.send(self.recorder.finish())
