"""Gathers batches of parameters one after another, for a consumer that may stop at any point on any rank."""

from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from weakref import ref

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ..compat.autograd import internal
from ..errors import HSDPError
from ..params.param import ShardedParam
from ..params.weights import Residency
from ..params.wholes import WholeGather, by_message
from .scheduler import HSDPScheduler, scheduler_of
from .unit import Unit

#: Parameters, each with the dtype that it travels in.
Batch = Mapping[ShardedParam, torch.dtype]


class WeightStream:
    """The ranks meet before each batch starts. One that has stopped comes there too, and serves the rest.

    Inside `unsharded()` the gathers are the same, and what arrives is then given the block's edits.
    """

    def __init__(self, batches: Iterable[Batch], root: HSDPScheduler, action: str) -> None:
        self._waiting, self._action, self._runtime = deque(batches), action, root.runtime
        self._coordinator = root.unit.coordinator
        self._params = [param for batch in self._waiting for param in batch]
        #: A parameter of each flat shard, with the shard's epoch when the first batch started.
        self._epochs: dict[ShardedParam, int] | None = None
        #: The batch under way, if there is one: its gathers, and what has arrived already.
        self._gathers: list[tuple[list[ShardedParam], WholeGather]] | None = None
        self._arrived: dict[ShardedParam, Tensor] = {}
        self._exchanges = self._coordinator.channel.link.entered
        schedulers = [*filter(None, dict.fromkeys(map(scheduler_of, self._params)))]
        for scheduler in schedulers:
            scheduler.unit.weights.require_values()
            if scheduler.unit.weights.residency is not Residency.FULL_PRECISION:
                scheduler.require_no_lost_write()
        self._units = [scheduler.unit for scheduler in schedulers]
        #: The units that were inside `unsharded()` at the start, each with a buffer of that block.
        self._blocks: dict[Unit, ref[Tensor]] = {}
        # Where the block rounds a weight, a cast to a third dtype would hide which values were edited.
        shown = {param: x.dtype for unit in self._units for param, x in _wholes_in_block(unit).items()}
        self._waiting = deque(
            {
                param: dtype if shown.get(param, dtype) in (dtype, param.dtype) else param.dtype
                for param, dtype in batch.items()
            }
            for batch in self._waiting
        )

    @property
    def _doing(self) -> str:
        return f"calling {self._action}, with {len(self._waiting)} gathers to go"

    def prefetch(self) -> None:
        """Start the next batch, unless it is under way."""
        self._require_unchanged()
        if self._gathers is None and self._waiting:
            self._coordinator.mode.meet(self._doing)
            self._start(self._waiting.popleft())
        self._exchanges = self._coordinator.channel.link.entered

    def take(self) -> dict[ShardedParam, Tensor]:
        """The whole tensors of the next batch."""
        self.prefetch()
        self._finish()
        wholes, self._arrived, self._gathers = self._arrived, {}, None
        return wholes

    def _require_unchanged(self) -> None:
        edited = [param.name for unit in self._units for param in _new_edits(unit)]
        if self._epochs is None:
            edited = []
            self._blocks = {unit: ref(x) for unit in self._units for x in unit.weights.full_precision}
            shards = {param.origin.epoch: param for param in self._params}
            self._epochs = {param: epoch.value for epoch, param in shards.items()}
        for param in (param for param, value in self._epochs.items() if param.origin.epoch.value != value):
            raise HSDPError(
                f"The unit of '{param.name}' was written in the middle of {self._action}, which would mix "
                "old weights with new ones. Finish or close the stream before the optimizer's step."
            )
        left = [unit.name for unit, buffer in self._blocks.items() if _has_left(unit, buffer())]
        for name in (*edited, *left):
            raise HSDPError(
                f"In the middle of {self._action}, '{name}' was edited inside unsharded() or has left "
                "that block, which could mix old weights with new ones. Finish or close the stream first."
            )

    @internal()
    def _start(self, batch: Batch) -> None:
        units: dict[HSDPScheduler, dict[ShardedParam, torch.dtype]] = {}
        for param, dtype in batch.items():
            scheduler = scheduler_of(param)
            assert scheduler is not None
            units.setdefault(scheduler, {})[param] = dtype
        self._gathers = []
        for scheduler, dtypes in units.items():
            if scheduler.unit.weights.full_precision:
                scheduler.unit.weights.refresh_full_precision()
            for params, dtype in by_message(dtypes):
                gather = WholeGather(params, dtype, scheduler.unit.traffic, scheduler.runtime.pool)
                self._gathers.append((params, gather))
        # Their parts are joined by further collectives, which a rank that has stopped must issue here too.
        if any(param.parallel_spec for param in batch):
            self._finish()

    @internal()
    def _finish(self) -> None:
        while self._gathers:
            params, gather = self._gathers[0]
            wholes = gather.finish()
            del self._gathers[0]
            scheduler = scheduler_of(params[0])
            shown = {} if scheduler is None else _wholes_in_block(scheduler.unit)
            for param, weight in zip(params, wholes, strict=True):
                if param in shown:
                    _copy_edits(weight, shown[param], param.dtype)
                whole = param.as_parallel(weight)
                self._arrived[param] = whole.full_tensor() if isinstance(whole, DTensor) else whole

    def serve_the_rest(self) -> None:
        """Take part in the gathers of the ranks that go on.

        A stream that the program has dropped without closing it may get here long after. The ranks have
        then met for something else, so none of them is still streaming.
        """
        channel = self._coordinator.channel
        if channel.link.entered != self._exchanges or channel.link.waiting:
            return
        with suppress(HSDPError):  # the next call that needs the other ranks says what has become of them
            while self._waiting and self._doing in channel.offer(f"leaving {self._action}"):
                self._discard()
                self._coordinator.mode.meet(self._doing)
                self._start(self._waiting.popleft())

    def _discard(self) -> None:
        gathers, self._gathers, self._arrived = self._gathers or [], None, {}
        for _, gather in gathers:
            gather.discard()

    def close(self) -> None:
        self._discard()
        self._runtime.pool.release_idle()
        self._runtime.pool.accelerator.finish_host_copies()


def _wholes_in_block(unit: Unit) -> dict[ShardedParam, Tensor]:
    """The weights that `unsharded()` shows. Outside that block there are none."""
    if not (buffers := unit.weights.full_precision):
        return {}
    return dict(zip(unit.params, unit.weights.views(buffers, as_stored=True), strict=True))


def _new_edits(unit: Unit) -> list[ShardedParam]:
    edited = unit.weights.edits.take() if unit.weights.full_precision else []
    unit.weights.edited_wholes.update(edited)  # the block still has to keep or refuse them
    return edited


def _has_left(unit: Unit, buffer: Tensor | None) -> bool:
    return not any(each is buffer for each in unit.weights.full_precision)


@torch.no_grad()
def _copy_edits(gathered: Tensor, shown: Tensor, shard_dtype: torch.dtype) -> None:
    """A readonly block shows rounded values. Those that it has not edited keep the shards' precision."""
    if shown.dtype not in (shard_dtype, gathered.dtype):
        shown = torch.where(gathered.to(shown.dtype) == shown, gathered, shown.to(gathered.dtype))
    gathered.copy_(shown)
