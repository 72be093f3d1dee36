"""Changes what one object of a library does for a while, without touching its class."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch import nn


@contextmanager
def overriding(target: object, **attributes: Any) -> Iterator[None]:
    """A copy of a module that is made meanwhile, as for a moving average, gets none of these attributes."""
    own = vars(target)

    def restore() -> None:
        for name in attributes:
            own.pop(name, None)
        own.update(before)

    def state_for_a_copy() -> dict[str, Any]:
        restore()
        try:
            return dict(cast(nn.Module, target).__getstate__())
        finally:
            own.update(attributes)

    if isinstance(target, nn.Module):
        attributes["__getstate__"] = state_for_a_copy
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        restore()
        attributes.clear()  # `state_for_a_copy` would otherwise keep the module in a cycle
