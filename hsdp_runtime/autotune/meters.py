"""How much memory is in use. A device's allocator knows. On a CPU, the tensors are added up."""

from collections.abc import Iterable, Sequence
from functools import cache
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..comm.accelerator import Accelerator
from ..compat.checkpointing import storages, tensors_in
from ..compat.graph import activation_sizes
from ..model.memory import Unit, gathered_bytes
from ..recompute.budget import Budget


class Peak:
    """The most memory in use since this object was made. It stays 0 while that cannot be told."""

    def __init__(self, earlier: int = 0) -> None:
        self.bytes = 0
        #: A device's counter says nothing about the present until it passes its earlier reading.
        self.earlier = earlier


class DeviceMeter:
    def __init__(self, accelerator: Accelerator) -> None:
        self._module, self._device = accelerator.module, accelerator.device
        self._peaks: WeakSet[Peak] = WeakSet()

    def limit(self, wanted: int | float) -> int:
        """The bytes that torch may allocate. A float is a share of the device."""
        free, total = self._module.mem_get_info(self._device)
        of_others = max(0, total - free - self._module.memory_reserved(self._device))
        if isinstance(wanted, float):
            return int(wanted * total) - of_others
        return min(wanted, total - of_others)

    def in_use(self) -> int:
        return self._module.memory_allocated(self._device)

    def watch(self, exactly: bool) -> Peak:
        """With `exactly`, the device's counter is reset, so that it shows even a low peak."""
        highest = self.read()
        if exactly:
            self._module.reset_peak_memory_stats(self._device)
        peak = Peak(0 if exactly else highest)
        self._peaks.add(peak)
        return peak

    def read(self, outputs: Sequence[torch.Tensor] = ()) -> int:
        """Bring the peaks up to date, since the program or another model may reset the counter."""
        highest = self._module.max_memory_allocated(self._device)
        for peak in self._peaks:
            if highest != peak.earlier:
                peak.bytes, peak.earlier = max(peak.bytes, highest), 0
        return highest


#: Models on one device share its counter.
device_meter = cache(DeviceMeter)


class HostMeter:
    """Counts one model's tensors and those of the optimizers, and estimates what a pass adds to them."""

    def __init__(self, units: list[Unit], budget: Budget | None) -> None:
        self._units, self._budget = units, budget
        self._peak: Peak | None = None
        _stepped_optimizers()

    def limit(self, wanted: int | float) -> int:
        return int(wanted)

    def in_use(self) -> int:
        shards = [shard for unit in self._units for shard in unit.shards]
        own = set(map(id, shards))
        states = (
            list(optimizer.state.values())
            for optimizer in _stepped_optimizers()
            if not own.isdisjoint(map(id, optimizer.state))
        )
        held = (each for unit in self._units for each in (*unit.weights.tensors(), *unit.gradients.tensors()))
        # A pending gradient has no memory of its own, and is among those that are held.
        grads = [shard.grad for shard in shards if type(shard.grad) is type(shard)]
        return _bytes_of([*shards, *grads, *held, *tensors_in(list(states))])

    def watch(self, exactly: bool) -> Peak:
        peak = Peak()
        self._peak = peak if exactly else None
        return peak

    def read(self, outputs: Sequence[torch.Tensor] = ()) -> int:
        if self._peak is None or not outputs:
            return 0
        sizes, units = list(activation_sizes(outputs)), self._units
        activations = sum(sizes)
        if self._budget is not None:  # the layer that is replayed holds its activations and their gradients
            replay = max((costs["none"].bytes for costs in self._budget.costs.values()), default=0)
            activations = self._budget.tracker.held_bytes + 2 * replay
        trained = (param for unit in units for param in unit.params if param.param.requires_grad)
        gradients = sum(param.local.numel() * param.grad_dtype.itemsize for param in trained)
        # Two units have whole gradients on their way, beside the weights of this one and of those ahead.
        under_way = max((3 + unit.policy.prefetch) * gathered_bytes(unit) for unit in units)
        # The largest tensor, such as the logits, stands beside its softmax and its gradient.
        estimate = self.in_use() + activations + gradients + under_way + 3 * max(sizes, default=0)
        self._peak.bytes = max(self._peak.bytes, estimate)
        return estimate


@cache
def _stepped_optimizers() -> WeakSet[Optimizer]:
    found: WeakSet[Optimizer] = WeakSet()
    register_optimizer_step_post_hook(torch.compiler.disable(lambda optimizer, *_: found.add(optimizer)))
    return found


def _bytes_of(tensors: Iterable[torch.Tensor]) -> int:
    return sum(storage.nbytes() for storage in {each for tensor in tensors for each in storages(tensor)})
