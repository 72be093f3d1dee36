"""Describes a folder that `torch.distributed.checkpoint.save` wrote in the terms of our own checkpoints.

Such a folder holds one nested dict, whose keys the saving program chose. The model and the optimizers are
recognised by their contents, as `get_state_dict` makes them. All else becomes `extra`.
"""

import io
import pickle
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..compat import dcp
from ..errors import HSDPError
from .manifest import DamagedCheckpoint
from .names import listed, plain_name
from .values import Node
from .writer import EXTRA_KEY, MODEL_KEY, OPTIMIZERS_KEY

#: Nested dicts whose leaves are keys in the storage. A list is a dict whose keys are its positions.
Tree = dict[Any, Any]


def verify_archive(folder: Path, name: str, start: int, length: int) -> None:
    """No manifest has checksums for these bytes, but `torch.save` wrote them as a zip archive, which has."""
    file = folder / name
    if file.parent != folder or not file.is_file():
        raise DamagedCheckpoint(f"{name!r} is missing from '{folder}'.")
    with open(file, "rb") as stream:
        stream.seek(start)
        data = io.BytesIO(stream.read(length))
    try:
        with zipfile.ZipFile(data) as archive:
            for member in archive.infolist():
                if member.CRC:  # torch can be told to write none
                    archive.read(member)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise DamagedCheckpoint(
            f"'{file}' is truncated or corrupted, or is not in the default format of torch's writer: {error}."
        ) from error


def structure_of(
    storage: dcp.Storage, names: Collection[str], params: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """`names` are the keys of the whole model's `state_dict()`, and `params` are this rank's parameters."""
    tree: Tree = {}
    for key, (*parents, last) in storage.paths.items():
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = key
    nodes = _Nodes(storage, params)
    optimizers = [nodes.optimizer(each) for each in _take_optimizers(tree)]
    state = {plain_name(name): nodes.of(value) for name, value in _take_model(tree, names, storage).items()}
    return {
        MODEL_KEY: {"state": state, "transient": {}},
        OPTIMIZERS_KEY: optimizers,
        EXTRA_KEY: nodes.of(tree) if _prune(tree) else None,
    }


def _branches(tree: Tree, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Tree]]:
    yield path, tree
    for key, value in list(tree.items()):
        if isinstance(value, dict):
            yield from _branches(value, (*path, key))


def _prune(tree: Tree) -> Tree:
    """Remove the branches that have no leaves left."""
    for key in [key for key, value in tree.items() if isinstance(value, dict) and not _prune(value)]:
        del tree[key]
    return tree


def _take_optimizers(tree: Tree) -> Iterator[Tree]:
    for _, branch in _branches(tree):
        parts = {key: str(key).partition(".")[0] for key in branch}
        if "param_groups" in parts.values():
            yield {key: branch.pop(key) for key, part in parts.items() if part in ("state", "param_groups")}


def _take_model(tree: Tree, names: Collection[str], storage: dcp.Storage) -> Tree:
    def fit(path: tuple[Any, ...], branch: Tree) -> tuple[int, bool]:
        # A moving average of the weights has the same names, so the key "model" decides between equals.
        return sum(plain_name(str(key)) in names for key in branch), not path or path[-1] == "model"

    best = max(fit(*each) for each in _branches(tree))
    (path, branch), *others = (each for each in _branches(tree) if fit(*each) == best)
    if names and not best[0]:
        raise HSDPError(
            f"The checkpoint is of a different model: it lacks {listed(names)}. "
            f"It has {listed(storage.paths)}."
        )
    if names and others:
        first, second = (".".join(map(str, each)) for each in (path, others[0][0]))
        raise HSDPError(f"Both '{first}' and '{second}' fit this model. Save the right one as 'model'.")
    # At the top level, the model's entries stand among others, whose names have no dots.
    keys = [key for key in branch if path or plain_name(key) in names or "." in key]
    return {key: branch.pop(key) for key in keys}


class _Nodes:
    """Turns branches of the tree into the nodes that `values.decode` reads."""

    def __init__(self, storage: dcp.Storage, params: Mapping[str, torch.Tensor]) -> None:
        self._storage, self._params = storage, params

    def of(self, value: Tree | str) -> Node:
        if isinstance(value, dict):
            if value and all(isinstance(key, int) for key in value):
                return [self.of(value[key]) for key in sorted(value)]
            return {"type": "dict", "items": [[key, self.of(item)] for key, item in value.items()]}
        if value not in self._storage.tensors:
            return {"type": "deferred", "read": lambda: self._read_object(value)}
        name = self._storage.paths[value][-1]
        param = self._params.get(name) if isinstance(name, str) else None
        is_alike = param is not None and param.shape == self._storage.tensors[value][1]
        return {"type": "tensor", "key": value, "like": name if is_alike else None}

    def _read_object(self, key: str) -> Any:
        try:
            return self._storage.read_object(key)
        except pickle.UnpicklingError as error:
            raise HSDPError(
                f"'{key}' is a pickled object, and loading it could run any code. If you trust it, "
                f"allow its classes with torch.serialization.add_safe_globals. {error}"
            ) from error

    def optimizer(self, tree: Tree) -> dict[str, Any]:
        if "param_groups" in tree:
            state = {plain_name(name): entries for name, entries in tree.get("state", {}).items()}
            saved_groups = tree["param_groups"].values() if isinstance(tree["param_groups"], dict) else ()
            groups = [(self._names(group.pop("params")), group) for group in saved_groups]
        else:  # flatten_optimizer_state_dict=True gives keys such as "param_groups.head.weight.lr"
            by_part: Tree = {"state": {}, "param_groups": {}}
            for flat, value in tree.items():
                part, *name, key = flat.split(".")
                by_part[part].setdefault(plain_name(".".join(name)), {})[key] = value
            state = by_part["state"]
            groups = [([name], options) for name, options in by_part["param_groups"].items()]
        return {
            "class": None,
            "groups": [{"params": names, "options": self.of(options)} for names, options in groups],
            "state": {name: self.of(entries) for name, entries in state.items()},
            # The folder does not say which state was sharded, so its shape has to.
            "whole": list(state),
            "other_state": self.of({}),
            "other": self.of({}),
        }

    def _names(self, key: str) -> list[str]:
        """A plain `optimizer.state_dict()` has numbers here, which then match no parameter."""
        return [plain_name(str(name)) for name in self._read_object(key)]
