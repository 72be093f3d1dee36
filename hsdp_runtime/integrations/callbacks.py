"""Lets a Trainer's callbacks run the model on one rank, or at each rank's own pace, as they may under DDP."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from transformers.trainer_callback import CallbackHandler

from ..comm.mesh import Topology
from ..compat.modules import without_compile_wrapper
from ..huggingface.overriding import overriding
from ..model import meet, wait_for_ranks

#: All ranks come to these together, with no gradients pending. Most others lie inside a step.
_BETWEEN_STEPS = frozenset(
    {
        *("on_train_begin", "on_epoch_begin", "on_step_begin"),
        *("on_step_end", "on_epoch_end", "on_train_end"),
        *("on_log", "on_evaluate", "on_predict", "on_save"),
    }
)


class JoinedCallbacks(CallbackHandler):
    """Makes an event a `join()` block, if any rank has a callback of the program's own for it."""

    _topology: Topology
    #: Whether the other ranks may be elsewhere, so that an event cannot wait for them.
    _is_apart = False

    @classmethod
    def take_over(cls, handler: CallbackHandler, topology: Topology) -> None:
        """Mix this class into that of a handler which a trainer has just built."""
        kind = type(handler)
        handler.__class__ = cls if kind is CallbackHandler else type(kind.__name__, (cls, kind), {})
        handler._topology = topology

    def on_log(self, args: Any, state: Any, control: Any, *rest: Any, **named: Any) -> Any:
        # Unless the loop has asked for the log, the program may have called `log()` on one rank alone.
        with overriding(self, _is_apart=self._is_apart or not control.should_log):
            return super().on_log(args, state, control, *rest, **named)

    def call_event(self, event: str, *args: Any, **kwargs: Any) -> Any:
        joins = event in _BETWEEN_STEPS and not self._is_apart and self._any_rank_listens(event)
        with overriding(self, _is_apart=True), self._joined() if joins else nullcontext():
            return super().call_event(event, *args, **kwargs)

    def _any_rank_listens(self, event: str) -> bool:
        """transformers' own callbacks do not run the model. Programs often add theirs on one rank only."""
        homes = (getattr(getattr(each, event, None), "__module__", None) for each in self.callbacks)
        listens = any(not str(home).startswith("transformers.") for home in homes)
        return bool(self._topology.channel.maximum([listens], f"calling {event}")[0])

    @contextmanager
    def _joined(self) -> Iterator[None]:
        """A callback may go on to a collective of its own, so a rank that is done first serves the others."""
        model: Any = without_compile_wrapper(self.model)
        join, generate = model.join, getattr(model, "generate", None)

        @contextmanager
        def inner_join() -> Iterator[None]:
            yield
            meet(model.parameters(), "the end of join()")

        def joined_generate(*args: Any, **kwargs: Any) -> Any:
            assert generate is not None
            output = generate(*args, **kwargs)
            wait_for_ranks(self._topology, "generate()")
            return output

        with join(), overriding(model, join=inner_join, **{"generate": joined_generate} if generate else {}):
            yield
