"""The shape of the package: which way imports point."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import hsdp_runtime

ROOT = Path(hsdp_runtime.__file__).parent
#: Bottom to top. A file imports only from its own package and from earlier lines.
LAYERS = [
    "errors _native",
    "compat sizes options patterns requirements",
    "host discovery first_buffers huggingface",
    "comm",
    "tensor routes",
    "params recompute",
    "scheduler",
    "join",
    "binding",
    "model selection",
    "plan optim statistics",
    "api checkpoint",
    "init config",
    "integrations check planning",
    "__main__ __init__",
]
CORE = {"tensor", "routes", "params", "scheduler", "join", "binding"}
FEATURES = {"optim", "checkpoint", "init", "integrations", "huggingface", "recompute", "config", "check"}
FEATURES |= {"planning"}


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
    height = {name: index for index, line in enumerate(LAYERS) for name in line.split()}
    pairs = {(package_of(name), package_of(other)) for name, others in graph.items() for other in others}
    assert ("scheduler", "params") in pairs
    assert {
        (upper, lower) for upper, lower in pairs if upper != lower and height[lower] >= height[upper]
    } == set()


def test_features_reach_the_core_only_through_model_py():
    graph = {name: others for name, others in imports().items() if package_of(name) in FEATURES}
    assert {name for name, others in graph.items() if CORE & set(map(package_of, others))} == set()


def test_only_the_binding_touches_modules():
    sources = [path for folder in ("comm", "params", "scheduler") for path in (ROOT / folder).rglob("*.py")]
    assert sources and [path.name for path in sources if "nn.Module" in path.read_text()] == []
