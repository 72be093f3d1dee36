"""A layer under activation checkpointing, and what all of its calls share."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from ..compat.checkpointing import Arguments, Keywords
from ..compat.compiler import Compiler, call_with_compiler
from .budget import Budget
from .config import ActivationCheckpointConfig
from .huggingface import GradientCheckpointingFlags
from .namespaces import ClassVariables
from .swap import Swapper
from .tracker import ActivationTracker, LayerState


class Layer:
    """A module with its options. With mode "off" it is measured, but not checkpointed.

    The layers of one model share `tracker`, `swapper` and `budget`.
    """

    def __init__(
        self,
        module: nn.Module,
        config: ActivationCheckpointConfig,
        state: LayerState,
        hf_flags: GradientCheckpointingFlags,
        tracker: ActivationTracker,
        swapper: Swapper,
        budget: Budget | None,
    ) -> None:
        self.module, self.config, self.state, self.hf_flags = module, config, state, hf_flags
        self.tracker, self.swapper, self.budget = tracker, swapper, budget
        #: A `forward` that was set on the module itself, which takes precedence over that of its class.
        self.instance_forward: Callable[..., Any] | None = vars(module).get("forward")
        self.variables = ClassVariables()
        self.may_swap = config.swap_inputs or callable(config.op_policy)

    def original_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.instance_forward is not None:
            return self.instance_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def bound_forward(self) -> Callable[..., Any]:
        """`original_forward` with no frame of ours around it."""
        return self.instance_forward or MethodType(type(self.module).forward, self.module)

    def forward(self, compiler: Compiler, args: Arguments, kwargs: Keywords) -> Any:
        """Run the original forward with Hugging Face's checkpointing off, so that nothing replays twice."""
        with self.hf_flags.suspended():
            return call_with_compiler(compiler, self.bound_forward, *args, **kwargs)

    def count_replay(self) -> None:
        self.state.recomputes += 1
        self.state.was_replayed = True
        if self.budget is not None:
            self.budget.before_replay()
