"""Which frames `torch.compile` looks at, and where its graphs end."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import set_eval_frame, skip_code

from . import private_function
from .checkpointing import storages, tensors_in, version

#: What compiles frames inside a compiled function, with that function's backend and options. Else None.
Compiler = Any
frame_compiler: Callable[[], Compiler] = torch._C._dynamo.eval_frame.get_eval_frame_callback
_GET_DATA = torch._C._autograd._get_data_attr  # type: ignore[attr-defined]


class LikeModuleCall:
    """A callable that `module.compile()` treats as the module's own call: the graph starts at `forward`."""

    __slots__ = ()
    __name__, __code__ = nn.Module._call_impl.__name__, nn.Module._call_impl.__code__


def skip_when_compiling(function: Callable[..., Any], reason: str) -> None:
    """`torch.compile` runs `function` as it is, but may compile what it calls. This adds no frame.

    A graph that would span the call ends there. Under `fullgraph=True`, the error quotes `reason`.
    """
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    skip_code(function.__code__)


def call_with_compiler(compiler: Compiler, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as if from the compiled function in which `frame_compiler` returned `compiler`."""
    previous = set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(previous)


def is_compiled(function: object) -> bool:
    """Whether `function` came from `torch.compile`."""
    return hasattr(function, "_torchdynamo_orig_callable")


_comptime = private_function("Compiled recompute", "torch._dynamo.comptime", "comptime")


def break_graph_if_replay_is_stale() -> None:
    """Call this last in a traced checkpoint.

    If a graph overwrites one of its inputs, torch still recomputes from that input in backward, and so from
    the new value. That does no harm to a statistic on which no gradient depends.
    """
    _comptime(_check_overwritten_inputs)


def _check_overwritten_inputs(context: Any) -> None:
    graphs = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    nodes = list(context.graph().nodes)
    given = _values_of([node for node in nodes if node.op == "placeholder"])
    versions = [*zip(given, graphs.current_tracer._input_versions_at_beginning, strict=False)]
    # `.data` has a version counter of its own, which starts at 0.
    versions += [(data, 0) for data in _values_of([node for node in nodes if node.target is _GET_DATA])]
    stale = {
        storage for tensor, first in versions if version(tensor) != first for storage in storages(tensor)
    }
    stale &= _memory_of(graphs.root_tracer.graph.find_nodes(op="placeholder"))
    for node in nodes if stale else ():
        if stale & _memory_of(node.all_input_nodes):
            results = [node.args[0] if node.target is operator.setitem else node]
            if any(value.requires_grad for value in _values_of(results)):
                context.graph_break(
                    "A checkpointed layer overwrites an input, a buffer or an attribute on which its "
                    "gradients depend. Compile it without fullgraph=True, or edit a clone of the tensor."
                )
            stale |= _memory_of(results)


def _values_of(nodes: list[torch.fx.Node]) -> list[torch.Tensor]:
    return tensors_in([node.meta.get("example_value") for node in nodes])


def _memory_of(nodes: list[torch.fx.Node]) -> set[torch.UntypedStorage]:
    return {storage for value in _values_of(nodes) for storage in storages(value)}
