"""A device that allocates and computes nothing. It runs operators on shapes, and books their memory."""

import inspect
import mmap
import tempfile
from collections import Counter
from collections.abc import Hashable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ..compat import checkpointing as compat
from ..compat.autograd import in_backward
from ..compat.checkpointing import Arguments, Keywords, Operator, OperatorMode, map_leaves, tensors_in
from ..compat.meta_device import COPY_TO, READ_NUMBER, count_results, portable_kernel
from ..errors import HSDPError
from . import values
from .ledger import Allocation, Ledger
from .shapes import Output, Shapes, signature
from .values import Geometry, Known, UnknownValues

#: The program's own tensors on the host are real if it creates them with up to this many bytes.
_LARGEST_REAL_BYTES = 2**24
#: A line that reads this many unknown numbers is most likely a loop that waits for one of them to change.
_MOST_GUESSES = 10_000
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"}
#: They read nothing of their first argument but its shape and dtype.
_OVERWRITES = {"copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_"}
_LIKE = {
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "new_zeros",
    "new_ones",
    "new_full",
}
#: They pick from their first argument, and the result's shape depends on the other arguments alone.
_SELECTIONS = {"index", "masked_select"}
#: Their last output has the indices of a choice, such as a router's. The value is the position of `dim`.
_CHOICES = {"topk": 2, "argmax": 1, "max": 1}
#: bitsandbytes has no kernels for NPUs. Its portable code takes 20 times a packed weight's bytes.
_UNFUSED = {"bitsandbytes::gemm_4bit", "bitsandbytes::dequantize_4bit"}


class _Facts:
    def __init__(self, op: Operator) -> None:
        self.name = op.overloadpacket.__name__
        self.is_view = op.is_view or torch.Tag.inplace_view in op.tags
        self.is_collective = op.namespace == "c10d"
        #: Runs it as other operators. Inside a kernel, `to` arrives whole, and claims to return a view.
        is_unfused = compat.family_name(op) in _UNFUSED
        self.parts = portable_kernel(op) if is_unfused else op.decompose if self.name == "to" else None
        self.writes = compat.is_mutating(op)
        self.returns_first = self.writes and self.name.endswith("_") and count_results(op) == 1
        self.returns_nothing = self.writes and not count_results(op)
        self.returns_number = torch.Tag.data_dependent_output in op.tags


_facts = cache(_Facts)


class SimulatedDevice(OperatorMode):
    """The device's tensors are meta tensors. Those that it sends to the host have no data either."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger = ledger
        #: The runtime's own code is running. What it makes has unknown values, and its guesses are no news.
        self.in_runtime = False
        #: What had to be assumed, with how often.
        self.assumptions: Counter[str] = Counter()
        #: What replays and offload have cost, by the names of the fields of `Estimate`.
        self.work: Counter[str] = Counter()
        self._shapes: dict[Hashable, Shapes] = {}
        self._untouched: mmap.mmap | None = None

    def run(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        facts = _facts(op)
        if facts.parts:
            with self:
                return facts.parts(*args, **kwargs)
        if facts.is_view:
            return self._run_natively(op, args, kwargs) if facts.writes else op(*args, **kwargs)
        inputs = tensors_in((args, kwargs) if kwargs else args)
        found = list(map(self._allocation, inputs))
        device = kwargs.get("device")
        on_host = device.type == "cpu" if device else all(tensor.is_cpu for tensor in inputs)
        if on_host and not any(found) and (inputs or self._is_small_and_pageable(op, args, kwargs)):
            return op(*args, **kwargs)
        if facts.name not in _UNINITIALISED:
            for allocation in filter(None, found):
                self.ledger.use(allocation)
        if facts.is_collective:
            self._forget(tensors_in(args[0]))
            return (args[0], compat.finished_work()) if count_results(op) == 2 else compat.finished_work()
        if facts.returns_number:
            return self._read_number(op, args, kwargs)
        are_known = not self.in_runtime and all(
            each is None or each.contents for each in (found[1:] if _ignores_first(facts, inputs) else found)
        )
        self._count_host_bytes(facts, inputs, on_host)
        if facts.returns_first or facts.returns_nothing:
            self._write(op, args, kwargs, are_known and facts.returns_first)
            return args[0] if facts.returns_first else None
        if on_host and are_known and op is COPY_TO:
            return values.run_on_cpu(op, *self._as_known(op, args, kwargs))
        try:
            shapes = self._shapes_of(op, args, kwargs)
        except (NotImplementedError, RuntimeError) as error:
            if torch.Tag.dynamic_output_shape in op.tags:
                return self._compute_shapes(op, args, kwargs, on_host, are_known)
            if isinstance(error, NotImplementedError) or "register_fake" in str(error):
                raise HSDPError(
                    f"estimate() cannot tell what {op} returns, at {program_line()}. Register a fake kernel "
                    "for it with torch.library.register_fake, or estimate a variant of the model without it. "
                    f"{type(error).__name__}: {error}"
                ) from error
            raise
        if shapes.aliases:
            return self._run_natively(op, args, kwargs)
        if in_backward() and torch.is_grad_enabled() and not self.in_runtime:  # a checkpoint's replay
            self.work["recomputed_flops"] += shapes.flops
            self.work["recomputed_bytes"] += 0 if shapes.flops else sum(tensor.nbytes for tensor in inputs)
        if facts.writes:
            self._forget(compat.written_tensors(op, args, kwargs))
        result = map_leaves(partial(self._output, inputs, on_host, kwargs), Output, shapes.result)
        if facts.name not in _UNINITIALISED:
            self._fill(op, args, kwargs, tensors_in(result), are_known and not facts.writes)
        return result

    # Memory

    def _allocation(self, tensor: Tensor) -> Allocation | None:
        """None for a real tensor on the host."""
        return self.ledger.find(tensor) or (None if tensor.is_cpu else self.ledger.add(tensor))

    def _shapes_of(self, op: Operator, args: Arguments, kwargs: Keywords) -> Shapes:
        key = id(op), signature(args), signature(list(kwargs.items())), torch.get_default_dtype()
        return self._shapes.get(key) or self._shapes.setdefault(key, Shapes(op, args, kwargs))

    def _is_small_and_pageable(self, op: Operator, args: Arguments, kwargs: Keywords) -> bool:
        if "device" not in kwargs:  # it creates no tensor
            return True
        output = self._shapes_of(op, args, kwargs).result
        return not kwargs.get("pin_memory") and output.layout.nbytes <= _LARGEST_REAL_BYTES

    def _output(self, inputs: list[Tensor], on_host: bool, kwargs: Keywords, output: Output) -> Tensor:
        if output.position is not None:
            return inputs[output.position]
        return self._allocate(output.layout, on_host, bool(kwargs.get("pin_memory")))

    def _allocate(self, layout: Geometry, on_host: bool, pinned: bool = False) -> Tensor:
        if on_host and layout.nbytes:
            tensor = layout.over(self._untouched_storage(layout.nbytes))
        else:
            device = "cpu" if on_host else "meta"
            tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device=device)
        # torch rounds pinned allocations up to a power of two.
        self.ledger.add(tensor, 1 << (layout.nbytes - 1).bit_length() if pinned else None)
        return tensor

    def host_buffer(self, numel: int, dtype: torch.dtype) -> Tensor:
        return self._allocate(Geometry(dtype, torch.Size([numel]), (1,), 0, numel * dtype.itemsize), True)

    def _untouched_storage(self, nbytes: int) -> torch.UntypedStorage:
        """Host tensors need an address. All of them map one empty file, which takes neither RAM nor disk."""
        if self._untouched is None or len(self._untouched) < nbytes:
            with tempfile.TemporaryFile() as file:
                file.truncate(2 * nbytes)
                self._untouched = mmap.mmap(file.fileno(), 0)
        return torch.frombuffer(self._untouched, dtype=torch.uint8, count=nbytes).untyped_storage()

    def _run_natively(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        """For an operator that only changes what tensors point to, though it may enlarge a storage."""
        result = op(*args, **kwargs)
        for tensor in compat.written_tensors(op, args, kwargs):
            allocation = self.ledger.find(tensor)
            if allocation and not tensor.is_cpu and allocation.nbytes != tensor.untyped_storage().nbytes():
                self.ledger.use(self.ledger.add(tensor))
        return result

    def _count_host_bytes(self, facts: _Facts, inputs: list[Tensor], on_host: bool) -> None:
        if facts.name in ("copy_", "_to_copy") and len({on_host, *(each.is_cpu for each in inputs)}) > 1:
            self.work["copied_bytes"] += inputs[0].nbytes
        elif on_host and facts.name not in _UNINITIALISED:
            self.work["host_work_bytes"] += sum(tensor.nbytes for tensor in inputs)

    # Values

    def known(self, tensor: Tensor) -> Known:
        allocation = self._allocation(tensor)
        contents = values.constant(tensor) if allocation is None else allocation.contents
        if contents is None:
            raise UnknownValues
        return Known(tensor, contents)

    def _as_known(
        self, op: Operator, args: Arguments, kwargs: Keywords, ignore_first: bool = False
    ) -> tuple[Arguments, Keywords]:
        skipped = int(ignore_first or _ignores_first(_facts(op), tensors_in(args)))
        ignored = [Known(tensor, values.blank(tensor)) for tensor in args[:skipped]]
        known = partial(map_leaves, self.known, Tensor)
        return (*ignored, *known(args[skipped:])), {name: known(value) for name, value in kwargs.items()}

    def _forget(self, written: list[Tensor]) -> None:
        for tensor in written:
            (self.ledger.find(tensor) or self.ledger.add(tensor)).contents = None

    def _write(self, op: Operator, args: Arguments, kwargs: Keywords, are_known: bool) -> None:
        if not are_known:
            self._forget(compat.written_tensors(op, args, kwargs))
        elif (target := self.ledger.find(args[0])) is None:
            others, kwargs = self._as_known(op, args, kwargs)
            values.run_on_cpu(op, (args[0], *others[1:]), kwargs)
        else:
            target.contents = values.after_write(op, *self._as_known(op, args, kwargs))

    def _fill(
        self, op: Operator, args: Arguments, kwargs: Keywords, outputs: list[Tensor], are_known: bool
    ) -> None:
        known = self._as_known(op, args, kwargs) if are_known else None
        for index, output in enumerate(outputs):
            if allocation := self.ledger.find(output):
                self.ledger.use(allocation)
                allocation.contents = known and values.result_of(op, *known, index, output)
        position = _CHOICES.get(_facts(op).name)
        if position and not known and args[0].is_floating_point() and outputs[-1].dtype is torch.int64:
            dim = args[position] if len(args) > position and args[position] is not None else -1
            assume = partial(self._assume, f"balanced routing at {program_line()}")
            along = dim if outputs[-1].ndim == args[0].ndim else -1
            allocation = self.ledger.find(outputs[-1])
            assert allocation is not None
            allocation.contents = values.balanced_choices(outputs[-1], along, args[0].size(dim), assume)

    def _compute_shapes(
        self, op: Operator, args: Arguments, kwargs: Keywords, on_host: bool, are_known: bool
    ) -> Any:
        """For an operator such as `nonzero`, whose result has a shape that depends on values."""
        known = self._as_known(op, args, kwargs, ignore_first=_facts(op).name in _SELECTIONS)
        real = values.run_on_cpu(op, *known)
        result = map_leaves(lambda tensor: self._allocate(Geometry.of(tensor), on_host), Tensor, real)
        self._fill(op, args, kwargs, tensors_in(result), are_known)
        return result

    def _read_number(self, op: Operator, args: Arguments, kwargs: Keywords) -> Any:
        try:
            return values.run_on_cpu(op, *self._as_known(op, args, kwargs))
        except UnknownValues:
            is_float = op is READ_NUMBER and args[0].is_floating_point()
            # An integer is likely to be a size, for which no guess is safe.
            if not (self.in_runtime or is_float or op is not READ_NUMBER or args[0].dtype is torch.bool):
                raise
        guess = 0.0 if is_float else False
        if not self.in_runtime:
            self._assume(f"the value {guess} at {program_line()}")
        return guess

    def _assume(self, what: str) -> None:
        self.assumptions[what] += 1
        if self.assumptions[what] > _MOST_GUESSES:
            raise UnknownValues


def _ignores_first(facts: _Facts, inputs: list[Tensor]) -> bool:
    if facts.name in _OVERWRITES:
        return inputs[0].nbytes == inputs[0].untyped_storage().nbytes()
    return facts.name in _LIKE


def is_program(frame: Any) -> bool:
    """Whether a frame runs the model's or the user's code."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in ("torch", "hsdp_runtime", "contextlib")


def program_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and not is_program(frame):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"
