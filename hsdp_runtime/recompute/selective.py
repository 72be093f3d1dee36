"""Record chosen operators' outputs in forward, and hand them back instead of recomputing them."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
import torch.nn.functional as F

from ..compat import checkpointing as compat
from ..compat.checkpointing import Arguments, Keywords, Operator, OperatorMode, storages, tensors_in
from ..errors import HSDPError
from .copies import duplicate
from .functions import NEVER_SAVED, are_plain, linear_signature
from .operators import OperatorFacts, count_flops, left_factor, traits_of
from .policy import CheckpointPolicy, OpPolicy, ignores_products, is_ignored, start_policy
from .randomness import get_state, set_state
from .saved import Saved
from .swap import can_swap

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
_LINEAR = torch.ops.aten.linear.default
_BIAS_ADDITIONS = (torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor)

#: An operator, and what tells its calls apart: the shapes of the arguments, or `linear_signature`.
Kind = tuple[OperatorFacts, Hashable]
Key = tuple[Kind, int]


class _Result:
    """A copy of what one call of an operator returned. The layer may overwrite the output itself."""

    def __init__(
        self, traits: OperatorFacts, args: Arguments, kwargs: Keywords, output: Any, swap: bool
    ) -> None:
        self.in_place = traits.is_in_place_collective
        self.returns_tensors = isinstance(output, tuple)
        #: True while a functional collective may still be filling the output, which is then held as it is.
        self.in_flight = traits.is_collective and not self.in_place
        self.swap = swap and not traits.is_collective
        self._hold(tensors_in(args[0]) if self.in_place else output)
        # A replay skips this operator. If it is random, the replay must still advance the generator, or
        # every later dropout would draw other numbers.
        generators: Iterable[Any] = {saved.value.device for saved in self.tensors} if traits.is_random else ()
        if traits.is_random and kwargs.get("generator") is not None:
            generators = [kwargs["generator"]]
        self.random_states = [(generator, get_state(generator)) for generator in generators]

    def _hold(self, output: Any) -> None:
        hold = Saved if self.in_flight else lambda tensor: Saved(duplicate(tensor))
        self.output = compat.map_leaves(hold, torch.Tensor, output)
        self.tensors = compat.leaves_in(self.output, Saved)

    def land(self, waited: torch.Tensor) -> None:
        """Copy the output of a functional collective, now that it is filled."""
        for saved in self.tensors:
            if _storage_ids(saved.value) == _storage_ids(waited):
                saved.replace(duplicate(saved.value))

    def replay(self, args: Arguments, is_last: bool) -> Any:
        """The output again. The last replay may have the copy itself, unless a swap is still reading it."""
        for generator, state in self.random_states:
            set_state(generator, state)
        if not self.in_place:
            take = torch.detach if is_last and not self.swap else duplicate
            return compat.map_leaves(lambda saved: take(saved.value), Saved, self.output)
        for target, saved in zip(tensors_in(args[0]), self.tensors, strict=True):
            target.copy_(saved.value)
        return _finished(args, self.returns_tensors)


class Recording:
    """What a forward leaves for its replays."""

    def __init__(self, bypasses: bool) -> None:
        #: By the kind of call and its number. Each kind is numbered by itself, so that one that runs in only
        #: one of the two passes shifts no other.
        self.results: dict[Key, _Result] = {}
        #: The calls of each kind up to the last tensor that autograd saved, where a replay stops.
        self.counts: dict[Kind, int] = {}
        #: Whether the functions whose operators are known run without the dispatch mode.
        self.bypasses = bypasses


class _SelectiveMode(OperatorMode):
    """A dispatch mode that keeps out of the calls in which it has nothing to do.

    Every operator that reaches a dispatch mode costs a trip through Python, and one torch function often
    runs many operators. `call_function` sees each function first, and bypasses the mode where it can.
    """

    is_checkpoint = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.counts: defaultdict[Kind, int] = defaultdict(int)

    def call_function(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        if self.recording.bypasses:
            if function is F.linear and (signature := linear_signature(args, kwargs)):
                return self.linear(self.next_key((traits_of(_LINEAR), (signature, args[0].shape))), args)
            if function in NEVER_SAVED and are_plain(args, kwargs):
                return self.bypass(function, args, kwargs)
        return function(*args, **kwargs)

    def next_key(self, kind: Kind) -> Key:
        self.counts[kind] += 1
        return kind, self.counts[kind]

    @abstractmethod
    def linear(self, key: Key, args: Arguments) -> torch.Tensor:
        """Return the output of `F.linear`, which counts as one matrix product."""


class Recorder(_SelectiveMode):
    """The forward side of a selective checkpoint. With `measure`, it also counts FLOPs."""

    def __init__(self, policy: OpPolicy | None, measure: bool = False) -> None:
        # A policy of the user's may save any operator, and measuring must see them all.
        super().__init__(Recording(bypasses=policy is None and not measure and not ignores_products()))
        self.policy, self.measure = start_policy(policy), measure
        self.flops = self.unsaved_flops = 0
        self.communicates = False
        #: The process groups that ran a collective, by name, with the device of its tensors.
        self.groups: dict[str, torch.device] = {}

    def run(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        traits = traits_of(op)
        output = op(*args, **kwargs)
        saved = traits.can_be_saved and self._save(traits, args, kwargs, output)
        if saved and traits.is_in_place_collective:
            # Saving has waited for the collective. A second wait may copy its output again, or raise.
            output = _finished(args, isinstance(output, tuple))
        elif traits.is_wait:
            for result in self.recording.results.values():
                if result.in_flight:
                    result.land(args[0])
        if self.measure:
            flops = count_flops(op, args, output)
            self.flops += flops
            self.unsaved_flops += 0 if saved else flops
            self.communicates |= traits.is_collective
            if traits.involves_whole_group and (name := compat.group_name(args)):
                self.groups[name] = tensors_in(args)[0].device
        return output

    def finish(self, needed: int | None = None) -> list[Saved]:
        """Keep the first `needed` results, and return the tensors that belong on the host."""
        results = self.recording.results
        for key in list(results)[needed:] if needed is not None else ():
            del results[key]
        wanted = [saved for result in results.values() if result.swap for saved in result.tensors]
        device = main_device([saved.value for saved in wanted])
        return [saved for saved in wanted if can_swap(saved.value, device)]

    def linear(self, key: Key, args: Arguments) -> torch.Tensor:
        return self.bypass(self._record_linear, (key, args), {})

    def _record_linear(self, key: Key, args: Arguments) -> torch.Tensor:
        output = F.linear(*args)
        if self.policy.decide(_LINEAR, args, {}, output) not in _RECOMPUTE:
            self.recording.results[key] = _Result(traits_of(_LINEAR), args, {}, output, swap=False)
        return output

    def _save(self, traits: OperatorFacts, args: Arguments, kwargs: Keywords, output: Any) -> bool:
        if not self.policy.may_save(traits) or not _is_counted(traits, args):
            return False
        key = self.next_key((traits, _shapes(args)))
        decision = self.policy.decide(traits.op, args, kwargs, output)
        if decision in _RECOMPUTE:
            return False
        # Holding an alias of an argument saves no work, and could keep a gathered weight alive.
        if traits.may_return_argument and _storage_ids(output) & _storage_ids((args, kwargs)):
            return False
        if traits.is_in_place_collective:
            compat.wait_for_work(output[-1] if isinstance(output, tuple) else output)
        swap = decision is CheckpointPolicy.MUST_SWAP
        self.recording.results[key] = _Result(traits, args, kwargs, output, swap)
        return True


class Replayer(_SelectiveMode):
    """The backward side. Whatever has no intact result is computed again."""

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self.kinds = {kind for kind, _ in recording.results}
        self.recorded = {id(traits.op): traits for traits, _ in self.kinds}
        self._is_last = not compat.backward_retains_graph()
        self._linear_output: torch.Tensor | None = None
        self._linear_builds_graph = False

    def run(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if self._linear_output is not None:
            # Saved-tensor hooks run inside the call too, but with gradients off.
            if torch.is_grad_enabled() != self._linear_builds_graph:
                return op(*args, **kwargs)
            return _run_in_linear(op, args, kwargs, self._linear_output)
        traits = self.recorded.get(id(op))
        if traits is None or not _is_counted(traits, args):
            return op(*args, **kwargs)
        result = self._find_result(self.next_key((traits, _shapes(args))))
        return op(*args, **kwargs) if result is None else result.replay(args, self._is_last)

    def linear(self, key: Key, args: Arguments) -> torch.Tensor:
        result = self._find_result(key)
        if result is None:
            return self.bypass(F.linear, args, {})
        # Autograd must still see the operators, so that it saves the same tensors as in forward.
        self._linear_output = self.bypass(result.replay, (args, self._is_last), {})
        self._linear_builds_graph = torch.is_grad_enabled()
        try:
            return F.linear(*args)
        finally:
            self._linear_output = None

    def detach(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.bypass(torch.detach, (tensor,), {})

    def check_counts(self, layer: str) -> None:
        """At the end of a replay, make sure that no call was handed the result of another."""
        for kind in self.kinds:
            if self.counts[kind] not in (0, expected := self.recording.counts.get(kind, 0)):
                raise HSDPError(
                    f"The replay of {layer} called {kind[0].op} {self.counts[kind]} times on shapes on which "
                    f"forward called it {expected} times. Make both run the same operators, or pass this one "
                    "to ignore_sac_ops."
                )

    def _find_result(self, key: Key) -> _Result | None:
        results = self.recording.results
        result = results.pop(key, None) if self._is_last else results.get(key)
        return result if result and all(saved.intact for saved in result.tensors) else None


def _run_in_linear(op: Operator, args: Arguments, kwargs: Keywords, output: torch.Tensor) -> Any:
    """Run one of the operators that `F.linear` consists of, given the output of the whole."""
    traits = traits_of(op)
    if traits.is_matrix_product:
        return output.reshape(*left_factor(op, args).shape[:-1], output.shape[-1])
    if op in _BIAS_ADDITIONS:  # the output has its bias already
        return args[0] if traits.is_mutating else args[0].detach()
    return op(*args, **kwargs)


def main_device(tensors: list[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def _is_counted(traits: OperatorFacts, args: Arguments) -> bool:
    return not (is_ignored(traits.op) or (args and getattr(args[0], "is_meta", False)))


def _finished(args: Arguments, returns_tensors: bool) -> Any:
    """What an in-place collective returns, with a handle that has nothing left to wait for."""
    work = compat.finished_work(tensors_in(args[0]))
    return (args[0], work) if returns_tensors else work


def _storage_ids(tree: Any) -> set[int]:
    return {id(storage) for tensor in tensors_in(tree) for storage in storages(tensor)}


def _shapes(args: Arguments) -> tuple[Hashable, ...]:
    return tuple(None if tensor.is_nested else tensor.shape for tensor in tensors_in(args))
