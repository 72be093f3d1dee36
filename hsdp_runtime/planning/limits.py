"""Limits on the work that a config.json can ask for. They count and do not time, so all hosts agree."""

import resource
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import psutil
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from ..errors import HSDPError

#: Building a Llama runs about 6,000 lines of Python for each layer.
_MOST_LINES = 8_000_000
_MOST_BYTES = 2**31
_MOST_CALLS = 200
_ADVICE = "Check the counts in the config. If they are right, use hsdp_runtime.estimate()"


class _TooManyLines(BaseException):
    """It is no `Exception`, so that the code which is being counted does not catch it."""


@contextmanager
def limited_building() -> Iterator[None]:
    """Raise if the block runs too many lines, or takes too much memory, as `[x] * count` can in one line."""
    lines = 0

    def count(*_: Any) -> Any:
        nonlocal lines
        lines += 1
        if lines > _MOST_LINES:
            raise _TooManyLines
        return count

    tracer, limits = sys.gettrace(), resource.getrlimit(resource.RLIMIT_AS)
    ceiling = psutil.Process().memory_info().vms + _MOST_BYTES
    try:
        if not 0 <= limits[0] < ceiling:
            resource.setrlimit(resource.RLIMIT_AS, (ceiling, limits[1]))
        sys.settrace(count)
        yield
    except (_TooManyLines, MemoryError):
        raise HSDPError(f"this model takes more work to build than one of 1,000 layers. {_ADVICE}") from None
    finally:
        sys.settrace(tracer)
        resource.setrlimit(resource.RLIMIT_AS, limits)


def limited_forward() -> AbstractContextManager[Any]:
    """Raise if the block calls one layer too often. A model that shares its layers is quick to build."""
    calls = Counter[nn.Module]()

    def count(module: nn.Module, args: Any) -> None:
        calls[module] += 1
        if calls[module] == _MOST_CALLS + 1 and any(module.children()):
            raise HSDPError(
                f"a forward runs one {type(module).__name__} over {_MOST_CALLS:,} times. {_ADVICE}"
            )

    return register_module_forward_pre_hook(count)
