"""Python values as JSON that keeps their types. Decoding builds nothing but the types listed here."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.torch_version import TorchVersion

from ..errors import HSDPError

#: JSON as it is for None, bool, int, str, finite floats and lists; else an object with a "type".
Node = Any

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_NAMES = {kind: name for name, kind in (_COLLECTIONS | _MAPPINGS).items()} | {defaultdict: "dict"}


def torch_name(constant: torch.dtype | torch.layout) -> str:
    return str(constant).removeprefix("torch.")


def torch_constant(name: str) -> Any:
    constant = vars(torch).get(name)
    if not isinstance(constant, torch.dtype | torch.layout):
        raise HSDPError(f"The checkpoint uses torch.{name}, which is no dtype or layout of this torch.")
    return constant


_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "path": Path,
    "dtype": torch_constant,
    "device": torch.device,
}


def _as_text(value: Any) -> tuple[str, str] | None:
    if type(value) in (float, complex, torch.device):
        return type(value).__name__, str(value)
    if type(value) is bytes:
        return "bytes", base64.b64encode(value).decode()
    if isinstance(value, torch.dtype):
        return "dtype", torch_name(value)
    return ("path", str(value)) if isinstance(value, Path) else None


def encode(value: Any, key: str, store: Callable[[torch.Tensor, str], Node]) -> Node:
    """`key` says where `value` is in the saved state. `store` takes its tensors."""
    kind = type(value)
    if value is None or kind in (bool, int, str, TorchVersion) or (kind is float and math.isfinite(value)):
        return value
    if isinstance(value, torch.Tensor):
        return store(value, key)
    if text := _as_text(value):
        return {"type": text[0], "text": text[1]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUMm":
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = list(value.shape) if kind is np.ndarray else None
        return {"type": "numpy", "dtype": value.dtype.str, "shape": shape, "bytes": store(raw, key)}
    if _NAMES.get(kind) in _MAPPINGS:
        items = [
            [encode(name, key, store), encode(item, f"{key}.{name}", store)] for name, item in value.items()
        ]
        return {"type": _NAMES[kind], "items": items}
    if kind in _NAMES or kind in (list, deque):
        items = [encode(item, f"{key}.{index}", store) for index, item in enumerate(value)]
        if kind is deque:
            return {"type": "deque", "items": items, "maxlen": value.maxlen}
        return items if kind is list else {"type": _NAMES[kind], "items": items}
    remedy = (
        "its state_dict()" if hasattr(value, "state_dict") else "numbers, strings, tensors, lists or dicts"
    )
    raise HSDPError(f"'{key}' is a {kind.__name__}, which only a pickle could hold. Pass {remedy} instead.")


def decode(node: Node, fetch: Callable[[Node], torch.Tensor]) -> Any:
    """The value that `encode` was given. `fetch` is called with what `store` returned."""
    if isinstance(node, list):
        return [decode(item, fetch) for item in node]
    if not isinstance(node, dict):
        return node
    kind = node["type"]
    if kind == "tensor":
        return fetch(node)
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](node["text"])
    if kind == "numpy":
        shape = node["shape"]
        array = np.frombuffer(fetch(node["bytes"]).numpy(), np.dtype(node["dtype"]))
        return array[0] if shape is None else array.reshape(shape)
    items = decode(node["items"], fetch)
    if kind == "deque":
        return deque(items, node["maxlen"])
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _COLLECTIONS[kind](items)


def is_tensor(node: Node) -> bool:
    return isinstance(node, dict) and node["type"] == "tensor"
