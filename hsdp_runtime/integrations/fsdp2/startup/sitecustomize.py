"""Python imports this as it starts. It hides the `sitecustomize` that was there before, so it runs that."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _run_hidden_one() -> None:
    # Inside another `hsdp run`, the path may lead to several folders like this one.
    others = [each for each in sys.path if not os.path.exists(os.path.join(each, "hsdp_takeover.py"))]
    spec = PathFinder.find_spec(__name__, others)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    import_module("hsdp_takeover").take_over_on_import()
    _run_hidden_one()
