"""One call of a layer: its forward, what it holds, and its replay."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..compat.autograd import SavedTensorHooks, claim_checkpoint, enclosing_saved_tensor_hooks
from ..compat.checkpointing import is_weight, storages, tensors_in
from .layer import Layer
from .saved import ByteCounter, Saved
from .selective import Recorder, Replayer, Results, main_device
from .snapshot import Snapshot
from .swap import Transfer, can_swap
from .tracker import Choice, Cost, LayerCall


class PlainCall(LayerCall):
    """A call that is not checkpointed. It only counts the bytes that autograd saves."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.state, "none")
        self.layer = layer

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [storage for tensor in tensors_in((args, kwargs)) for storage in storages(tensor)]
        shared = self.layer.tracker.shared(inputs)
        counter = ByteCounter([*shared, *_state_storages(self.layer.module)])
        hooks = enclosing_saved_tensor_hooks()

        @torch.compiler.disable
        def pack(tensor: torch.Tensor) -> Saved:
            counter.add(tensor)
            return Saved(tensor, hooks)

        with saved_tensors_hooks(pack, self._unpack):
            output = self.layer.forward(*args, **kwargs)
        self.held_bytes, self.backward_done = counter.bytes, False
        self.inputs.update(storage for storage in inputs if storage in counter.seen)
        return output

    def _unpack(self, saved: Saved) -> torch.Tensor:
        self.note_backward()
        return saved.get(self.state.name)


class _Packed:
    """A tensor that autograd saved. `recomputed` gets it from a replay, unless the call has `kept` it."""

    def __init__(self, recomputed: Saved, kept: Saved | None) -> None:
        self.recomputed, self.kept = recomputed, kept


class CheckpointedCall(LayerCall):
    """A call that can be replayed.

    With the choice "none" it also keeps what autograd saves, and is replayed only if the budget made it
    drop those tensors. The budget can therefore act on real bytes after a layer has run, not on a prediction.
    """

    def __init__(self, layer: Layer, choice: Choice, measure: bool = False) -> None:
        super().__init__(layer.state, choice)
        self.layer, self.measure = layer, measure
        self.hooks_saves = measure or choice != "full"
        self.recorder = (
            Recorder(layer.config.op_policy, measure) if measure or choice == "selective" else None
        )
        self.results: Results | None = self.recorder.results if self.recorder else None
        self.transfer: Transfer | None = None
        self.kept: WeakSet[_Packed] = WeakSet()
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self.input_bytes = 0
        # A replay stops at the last tensor that autograd saved. These are the recorder's totals at that
        # point: later operators are never replayed, so they cost nothing and their outputs are not kept.
        self.needed_results = self.needed_flops = self.needed_unsaved_flops = 0

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self.layer
        self.hooks = enclosing_saved_tensor_hooks()
        self.snapshot = Snapshot(layer.module, layer.edits, args, kwargs)
        inputs = self.snapshot.inputs
        device = main_device(inputs or list(layer.module.parameters()))
        shared = layer.tracker.shared(storage for tensor in inputs for storage in storages(tensor))
        self.snapshot.saved = [
            Saved(tensor, None if layer.config.swap_inputs and not is_weight(tensor) else self.hooks)
            for tensor in inputs
        ]
        self.activations = ByteCounter()
        if self.measure or self.choice == "none":
            self.activations.seen.update([*shared, *_state_storages(layer.module)])
            for tensor in inputs if not layer.config.swap_inputs else ():
                self.activations.seen.update(storages(tensor))
        layer.swapper = layer.swapper.find_upstream(inputs) if layer.may_swap else layer.swapper
        self.arguments, recomputes = (args, kwargs), self.state.recomputes
        try:
            # torch restores the random state and autocast of the devices that it finds among the arguments.
            output = checkpoint(self._forward_or_replay, torch.empty(0, device=device), use_reentrant=False)
        finally:
            self.arguments = None
        if self.state.recomputes != recomputes and self.results:
            # The layer ran a backward inside its forward. The recorder counted the operators of that replay
            # too, so its results would not line up with a later replay. Recompute everything instead.
            self.results.clear()
        self.backward_done = False
        inputs, outputs = self.snapshot.finish(), tensors_in(output)
        if not outputs or any(tensor.requires_grad for tensor in outputs):
            self._swap_and_count(inputs, shared, device)
        elif self.measure:
            self.costs = dict.fromkeys(("none", "selective", "full"), Cost(0, 0))
        if layer.may_swap:
            layer.swapper.tag_outputs(outputs)
        self.recorder = None
        return output

    def drop_activations(self) -> None:
        for packed in self.kept:
            packed.kept = None
        if self.results:
            self.results.clear()
        self.choice, self.held_bytes, self.can_drop = "full", self.input_bytes, False

    def _swap_and_count(
        self, inputs: list[torch.Tensor], shared: list[torch.UntypedStorage], device: torch.device
    ) -> None:
        """Start to swap tensors to the host, and count the bytes that stay on the device."""
        to_swap = self.recorder.finish(self.needed_results) if self.recorder else []
        counter = ByteCounter(shared)
        swapped_inputs = []
        for tensor, saved in zip(inputs, self.snapshot.saved, strict=True):
            # An input that an earlier layer swapped too is shared, so swapping it again would free nothing.
            if (
                self.layer.config.swap_inputs
                and can_swap(tensor, device)
                and not self.layer.swapper.was_sent(tensor)
            ):
                swapped_inputs.append(saved)
            else:
                counter.add(tensor)
                self.inputs.update(storages(tensor))
        self.input_bytes = counter.bytes
        for result in (self.results or {}).values():
            for saved in result.tensors:
                if saved not in to_swap:
                    counter.add(saved.value)
        costs: dict[Choice, Cost] = {
            "none": Cost(self.input_bytes + self.activations.bytes, 0),
            "selective": Cost(counter.bytes, self.needed_unsaved_flops),
            "full": Cost(self.input_bytes, self.needed_flops),
        }
        self.held_bytes = costs[self.choice].bytes
        self.can_drop = self.choice != "full"
        if self.measure and self.recorder:
            self.costs, to_swap = costs, []
            self.state.communicates |= self.recorder.communicates
            self.drop_activations()
        self.transfer = self.layer.swapper.send(swapped_inputs + to_swap)
        self.swapped_bytes = self.transfer.bytes if self.transfer else 0

    def _forward_or_replay(self, _: torch.Tensor) -> Any:
        if self.arguments is None:
            return self._replay()
        (args, kwargs), self.arguments = self.arguments, None
        if not self.hooks_saves:
            return self.layer.forward(*args, **kwargs)
        checkpoint_hooks = enclosing_saved_tensor_hooks()
        hooks = saved_tensors_hooks(partial(self._pack, checkpoint_hooks=checkpoint_hooks), self._unpack)
        with hooks, self.recorder or nullcontext():
            return self.layer.forward(*args, **kwargs)

    @torch.compiler.disable  # a compiled submodule calls this hook, which must not be compiled with it
    def _pack(self, tensor: torch.Tensor, checkpoint_hooks: SavedTensorHooks | None) -> _Packed:
        if self.recorder is not None:
            self.needed_results = len(self.recorder.results)
            self.needed_flops, self.needed_unsaved_flops = self.recorder.flops, self.recorder.unsaved_flops
        if self.choice == "none" or self.measure:
            self.activations.add(tensor)
        packed = _Packed(
            Saved(tensor, checkpoint_hooks), Saved(tensor, self.hooks) if self.choice == "none" else None
        )
        if packed.kept is not None:
            self.kept.add(packed)
        return packed

    def _unpack(self, packed: _Packed) -> torch.Tensor:
        if packed.kept is None:
            return packed.recomputed.get(self.state.name)
        self.note_backward()
        if self.transfer is not None:
            self.transfer.fetch_previous()
        return packed.kept.get(self.state.name)

    def _replay(self) -> None:
        self.layer.count_replay()
        self.note_backward()
        if self.hooks_saves:
            # In forward our saved-tensor hooks covered torch's, so the sharded units inside the layer did not
            # see a checkpoint. They must save the same tensors now, so mark torch's hooks as taken.
            claim_checkpoint(enclosing_saved_tensor_hooks())
        with ExitStack() as stack:
            if self.backward_done and self.results:
                stack.callback(self.results.clear)
            if self.transfer is not None:
                stack.enter_context(self.transfer.fetched_for_replay())
            args, kwargs = stack.enter_context(self.snapshot.restored(self.state.name))
            # Some torch functions choose other operators under a dispatch mode. Forward ran under one, so
            # the replay does too, even when there are no results to hand back.
            if self.results is not None:
                stack.enter_context(Replayer(self.results))
            self.layer.forward(*args, **kwargs)


def _state_storages(module: nn.Module) -> Iterator[torch.UntypedStorage]:
    """The storages of weights and buffers. Autograd saves aliases of them, which are not activations."""
    for owner in module.modules():
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            gathered = vars(owner).get(name)
            yield from storages(gathered if isinstance(gathered, torch.Tensor) else tensor)
