"""Logits that have not been computed. They note what a model does to them on the way to its loss."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ..compat.modules import CALL
from ..compat.subclasses import make_placeholder, plain_functions
from ..errors import HSDPError
from ..model import count_writes
from ..model.heads import stored_parameters
from .log_probs import token_log_probs
from .summed import summed_log_probs

#: Turns the logits of any tokens into new ones, each token's by themselves.
Step = Callable[[Tensor], Tensor]

_ATTRIBUTES = """shape dtype device ndim layout requires_grad grad_fn is_leaf _base is_cuda is_cpu is_meta
    is_sparse is_nested is_quantized itemsize nbytes size dim numel element_size is_floating_point is_complex
    is_contiguous get_device __len__"""
_METADATA = set(_ATTRIBUTES.split())
_CASTS = {"float", "to", "contiguous"}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "true_divide", "radd", "rsub", "rmul", "neg"}
_ELEMENTWISE = _ARITHMETIC | {"tanh", "sigmoid", "clamp", "clip"}
_RESHAPES = {"view", "reshape", "flatten"}
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


class HeadCall:
    """A call of a head that was put off."""

    def __init__(self, model_name: str, head: nn.Module, compiled: Step | None, sample: Tensor) -> None:
        self.model_name, self.head, self._compiled = model_name, head, compiled
        self.dtype, self._width, kind = sample.dtype, sample.shape[-1], sample.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        #: The model's forward is still running. Only afterwards may the logits be computed whole.
        self.in_forward = True
        self._writes = 0

    def end_forward(self) -> None:
        self.in_forward, self._writes = False, count_writes(stored_parameters(self.head))

    def run(self, steps: tuple[Step, ...], hidden: Tensor) -> Tensor:
        """Really call the head, which `head(hidden)` does not do while the model's forward runs."""
        logits = (self._compiled or getattr(self.head, CALL))(hidden)
        if logits.shape[-1] != self._width:
            raise HSDPError(
                f"The head of {self.model_name} returns {logits.shape[-1]} logits a token, but chunk_loss "
                f"expected its out_features, {self._width}. Correct that attribute, or turn chunk_loss off."
            )
        for step in steps:
            logits = step(logits)
        return logits

    def as_in_forward(self) -> ExitStack:
        if count_writes(stored_parameters(self.head)) != self._writes:
            raise HSDPError(
                "With chunk_loss, logits are computed when they are first read, but the head's weights have "
                "changed since this forward. Read them before optimizer.step()."
            )
        stack = ExitStack()
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(*self._autocast))
        return stack


class LazyLogits(Tensor):
    """They stand for `steps` applied to `head(hidden)`. A choice of tokens or a new shape goes to `hidden`,
    arithmetic becomes a step, and `cross_entropy` then runs the head and the steps a chunk at a time.
    """

    _call: HeadCall
    _hidden: Tensor
    _steps: tuple[Step, ...]
    #: The logits of no tokens, which have the right width, dtype and device.
    _sample: Tensor
    #: The last cast, if it only widens. The softmax does that itself, a few rows at a time.
    _widening: tuple[Step, ...]
    _whole: Tensor | None

    @staticmethod
    def of(
        call: HeadCall,
        hidden: Tensor,
        sample: Tensor,
        steps: tuple[Step, ...] = (),
        widening: tuple[Step, ...] = (),
    ) -> "LazyLogits":
        shape = (*hidden.shape[:-1], sample.shape[-1])
        lazy = make_placeholder(
            LazyLogits, shape, dtype=sample.dtype, device=sample.device, requires_grad=True
        )
        vars(lazy).update(
            _call=call, _hidden=hidden, _sample=sample, _steps=steps, _widening=widening, _whole=None
        )
        with plain_functions():
            lazy.register_hook(_refuse_function)
        return lazy

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(function)
        if name in _METADATA:
            with plain_functions():
                return function(*args, **kwargs)
        lazy, *others = (each for each in tree_leaves((args, kwargs)) if isinstance(each, LazyLogits))
        # Trainers cast every output to fp32, whether or not anything reads it.
        if (lazy._call.in_forward or name == "float") and lazy._whole is None and not others:
            result = lazy._put_off(function, name, args, kwargs)
            if result is not None:
                return result
        if lazy._call.in_forward:
            raise HSDPError(
                f"{lazy._call.model_name} applies {name}() to its logits in a way that chunk_loss cannot "
                "do a chunk at a time. Turn chunk_loss off, and for long sequences write the loss with "
                "token_log_probs()."
            )
        args, kwargs = tree_map_only(LazyLogits, LazyLogits._computed, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        _refuse_function()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """Printing an output computes nothing, so one rank may do it alone."""
        return f"LazyLogits(shape={list(self.shape)}, dtype={self.dtype})"

    def __format__(self, _: str) -> str:
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def _computed(self) -> Tensor:
        if self._whole is None:
            with self._call.as_in_forward():
                try:
                    self._whole = self._call.run(self._steps + self._widening, self._hidden)
                except HSDPError as error:
                    raise HSDPError(
                        "With chunk_loss, logits are computed when they are first read, which all ranks must "
                        f"do together. {error}"
                    ) from error
        return self._whole

    def _put_off(self, function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        """None if the function needs all logits at once."""
        if function is F.cross_entropy:
            given = _CROSS_ENTROPY.bind(*args, **kwargs)
            given.apply_defaults()
            return self._cross_entropy(**given.arguments)
        if name == "__getitem__" and args[0] is self:
            return self._index(args[1] if isinstance(args[1], tuple) else (args[1],))
        if name in _RESHAPES:
            like = function(torch.empty(self.shape, dtype=self.dtype, device="meta"), *args[1:], **kwargs)
            if like.shape[-1:] != self.shape[-1:] or like.dtype is not self.dtype:
                return None
            return self._with_hidden(self._hidden.reshape(*like.shape[:-1], self._hidden.shape[-1]))
        if name in _CASTS or name.removeprefix("__").removesuffix("__") in _ELEMENTWISE:
            return self._elementwise(function, name, args, kwargs)
        return None

    def _with_hidden(self, hidden: Tensor) -> "LazyLogits":
        return LazyLogits.of(self._call, hidden, self._sample, self._steps, self._widening)

    def _with_step(self, step: Step, is_cast: bool = False) -> "LazyLogits":
        before = self._sample
        with torch.no_grad():
            after = step(before)
        if is_cast and after.device == before.device:
            if after.dtype is before.dtype:
                return self
            if (
                after.is_floating_point()
                and after.itemsize > before.itemsize
                and after.dtype is torch.float32
            ):
                return LazyLogits.of(self._call, self._hidden, after, self._steps, (step,))
        return LazyLogits.of(self._call, self._hidden, after, (*self._steps, *self._widening, step))

    def _elementwise(self, function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
        operands = [
            each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each is not self
        ]
        if "out" in kwargs or any(each.ndim > self.ndim or each.shape[:-1].numel() != 1 for each in operands):
            return None

        def for_any_tokens(value: Any) -> Any:
            if value is self:
                return _LOGITS
            return value.flatten() if isinstance(value, Tensor) and value.ndim > 1 else value

        given, named = (
            [*map(for_any_tokens, args)],
            {key: for_any_tokens(each) for key, each in kwargs.items()},
        )

        def step(logits: Tensor) -> Tensor:
            return function(
                *(logits if each is _LOGITS else each for each in given),
                **{key: logits if each is _LOGITS else each for key, each in named.items()},
            )

        return self._with_step(step, name in _CASTS)

    def _index(self, index: tuple[Any, ...]) -> Tensor | None:
        def dimensions(entry: Any) -> int:
            is_mask = isinstance(entry, Tensor) and entry.dtype is torch.bool
            return entry.ndim if is_mask else int(entry is not None)

        if not any(entry is ... for entry in index) and sum(map(dimensions, index)) < self.ndim:
            return self._with_hidden(self._hidden[index])
        *tokens, columns = index
        if not isinstance(columns, slice):
            return None
        chosen = self._with_hidden(self._hidden[(*tokens, slice(None))])
        return chosen if columns == slice(None) else chosen._with_step(lambda logits: logits[..., columns])

    def _cross_entropy(
        self, input: Any, target: Any, ignore_index: int, reduction: str, **rest: Any
    ) -> Tensor | None:
        is_plain = not rest.pop("label_smoothing") and all(each is None for each in rest.values())
        if not (is_plain and input is self and self.ndim == 2 and target.shape == self.shape[:1]):
            return None
        module, head = self._call.head, partial(self._call.run, self._steps)
        # In fp16, gradients are in range only after the loss's scale, which comes with backward.
        if reduction == "none" or self._call.dtype is torch.float16:
            losses = -token_log_probs(head, self._hidden, target, ignore_index=ignore_index)
            loss = losses if reduction == "none" else losses.sum()
        else:
            loss = -summed_log_probs(head, module.parameters, self._hidden, target, ignore_index)
        return loss / (target != ignore_index).sum() if reduction == "mean" else loss


#: Marks the place of the logits among a step's arguments.
_LOGITS = object()


def _name_of(function: Any) -> str:
    """An attribute arrives as its descriptor's `__get__`."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


@torch.utils.hooks.unserializable_hook
def _refuse_function(*_: Any) -> NoReturn:
    raise HSDPError(
        "With chunk_loss, an output's logits cannot go straight into a custom autograd Function or kernel. "
        "Pass logits.clone(), or turn chunk_loss off."
    )
