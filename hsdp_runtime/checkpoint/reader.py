"""Reads one rank's state into host memory, in whatever layout the rank has now."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..compat.tensors import local_of, make_dtensor, spec_of
from .pieces import empty_on_host, piece_of
from .ranks import ModelRanks
from .source import Source
from .values import Node, decode, restore_layout
from .writer import rank_key, stage_key


class Reader:
    """Making one is a collective."""

    def __init__(self, source: Source, ranks: ModelRanks, params: Mapping[str, torch.Tensor]) -> None:
        self._source, self._ranks, self._params = source, ranks, params
        saved, own = list(zip(source.stages, source.dp_ranks, strict=True)), (ranks.stage, ranks.dp_rank)
        self._same_set_up = all(ranks.distinct(len(saved) == ranks.size and saved[ranks.index] == own))
        self._saved_ranks, self._saved_stages = len(saved), max(source.stages) + 1
        #: Whether no rank that saved had this stage and data-parallel rank. It then reads another's values.
        self.is_new_rank = own not in saved
        self._own_stage = ranks.stage if ranks.stage < self._saved_stages else 0
        # For each saved stage, the index of its first rank, and of the one whose values this rank gets.
        self._firsts = [source.stages.index(stage) for stage in range(self._saved_stages)]
        self._peers = [
            saved.index((stage, ranks.dp_rank)) if (stage, ranks.dp_rank) in saved else first
            for stage, first in enumerate(self._firsts)
        ]
        self.is_plain_dcp = source.is_plain_dcp
        #: Whether the parameters may be divided between optimizers in another way than at the save.
        self.may_regroup = self._saved_stages > 1 or ranks.stage_count > 1 or source.is_plain_dcp

    def has(self, key: str) -> bool:
        return key in self._source.storage.tensors

    def was_common(self, key: str) -> bool:
        """Whether several ranks saved `key`, all with the same value."""
        others = range(1, self._saved_ranks)
        return bool(others) and not any(self.has(rank_key(key, index)) for index in others)

    def _stored_key(self, node: Node, like: torch.Tensor | None) -> str:
        stage = node.get("stage", self._own_stage)
        is_distributed, was_distributed = isinstance(like, DTensor), node.get("distributed", False)
        if self._same_set_up and stage == self._own_stage and is_distributed == was_distributed:
            index = self._ranks.owner_of(like)[0]
        else:
            index = (self._firsts if is_distributed or was_distributed else self._peers)[stage]
        key = rank_key(node["key"], index)
        return key if self.has(key) else node["key"]

    def describe(self, node: Node, like: torch.Tensor | None = None) -> tuple[torch.dtype, torch.Size]:
        return self._source.storage.tensors[self._stored_key(node, like)]

    def tensor(self, node: Node, like: torch.Tensor | None = None) -> torch.Tensor:
        """Read a tensor to the host. It is sharded like `like` if that is a DTensor, and else unsharded."""
        dtype, shape = self.describe(node, like)
        tensor = empty_on_host(shape, dtype, like)
        self._source.storage.read(self._stored_key(node, like), piece_of(tensor, node["key"]))
        return restore_layout(tensor, node)

    def json(self, key: str, stage: int | None = None) -> Any:
        """Read a part of the checkpoint's structure. Its tensors remember which stage saved them."""
        if key in self._source.structure:
            return self._source.structure[key]
        saved_by = self._own_stage if stage is None else stage

        def tag(node: dict[str, Any]) -> dict[str, Any]:
            return node | {"stage": saved_by} if node.get("type") == "tensor" else node

        return json.loads(self.tensor({"key": key, "stage": saved_by}).numpy().tobytes(), object_hook=tag)

    def json_of_each_stage(self, key: str) -> list[Any]:
        """What each stage saved as `key`, starting with this rank's own."""
        stages = sorted(range(self._saved_stages), key=lambda stage: stage != self._own_stage)
        return [self.json(stage_key(key, stage), stage) for stage in stages]

    def decode(self, node: Node) -> Any:
        """Read a saved value. A tensor that was sharded like a parameter takes that one's present layout."""
        return decode(node, self._like_its_parameter)

    def _like_its_parameter(self, node: Node) -> torch.Tensor:
        param = self._params.get(node.get("like"))
        tensor = self.tensor(node, param)
        if isinstance(param, DTensor) and not param.is_meta:
            return make_dtensor(local_of(tensor).to(local_of(param).device), spec_of(tensor))
        return tensor
