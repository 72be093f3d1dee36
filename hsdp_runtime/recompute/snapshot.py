"""All that a layer started from, so that its replay starts from the same and leaves no trace."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..compat import checkpointing as compat
from ..compat.autograd import SavedTensorHooks, lasting_modes
from ..compat.checkpointing import Arguments, Keywords
from ..errors import HSDPError
from . import copies
from .copies import Held, is_small
from .namespaces import ClassVariables
from .randomness import RandomStates
from .saved import Saved
from .state import PythonState, Recipe
from .weights import EditedWeights
from .writes import exposed_tensors, written_tensors

# A list that grows by a tensor in each step must not cost ever more copies. Later ones wait for a write.
_SMALL_COPIES = 64
_READS = {torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__float__}


class Snapshot:
    """The state of one call. Each torch function of its forward passes `before_call`; then comes `finish`.

    `hooks` are the saved-tensor hooks around the layer. They get the inputs, unless those will be `swapped`.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        variables: ClassVariables,
        arguments: tuple[Arguments, Keywords],
        hooks: SavedTensorHooks | None,
        swapped: bool,
    ) -> None:
        self.name = name
        copies.before_call(module)
        self._randomness, self._weights = RandomStates(), EditedWeights(module)
        self._modes = lasting_modes()
        self._state = PythonState(self._randomness)
        #: By the tensor's id. One that is found twice is held once, so `query is key` holds in the replay.
        self.held: dict[int, Held] = {}
        self._small_copies = 0
        #: The floats that forward gave to torch, or None once it has read one from a tensor.
        self._numbers: set[float] | None = set()
        leaves, self._structure = compat.flatten(arguments)
        #: The tensors among the arguments, until `finish`.
        self.inputs = list({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)}.values())
        # An input may not be filled yet if the layer is given something to wait for: the handle of a
        # collective, an event, or the output of a functional collective.
        is_filled = not any(hasattr(type(leaf), "wait") for leaf in leaves)
        weights = {}
        with compat.hidden_from_checkpoints():
            for tensor in self.inputs:
                if compat.is_weight(tensor):
                    weights[id(tensor)] = Recipe(_weight, Saved(tensor, hooks), tensor.requires_grad, name)
                else:
                    self.held[id(tensor)] = Held(tensor, is_filled, None if swapped else hooks)
            leaves = [weights.get(id(leaf), leaf) for leaf in leaves]
            self._leaves = self._state.record(module.modules(), leaves, variables, self._hold)

    def _hold(self, tensor: torch.Tensor, is_buffer: bool) -> Held | torch.Tensor:
        if id(tensor) not in self.held:
            if isinstance(tensor, nn.Parameter) and tensor.grad_fn is None:
                return tensor
            if is_buffer:
                copy = is_small(tensor) or not _may_be_quantised(tensor)
            else:
                copy = is_small(tensor) and self._small_copies < _SMALL_COPIES
                self._small_copies += copy
            self.held[id(tensor)] = Held(tensor, copy)
        return self.held[id(tensor)]

    def before_call(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> None:
        for tensor in written_tensors(function, args, kwargs):
            copies.before_write([tensor])
            self._weights.before_write(tensor)
        for tensor in exposed_tensors(function, args):
            if not _may_be_quantised(tensor):
                copies.before_write([tensor])
        if kwargs.get("generator") is not None:
            self._randomness.add(kwargs["generator"])
        if function in _READS:
            self._numbers = None
        elif self._numbers is not None:
            self._numbers.update(_floats(args, kwargs))

    def finish(self) -> None:
        self._randomness.finish()
        self.inputs = []

    @contextmanager
    def restored(self) -> Iterator[tuple[Arguments, Keywords]]:
        """Set the state back for a replay, and yield its arguments."""
        with compat.hidden_from_checkpoints():
            tensors = copies.for_replay(self.held.values(), self.name)
        with (
            self._state.restored(self._leaves, tensors) as leaves,
            self._randomness.restored(),
            self._weights.restored(),
            ExitStack() as stack,
        ):
            for mode in self._modes:
                if mode.start():
                    stack.callback(mode.stop)
            yield compat.unflatten(leaves, self._structure)

    def check_replayed_call(self, args: Arguments, kwargs: Keywords, output: Any) -> None:
        """Refuse a number that comes from state which could not be set back, such as the clock."""
        for number in _floats(args, kwargs) if self._numbers is not None else ():
            is_new = number not in (self._numbers or ()) and number == number
            if is_new and any(tensor.requires_grad for tensor in compat.tensors_in(output)):
                raise HSDPError(
                    f"The replay of {self.name} computes with {number}, which its forward did not. It reads "
                    "state that checkpointing cannot set back. Keep that state in a plain attribute of the "
                    "module, or pass the number to the layer as an argument."
                )


def _may_be_quantised(tensor: torch.Tensor) -> bool:
    """Whether the dtype is one of packed weights and masks, which are large and which kernels only read."""
    return tensor.itemsize == 1 or tensor.dtype in (torch.int16, torch.int32)


def _floats(args: Arguments, kwargs: Keywords) -> list[float]:
    values = (*args, *kwargs.values()) if kwargs else args
    return [value for value in values if isinstance(value, float)]


def _weight(saved: Saved, requires_grad: bool, layer: str) -> torch.Tensor:
    return saved.get(layer).detach().requires_grad_(requires_grad)
