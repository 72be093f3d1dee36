"""The callable that replaces a layer's `forward`. It adds no module, so state dict keys stay the same."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..compat.autograd import in_backward
from ..compat.checkpointing import call_with_side_effects
from ..compat.compiler import (
    Compiler,
    break_graph_if_replay_is_stale,
    call_with_compiler,
    frame_compiler,
    skip_when_compiling,
)
from ..compat.modules import CALL
from .call import CheckpointedCall, PlainCall
from .context_fn import selective_contexts
from .huggingface import has_cache
from .layer import Layer
from .tracker import Choice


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
    states = {name: layer.state for name, module in model.named_modules() if (layer := layer_of(module))}
    return {
        name: LayerStats(state.choice, state.held_bytes, state.swapped_bytes, state.recomputes)
        for name, state in states.items()
    }


def layer_of(module: nn.Module) -> Layer | None:
    forward = vars(module).get("forward")
    return forward.layer if isinstance(forward, CheckpointedForward) else None


def install_forward(layer: Layer) -> None:
    is_traceable = layer.budget is None and not layer.config.swap_inputs
    vars(layer.module)["forward"] = (CheckpointedForward if is_traceable else UntracedForward)(layer)


def restore_forward(layer: Layer) -> None:
    del vars(layer.module)["forward"]
    if layer.instance_forward is not None:
        vars(layer.module)["forward"] = layer.instance_forward


class CheckpointedForward:
    """Decides how each call of a layer runs: unchanged, measured, checkpointed or compiled."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own forward, under the name that `inspect.signature` follows."""
        return self.layer.bound_forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.layer.original_forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return self._traced(args, kwargs)
        return self._eager(None, args, kwargs)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under `torch.compile` the compiler saves and replays, so nothing is measured."""
        layer = self.layer
        if not torch.compiler.is_compiling():  # the compiler has given up on this frame; see below
            return self._eager(None, args, kwargs)
        hf_checkpoints = layer.hf_flags.is_on_inside() or layer.hf_flags.is_on_outside()
        if layer.config.mode == "off" or hf_checkpoints or has_cache(args, kwargs):
            return layer.original_forward(*args, **kwargs)

        def forward(*args: Any) -> Any:
            output = call_with_side_effects(lambda: layer.original_forward(*args, **kwargs))
            break_graph_if_replay_is_stale()
            return output

        options: dict[str, Any] = {"use_reentrant": False}
        if layer.config.mode == "selective":
            options["context_fn"] = partial(selective_contexts, layer.config.op_policy)
        # If the layer breaks the graph, the compiler would leave it to torch's checkpoint, which sets no
        # state back. It cannot resume inside a loop, so there it gives up on the whole frame instead.
        for _ in range(1):
            output = checkpoint(forward, *args, **options)
        return output

    @torch.compiler.disable
    def _eager(self, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self.layer
        replayed_from_outside = in_backward()
        layer.state.inside_checkpoint |= replayed_from_outside
        if layer.hf_flags.is_on_outside():
            layer.state.choice = "full"
            layer.state.recomputes += replayed_from_outside
            return call_with_compiler(compiler, layer.bound_forward, *args, **kwargs)
        call = self._start_call(args, kwargs)
        output = call.run(compiler, args, kwargs)
        if not replayed_from_outside:
            layer.tracker.add(call)
            if layer.budget is not None:
                layer.budget.enforce(call)
        return output

    def _start_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> PlainCall | CheckpointedCall:
        layer = self.layer
        if layer.config.mode == "off" and not layer.hf_flags.is_on_inside():
            return PlainCall(layer)
        if has_cache(args, kwargs):
            warnings.warn(
                "Layers that are given a key-value cache are not checkpointed, since a replay would write to "
                "it again. Pass use_cache=False when training.",
                stacklevel=2,
            )
            return PlainCall(layer)
        if layer.config.mode != "auto" or layer.budget is None:
            return CheckpointedCall(layer, "selective" if layer.config.mode == "selective" else "full")
        if not layer.budget.must_measure(layer.state):
            return CheckpointedCall(layer, layer.budget.choose(layer.state))
        # A sharded unit inside the layer all-gathers its weights in a replay. The recorder does not see
        # the runtime's collectives, so look for such units here.
        inner = (module for module in layer.module.modules() if module is not layer.module)
        layer.state.communicates |= any(CALL in vars(module) for module in inner)
        return CheckpointedCall(layer, "full", measure=True)


class UntracedForward(CheckpointedForward):
    """For layers that measure or swap, which a graph cannot do. Their graph lies inside the checkpoint."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self.layer.original_forward(*args, **kwargs)
        return self._eager(frame_compiler(), args, kwargs)


skip_when_compiling(
    UntracedForward.__call__,
    'No graph can span a layer under mode "auto" or swap_inputs. With fullgraph=True, use layer.compile().',
)
