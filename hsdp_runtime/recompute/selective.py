"""Record chosen operators' outputs in forward, and hand them back instead of recomputing them."""

from collections import Counter
from typing import Any

import torch
from torch.utils import checkpoint as torch_checkpoint

from ..compat import checkpointing as compat
from ..compat.checkpointing import Operator, OperatorMode, storages, tensors_in
from ..errors import HSDPError
from . import operators
from .policy import CheckpointPolicy, OpPolicy, is_ignored, start_policy
from .saved import Saved
from .swap import can_swap

_RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)


class _Result:
    """What one call of an operator returned."""

    def __init__(self, op: Operator, args: tuple[Any, ...], output: Any, swap: bool) -> None:
        self.shapes = _shapes(args)
        self.in_place = operators.is_in_place_collective(op)
        if self.in_place:
            self.returns_tensors = isinstance(output, tuple)
            compat.wait_for_work(output[-1] if self.returns_tensors else output)
            output = [tensor.clone() for tensor in tensors_in(args[0])]
        leaves, self.structure = compat.flatten(output)
        self.leaves = [Saved(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self.edited = False
        # A collective may still be writing its output when the layer ends, so that is never swapped.
        self.swap = swap and not operators.is_collective(op)
        # A replay skips this operator. If it is random, the replay must still advance the generator, or
        # every later dropout would draw other numbers.
        devices = {tensor.device for tensor in tensors_in(output)} if operators.is_random(op) else ()
        self.random_states = {device: _random_state(device) for device in devices}

    @property
    def tensors(self) -> list[Saved]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Saved)]

    def protect(self) -> None:
        """Take a copy, because the layer is about to edit the output in place."""
        if not self.edited and all(saved.intact for saved in self.tensors):
            self.edited = True
            self.leaves = [
                Saved(leaf.value.clone()) if isinstance(leaf, Saved) else leaf for leaf in self.leaves
            ]

    def replay(self, args: tuple[Any, ...]) -> Any:
        for device, state in self.random_states.items():
            _set_random_state(device, state)
        # The replay repeats the edit, and a retained graph replays more than once.
        fresh = torch.clone if self.edited else torch.detach
        leaves = [fresh(leaf.value) if isinstance(leaf, Saved) else leaf for leaf in self.leaves]
        if not self.in_place:
            return compat.unflatten(leaves, self.structure)
        for target, source in zip(tensors_in(args[0]), leaves, strict=True):
            target.copy_(source)
        return (args[0], compat.finished_work()) if self.returns_tensors else compat.finished_work()


# Calls are numbered per operator, so one that runs only in forward or only in replay shifts no other.
Results = dict[tuple[Operator, int], _Result]


class Recorder(OperatorMode):
    """The forward side of a selective checkpoint."""

    def __init__(self, policy: OpPolicy | None, measure: bool = False) -> None:
        super().__init__()
        self.decide = start_policy(policy)
        self.measure = measure
        self.results: Results = {}
        self.counts: Counter[Operator] = Counter()
        self.owners: dict[int, _Result] = {}
        self.flops = self.unsaved_flops = 0
        self.communicates = False

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if compat.is_mutating(op):
            self._protect(compat.written_tensors(op, args, kwargs))
        elif op.namespace == "c10d":  # their schemas do not say what they write
            self._protect(tensors_in(args[0]))
        output = op(*args, **kwargs)
        saved = _is_counted(op, args) and self._save(op, args, kwargs, output)
        # `matmul` returns an `_unsafe_view`, which has a version counter of its own, so watch that too.
        if op is torch.ops.aten._unsafe_view.default:
            for result in self._owners([output]):
                result.tensors[0].watch(output)
        if self.measure:
            flops = operators.count_flops(op, args, output)
            self.flops += flops
            self.unsaved_flops += 0 if saved else flops
            self.communicates |= operators.is_collective(op)
        return output

    def finish(self, needed: int | None = None) -> list[Saved]:
        """Keep the first `needed` results, and return the tensors that belong on the host."""
        self.owners.clear()
        for key in list(self.results)[needed:] if needed is not None else ():
            del self.results[key]
        wanted = [saved for result in self.results.values() if result.swap for saved in result.tensors]
        device = main_device([saved.value for saved in wanted])
        return [saved for saved in wanted if can_swap(saved.value, device)]

    def _save(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> bool:
        self.counts[op] += 1
        context = torch_checkpoint.SelectiveCheckpointContext(is_recompute=False)
        context.op_output = output
        decision = self.decide(context, op, *args, **kwargs)
        if decision in _RECOMPUTE:
            return False
        # Holding an alias of an argument saves no work, and could keep a gathered weight alive.
        if not operators.is_in_place_collective(op) and _memory(output) & _memory((args, kwargs)):
            return False
        result = _Result(op, args, output, swap=decision is CheckpointPolicy.MUST_SWAP)
        self.results[op, self.counts[op]] = result
        self.owners.update(dict.fromkeys(_memory([saved.value for saved in result.tensors]), result))
        return True

    def _owners(self, tensors: list[torch.Tensor]) -> list[_Result]:
        owners = (self.owners.get(key) for key in _memory(tensors))
        return [result for result in owners if result is not None and not result.edited]

    def _protect(self, tensors: list[torch.Tensor]) -> None:
        for result in self._owners(tensors):
            result.protect()


class Replayer(OperatorMode):
    """The backward side. Whatever has no intact result is computed again."""

    def __init__(self, results: Results) -> None:
        super().__init__()
        self.results = results
        self.counts: Counter[Operator] = Counter()

    def run(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _is_counted(op, args):
            return op(*args, **kwargs)
        self.counts[op] += 1
        result = self.results.get((op, self.counts[op]))
        if result is None or not all(saved.intact for saved in result.tensors):
            return op(*args, **kwargs)
        if result.shapes != _shapes(args):
            raise HSDPError(
                f"The replay of a selective checkpoint called {op} on shapes {_shapes(args)}, where forward "
                f"had {result.shapes}. Make both run the same operators, or pass this one to ignore_sac_ops."
            )
        return result.replay(args)


def main_device(tensors: list[torch.Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))


def _is_counted(op: Operator, args: tuple[Any, ...]) -> bool:
    if op.is_view or is_ignored(op) or (args and getattr(args[0], "is_meta", False)):
        return False
    return operators.is_in_place_collective(op) or not (compat.is_mutating(op) or op.namespace == "c10d")


def _memory(tree: Any) -> set[int]:
    return {id(storage) for tensor in tensors_in(tree) for storage in storages(tensor)}


def _shapes(args: tuple[Any, ...]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for tensor in tensors_in(args)]


def _random_state(device: torch.device) -> torch.Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device.type).get_rng_state(device)


def _set_random_state(device: torch.device, state: torch.Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device.type).set_rng_state(state, device)
