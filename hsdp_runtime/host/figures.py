"""Ways to combine what the ranks bring to an exchange."""

from typing import Any

#: Integers by name, or further such dictionaries. A rank leaves out what it has not measured.
Figures = dict[str, Any]


def greatest(ours: Figures, theirs: Figures) -> Figures:
    """Every figure of either, and the greater where both have it."""
    merged = ours | theirs
    for name in ours.keys() & theirs.keys():
        merged[name] = (greatest if isinstance(ours[name], dict) else max)(ours[name], theirs[name])
    return merged


def unions(ours: list[list[Any]], theirs: list[list[Any]]) -> list[list[Any]]:
    """Each of our lists joined with its like among theirs. JSON has made lists of their tuples."""
    return [
        list({tuple(item) if isinstance(item, list) else item for item in (*some, *others)})
        for some, others in zip(ours, theirs, strict=True)
    ]
