"""Copy a tensor that a replay needs just before the layer overwrites it.

Version counters report an edit only afterwards, and miss edits through `.data` or a raw pointer. So a
`WriteGuard` looks at each torch call of the layer before it runs:

- An in-place call says what it writes.
- A custom autograd Function, a custom operator or a call such as `data_ptr()` may write any tensor that it
  is given. These are called kernels here. Most only read, so the guard tests once whether a kernel changes
  a large tensor, and from then on copies the tensor only if it did.
"""

import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from ..compat import checkpointing as compat
from ..compat.checkpointing import Arguments, Keywords, storages, tensors_in
from .saved import Saved

# A copy of up to this many bytes costs little more than its launch.
_SMALL_BYTES = 64 * 1024
_IN_PLACE = re.compile(
    r".*[^_]_|__setitem__|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__"
)
_RAW_ACCESS = {"data_ptr", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__"}
# The operators and Functions of torch, of torch-npu and of this package declare what they write.
_TRUSTED = re.compile(r"aten|prims?|profiler|_?c10d.*|_dtensor|npu|torch|torch_npu|hsdp_runtime")

Run = Callable[[Callable[..., Any], Arguments, Keywords], Any]
FindTensors = Callable[[Arguments, Keywords], Any]


class WriteHistory:
    """What the earlier calls of one layer showed. Tensors are known by the names given to `watch`."""

    def __init__(self) -> None:
        #: Whether any call has moved the version of a tensor.
        self.edited: dict[Hashable, bool] = {}
        #: Whether a kernel writes a tensor, by kernel and tensor.
        self.kernel_writes: dict[Hashable, bool] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WriteHistory, ()


@dataclass(eq=False, slots=True)
class Watched:
    """A tensor under watch. If it is `written`, `copy` has its first value, unless the write came unseen."""

    name: Hashable
    tensor: torch.Tensor
    version: int
    #: Holds an operator's output for the replay, and is given the copy as soon as there is one.
    saved: Saved | None = None
    #: True while a collective may still be filling the tensor.
    in_flight: bool = False
    copy: torch.Tensor | None = None
    written: bool = False
    untested_kernels: list[Hashable] = field(default_factory=list)

    @property
    def version_moved(self) -> bool:
        return compat.version(self.tensor) != self.version

    def take_copy(self) -> None:
        unchanged = self.saved.intact if self.saved else not self.version_moved
        if self.copy is None and unchanged:
            self.copy = compat.unseen_copy(self.tensor)
            if self.saved is not None:
                self.saved.use_copy(self.copy)


class WriteGuard:
    """Watches tensors during one forward of one layer. With no `history`, every kernel counts as writing."""

    def __init__(self, history: WriteHistory | None) -> None:
        self.history = history
        self._watched: list[Watched] = []
        self._by_storage: dict[int, list[Watched]] = {}
        self._running_kernel: Hashable | None = None

    def mode(self, run: Run | None = None) -> compat.FunctionMode:
        """The context to run the layer in. `run`, if given, carries out each call after the guard."""
        return compat.FunctionMode(partial(self._call, run), self._call_custom_function)

    def watch(
        self, name: Hashable, tensor: torch.Tensor, saved: Saved | None = None, in_flight: bool = False
    ) -> Watched:
        watched = Watched(name, tensor, compat.version(tensor), saved, in_flight)
        self._watched.append(watched)
        for storage in storages(tensor):
            self._by_storage.setdefault(id(storage), []).append(watched)
        # A custom Function may also overwrite what it has computed itself.
        if self._running_kernel is not None:
            self._before_kernel(self._running_kernel, [watched])
        return watched

    def find(self, tensors: Any) -> list[Watched]:
        """The watched tensors that share memory with any tensor in `tensors`."""
        return [
            watched
            for tensor in tensors_in(tensors)
            for storage in storages(tensor)
            for watched in self._by_storage.get(id(storage), ())
        ]

    def before_write(self, tensors: Any) -> None:
        for watched in self.find(tensors):
            watched.take_copy()
            watched.written = True

    def finish(self) -> None:
        """Decide which tensors the layer wrote, and stop watching."""
        for watched in self._watched:
            watched.written |= watched.version_moved
            if watched.untested_kernels and self.history is not None and not watched.written:
                watched.written = _may_have_changed(watched)
                self.history.kernel_writes.update(dict.fromkeys(watched.untested_kernels, watched.written))
        self._watched, self._by_storage = [], {}

    def _call(self, run: Run | None, function: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        find_written, is_kernel = _classify(function)
        if find_written is not None:
            self.before_write(find_written(args, kwargs))
        if is_kernel:
            self._before_kernel(_kernel_key(function, args, kwargs), self.find((args, kwargs)))
        if kwargs:
            if "out" in kwargs:
                self.before_write(kwargs["out"])
            if kwargs.get("inplace"):
                self.before_write(_first_argument(args, kwargs))
        return run(function, args, kwargs) if run else function(*args, **kwargs)

    def _call_custom_function(
        self, kind: type, apply: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if _TRUSTED.fullmatch(kind.__module__.partition(".")[0]):
            return apply(*args, **kwargs)
        kernel, given = _kernel_key(kind, args, kwargs), self.find((args, kwargs))
        self._before_kernel(kernel, given)
        outer, self._running_kernel = self._running_kernel, kernel
        try:
            output = apply(*args, **kwargs)
        finally:
            self._running_kernel = outer
        # A Function that returns its argument most likely works in place, whatever it did to these values.
        for watched in self.find(output):
            if watched in given and not watched.in_flight and self.history is not None:
                watched.written = self.history.kernel_writes[kernel, watched.name] = True
        return output

    def _before_kernel(self, kernel: Hashable, given: Iterable[Watched]) -> None:
        for watched in given:
            if watched.in_flight:
                continue
            key = (kernel, watched.name)
            if self.history is None or is_small(watched.tensor) or self.history.kernel_writes.get(key):
                watched.take_copy()
                watched.written = True
            elif key not in self.history.kernel_writes:
                watched.take_copy()
                watched.untested_kernels.append(key)


def is_small(tensor: torch.Tensor) -> bool:
    """Whether a copy is cheap, and can take the tensor's place with the same type and strides."""
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return plain and tensor.nbytes <= _SMALL_BYTES and tensor.is_contiguous()


def _may_have_changed(watched: Watched) -> bool:
    """Compare a tensor with its copy. On a device this makes the host wait, so it is done only once."""
    if watched.copy is None:
        return True
    is_activation = watched.saved is not None or watched.tensor.requires_grad
    with compat.hidden_from_modes():
        before, after = _as_bytes(watched.copy), _as_bytes(watched.tensor)
        # Scaling or rotating zeros changes nothing, so they do not show that a kernel only reads. Activations
        # are often zero in the first step, behind weights that start at zero.
        if is_activation and not any(part.any() for part in before):
            return True
        return not all(map(torch.equal, before, after))


def _as_bytes(tensor: torch.Tensor) -> list[torch.Tensor]:
    return [part.detach().contiguous().view(-1).view(torch.uint8) for part in compat.plain_parts(tensor)]


def _kernel_key(kernel: Hashable, args: Arguments, kwargs: Keywords) -> Hashable:
    """A flag such as `inplace` may decide whether a kernel writes, so each setting is tested by itself."""
    return kernel, *(value for value in (*args, *kwargs.values()) if isinstance(value, (bool, str)))


@lru_cache(maxsize=4096)
def _classify(function: Any) -> tuple[FindTensors | None, bool]:
    """How to find the arguments that `function` says it writes, and whether it is a kernel."""
    if overloads := compat.overloads(function):
        mutating = [op for op in overloads if compat.is_mutating(op)]
        is_kernel = not _TRUSTED.fullmatch(overloads[0].namespace)
        return (partial(_declared_writes, mutating) if mutating else None), is_kernel
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = function.__self__
        attribute = getattr(getattr(attribute, "fget", attribute), "__name__", "")
        return (
            _first_argument if (name, attribute) == ("__set__", "data") else None
        ), attribute in _RAW_ACCESS
    if "batch_norm" in name or "instance_norm" in name:
        return _running_statistics, False
    is_collective = getattr(function, "__module__", None) == "torch.distributed.distributed_c10d"
    if is_collective or (_IN_PLACE.fullmatch(name) and name != "requires_grad_"):
        return _first_argument, False
    return None, name in _RAW_ACCESS


def _declared_writes(overloads: list[compat.Operator], args: Arguments, kwargs: Keywords) -> Any:
    return [compat.written_tensors(op, args, kwargs) for op in overloads]


def _first_argument(args: Arguments, kwargs: Keywords) -> Any:
    return args[0] if args else kwargs


def _running_statistics(args: Arguments, kwargs: Keywords) -> Any:
    return [tensor for tensor in tensors_in((args, kwargs)) if tensor.ndim == 1]
