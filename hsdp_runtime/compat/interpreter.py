"""What the loops that run in every step assume about CPython. Only their speed depends on it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

Item = TypeVar("Item")

#: A copy of a list, to loop over objects that have left the processor's cache since their unit last ran.
#: Copying touches them in quick succession, so they load together, where a loop would wait for each in turn.
warmed: Callable[[Sequence[Item]], list[Item]] = list
