"""Follows the runtime through a simulated step, to tell what each allocation is for and where it happens."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from ..compat.autograd import in_backward, next_node_number, running_node_number
from ..compat.checkpointing import Arguments, Keywords, Operator, plain_parts, tensors_in
from ..model import units_in
from ..statistics import stats
from .device import SimulatedDevice
from .ledger import Ledger, Role


class ObservedDevice(SimulatedDevice):
    def __init__(self) -> None:
        super().__init__(Ledger(self._place))
        self._units: set[int] = set()
        #: By the id of a unit's `Weights` or `Gradients`, the role of the tensors that it holds.
        self._owners: dict[int, Role] = {}
        #: The module that makes a language model's logits, and their width once it has run.
        self._head: nn.Module | None = None
        self._vocabulary: tuple[int, ...] | None = None
        self.totals: Counter[str] = Counter()
        self.begin(Role.BUFFERS, "before the first step")

    def follow(self, model: nn.Module) -> None:
        self._units = set(map(id, units_in(model)))
        for unit in units_in(model):
            self._owners |= {id(unit.weights): Role.GATHERED, id(unit.gradients): Role.GRADIENTS}
        # Something may still refer to the whole weights that `build` made. A real job has those on meta.
        self.ledger.disregard_all()
        for buffer in filter(None, map(self.ledger.find, model.buffers())):
            self.ledger.use(buffer)
        self.assign(Role.SHARDS, list(model.parameters()))
        self._head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]

    def noticing_logits(self) -> AbstractContextManager[Any]:
        def notice(module: nn.Module, args: Any, output: Any) -> None:
            if module is self._head and isinstance(output, Tensor):
                self._vocabulary = output.shape[-1:]
                self.assign(Role.LOGITS, output)

        return register_module_forward_hook(notice)

    def run(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        """What is made from logits and is as wide counts as logits: their copies, softmax and gradients."""
        result = super().run(op, args, kwargs)
        if isinstance(result, Tensor) and result.shape[-1:] == self._vocabulary:
            made, *sources = map(self.ledger.find, [result, *tensors_in(args)])
            if made and any(each and each.role is Role.LOGITS for each in sources):
                made.role = Role.LOGITS
        return result

    def assign(self, role: Role, tensors: Any) -> None:
        self.ledger.assign(role, (part for tensor in tensors_in(tensors) for part in plain_parts(tensor)))

    def begin(self, role: Role, place: str) -> None:
        """Start a part of the step, whose allocations have `role` unless they turn out to have another."""
        self.ledger.role, self._outside_backward = role, place
        # For each call of a unit, the number of its first autograd node and the unit's name.
        self._first_nodes, self._names = [0], ["the inputs"]

    def restart(self) -> None:
        """Count from the start of a new step."""
        self.ledger.restart()
        self.totals.clear()

    def count_work(self, model: nn.Module, times: int) -> None:
        """Add the traffic and other work since the last call to `totals`, as if it happened `times` over."""
        for unit in stats(model, reset=True).units.values():
            self.work.update(shard_bytes=unit.shard_bytes, replicate_bytes=unit.replicate_bytes)
        self.totals.update({name: times * amount for name, amount in self.work.items()})
        self.work.clear()

    def _place(self) -> str:
        if not in_backward():
            return self._outside_backward
        if (number := running_node_number()) is None:
            return "at the end of backward"
        return f"in backward, at {self._names[bisect_right(self._first_nodes, number) - 1]}"

    @contextmanager
    def inside_runtime(self, label: str | None, owner: Any, args: tuple[Any, ...]) -> Iterator[None]:
        """`compat.autograd.internal` calls this around the runtime's methods, which no other mode sees."""
        role, ledger = self._owners.get(id(owner)), self.ledger
        if id(getattr(owner, "unit", None)) in self._units:  # a unit's scheduler is showing its weights
            self._first_nodes.append(next_node_number())
            self._names.append(f"'{owner.name}'")
            if not in_backward():
                self._outside_backward = f"in forward, at '{owner.name}'"
        if role is not None:
            self.assign(role, list(owner.tensors()))
        before = self.in_runtime, ledger.role
        self.in_runtime = True
        if label is not None:
            ledger.role = Role.MESSAGES
        try:
            with self:
                yield
        finally:
            self.in_runtime, ledger.role = before
        if role is not None:
            self.assign(role, list(owner.tensors()))
