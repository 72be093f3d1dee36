"""Keeps optimizer state in host memory, and moves it to the device one partition at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import cycle

import torch

from ..comm import accelerator
from ..comm.accelerator import Accelerator
from ..model import local_part
from .param_entry import ParamEntry, State
from .partition import Partition, SwappedKeys, make_partitions
from .swap_config import OptimizerSwapConfig

#: For each parameter, the copies of its swapped state that are on the device during one update.
DeviceState = Mapping[ParamEntry, Mapping[str, torch.Tensor]]
Update = Callable[[Sequence[ParamEntry], DeviceState], None]
States = Mapping[torch.Tensor, State]


class StateSwap:
    def __init__(self, config: OptimizerSwapConfig) -> None:
        self._config = config
        self._swapped: SwappedKeys = {}
        self._partitions: dict[torch.device, list[Partition]] = {}

    def choose(self, swappable: SwappedKeys, states: States) -> SwappedKeys:
        swapped = {}
        for entry, keys in swappable.items():
            chosen = tuple(key for key in keys if key in (self._config.state_keys or keys))
            # An offloaded parameter is updated on the host, where its state is already.
            is_large = not entry.offloaded and entry.target.numel() >= max(self._config.min_numel, 1)
            if chosen and is_large and (entry.param.requires_grad or states.get(entry.param)):
                swapped[entry] = chosen
        return swapped

    def plan(self, swappable: SwappedKeys, states: States) -> None:
        """Choose the state to swap, and move any of it that is new, loaded or assigned to the host."""
        swapped = self.choose(swappable, states)
        if swapped != self._swapped:
            self._partitions = {
                device: self._partition(swapped, device)
                for device in {entry.target.device for entry in swapped}
            }
            self._swapped = swapped
        for partitions in self._partitions.values():
            for partition in partitions:
                _move_to_host(partition, states)

    def _partition(self, swapped: SwappedKeys, device: torch.device) -> list[Partition]:
        here = {entry: keys for entry, keys in swapped.items() if entry.target.device == device}
        return make_partitions(here, self._config.swap_times, accelerator.for_device(device))

    def holds(self, entry: ParamEntry, key: str) -> bool:
        return key in self._swapped.get(entry, ())

    def step(self, entries: Sequence[ParamEntry], states: States, update: Update) -> None:
        """Call `update` so that it covers each of `entries` once."""
        update([entry for entry in entries if entry not in self._swapped], {})
        due = set(entries)
        for device, partitions in self._partitions.items():
            pending = []
            for partition in partitions:
                members = [entry for entry in partition.host_views if entry in due]
                known = {entry: keys for entry in members if (keys := _present(partition, entry, states))}
                # In a parameter's first step the optimizer allocates its state on the device. That step runs
                # here, before the staging buffers take memory too.
                if len(known) < len(members):
                    update([entry for entry in members if entry not in known], {})
                    _move_to_host(partition, states)
                if known:
                    pending.append((partition, known))
            if pending:
                _pipeline(
                    pending, update, accelerator.for_device(device), self._config.packed_swap is not False
                )


def _present(partition: Partition, entry: ParamEntry, states: States) -> list[str]:
    state = states.get(entry.param, {})
    return [key for key in partition.host_views[entry] if state.get(key) is not None]


def _move_to_host(partition: Partition, states: States) -> None:
    for entry, host_views in partition.host_views.items():
        for key in _present(partition, entry, states):
            state, view = states[entry.param], host_views[key].tensor
            if local_part(state[key]) is not view:
                state[key] = entry.outer_value(key, view.copy_(local_part(state[key])))


class _DevicePartition:
    """A partition's copy on the device.

    Its memory is allocated on the compute stream, which must wait for the transfers before freeing it.
    """

    def __init__(
        self,
        partition: Partition,
        keys: Mapping[ParamEntry, Iterable[str]],
        staging: torch.Tensor | None,
        device: Accelerator,
    ) -> None:
        self._device = device
        self._pairs: list[tuple[torch.Tensor, torch.Tensor]] = []  # on the host, on the device
        self.device_state: dict[ParamEntry, dict[str, torch.Tensor]] = {entry: {} for entry in keys}
        staged, start = {}, 0
        if staging is not None:
            for dtype, buffer in partition.buffers.items():
                staged[dtype] = staging[start : start + buffer.nbytes].view(dtype)
                self._pairs.append((buffer, staged[dtype]))
                start += buffer.nbytes
        for entry in keys:
            for key in keys[entry]:
                view = partition.host_views[entry][key]
                dtype, numel = view.tensor.dtype, view.tensor.numel()
                if staging is None:
                    flat = device.empty(numel, dtype)
                    self._pairs.append((partition.buffers[dtype].narrow(0, view.offset, numel), flat))
                    self.device_state[entry][key] = view.within(flat, 0)
                else:
                    self.device_state[entry][key] = view.within(staged[dtype], view.offset)
        #: The event that marks the end of its latest transfer.
        self.moved = device.copy_aside((copy, host) for host, copy in self._pairs)

    def copy_to_host(self) -> None:
        self.moved = self._device.copy_aside(self._pairs)


def _pipeline(
    plan: Sequence[tuple[Partition, Mapping[ParamEntry, Iterable[str]]]],
    update: Update,
    device: Accelerator,
    packed: bool,
) -> None:
    """Update each partition in turn, while the previous one is copied out and the next is copied in."""
    # The staging buffers last for one step, so that forward and backward can use their memory.
    sizes = [max(partition.nbytes for partition, _ in plan[turn::2]) for turn in range(min(2, len(plan)))]
    stagings = cycle([device.empty(size, torch.uint8) if packed else None for size in sizes])
    on_device: deque[_DevicePartition] = deque()
    try:
        on_device.append(_DevicePartition(*plan[0], next(stagings), device))
        for following in [*plan[1:], None]:
            current = on_device[-1]
            if following:
                if len(on_device) == 2:
                    # One stream empties and refills a staging buffer, so only unpacked copies need a wait.
                    if not packed:
                        device.wait(on_device[0].moved)
                    on_device.popleft()
                on_device.append(_DevicePartition(*following, next(stagings), device))
            device.wait(current.moved)
            update(list(current.device_state), current.device_state)
            current.copy_to_host()
    finally:
        with device.use(device.transfer_stream):
            done = device.record()
        # After this wait the host may read the state, and its device memory may be freed.
        done.synchronize()
