"""Selective checkpointing in the form that `torch.utils.checkpoint` and `torch.compile` take."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from torch.utils import checkpoint as torch_checkpoint

from ..compat.checkpointing import Arguments, FunctionMode, Keywords, is_tracing
from .policy import FunctionPolicy, OpPolicy, check_op_policy, start_policy
from .randomness import RandomStates
from .selective import Recorder, Recording, Replayer
from .swap import HostCopy, Swapper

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
    started = start_policy(policy)

    def translate(context: Any, op: Any, /, *args: Any, **kwargs: Any) -> torch_checkpoint.CheckpointPolicy:
        if isinstance(started, FunctionPolicy):
            decision = started.ask(context, op, args, kwargs)
        else:
            decision = started.decide(op, args, kwargs, None)
        return torch_checkpoint.CheckpointPolicy[decision.name.replace("SWAP", "SAVE")]

    return torch_checkpoint.create_selective_checkpoint_contexts(translate, allow_cache_entry_mutation=True)


class _ReplayContext(ExitStack):
    """Each backward of a retained graph enters this context again, which `contextmanager` forbids."""

    recording: Recording
    randomness: RandomStates
    transfer: HostCopy | None = None

    def __enter__(self) -> "_ReplayContext":
        if self.transfer is not None:
            self.enter_context(self.transfer.fetched_for_replay())
        self.enter_context(self.randomness.restored())
        replayer = self.enter_context(Replayer(self.recording))
        self.enter_context(FunctionMode(replayer.call_function))
        return self


class _RecordContext(ExitStack):
    def __init__(self, recorder: Recorder, swapper: Swapper, replay: _ReplayContext) -> None:
        super().__init__()
        self.recorder, self.swapper, self.replay = recorder, swapper, replay
        replay.recording = recorder.recording

    def __enter__(self) -> "_RecordContext":
        self.replay.randomness = RandomStates()
        self.callback(self._send)
        self.enter_context(self.recorder)
        self.enter_context(FunctionMode(self._call_function))
        return self

    def _call_function(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if kwargs.get("generator") is not None:
            self.replay.randomness.add(kwargs["generator"])
        return self.recorder.call_function(function, args, kwargs)

    def _send(self) -> None:
        self.replay.randomness.finish()
        self.replay.transfer = self.swapper.send(self.recorder.finish())
