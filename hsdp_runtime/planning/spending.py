"""Predicts what "auto" makes of spare memory, from the step with none to spare and that with no limit."""

from dataclasses import replace
from typing import Any

from .cluster import Cluster, recompute_cost
from .ledger import Role
from .report import Estimate
from .settings import Settings

#: What memory can be spent on, with the work that it saves.
_SAVES = {
    Role.GATHERED: ("shard_bytes", "copied_bytes"),
    Role.ACTIVATIONS: ("recomputed_flops", "recomputed_bytes"),
}


def after_spending(leanest: Estimate, fastest: Estimate, settings: Settings, cluster: Cluster) -> Estimate:
    """Each use of memory saves work in proportion to its bytes, and the one that saves more comes first."""
    if cluster.device_holds(fastest):
        return replace(fastest, host_bytes=leanest.host_bytes)  # the first steps are lean
    place = fastest.peak_at if fastest.peak_at in leanest.peaks else leanest.peak_at
    parts = dict(leanest.peaks[place])
    gathered = max(fastest.parts[Role.GATHERED.value] - parts[Role.GATHERED.value], 1)
    wanted = {
        Role.GATHERED: gathered,
        Role.ACTIVATIONS: max(fastest.peak_bytes - sum(parts.values()) - gathered, 1),
    }
    seconds = {
        Role.GATHERED: cluster.traffic_cost(settings, leanest) - cluster.traffic_cost(settings, fastest),
        Role.ACTIVATIONS: recompute_cost(leanest) - recompute_cost(fastest),
    }
    work: dict[str, Any] = {}
    for role in sorted(wanted, key=lambda role: -seconds[role] / wanted[role]):
        spent = min(wanted[role], cluster.usable - sum(parts.values()))
        parts[role.value] += spent
        for name in _SAVES[role]:
            saved = getattr(leanest, name) - getattr(fastest, name)
            work[name] = getattr(leanest, name) - saved * spent // wanted[role]
    return replace(leanest, parts=parts, peak_at=place, peaks={}, **work)
