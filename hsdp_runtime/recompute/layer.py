"""The stand-in for a layer's `forward`. No module is added, so names and state dict keys stay the same."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..compat.autograd import in_backward
from ..compat.checkpointing import call_with_side_effects
from ..compat.modules import CALL
from .budget import Budget
from .call import CheckpointedCall, PlainCall
from .config import ActivationCheckpointConfig
from .context_fn import selective_contexts
from .huggingface import OwnCheckpointing, has_cache
from .ledger import Account, Choice, Ledger
from .snapshot import Edits
from .swap import Swapper


@dataclass(frozen=True)
class LayerStats:
    """What one layer did, as measured.

    Attributes:
        choice: "none", "selective" or "full", in the latest training forward.
        held_bytes: the activations that it then held on the device for backward.
        swapped_bytes: those that it moved to the host.
        recomputes: how often it has been replayed since checkpointing was applied.
    """

    choice: Choice
    held_bytes: int
    swapped_bytes: int
    recomputes: int


def layer_stats(model: nn.Module) -> dict[str, LayerStats]:
    """The figures of each layer that checkpointing was applied to, by qualified name."""
    accounts = {name: layer.account for name, module in model.named_modules() if (layer := layer_of(module))}
    return {
        name: LayerStats(account.choice, account.held_bytes, account.swapped_bytes, account.recomputes)
        for name, account in accounts.items()
    }


def layer_of(module: nn.Module) -> "Layer | None":
    forward = vars(module).get("forward")
    return forward if isinstance(forward, Layer) else None


class Layer:
    """Runs a module's own `forward` as `config` says. With mode "off" it only measures."""

    def __init__(
        self,
        module: nn.Module,
        config: ActivationCheckpointConfig,
        account: Account,
        own: OwnCheckpointing,
        ledger: Ledger,
        swapper: Swapper,
        budget: Budget | None,
    ) -> None:
        self.module, self.config, self.account, self.own = module, config, account, own
        self.ledger, self.swapper, self.budget = ledger, swapper, budget
        self.replaced: Callable[..., Any] | None = vars(module).get("forward")
        self.edits = Edits()
        self.may_swap = config.swap_inputs or callable(config.op_policy)

    def install(self) -> None:
        vars(self.module)["forward"] = self

    def remove(self) -> None:
        del vars(self.module)["forward"]
        if self.replaced is not None:
            vars(self.module)["forward"] = self.replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward, under the name that `inspect.signature` follows."""
        return self.replaced or MethodType(type(self.module).forward, self.module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._unchanged(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._eager(args, kwargs)
        if self.budget is None and not self.config.swap_inputs:
            return self._traced(args, kwargs)
        return self._uncompiled(args, kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.own.suspended():
            return self._unchanged(*args, **kwargs)

    def count_replay(self) -> None:
        self.account.recomputes += 1
        if self.budget is not None:
            self.budget.before_replay()

    def _unchanged(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The compiler takes over what is saved and replayed, so there is nothing here to measure."""
        own = self.own.is_on_inside() or self.own.is_on_outside()
        if self.config.mode == "off" or own or has_cache(args, kwargs):
            return self._unchanged(*args, **kwargs)

        def forward(*args: Any) -> Any:
            return call_with_side_effects(lambda: self._unchanged(*args, **kwargs))

        if self.config.mode == "full":
            return checkpoint(forward, *args, use_reentrant=False)
        contexts = partial(selective_contexts, self.config.op_policy)
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts)

    @torch.compiler.disable
    def _uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warnings.warn(
            'Layers under mode "auto" or swap_inputs run uncompiled, because a compiled graph hides what it '
            'saves. Compile the modules inside them, or use mode "full" or "selective".',
            stacklevel=2,
        )
        return self._eager(args, kwargs)

    @torch.compiler.disable
    def _eager(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        replayed_from_outside = in_backward()
        self.account.inside_checkpoint |= replayed_from_outside
        if self.own.is_on_outside():
            self.account.choice = "full"
            self.account.recomputes += replayed_from_outside
            return self._unchanged(*args, **kwargs)
        call = self._start_call(args, kwargs)
        output = call.run(args, kwargs)
        if not replayed_from_outside:
            self.ledger.add(call)
            if self.budget is not None:
                self.budget.admit(call)
        return output

    def _start_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PlainCall | CheckpointedCall:
        if self.config.mode == "off" and not self.own.is_on_inside():
            return PlainCall(self)
        if has_cache(args, kwargs):
            warnings.warn(
                "Layers that are given a key-value cache are not checkpointed, since a replay would write to "
                "it again. Pass use_cache=False when training.",
                stacklevel=2,
            )
            return PlainCall(self)
        if self.config.mode != "auto" or self.budget is None:
            return CheckpointedCall(self, "selective" if self.config.mode == "selective" else "full")
        if not self.budget.must_measure(self.account):
            return CheckpointedCall(self, self.budget.choose(self.account))
        # A sharded unit inside the layer gathers its weights on replay, unseen by the recorder.
        inner = (module for module in self.module.modules() if module is not self.module)
        self.account.communicates |= any(CALL in vars(module) for module in inner)
        return CheckpointedCall(self, "full", measure=True)
