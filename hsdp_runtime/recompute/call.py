"""One call of a layer: its forward, what it holds, and its replay."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from ..compat.autograd import SavedTensorHooks, claim_checkpoint, enclosing_saved_tensor_hooks
from ..compat.checkpointing import is_weight, storages, tensors_in
from .ledger import Choice, Cost, Holding
from .saved import Saved, Tally
from .selective import Recorder, Replayer, Results, main_device
from .snapshot import Snapshot
from .swap import Transfer, can_swap

if TYPE_CHECKING:
    from .layer import Layer


class PlainCall(Holding):
    """A call that is only measured."""

    def __init__(self, layer: "Layer") -> None:
        super().__init__(layer.account, "none")
        self.layer = layer

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [storage for tensor in tensors_in((args, kwargs)) for storage in storages(tensor)]
        shared = self.layer.ledger.shared(inputs)
        tally = Tally([*shared, *_state_storages(self.layer.module)])
        hooks = enclosing_saved_tensor_hooks()

        @torch.compiler.disable
        def pack(tensor: torch.Tensor) -> Saved:
            tally.add(tensor)
            return Saved(tensor, hooks)

        with saved_tensors_hooks(pack, self._unpack):
            output = self.layer.forward(*args, **kwargs)
        self.held_bytes, self.spent = tally.bytes, False
        self.inputs.update(storage for storage in inputs if storage in tally.seen)
        return output

    def _unpack(self, saved: Saved) -> torch.Tensor:
        self.note_backward()
        return saved.get(self.account.name)


class _Slot:
    """A tensor that autograd saved: the ticket to get it from a replay, and perhaps the tensor itself."""

    def __init__(self, ticket: Saved, kept: Saved | None) -> None:
        self.ticket, self.kept = ticket, kept


class CheckpointedCall(Holding):
    """A call that can be replayed.

    With the choice "none" it also keeps what autograd saves, and is replayed only if it had to shed that.
    So a budget is kept by looking at real bytes after a layer has run, never by predicting them.
    """

    def __init__(self, layer: "Layer", choice: Choice, measure: bool = False) -> None:
        super().__init__(layer.account, choice)
        self.layer, self.measure = layer, measure
        self.watches_saves = measure or choice != "full"
        self.recorder = (
            Recorder(layer.config.op_policy, measure) if measure or choice == "selective" else None
        )
        self.results: Results | None = self.recorder.results if self.recorder else None
        self.transfer: Transfer | None = None
        self.slots: WeakSet[_Slot] = WeakSet()
        self.arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
        self.input_bytes = 0
        # A replay stops at the last tensor that autograd saved, so later work neither counts nor is kept.
        self.needed_results = self.needed_flops = self.needed_unsaved_flops = 0

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = self.layer
        self.hooks = enclosing_saved_tensor_hooks()
        self.snapshot = Snapshot(layer.module, layer.edits, args, kwargs)
        inputs = self.snapshot.inputs
        device = main_device(inputs or list(layer.module.parameters()))
        shared = layer.ledger.shared(storage for tensor in inputs for storage in storages(tensor))
        self.snapshot.saved = [
            Saved(tensor, None if layer.config.swap_inputs and not is_weight(tensor) else self.hooks)
            for tensor in inputs
        ]
        self.activations = Tally()
        if self.measure or self.choice == "none":
            self.activations.seen.update([*shared, *_state_storages(layer.module)])
            for tensor in inputs if not layer.config.swap_inputs else ():
                self.activations.seen.update(storages(tensor))
        layer.swapper = layer.swapper.upstream(inputs) if layer.may_swap else layer.swapper
        self.arguments, recomputes = (args, kwargs), self.account.recomputes
        try:
            # torch restores the random state and autocast of the devices that it finds among the arguments.
            output = checkpoint(self._forward_or_replay, torch.empty(0, device=device), use_reentrant=False)
        finally:
            self.arguments = None
        if self.account.recomputes != recomputes and self.results:
            # The layer ran a backward of its own, whose replay the recorder took for part of the forward.
            self.results.clear()
        self.spent = False
        inputs, outputs = self.snapshot.finish(), tensors_in(output)
        if not outputs or any(tensor.requires_grad for tensor in outputs):
            self._hold(inputs, shared, device)
        elif self.measure:
            self.costs = dict.fromkeys(("none", "selective", "full"), Cost(0, 0))
        if layer.may_swap:
            layer.swapper.sign(outputs)
        self.recorder = None
        return output

    def shed(self) -> None:
        for slot in self.slots:
            slot.kept = None
        if self.results:
            self.results.clear()
        self.choice, self.held_bytes, self.can_shed = "full", self.input_bytes, False

    def _hold(
        self, inputs: list[torch.Tensor], shared: list[torch.UntypedStorage], device: torch.device
    ) -> None:
        """Send to the host what belongs there, and count the rest."""
        leaving = self.recorder.finish(self.needed_results) if self.recorder else []
        tally = Tally(shared)
        swapped_inputs = []
        for tensor, saved in zip(inputs, self.snapshot.saved, strict=True):
            # What the layers share stays on the device anyway.
            if (
                self.layer.config.swap_inputs
                and can_swap(tensor, device)
                and not self.layer.swapper.was_sent(tensor)
            ):
                swapped_inputs.append(saved)
            else:
                tally.add(tensor)
                self.inputs.update(storages(tensor))
        self.input_bytes = tally.bytes
        for result in (self.results or {}).values():
            for saved in result.tensors:
                if saved not in leaving:
                    tally.add(saved.value)
        costs: dict[Choice, Cost] = {
            "none": Cost(self.input_bytes + self.activations.bytes, 0),
            "selective": Cost(tally.bytes, self.needed_unsaved_flops),
            "full": Cost(self.input_bytes, self.needed_flops),
        }
        self.held_bytes = costs[self.choice].bytes
        self.can_shed = self.choice != "full"
        if self.measure and self.recorder:
            self.costs, leaving = costs, []
            self.account.communicates |= self.recorder.communicates
            self.shed()
        self.transfer = self.layer.swapper.send(swapped_inputs + leaving)
        self.swapped_bytes = self.transfer.bytes if self.transfer else 0

    def _forward_or_replay(self, _: torch.Tensor) -> Any:
        if self.arguments is None:
            return self._replay()
        (args, kwargs), self.arguments = self.arguments, None
        if not self.watches_saves:
            return self.layer.forward(*args, **kwargs)
        tickets = enclosing_saved_tensor_hooks()
        hooks = saved_tensors_hooks(partial(self._pack, tickets=tickets), self._unpack)
        with hooks, self.recorder or nullcontext():
            return self.layer.forward(*args, **kwargs)

    @torch.compiler.disable  # or a compiled submodule that saves a tensor would compile this too
    def _pack(self, tensor: torch.Tensor, tickets: SavedTensorHooks | None) -> _Slot:
        if self.recorder is not None:
            self.needed_results = len(self.recorder.results)
            self.needed_flops, self.needed_unsaved_flops = self.recorder.flops, self.recorder.unsaved_flops
        if self.choice == "none" or self.measure:
            self.activations.add(tensor)
        slot = _Slot(Saved(tensor, tickets), Saved(tensor, self.hooks) if self.choice == "none" else None)
        if slot.kept is not None:
            self.slots.add(slot)
        return slot

    def _unpack(self, slot: _Slot) -> torch.Tensor:
        if slot.kept is None:
            return slot.ticket.get(self.account.name)
        self.note_backward()
        if self.transfer is not None:
            self.transfer.fetch_previous()
        return slot.kept.get(self.account.name)

    def _replay(self) -> None:
        self.layer.count_replay()
        self.note_backward()
        if (
            self.watches_saves
        ):  # our hooks hid the checkpoint from the units inside, which must save alike now
            claim_checkpoint(enclosing_saved_tensor_hooks())
        with ExitStack() as stack:
            if self.spent and self.results:
                stack.callback(self.results.clear)
            if self.transfer is not None:
                stack.enter_context(self.transfer.present())
            args, kwargs = stack.enter_context(self.snapshot.restored(self.account.name))
            # Even with no results: some of torch's functions pick other operators under a mode.
            if self.results is not None:
                stack.enter_context(Replayer(self.results))
            self.layer.forward(*args, **kwargs)


def _state_storages(module: nn.Module) -> Iterator[torch.UntypedStorage]:
    """The memory of weights and buffers, which backward may save in forms that no longer look like them."""
    for owner in module.modules():
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False)):
            gathered = vars(owner).get(name)
            yield from storages(gathered if isinstance(gathered, torch.Tensor) else tensor)
