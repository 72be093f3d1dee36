"""The model's tensors in a checkpoint, for one process that has no model and reads them one at a time."""

from collections import ChainMap

import torch
from torch import nn

from ..errors import HSDPError
from ..huggingface.description import Description
from ..optim.loading import MAIN_KEY
from .frozen import is_left_out
from .model_state import DESCRIPTION, OPAQUE
from .names import listed
from .ranks import ModelRanks
from .reader import Reader
from .source import Source
from .values import Node, is_tensor
from .writer import MODEL_KEY, OPTIMIZERS_KEY, rank_key


class SavedWeights:
    """Of a tensor that differed between ranks, it has the first rank's. With `dtype`, floats are cast."""

    def __init__(self, source: Source, ranks: ModelRanks, dtype: torch.dtype | None) -> None:
        self._reader, self._stages, self._dtype = Reader(source, ranks, {}), source.stages, dtype
        stages = self._reader.json_of_each_stage(MODEL_KEY)
        self._nodes: dict[str, Node] = dict(ChainMap(*reversed([each["state"] for each in stages])))
        self._opaque = [name for each in stages for name in each.get(OPAQUE, ())]
        self.description: Description | None = stages[0].get(DESCRIPTION)
        self.left_out = {name: node["shape"] for name, node in self._nodes.items() if is_left_out(node)}
        states = {
            name: {key: value for key, value in node["items"] if isinstance(key, str)}
            for stage in self._reader.json_of_each_stage(OPTIMIZERS_KEY)
            for optimizer in stage
            for name, node in optimizer["state"].items()
        }
        #: The parameters that an optimizer has state for.
        self.trained = set(states)
        self._mains = {
            self._place(name): each[MAIN_KEY]
            for name, each in states.items()
            if MAIN_KEY in each and name in self._nodes
        }
        #: The shape and dtype of each tensor as it is read, on the meta device. Tied names hold one object.
        self.outline: dict[str, torch.Tensor] = {}
        by_place: dict[tuple[int, str], torch.Tensor] = {}
        for name in (name for name, node in self._nodes.items() if is_tensor(node)):
            stored, shape = self._reader.describe(self._nodes[name])
            is_cast = dtype is not None and stored.is_floating_point and stored.itemsize > 1
            blank = torch.empty(shape, dtype=dtype if is_cast else stored, device="meta")
            self.outline[name] = by_place.setdefault(self._place(name), blank)

    def _place(self, name: str) -> tuple[int, str]:
        return self._nodes[name].get("stage"), self._nodes[name].get("key")

    def read(self, name: str) -> torch.Tensor:
        """In another dtype than the weight's, it is made from the fp32 main parameter if there is one."""
        value, dtype = self._reader.tensor(self._nodes[name]).to_dense(), self.outline[name].dtype
        if dtype != value.dtype and (node := self._mains.get(self._place(name))):
            main = self._reader.tensor(node)
            # The program may have written the weight since the last step, and that counts.
            value = torch.where(main.to(value.dtype) == value, main, value, out=main)
        return value.to(dtype)

    def dtype_of(self, model: nn.Module | None) -> torch.dtype:
        """That of the first floating-point parameter, which transformers calls the model's."""
        names = self.outline if model is None else dict(model.named_parameters())
        floats = (self.outline[name] for name in names if name in self.outline)
        return next((each.dtype for each in floats if each.is_floating_point()), torch.float32)

    def misfit(self, model: nn.Module) -> str | None:
        """How the names or shapes of `model` differ from the saved ones."""
        own = {name: list(value.shape) for name, value in model.state_dict().items()}
        saved = {name: list(value.shape) for name, value in self.outline.items()} | self.left_out
        quantised = {name.partition(".quant_state.")[0] for name in saved if ".quant_state." in name}
        if missing := [name for name in own if name not in saved]:
            return f"the checkpoint lacks {listed(missing)}"
        scales = tuple(f"{name}." for name in quantised)
        if unknown := [name for name in saved if name not in own and not name.startswith(scales)]:
            return f"the model lacks {listed(unknown)}"
        for name in (name for name in own if own[name] != saved[name] and name not in quantised):
            return f"'{name}' is {own[name]} in the model and {saved[name]} in the checkpoint"
        return None

    def require_plain_values(self) -> None:
        if self._opaque:
            raise HSDPError(
                f"{listed(self._opaque)} are the packed bytes of a tensor subclass, which safetensors cannot "
                "hold. Call load() in a program, and use torch.save on the result of full_state_dict()."
            )
        if self._dtype and any(".quant_state." in name for name in self.outline):
            raise HSDPError("A cast would destroy the checkpoint's quantised weights. Leave out --dtype.")

    def check_values(self, model: nn.Module | None) -> list[str]:
        """Raise if ranks had different parameters under one name. Returns notes on what else is lost."""
        params = self.trained.union(dict(model.named_parameters()) if model else ())
        differing = [name for name in self.outline if self._differs(self._nodes[name])]
        if lost := [name for name in differing if name in params or self._nodes[name].get("distributed")]:
            raise HSDPError(
                f"The ranks had different values of {listed(lost)}, and the files could hold only one. "
                "Call load() on as many ranks, and save each rank's values yourself."
            )
        notes = (
            [f"The ranks had different values of {listed(differing)}. The first's were taken."]
            if differing
            else []
        )
        if others := [name for name in self._nodes if name not in self.outline and name not in self.left_out]:
            notes.append(f"Left out {listed(others)}, since safetensors holds only tensors.")
        return notes

    def _differs(self, node: Node) -> bool:
        first = self._stages.index(node["stage"])
        peers = (
            index for index, stage in enumerate(self._stages) if stage == node["stage"] and index != first
        )
        return any(self._reader.has(rank_key(node["key"], index)) for index in peers)
