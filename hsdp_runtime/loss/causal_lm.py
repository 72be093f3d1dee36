"""`chunk_loss`: a transformers model runs its own forward, but its head returns `LazyLogits`."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..compat.modules import COMPILED_CALL
from ..errors import HSDPError
from ..huggingface.overriding import overriding
from ..model.heads import WeakModule
from .logits import HeadCall, LazyLogits


def find_language_models(module: nn.Module) -> list[nn.Module]:
    """The transformers models in `module` that have a head. It raises if there is none."""
    models = [each for each in module.modules() if _head_of(each) is not None]
    if not models:
        raise HSDPError(
            "chunk_loss needs a transformers model whose get_output_embeddings() is a linear layer, and "
            f"{type(module).__name__} has none. Turn chunk_loss off, and write the loss with "
            "token_log_probs()."
        )
    return models


def chunk_losses(models: list[nn.Module], param_dtype: torch.dtype | None) -> None:
    """PEFT calls a model's `forward` directly, where no hook runs, so each model gets one of its own."""
    for model in models:
        own = vars(model).get("forward")  # a library may have done the same
        if own is None or getattr(own, "__self__", None) is model:
            chunking = _chunking(type(model), own and own.__func__, param_dtype)
            vars(model)["forward"] = MethodType(chunking, WeakModule(model))
        else:
            vars(model)["forward"] = update_wrapper(partial(_run, model, param_dtype, own), own)


def _chunking(
    kind: Any, own: Callable[..., Any] | None, param_dtype: torch.dtype | None
) -> Callable[..., Any]:
    """It is bound weakly, so that deleting the model frees it. Accelerate binds it again, to the model."""

    @wraps(own or kind.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        model: Any = self() if isinstance(self, WeakModule) else self
        return _run(model, param_dtype, MethodType(own or type(model).forward, model), *args, **kwargs)

    return forward


def _run(
    model: nn.Module,
    param_dtype: torch.dtype | None,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    head = _head_to_put_off(model, forward, args, kwargs)
    if head is None:
        return forward(*args, **kwargs)
    put_off = _PutOff(type(model).__name__, head, param_dtype)
    try:
        with overriding(head, **{COMPILED_CALL: put_off}):
            return forward(*args, **kwargs)
    finally:
        for call in put_off.calls:
            call.end_forward()


@torch.compiler.disable
def _head_to_put_off(model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """None unless this call trains on labels, or if a call around it has put the head off already."""
    given = dict(zip(inspect.signature(forward).parameters if args else (), args, strict=False)) | kwargs
    has_labels = given.get("labels") is not None or given.get("shift_labels") is not None
    head = _head_of(model) if has_labels and torch.is_grad_enabled() else None
    return None if head is None or isinstance(vars(head).get(COMPILED_CALL), _PutOff) else head


def _head_of(model: Any) -> Any:
    head = model.get_output_embeddings() if hasattr(type(model), "get_output_embeddings") else None
    return head if isinstance(head, nn.Module) and _width_of(head) else None


def _width_of(head: nn.Module) -> int:
    """How many logits a token gets. PEFT may have wrapped the linear layer."""
    return max(getattr(each, "out_features", 0) for each in head.modules())


class _PutOff:
    """It takes the place of the head's call while the model's forward runs."""

    def __init__(self, model_name: str, head: Any, param_dtype: torch.dtype | None) -> None:
        self._model_name, self._head, self._param_dtype = model_name, head, param_dtype
        self._compiled = vars(head).get(COMPILED_CALL)
        self.calls: list[HeadCall] = []

    @torch.compiler.disable
    def __call__(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs:
            raise HSDPError(
                f"{self._model_name} gives its head more than the hidden states, so chunk_loss cannot run "
                "that a chunk at a time. Turn chunk_loss off."
            )
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else self._param_dtype
        sample = hidden.new_empty((0, _width_of(self._head)), dtype=dtype)
        call = HeadCall(self._model_name, self._head, self._compiled, sample)
        self.calls.append(call)
        return LazyLogits.of(call, hidden, sample)
