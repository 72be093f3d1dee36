"""`time_waits` against the virtual NPU's own trace. Its clocks are modelled, so the figures never vary."""

from dataclasses import replace

import pytest
import torch
from ranks import on_ranks
from torch import nn
from training import Net, data, loss_of, make_mesh
from virtual_npu import timeline

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.model import assume_initialised
from hsdp_runtime.timing import time_waits


def timed_step(shape, tokens, **options):
    """The report, and the seconds in which the trace shows the compute stream idle."""
    state = timeline.state
    # With these, the stream is idle only while it waits.
    state.hardware, state.compute_up_to = replace(state.hardware, issue=(0, 0), contention=0), 0
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(8192, 8192, bias=False) for _ in range(4)))
    assume_initialised(hsdp(model, make_mesh(*shape), units=nn.Linear, param_dtype=torch.bfloat16, **options))
    x = torch.empty(tokens, 8192, dtype=torch.bfloat16, device="npu")
    model(x).sum().backward()
    torch.npu.synchronize()
    state.trace = []
    with time_waits(model) as waits:
        model(x).sum().backward()
    busy = sum(end - start for stream, _, start, end in state.trace if stream is timeline.DEFAULT)
    assert waits.share * waits.seconds == pytest.approx(waits.seconds - busy)
    return waits


@on_ranks(8, device="npu", fake=True)
def test_with_overlap_on_and_off():
    on, off = timed_step((8,), 2**16), timed_step((8,), 2**16, prefetch=0, comm_async=False)
    assert on.share < 0.03 < off.share and not on.advice and "No setting" in str(on)
    assert {unit for kind, unit in on.causes if kind == "all-gather"} == {"0"}
    assert {unit for kind, unit in off.causes if kind == "all-gather"} == set("0123")
    short = timed_step((8,), 2**13, prefetch=0, comm_async=False)
    assert short.advice["all-gather"][0] == "prefetch=1"
    assert short.advice["reduce-scatter"][0] == "comm_async=True"
    assert f"Compute waited for {short.share:.1%}" in str(short)


@on_ranks(16, device="npu", fake=True)
def test_between_nodes():
    assert "single nodes" in timed_step((16,), 256).advice["reduce-scatter"][0]
    hybrid = timed_step((2, 8), 256)
    assert "shard_over_replicas=True" in hybrid.advice["all-reduce"][0]
    assert "single nodes" not in str(hybrid)


@on_ranks(2)
def test_on_cpus_and_nothing_is_left_behind():
    model = hsdp(Net(), make_mesh())
    with pytest.raises(KeyError), time_waits(model):
        raise KeyError
    with time_waits(model) as waits:
        loss_of(model(data(0))).backward()
        assert "Nothing has been timed" in str(waits)
    assert {"all-gather", "reduce-scatter"} <= waits.by_kind.keys() and 0 < waits.share < 1
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("hsdp_runtime.timing._Stopwatch.mark")
        loss_of(model(data(1))).backward()
    with pytest.raises(HSDPError, match="not a Net"), time_waits(Net()):
        pass
