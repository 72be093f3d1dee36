"""Where spare memory saves most time: on a layer's activations, or on a unit's gathered weights.

Times are modelled from sizes and counted in FLOPs, so that all ranks and all runs choose alike.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..model.memory import Unit, gathered_bytes, trained_share
from ..recompute.knapsack import cheapest_plan
from ..recompute.tracker import Choice, Cost, LayerState

#: A device computes about this many FLOPs while a byte is gathered: 220 TFLOP/s over 137 GB/s on a 910B,
#: and 650 over 330 on an H100.
_FLOPS_FOR_A_BYTE = 1800
#: Work that is hidden behind other work still slows it by about this share of its own time.
_CONTENTION = 0.05
_NO_LAYER: dict[Choice, Cost] = {"full": Cost(0, 0)}


class Spending(NamedTuple):
    choices: dict[LayerState, Choice]
    kept: list[Unit]
    #: Beyond what fully checkpointed layers hold.
    activation_bytes: int
    gathered_bytes: int

    @property
    def bytes(self) -> int:
        return self.activation_bytes + self.gathered_bytes


def spend(
    spare: int,
    layers: Mapping[LayerState, dict[Choice, Cost]],
    units: Sequence[Unit],
    may_keep: Sequence[Unit],
    accumulates: bool,
) -> Spending:
    """A layer that is a unit is planned as one, since its replay can hide its traffic and the reverse."""
    by_name = {unit.name: unit for unit in units}
    pairs: list[tuple[LayerState | None, Unit | None]] = [
        (layer, by_name.pop(layer.name, None)) for layer in layers
    ]
    pairs += [(None, unit) for unit in may_keep if by_name.get(unit.name) is unit]
    options = []
    for layer, unit in pairs:
        costs = layers[layer] if layer else _NO_LAYER
        timing = _Timing(costs["full"].flops, unit, unit is units[-1], accumulates)
        stays = unit is not None and unit not in may_keep and not unit.policy.reshards_after_forward
        options.append(
            {
                (choice, keeps): Cost(
                    max(0, cost.bytes - costs["full"].bytes)
                    + (gathered_bytes(unit) if unit and keeps else 0),
                    timing.of(cost.flops, keeps or stays),
                )
                for choice, cost in costs.items()
                for keeps in {False, unit in may_keep}
            }
        )
    chosen = list(zip(pairs, options, cheapest_plan(options, max(0, spare)) or (), strict=True))
    kept = [unit for (_, unit), _, (_, keeps) in chosen if unit and keeps]
    total, of_weights = sum(costs[key].bytes for _, costs, key in chosen), sum(map(gathered_bytes, kept))
    choices = {layer: choice for (layer, _), _, (choice, _) in chosen if layer}
    return Spending(choices, kept, total - of_weights, of_weights)


class _Timing:
    """One micro-batch of a layer, a unit, or both. Its traffic overlaps its compute."""

    def __init__(self, flops: int, unit: Unit | None, is_last: bool, accumulates: bool) -> None:
        self._flops, self._accumulates = flops, accumulates
        self._gather, self._trained, self._gathers_again = 0, 1.0, False
        if unit is not None:
            self._gather, self._trained = _FLOPS_FOR_A_BYTE * gathered_bytes(unit), trained_share(unit)
            self._gathers_again = unit.structure.backward_reads_weights and not (unit.is_root or is_last)

    def of(self, replayed_flops: int, keeps: bool) -> int:
        forward = self._flops, self._gather * (not (keeps and self._accumulates))
        backward = (
            self._flops * (1 + self._trained) + replayed_flops,
            self._gather * (self._trained + (self._gathers_again and not keeps)),
        )
        # The compute of a unit that is no layer has not been measured. It is taken to hide the traffic.
        exposed = max(forward) + max(backward) if self._flops else 0
        return int(exposed + _CONTENTION * (sum(forward) + sum(backward)))
