"""Patterns for the names of modules and parameters. Every option that takes one reads it here."""

from fnmatch import fnmatchcase

#: fnmatch can take minutes over a longer pattern, and no real name needs one.
_LONGEST = 1000


def name_matches(name: str, pattern: str) -> bool:
    """`*` stands for any text, dots included. So "*.mlp" finds an `mlp` at any depth, the top one too."""
    if not name or len(pattern) > _LONGEST:
        return False
    return fnmatchcase(name, pattern) or (pattern.startswith("*.") and fnmatchcase(name, pattern[2:]))
