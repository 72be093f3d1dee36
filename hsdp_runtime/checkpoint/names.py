"""The names under which a checkpoint knows parameters and buffers."""

from collections import Counter
from collections.abc import Iterable

from ..compat.dcp import WRAPPER_NAMES
from ..errors import HSDPError
from .ranks import ModelRanks


def plain_name(name: str) -> str:
    """The name without the parts that wrappers such as `torch.compile` add."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def listed(names: Iterable[str]) -> str:
    first, *others = names
    return f"'{first}'" + (f" and {len(others)} more" if others else "")


def name_clash(names: Iterable[str]) -> HSDPError:
    return HSDPError(
        f"Several stages of the pipeline have {listed(names)}. Each stage must keep the names that its "
        "parameters have in the whole model, and drop the modules of the other stages."
    )


class StageNames:
    """The names in all stages of a pipeline. Making one is a collective."""

    def __init__(self, ranks: ModelRanks, names: Iterable[str], param_names: Iterable[str]) -> None:
        own = [list(names), list(param_names)]
        stages = [own]
        if ranks.stage_count > 1:
            mine = [*own, ranks.stage] if ranks.index == ranks.stage_start else None
            stages = [each[:2] for each in ranks.distinct(mine) if each]
        #: The keys of the whole model's `state_dict()`.
        self.names = dict.fromkeys(name for names, _ in stages for name in names)
        self._holders = Counter(name for _, param_names in stages for name in param_names)

    def require_unique(self) -> None:
        """Several stages may have a buffer, such as a rotary table, but only one may have a parameter."""
        if repeated := [name for name, count in self._holders.items() if count > 1]:
            raise name_clash(repeated)
