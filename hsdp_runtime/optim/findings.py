"""Finds main parameters, gradients and optimizer state that are not laid out like their parameter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from ..model import successor_of, topologies_in
from .elementwise import COUNTERS, SWAPPABLE
from .layout_facts import Layout, optimizers_in, snapshot_training_layout, tensor_layout

# torch's optimizers keep this state for each element, so it must have the parameter's shape.
_PER_ELEMENT = {*SWAPPABLE, "sum", "square_avg", "acc_delta", "grad_avg", "exp_inf", "ax", "main_param"}
_FACTOR = re.compile(r"(^|_)(row|col|column|factor)s?(_|$)")

_WHY_UNSAFE = {
    "empty_shard": "Checkpoints take a plain tensor for the whole one, and this rank would skip collectives "
    "that the others enter.",
    "not_dtensor": "Checkpoints keep one rank's copy of a plain tensor, and norms do not add up its parts.",
    "unexpected_dtensor": "Operators refuse to mix it with a plain parameter.",
    "shape": "Its elements do not match the parameter's, so updates and checkpoints pair the wrong ones.",
    "mesh": "Its parts lie on other ranks than the parameter's, so updates pair the wrong elements or hang.",
    "placements": "A rank holds other elements of it than of the parameter, or only part of a sum.",
    "local_shape": "Its local tensor is not the part that its placements promise.",
    "stale_parameter": "The old tensor gets no gradients, so the model would not train.",
}
_REMEDIES = {
    "parameter": "Write into sharded parameters in place; do not replace them with their local tensors.",
    "main_param": "Let build_optimizer(fp32_main_params=True) make it after hsdp(), and edit it in place.",
    "grad": "Edit gradients in place, or redistribute them to the parameter's mesh and placements.",
    "state": "Create state with torch.zeros_like(param), and restore it with load() or load_state_dict().",
}


@dataclass(frozen=True)
class LayoutFinding:
    """One fault. `facts` has its `kind`, the `tensor` at fault, and the `expected` and `actual` layout."""

    parameter: str
    severity: Literal["error", "warning"]
    message: str
    facts: dict[str, Any]
    why_unsafe: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.severity}: {self.message} {self.why_unsafe} {self.remedy}"


def validate_optimizer_layout(model: nn.Module, optimizer: Any) -> list[LayoutFinding]:
    """The faults on this rank, or an empty list. The call neither communicates nor changes anything."""
    parameters = snapshot_training_layout(model, optimizer)["parameters"]
    is_sharded = bool(topologies_in(model))
    findings = list(_stale_parameters(optimizer))
    for name, layouts in parameters.items():
        expected = layouts["parameter"]
        if is_sharded and not expected["is_dtensor"] and expected["shape"][:1] == [0]:
            fault = "empty_shard", "is an empty plain tensor, not a DTensor"
            findings.append(_finding(name, "parameter", fault, expected, expected))
        for role, actual in _related_tensors(layouts):
            if difference := _difference(expected, actual):
                findings.append(_finding(name, role, difference, expected, actual))
    return findings


def _related_tensors(layouts: dict[str, Any]) -> Iterator[tuple[str, Layout]]:
    """The tensors that ought to have the parameter's layout."""
    for role in ("main_param", "grad", "main_grad"):
        if layouts[role] and not (role == "main_grad" and layouts[role] == layouts["grad"]):
            yield role, layouts[role]
    param = layouts["parameter"]
    for path, layout in layouts["state"].items():
        key = path.rpartition(".")[2]
        if layout["shape"] and key not in COUNTERS and not _FACTOR.search(key):
            # An item of a list, such as a Shampoo preconditioner, has the parameter's shape only by chance.
            looks_alike = layout["shape"] in (param["shape"], param["local_shape"]) and not key.isdigit()
            if looks_alike or key in _PER_ELEMENT:
                yield f"state.{path}", layout


def _difference(expected: Layout, actual: Layout) -> tuple[str, str] | None:
    if expected["is_dtensor"] and not actual["is_dtensor"]:
        if 0 in actual["shape"]:
            return "empty_shard", "is an empty plain tensor, but an empty shard must still be a DTensor"
        return "not_dtensor", f"is a plain tensor of shape {actual['shape']}, but the parameter is a DTensor"
    if actual["is_dtensor"] and not expected["is_dtensor"]:
        return "unexpected_dtensor", "is a DTensor, but the parameter is a plain tensor"
    labels = {
        "shape": "global shape",
        "mesh": "mesh",
        "placements": "placements",
        "local_shape": "local shape",
    }
    for kind, label in labels.items():
        if actual[kind] != expected[kind]:
            return kind, f"has the {label} {actual[kind]}, but the parameter has {expected[kind]}"
    return None


def _finding(name: str, role: str, fault: tuple[str, str], expected: Layout, actual: Layout) -> LayoutFinding:
    kind, predicate = fault
    facts = {"kind": kind, "tensor": role, "expected": expected, "actual": actual}
    # build_optimizer() and clip_grad_norm_() redistribute such a gradient, so it is only a warning.
    is_recoverable = kind == "placements" and role == "grad"
    remedy = _REMEDIES["grad" if role == "main_grad" else role.partition(".")[0]]
    message = f"{role} of '{name}' {predicate}."
    return LayoutFinding(
        name, "warning" if is_recoverable else "error", message, facts, _WHY_UNSAFE[kind], remedy
    )


def _stale_parameters(optimizer: Any) -> Iterator[LayoutFinding]:
    groups = [group for each in optimizers_in(optimizer) for group in each.param_groups]
    for param in dict.fromkeys(param for group in groups for param in group["params"]):
        if sharded := successor_of(param):
            layouts = {"expected": tensor_layout(sharded.param), "actual": tensor_layout(param)}
            yield LayoutFinding(
                sharded.name,
                "error",
                f"The optimizer holds the tensor that '{sharded.name}' was before hsdp().",
                {"kind": "stale_parameter", "tensor": "parameter", **layouts},
                _WHY_UNSAFE["stale_parameter"],
                "Build the optimizer after hsdp().",
            )
