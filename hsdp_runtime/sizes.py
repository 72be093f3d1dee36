"""Amounts of memory, given as a number of bytes or as text such as "12GiB"."""

import re
import reprlib
import sys
from contextlib import suppress

from .errors import HSDPError

_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
# No two parts of this pattern can match the same character, so long text takes linear time.
_TEXT = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
#: A smaller number is most likely meant as a percentage, or as GiB.
_LEAST_LIMIT = 1024


def parse_bytes(size: object, name: str, allow_zero: bool = False) -> int:
    """The bytes that `size` stands for. `name` is the option that an error names.

    `allow_zero` admits the number 0. Text such as "0GiB" is always admitted.
    """
    count: float | None = None
    if isinstance(size, str):
        match = _TEXT.fullmatch(size.strip().lower())
        if match and match[2] in _UNITS:
            count = float(match[1]) * _UNITS[match[2]]
    elif isinstance(size, int | float) and not isinstance(size, bool):
        count = size
    expected = f'a {"" if allow_zero else "positive "}number of bytes or text such as "12GiB" or "500MB"'
    if count is not None and abs(count) > sys.float_info.max:
        raise HSDPError(f"{name} is out of range. It must be {expected}.")
    # A number between 0 and 1 is most likely meant as a share of something, so it is refused.
    if count is not None and (count >= 1 or isinstance(size, str) or (allow_zero and count == 0)):
        return int(count)
    raise HSDPError(f"{name} must be {expected}, not {reprlib.repr(size)}.")


def parse_limit(limit: object) -> int | float:
    """`memory_limit` as bytes, or as a float for a share of the device, such as 0.8 or "80%"."""
    share = limit
    if isinstance(limit, str) and (match := re.fullmatch(r"(\d{1,3}(?:\.\d*)?) ?%", limit.strip())):
        share = float(match[1]) / 100
    elif isinstance(limit, str) and re.fullmatch(r"[01]?\.\d+", limit.strip()):
        share = float(limit)
    if isinstance(share, int | float) and not isinstance(share, bool) and 0 < share <= 1:
        return float(share)
    with suppress(HSDPError):
        if (count := parse_bytes(limit, "memory_limit")) >= _LEAST_LIMIT:
            return count
    raise HSDPError(
        'memory_limit must be a size such as "60GiB", a number of bytes, or a share of the device such as '
        f'0.8 or "80%", not {reprlib.repr(limit)}.'
    )


def format_bytes(count: int) -> str:
    power = min(4, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{count} B"
