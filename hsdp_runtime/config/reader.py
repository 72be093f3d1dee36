"""YAML to plain data, within limits. No tag builds an object, and no key may appear twice."""

import os
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from typing import Any

import yaml

from ..errors import HSDPError

MAX_BYTES = 2**20
MAX_DEPTH = 16
#: Keys and values, counting those that aliases repeat.
MAX_ITEMS = 10_000

_STANDARD = "tag:yaml.org,2002:"
_TAGS = {_STANDARD + name for name in ("map", "seq", "str", "int", "float", "bool", "null")}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?\d+(_\d+)*", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise HSDPError(f"cannot be read: {getattr(error, 'strerror', error)}.") from error
    if len(content) > MAX_BYTES:
        raise HSDPError("is larger than 1 MiB, the limit for a configuration.")
    try:
        text = content.decode("utf-16" if content.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
        # Text pasted from a web page has no-break spaces, which YAML takes for letters.
        root = _Composer(text.replace("\N{NO-BREAK SPACE}", " ")).get_single_node()
    except (UnicodeDecodeError, yaml.reader.ReaderError) as error:
        raise HSDPError(f"is not plain text ({error.reason}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise HSDPError(f"{where}not valid YAML: {problem}.{hint}") from error
    return None if root is None else _Converter().convert(root, (), 0)


def parse_scalar(text: str) -> Any:
    """As in YAML 1.2, where `1e-4` is a number, `010` is ten, and `off` is a word until a switch reads it."""
    word = text.lower()
    if len(word) > 100:
        return text
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else _WORDS.get(word, text)


def _check_size(depth: int, items: int) -> None:
    if depth > MAX_DEPTH:
        raise HSDPError(f"is nested more than {MAX_DEPTH} levels deep, or an alias contains itself.")
    if items > MAX_ITEMS:
        raise HSDPError(f"has more than {MAX_ITEMS} keys and values once its aliases are expanded.")


class _Composer(yaml.BaseLoader):
    """Stops at the limits while it reads, so that a hostile file costs no time."""

    _depth = _items = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._items += 1
        _check_size(self._depth, self._items)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Converter:
    _items = 0

    def convert(self, node: yaml.Node, path: tuple[str, ...], depth: int) -> Any:
        self._items += 1
        _check_size(depth + 1, self._items)
        if node.tag not in _TAGS:
            raise _error(node, path, f"the tag {node.tag:.80} is not allowed. Write a plain value")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else parse_scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert(item, path, depth + 1) for item in node.value]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = str(self.convert(key_node, path, depth + 1)) if key_node.id == "scalar" else None
            if key is None:
                raise _error(key_node, path, "a key must be a name")
            if key in own:
                raise _error(key_node, (*path, key), "this key appears twice. Keep one")
            own[key] = self.convert(value_node, (*path, key), depth + 1)
        merged = own.pop("<<", [])
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                raise _error(node, (*path, "<<"), "only sections can be merged")
            inherited = source | inherited
        return inherited | own


def _error(node: yaml.Node, path: tuple[str, ...], problem: str) -> HSDPError:
    return HSDPError(f"line {node.start_mark.line + 1}: {'.'.join(path):.200}: {problem}.")
