"""YAML to plain data, within limits. No tag builds an object, and no key may appear twice."""

import os
import re
from itertools import chain
from typing import Any

import yaml

from ..errors import HSDPError

MAX_BYTES = 2**20
# These three count what aliases repeat. An item is a key or a value.
MAX_DEPTH, MAX_ITEMS, MAX_TEXT = 16, 10_000, 16 * 2**20

_STANDARD = "tag:yaml.org,2002:"
_TAGS = {None, "!", *(_STANDARD + name for name in ("map", "seq", "str", "int", "float", "bool", "null"))}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII)


def read_yaml(path: str | os.PathLike[str]) -> Any:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise HSDPError("is larger than 1 MiB, the limit for a configuration.")
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise HSDPError(f"is not plain text ({error.reason}). Save it as UTF-8.") from error
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        problem = ", ".join(filter(None, (error.context, error.problem)))
        raise HSDPError(f"{where}not valid YAML: {problem:.200}.{hint}") from error
    except (OSError, ValueError) as error:
        raise HSDPError(f"cannot be read: {getattr(error, 'strerror', error)}.") from error


def parse_scalar(text: str) -> Any:
    """As in YAML 1.2, where `1e-4` is a number, `010` is ten, and `off` is a word until a switch reads it."""
    word = text.lower()
    if len(word) <= 100 and _NUMBER.fullmatch(word):
        return float(word) if "." in word or "e" in word else int(word)
    return _WORDS.get(word, text)


class _Loader(yaml.SafeLoader):
    """PyYAML decodes, parses and merges. The limits are checked as it reads, before anything is built."""

    # Without these tables PyYAML ignores tags and the scalars of YAML 1.1, and calls `construct_scalar`.
    yaml_constructors = yaml_implicit_resolvers = {}  # noqa: RUF012

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Text pasted from a web page has no-break spaces, which YAML takes for letters.
        self.buffer = self.buffer.removeprefix("\N{BYTE ORDER MARK}").replace("\N{NO-BREAK SPACE}", " ")
        self._path: list[str] = []
        self._items = self._text = 0

    def construct_scalar(self, node: Any) -> Any:
        return node.value if node.style else parse_scalar(node.value)

    def fetch_more_tokens(self) -> None:
        try:
            super().fetch_more_tokens()
        except (ValueError, OverflowError) as error:  # PyYAML gives numbers to chr() and int() unchecked.
            problem = f"an escape or a version number is out of range ({error})"
            raise self._error(self.get_mark(), problem) from error

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self._path.append(index.value if isinstance(index, yaml.ScalarNode) else "")
        if getattr(event, "tag", None) not in _TAGS:
            raise self._error(event.start_mark, f"the tag {event.tag:.80} is not allowed. Leave it out")
        is_alias = isinstance(event, yaml.AliasEvent)
        self._count(self.anchors.get(event.anchor, event) if is_alias else event, len(self._path))
        node = super().compose_node(parent, index)
        self._path.pop()
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, entries = super().compose_mapping_node(anchor), {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key.start_mark, "a key must be a name")
            if (name := str(self.construct_scalar(key))) in entries:
                raise self._error(key.start_mark, "this key appears twice. Keep one", name)
            tag = _STANDARD + ("merge" if name == "<<" else "str")
            entries[name] = yaml.ScalarNode(tag, name, key.start_mark, key.end_mark, style='"'), value
        node.value = list(entries.values())
        return node

    def _count(self, item: Any, depth: int) -> None:
        """Count the event that starts a node, or all of the node that an alias repeats."""
        value = getattr(item, "value", "")
        self._items += 1
        self._text += len(value)
        if depth > MAX_DEPTH or item.end_mark is None:  # A node has no end mark while it is being read.
            raise HSDPError(f"is nested more than {MAX_DEPTH} levels deep, or an alias contains itself.")
        if self._items > MAX_ITEMS or self._text > MAX_TEXT:
            excess = f"{MAX_ITEMS} keys and values" if self._items > MAX_ITEMS else "16 MiB of text"
            raise self._error(self.get_mark(), f"the file has more than {excess} once aliases are expanded")
        if isinstance(item, yaml.CollectionNode):
            for child in chain(*value) if isinstance(item, yaml.MappingNode) else value:
                self._count(child, depth + 1)

    def _error(self, mark: Any, problem: str, key: str = "") -> HSDPError:
        path = ".".join(filter(None, [*self._path, key]))
        return HSDPError(f"line {mark.line + 1}: {path or 'top level':.200}: {problem}.")
