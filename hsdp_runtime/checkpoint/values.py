"""Python values as JSON that keeps their types. Decoding builds nothing but the types listed here."""

import base64
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from functools import partial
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
# Decoding recurses, and must stay within Python's limit wherever `load` is called from.
_DEEPEST = 100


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


def encode(value: Any, key: str, store: Callable[[torch.Tensor, str], Node], depth: int = 0) -> Node:
    """`key` says where `value` is in the saved state. `store` takes its tensors."""
    if depth > _DEEPEST:
        raise HSDPError(f"'{key[:60]}…' contains itself, or is nested more than {_DEEPEST} levels deep.")
    kind, inner = type(value), partial(encode, store=store, depth=depth + 1)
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
        items = [[inner(name, key), inner(item, f"{key}.{name}")] for name, item in value.items()]
        return {"type": _NAMES[kind], "items": items}
    if kind in _NAMES or kind in (list, deque):
        items = [inner(item, f"{key}.{index}") for index, item in enumerate(value)]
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
        return _as_numpy(fetch(node["bytes"]).numpy().data, np.dtype(node["dtype"]), node["shape"])
    if kind == "deferred":  # never stored: it stands for an object in a plain DCP folder
        return node["read"]()
    items = decode(node["items"], fetch)
    if kind == "deque":
        return deque(items, node["maxlen"])
    return _MAPPINGS[kind](dict(items)) if kind in _MAPPINGS else _COLLECTIONS[kind](items)


def _as_numpy(data: memoryview, dtype: np.dtype, shape: list[int] | None) -> Any:
    if shape is None and dtype.kind in "SU":  # an array would drop a string's trailing zeros
        raw = bytes(data[: dtype.itemsize])
        return dtype.type(raw if dtype.kind == "S" else raw.decode("utf-32-le", "surrogatepass"))
    array = np.ndarray(shape or (), dtype, data)
    return array[()] if shape is None else array


def layout_fields(tensor: torch.Tensor) -> dict[str, Any]:
    """What `restore_layout` needs to know of a sparse tensor."""
    fields = {"layout": torch_name(tensor.layout), "dense_dim": tensor.dense_dim()}
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        shape = tensor.values().shape
        fields["blocksize"] = list(shape[: len(shape) - tensor.dense_dim()][-2:])
    return fields


def restore_layout(dense: torch.Tensor, node: Node) -> torch.Tensor:
    if "layout" not in node:
        return dense
    layout = torch_constant(node["layout"])
    return dense.to_sparse(layout=layout, blocksize=node.get("blocksize"), dense_dim=node.get("dense_dim"))


def is_tensor(node: Node) -> bool:
    return isinstance(node, dict) and node["type"] == "tensor"
