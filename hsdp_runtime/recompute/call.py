"""One call of a layer: its forward, what it holds, and its replay."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..compat.autograd import SavedTensorHooks, enclosing_saved_tensor_hooks
from ..compat.checkpointing import Arguments, FunctionMode, Keywords, never_compile, storages, tensors_in
from ..compat.compiler import Compiler, is_compiled
from .hooks import Packed, SavedTensors
from .layer import Layer
from .saved import ByteCounter, Saved
from .selective import Recorder, Recording, Replayer, main_device
from .snapshot import Snapshot
from .swap import HostCopy, can_swap
from .tracker import Choice, Cost, LayerCall


class PlainCall(LayerCall):
    """A call that is not checkpointed. It only counts the bytes that autograd saves."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer.state, "none")
        self.layer = layer

    def run(self, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [storage for tensor in tensors_in((args, kwargs)) for storage in storages(tensor)]
        shared = self.layer.tracker.shared(inputs)
        counter = ByteCounter([*shared, *_state_storages(self.layer.module)])
        hooks = enclosing_saved_tensor_hooks()

        @torch.compiler.disable
        def pack(tensor: torch.Tensor) -> Saved:
            counter.add(tensor)
            return Saved(tensor, hooks)

        with saved_tensors_hooks(pack, self._unpack):
            output = self.layer.forward(compiler, args, kwargs)
        self.held_bytes, self.backward_done = counter.bytes, False
        self.inputs.update(storage for storage in inputs if storage in counter.seen)
        return output

    def _unpack(self, saved: Saved) -> torch.Tensor:
        self.note_backward()
        return saved.get(self.state.name)


class CheckpointedCall(LayerCall):
    """A call that can be replayed.

    With the choice "none" it also keeps what autograd saves, and is replayed only if the budget made it
    drop those tensors. The budget can therefore act on real bytes after a layer has run, not on a prediction.
    """

    def __init__(self, layer: Layer, choice: Choice, measure: bool = False) -> None:
        super().__init__(layer.state, choice)
        self.layer, self.measure = layer, measure
        # A plain "full" call leaves saving to torch's own hooks. A sharded unit inside the layer recognises
        # those, and then needs no hooks of its own.
        self.saved_tensors = SavedTensors(layer.state.name) if measure or choice != "full" else None
        self.recorder: Recorder | None = None
        self.recording: Recording | None = None
        self.transfer: HostCopy | None = None
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self.input_bytes = 0
        # A replay stops at the last tensor that autograd saved. These are the recorder's totals at that
        # point: later operators are never replayed, so they cost nothing and their outputs are not kept.
        self.needed_results = self.needed_flops = self.needed_unsaved_flops = 0

    def run(self, compiler: Compiler, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, self.compiler = self.layer, compiler
        self.hooks = enclosing_saved_tensor_hooks()
        self.snapshot = Snapshot(
            self.state.name,
            layer.module,
            layer.variables,
            (args, kwargs),
            self.hooks,
            layer.config.swap_inputs,
        )
        if self.measure or self.choice == "selective":
            self.recorder = Recorder(layer.config.op_policy, self.measure)
            self.recording = self.recorder.recording
        inputs = self.snapshot.inputs
        device = main_device(inputs or list(layer.module.parameters()))
        input_storages = [storage for tensor in inputs for storage in storages(tensor)]
        self.activations = ByteCounter()
        if self.measure or self.choice == "none":
            self.activations.seen.update(
                [*layer.tracker.shared(input_storages), *_state_storages(layer.module)]
            )
        layer.swapper = layer.swapper.find_upstream(inputs) if layer.may_swap else layer.swapper
        self.arguments, recomputes = (args, kwargs), self.state.recomputes
        try:
            # torch restores the random state and autocast of the devices that it finds among the arguments.
            output = checkpoint(self._forward_or_replay, torch.empty(0, device=device), use_reentrant=False)
        finally:
            self.arguments = None
        if self.state.recomputes != recomputes:
            # The layer ran a backward inside its forward. The recorder counted the operators of that replay
            # too, so its results would not line up with a later replay. Recompute everything instead.
            self._drop_results()
        self.backward_done = False
        self.snapshot.finish()
        self.inputs.update(storage for storage in input_storages if storage in self.activations.seen)
        outputs = tensors_in(output)
        if not outputs or any(tensor.requires_grad for tensor in outputs):
            self._swap_and_count(inputs, device)
        elif self.measure:
            self.costs = dict.fromkeys(("none", "selective", "full"), Cost(0, 0))
        if layer.may_swap:
            layer.swapper.tag_outputs(outputs)
        self.recorder = None
        return output

    def drop_activations(self) -> None:
        if self.saved_tensors is not None:
            self.saved_tensors.drop_kept()
        self._drop_results()
        self.choice, self.held_bytes, self.can_drop = "full", self.input_bytes, False

    def _drop_results(self) -> None:
        if self.recording is not None:
            self.recording.results.clear()

    def _swap_and_count(self, inputs: list[torch.Tensor], device: torch.device) -> None:
        """Start to swap tensors to the host, and count the bytes that stay on the device."""
        to_swap = self.recorder.finish(self.needed_results) if self.recorder else []
        staying, swapped_inputs = dict(self.snapshot.held), []
        for tensor in inputs if self.layer.config.swap_inputs else ():
            held = staying.get(id(tensor))
            # An input that an earlier layer was given too will be given to the next, so it stays.
            if held and held.original is None and not held.is_shared and can_swap(tensor, device):
                held.withdraw(tensor)
                swapped_inputs.append(staying.pop(id(tensor)).saved)
        memory = [storage for held in staying.values() for storage in held.storages]
        for tensor in inputs:
            if (held := staying.get(id(tensor))) and held.original is not None:
                memory += storages(tensor)
        counter = ByteCounter(self.layer.tracker.shared(memory))
        counter.add_storages(memory)
        self.inputs.update(memory)
        self.input_bytes = counter.bytes
        for result in self.recording.results.values() if self.recording else ():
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
            self.state.groups |= self.recorder.groups
            self.drop_activations()
        self.transfer = self.layer.swapper.send(swapped_inputs + to_swap)
        self.swapped_bytes = self.transfer.bytes if self.transfer else 0

    def _forward_or_replay(self, _: torch.Tensor) -> Any:
        if self.arguments is None:
            return self._replay()
        (args, kwargs), self.arguments = self.arguments, None
        hooks: AbstractContextManager[Any] = nullcontext()
        if self.saved_tensors is not None:
            checkpoint_hooks = _checkpoint_hooks()
            hooks = saved_tensors_hooks(
                partial(self._pack, self.saved_tensors, checkpoint_hooks),
                partial(self._unpack, self.saved_tensors, checkpoint_hooks),
            )
        with hooks, self.recorder or nullcontext(), FunctionMode(self._call_in_forward):
            return self.layer.forward(self.compiler, args, kwargs)

    def _call_in_forward(self, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        self.snapshot.before_call(function, args, kwargs)
        return (
            self.recorder.call_function(function, args, kwargs)
            if self.recorder
            else function(*args, **kwargs)
        )

    def _call_in_replay(
        self, replayer: Replayer | None, function: Callable[..., Any], args: Arguments, kwargs: Keywords
    ) -> Any:
        output = replayer.call_function(function, args, kwargs) if replayer else function(*args, **kwargs)
        self.snapshot.check_replayed_call(args, kwargs, output)
        return output

    @never_compile  # a compiled submodule calls this hook
    def _pack(self, saved: SavedTensors, checkpoint_hooks: SavedTensorHooks, tensor: torch.Tensor) -> Packed:
        packed = saved.pack(tensor, checkpoint_hooks)
        if (recorder := self.recorder) is not None:
            self.needed_results = len(recorder.recording.results)
            recorder.recording.counts = dict(recorder.counts)
            self.needed_flops, self.needed_unsaved_flops = recorder.flops, recorder.unsaved_flops
        if self.choice == "none" or self.measure:
            self.activations.add(tensor)
        if self.choice == "none":
            packed.kept = Saved(tensor, self.hooks)
        return packed

    def _unpack(
        self, saved: SavedTensors, checkpoint_hooks: SavedTensorHooks, packed: Packed
    ) -> torch.Tensor:
        if packed.kept is None:
            return saved.unpack(packed, checkpoint_hooks)
        self.note_backward()
        if self.transfer is not None:
            self.transfer.fetch_previous()
        return packed.kept.get(self.state.name)

    def _replay(self) -> None:
        self.layer.count_replay()
        self.note_backward()
        if self.compiler or is_compiled(self.layer.instance_forward):
            # The compiler's guards look for the weights where forward found them. A sharded unit puts them
            # back there when one of them is read.
            next(self.layer.module.parameters(), None)
        with ExitStack() as stack:
            if self.backward_done:
                stack.callback(self._drop_results)
            if self.transfer is not None:
                stack.enter_context(self.transfer.fetched_for_replay())
            args, kwargs = stack.enter_context(self.snapshot.restored())
            # Some torch functions choose other operators under a dispatch mode. Forward ran under one, so
            # the replay does too, even when there are no results to hand back.
            replayer = stack.enter_context(Replayer(self.recording)) if self.recording else None
            stack.enter_context(FunctionMode(partial(self._call_in_replay, replayer)))
            if self.saved_tensors is not None:
                pack = partial(self.saved_tensors.pack_in_replay, _checkpoint_hooks(), replayer)
                stack.enter_context(saved_tensors_hooks(pack, lambda tensor: tensor))
            self.layer.forward(self.compiler, args, kwargs)
            if self.saved_tensors is not None:
                self.saved_tensors.check_replay_is_complete()


def _checkpoint_hooks() -> SavedTensorHooks:
    hooks = enclosing_saved_tensor_hooks()
    assert hooks is not None, "torch's checkpoint sets hooks for forward and for the replay"
    return hooks


def _state_storages(module: nn.Module) -> Iterator[torch.UntypedStorage]:
    """The storages of weights and buffers. Autograd saves aliases of them, which are not activations."""
    for owner in module.modules():
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            gathered = vars(owner).get(name)
            yield from storages(gathered if isinstance(gathered, torch.Tensor) else tensor)
