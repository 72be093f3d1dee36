"""Optimizer state that rests in host memory, and visits the device a partition at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle

import torch

from ..comm import accelerator
from ..comm.accelerator import Accelerator, Event
from ..sharding.param import own_part
from .partition import Partition, Wanted, split_evenly
from .slot import Slot, State
from .swap_config import OptimizerSwapConfig

#: Tensors on the device that stand in for a parameter's state during one update.
StandIns = Mapping[Slot, Mapping[str, torch.Tensor]]
Update = Callable[[Sequence[Slot], StandIns], None]
States = Mapping[torch.Tensor, State]


class StateSwap:
    def __init__(self, config: OptimizerSwapConfig) -> None:
        self._config = config
        self._wanted: Wanted = {}
        self._partitions: dict[torch.device, list[Partition]] = {}

    def plan(self, swappable: Wanted, states: States) -> None:
        """Give each tensor a home, and move there what is not there yet: new, loaded or assigned state."""
        wanted = {}
        for slot, keys in swappable.items():
            chosen = tuple(key for key in keys if key in (self._config.state_keys or keys))
            # An offloaded parameter is updated on the host, where its state is already.
            is_large = not slot.offloaded and slot.target.numel() >= max(self._config.min_numel, 1)
            if chosen and is_large and (slot.param.requires_grad or states.get(slot.param)):
                wanted[slot] = chosen
        if wanted != self._wanted:
            self._partitions = {
                device: self._partition(wanted, device) for device in {slot.target.device for slot in wanted}
            }
            self._wanted = wanted
        for partitions in self._partitions.values():
            for partition in partitions:
                _send_home(partition, states)

    def _partition(self, wanted: Wanted, device: torch.device) -> list[Partition]:
        here = {slot: keys for slot, keys in wanted.items() if slot.target.device == device}
        parts = split_evenly(here, self._config.swap_times)
        return [Partition(part, accelerator.for_device(device)) for part in parts]

    def holds(self, slot: Slot, key: str) -> bool:
        return key in self._wanted.get(slot, ())

    def step(self, slots: Sequence[Slot], states: States, update: Update) -> None:
        """Call `update` so that it covers each of `slots` once."""
        update([slot for slot in slots if slot not in self._wanted], {})
        due = set(slots)
        for device, partitions in self._partitions.items():
            visits = []
            for partition in partitions:
                members = [slot for slot in partition.homes if slot in due]
                known = {slot: keys for slot in members if (keys := _present(partition, slot, states))}
                # The optimizer allocates new state itself, so that happens before there is any staging.
                if len(known) < len(members):
                    update([slot for slot in members if slot not in known], {})
                    _send_home(partition, states)
                if known:
                    visits.append((partition, known))
            if visits:
                _pipeline(
                    visits, update, accelerator.for_device(device), self._config.packed_swap is not False
                )


def _present(partition: Partition, slot: Slot, states: States) -> list[str]:
    state = states.get(slot.param, {})
    return [key for key in partition.homes[slot] if state.get(key) is not None]


def _send_home(partition: Partition, states: States) -> None:
    for slot, homes in partition.homes.items():
        for key in _present(partition, slot, states):
            state, home = states[slot.param], homes[key].tensor
            if own_part(state[key]) is not home:
                state[key] = slot.outer_value(key, home.copy_(own_part(state[key])))


class _Visit:
    """A partition on the device. Its memory is the compute stream's, which must wait before freeing it."""

    def __init__(
        self,
        partition: Partition,
        keys: Mapping[Slot, Iterable[str]],
        staging: torch.Tensor | None,
        device: Accelerator,
    ) -> None:
        self._device = device
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []  # on the host, on the device
        self.stand_ins: dict[Slot, dict[str, torch.Tensor]] = {slot: {} for slot in keys}
        staged, start = {}, 0
        if staging is not None:
            for dtype, buffer in partition.buffers.items():
                staged[dtype] = staging[start : start + buffer.nbytes].view(dtype)
                self._pairs.append((buffer, staged[dtype]))
                start += buffer.nbytes
        for slot in keys:
            for key in keys[slot]:
                home = partition.homes[slot][key]
                dtype, numel = home.tensor.dtype, home.tensor.numel()
                if staging is None:
                    flat = device.empty(numel, dtype)
                    self._pairs.append((partition.buffers[dtype].narrow(0, home.offset, numel), flat))
                    self.stand_ins[slot][key] = home.within(flat, 0)
                else:
                    self.stand_ins[slot][key] = home.within(staged[dtype], home.offset)
        #: The end of its latest transfer.
        self.moved = self._transfer((there, here) for here, there in self._pairs)

    def send_back(self) -> None:
        self.moved = self._transfer(self._pairs)

    def _transfer(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Event:
        device = self._device
        computed = device.record()  # covers the update, and whatever used this memory before
        with device.use(device.transfer_stream):
            device.wait(computed)
            for target, source in copies:
                target.copy_(source, non_blocking=True)
            return device.record()


def _pipeline(
    plan: Sequence[tuple[Partition, Mapping[Slot, Iterable[str]]]],
    update: Update,
    device: Accelerator,
    packed: bool,
) -> None:
    """While one partition is updated, the one before leaves and the next arrives in its place."""
    # The staging buffers last for one step, so that forward and backward can use their memory.
    sizes = [max(partition.nbytes for partition, _ in plan[turn::2]) for turn in range(min(2, len(plan)))]
    stagings = cycle([device.empty(size, torch.uint8) if packed else None for size in sizes])
    visits: deque[_Visit] = deque()
    try:
        visits.append(_Visit(*plan[0], next(stagings), device))
        for following in [*plan[1:], None]:
            current = visits[-1]
            if following:
                if len(visits) == 2:
                    if not packed:  # a staging buffer is safe already: one stream empties and fills it
                        device.wait(visits[0].moved)
                    visits.popleft()
                visits.append(_Visit(*following, next(stagings), device))
            device.wait(current.moved)
            update(list(current.stand_ins), current.stand_ins)
            current.send_back()
    finally:
        with device.use(device.transfer_stream):
            done = device.record()
        done.synchronize()  # from here on anyone may read the state, and its device memory may go
