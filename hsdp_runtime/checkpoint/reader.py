"""Reads one rank's state into host memory, in whatever layout the rank has now."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..compat import dcp
from ..compat.tensors import local_of, make_dtensor, spec_of
from ..errors import HSDPError
from .pieces import empty_on_host, holders, piece_of
from .ranks import ModelRanks
from .values import Node, decode, torch_constant
from .writer import rank_key


class Reader:
    def __init__(
        self,
        folder: Path,
        manifest: dict[str, Any],
        ranks: ModelRanks,
        dp_ranks: list[int],
        params: Mapping[str, torch.Tensor],
    ) -> None:
        file = folder / dcp.METADATA_FILE
        try:
            self._storage = dcp.Storage(folder)
        except Exception as error:
            raise HSDPError(f"'{file}' cannot be read: {error}.") from error
        for name in {dcp.METADATA_FILE, *self._storage.files}.difference(manifest["files"]):
            raise HSDPError(f"'{file}' needs {name!r}, for which the manifest has no checksum.")
        self._ranks, self._params = ranks, params
        self._saved_dp_ranks: list[int] = manifest["seats"]
        self._same_set_up = dp_ranks == self._saved_dp_ranks
        #: Whether no rank that saved had this data-parallel rank. It then reads the first rank's values.
        self.is_new_rank = ranks.dp_rank not in self._saved_dp_ranks
        self._saved_index = 0 if self.is_new_rank else self._saved_dp_ranks.index(ranks.dp_rank)

    def has(self, key: str) -> bool:
        return key in self._storage.tensors

    def was_common(self, key: str) -> bool:
        """Whether several ranks saved `key`, all with the same value."""
        others = range(1, len(self._saved_dp_ranks))
        return bool(others) and not any(self.has(rank_key(key, index)) for index in others)

    def _stored_key(self, node: Node, like: torch.Tensor | None) -> str:
        ranks, index = self._ranks, 0
        if isinstance(like, DTensor) == node.get("distributed", False) and self._same_set_up:
            index = ranks.global_ranks.index(min(holders(like, ranks.global_ranks[ranks.index])))
        elif not (isinstance(like, DTensor) or node.get("distributed")):
            index = self._saved_index
        key = rank_key(node["key"], index)
        return key if self.has(key) else node["key"]

    def describe(self, node: Node, like: torch.Tensor | None = None) -> tuple[torch.dtype, torch.Size]:
        return self._storage.tensors[self._stored_key(node, like)]

    def tensor(self, node: Node, like: torch.Tensor | None = None) -> torch.Tensor:
        """Read a tensor to the host. It is sharded like `like` if that is a DTensor, and else unsharded."""
        dtype, shape = self.describe(node, like)
        tensor = empty_on_host(shape, dtype, like)
        self._storage.read(self._stored_key(node, like), piece_of(tensor, node["key"]))
        return tensor.to_sparse(layout=torch_constant(node["layout"])) if "layout" in node else tensor

    def json(self, key: str) -> Any:
        return json.loads(self.tensor({"key": key}).numpy().tobytes())

    def decode(self, node: Node) -> Any:
        """Read a saved value. A tensor that was sharded like a parameter takes that one's present layout."""
        return decode(node, self._like_its_parameter)

    def _like_its_parameter(self, node: Node) -> torch.Tensor:
        param = self._params.get(node.get("like"))
        tensor = self.tensor(node, param)
        if isinstance(param, DTensor) and not param.is_meta:
            return make_dtensor(local_of(tensor).to(local_of(param).device), spec_of(tensor))
        return tensor
