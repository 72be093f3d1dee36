"""The shape of the package: which way imports and calls point."""

import ast
import re
import sys
from collections import defaultdict
from contextlib import nullcontext
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import torch
from ranks import run_ranks
from training import Net, data, loss_of, make_mesh, sgd

import hsdp_runtime
from hsdp_runtime.scheduler.coordinator import Lockstep

ROOT = Path(hsdp_runtime.__file__).parent
#: Bottom to top. A file imports only from its own package and from earlier lines.
LAYERS = [
    "errors _native",
    "compat sizes options patterns requirements",
    "provenance",
    "host discovery first_buffers huggingface",
    "comm",
    "tensor routes",
    "params recompute",
    "scheduler",
    "join",
    "binding",
    "model selection",
    "autotune",
    "plan optim statistics loss",
    "api checkpoint",
    "init config rl timing",
    "integrations check planning",
    "__main__ __init__",
]
HEIGHT = {name: index for index, line in enumerate(LAYERS) for name in line.split()}
CORE = {"tensor", "routes", "params", "scheduler", "join", "binding"}
FEATURES = {"optim", "checkpoint", "init", "integrations", "huggingface", "recompute", "config", "check"}
FEATURES |= {"planning", "loss", "rl", "autotune"}


def imports():
    """For each module, those of the package that it imports anywhere, also for types alone."""
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py*")}
    files = {name.removesuffix(".__init__"): path for name, path in files.items() if path.suffix != ".pyc"}
    graph = {name: set() for name in files}
    for name, path in files.items():
        package = ".".join(path.relative_to(ROOT.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())) if path.suffix == ".py" else ():
            base = ""
            if isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), package) + "."
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if (target := base + alias.name).startswith("hsdp_runtime."):
                    target = target.removeprefix("hsdp_runtime.")
                    graph[name].add(target if target in files else target.rpartition(".")[0] or "__init__")
    return graph


def package_of(module):
    return module.partition(".")[0]


def test_imports_point_one_way():
    graph = imports()
    TopologicalSorter(graph).prepare()  # raises for a circle
    pairs = {(package_of(name), package_of(other)) for name, others in graph.items() for other in others}
    assert ("scheduler", "params") in pairs
    assert {
        (upper, lower) for upper, lower in pairs if upper != lower and HEIGHT[lower] >= HEIGHT[upper]
    } == set()


def test_features_reach_the_core_only_through_the_model_package():
    graph = {name: others for name, others in imports().items() if package_of(name) in FEATURES}
    assert {name for name, others in graph.items() if CORE & set(map(package_of, others))} == set()


def test_only_the_binding_touches_modules():
    sources = [
        path
        for folder in ("host", "comm", "routes", "params", "scheduler", "join")
        for path in (ROOT / folder).rglob("*.py")
    ]
    assert sources and [path.name for path in sources if "nn.Module" in path.read_text()] == []


def protocol_members():
    """For each package, the names of the methods that its protocols declare."""
    members = defaultdict(set)
    for path in ROOT.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and "Protocol" in map(ast.unparse, node.bases):
                names = (each.name for each in node.body if isinstance(each, ast.FunctionDef))
                members[package_of(path.relative_to(ROOT).parts[0])].update(names)
    return members


def test_calls_go_upward_only_through_protocols_and_callbacks():
    """A function that is not called by its own name was handed over as a typed callback."""

    def upward_calls():
        calls = set()

        def note(frame, event, _):
            if event == "call" and frame.f_back is not None:
                files = [Path(each.f_code.co_filename) for each in (frame.f_back, frame)]
                if all(file.is_relative_to(ROOT) for file in files):
                    lower, upper = (package_of(file.relative_to(ROOT).parts[0]) for file in files)
                    name = frame.f_code.co_name
                    if HEIGHT[upper] > HEIGHT[lower] and name in frame.f_back.f_code.co_names:
                        calls.add((lower, name))

        model = hsdp_runtime.hsdp(Net(), make_mesh(), param_dtype=torch.bfloat16)
        optimizer = sgd(model)
        sys.setprofile(note)
        for block in (nullcontext, model.join):
            with block():
                (loss_of(model(data(0))) + model.last.weight.norm()).backward()
            model.double().float()
            optimizer.step()
        sys.setprofile(None)
        return calls

    calls, members = run_ranks(upward_calls)[0], protocol_members()
    members["scheduler"] |= set(vars(Lockstep))  # `join/` subclasses it
    members["compat"] |= {"__torch_dispatch__"}  # torch's own protocol, which we have to call on 2.10
    assert ("tensor", "expect_direct_gradient") in calls
    declared = {
        (lower, name)
        for lower in HEIGHT
        for each in members
        for name in members[each]
        if HEIGHT[each] <= HEIGHT[lower]
    }
    assert calls - declared == set()


def test_no_reference_to_another_part_hides_its_type():
    untyped = re.compile(r"(ref|WeakValueDictionary)\[(\w+, )?Any\]")
    assert [
        path.name for part in CORE for path in (ROOT / part).rglob("*.py") if untyped.search(path.read_text())
    ] == []
