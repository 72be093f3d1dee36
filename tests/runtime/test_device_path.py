"""Large parameters on the virtual NPU: what travels, on which stream, and in how much memory."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank_device, run_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint
from training import WIDTH, Layer, Net, Trainer, compare, data, each, full, gradients, loss_of, make_mesh
from virtual_npu import timeline
from virtual_npu.timeline import watch

from hsdp_runtime import HSDPError, hsdp

BF16, FP16, MIB = torch.bfloat16, torch.float16, 2**20


class Large(Layer):
    """Its weights travel in place: an even one, a padded one, one that rank 0 alone uses, one transposed."""

    def __init__(self):
        super().__init__()
        self.even, self.odd, self.rare, self.turned = (
            nn.Parameter(torch.randn(rows, 1024) / 30) for rows in (512, 513, 512, 512)
        )

    def forward(self, x):
        y = x @ self.even[-WIDTH:] + (x @ self.rare[:WIDTH] if dist.get_rank() == 0 else 0)
        z = nn.functional.linear(y, self.odd)[:, -WIDTH:] + (self.turned.t().contiguous()[:WIDTH].sum(1))
        return super().forward(x) + z


def averaged_by_hand(state, dtype, micro_batches):
    """What fp32 sums of each rank's half-precision gradients give."""
    plain = Net(Large, depth=2).to(rank_device())
    plain.load_state_dict(state)
    narrow = Net(Large, depth=2).to(rank_device(), dtype)
    narrow.load_state_dict(state)
    for micro in range(micro_batches):
        narrow.zero_grad()
        loss_of(narrow(data(micro).to(dtype))).backward()
        for param, low in zip(plain.parameters(), narrow.parameters(), strict=True):
            if low.grad is not None:
                param.grad = low.grad.float() + (0 if param.grad is None else param.grad)
    Trainer().average(plain)
    return gradients(plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "shape", "level", "options"),
    [
        ("npu", (2,), 3, {}),
        ("npu", (2,), 1, {}),
        ("npu", (2, 2), 2, {}),
        ("npu", (2, 2), 3, {"cpu_offload": True}),
        ("npu", (2, 1), 3, {"comm_async": False}),
        ("npu", (2, 2), 3, {"shard_over_replicas": True}),
        ("cpu", (3,), 3, {}),
    ],
)
def test_half_precision_gradients_are_summed_in_fp32(device, shape, level, options, collectives, monkeypatch):
    for limit in ("_PIECE_BYTES", "_EXCHANGE_PIECE_BYTES", "_LARGEST_EXCHANGE_BYTES"):
        monkeypatch.setattr(f"hsdp_runtime.routes.reduce.{limit}", MIB)  # so that there are several pieces
    monkeypatch.setattr("hsdp_runtime.routes.reduce._PIECE_BYTES_FOR_EACH_RANK", 0)

    def check():
        model = Net(Large, depth=2)
        state = {name: value.clone() for name, value in model.state_dict().items()}
        hsdp(model, make_mesh(*shape), level, param_dtype=BF16, **options)
        for micro in range(2):
            with nullcontext() if micro else model.no_sync():
                loss_of(model(data(micro))).backward()
        torch.testing.assert_close(gradients(model), averaged_by_hand(state, BF16, 2), rtol=1e-5, atol=1e-6)

    run_ranks(check, torch.Size(shape).numel(), device=device)


@on_ranks(2, device="npu")
def test_large_fp32_parameters_train_alike_under_recompute():
    run = each(partial(checkpoint, use_reentrant=False))
    compare(lambda t: t.fit(t.net(Large, run, depth=2), steps=2), make_mesh(), levels=[3], atol=1e-5)


def wide_model(depth=4, width=4096):
    timeline.state.compute_up_to = 0
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))
    return model.to_empty(device="npu")


def step(model, width=4096):
    model(torch.empty(8, width, device="npu", requires_grad=True)).sum().backward()


@pytest.mark.parametrize(
    ("ranks", "standard", "kind", "itemsize"),
    [(8, "0", "all_to_all", 2), (8, "1", "reduce_scatter", 4), (16, "0", "reduce_scatter", 4)],
)
def test_gradients_travel_as_they_are_only_within_a_node(ranks, standard, kind, itemsize, monkeypatch):
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", standard)

    @on_ranks(ranks, device="npu", fake=True)
    def check():
        model = hsdp(wide_model(), make_mesh(), param_dtype=BF16)
        with watch() as device:
            step(model)
        sent = [entry for entry in device.trace if entry.action == "issue" and entry.kind != "all_gather"]
        assert {entry.kind for entry in sent} == {kind}
        assert sum(entry.nbytes for entry in sent) == pytest.approx(4 * 4096**2 * itemsize, rel=0.01)
        assert not device.host_waits

    check()


@on_ranks(8, device="npu", fake=True)
def test_no_all_to_all_is_larger_than_hccls_buffer():
    model = hsdp(wide_model(2, 16384), make_mesh(), param_dtype=BF16)
    with watch() as device:
        step(model, 16384)
    sizes = [entry.nbytes for entry in device.trace if (entry.action, entry.kind) == ("issue", "all_to_all")]
    assert max(sizes) <= 200e6 and sum(sizes) == pytest.approx(2 * 2 * 16384**2, rel=0.01)


@pytest.mark.parametrize(("ranks", "offload"), [(8, False), (16, False), (8, True)])
def test_the_compute_stream_does_little_but_compute(ranks, offload):
    def busy_seconds(model):
        step(model)
        model.zero_grad()
        timeline.state.trace = []
        step(model)
        return sum(
            end - start for stream, _, start, end in timeline.state.trace if stream is timeline.DEFAULT
        )

    @on_ranks(ranks, device="npu", fake=True)
    def check():
        alone = busy_seconds(
            nn.Sequential(*wide_model().bfloat16()).eval().requires_grad_(True).apply(cast_input)
        )
        sharded = busy_seconds(hsdp(wide_model(), make_mesh(), param_dtype=BF16, cpu_offload=offload))
        one_pass = 4 * 4096**2 * 2 * 2 / timeline.state.hardware.memory  # to read and write all weights once
        assert sharded - alone < one_pass / 2

    def cast_input(module):
        module.register_forward_pre_hook(lambda _, args: args[0].bfloat16())

    check()


def peak_of_a_step(model, context=nullcontext):
    """Beyond what the model holds between steps, in MiB."""
    for _ in range(2):
        model.zero_grad()
        before = torch.npu.memory_allocated()
        torch.npu.reset_peak_memory_stats()
        with context():
            output = model(torch.empty(8, 4096, device="npu", requires_grad=True))
        output.sum().backward()
    return (torch.npu.max_memory_allocated() - before) / MIB


@on_ranks(8, device="npu", fake=True)
def test_level_2_frees_weights_as_gradients_take_their_place():
    weights, shards = 16 * 32, 16 * 64 / 8
    assert weights < peak_of_a_step(hsdp(wide_model(16), make_mesh(), 2, param_dtype=BF16)) < weights + shards


@pytest.mark.parametrize("frozen", [False, True])
@on_ranks(8, device="npu", fake=True)
def test_autocast_keeps_no_copy_of_the_weights(frozen):
    def peak(depth):
        model = hsdp(wide_model(depth).requires_grad_(not frozen), make_mesh())
        return peak_of_a_step(model, partial(torch.autocast, "npu", BF16))

    gradient_shards = 0 if frozen else 8 * 64 / 8
    assert peak(16) - peak(8) < gradient_shards + 32


@pytest.mark.parametrize("device", ["cpu", "npu"])
def test_autocast_gives_the_unsharded_gradients(device):
    def loop(t):
        model = Net()
        model.layers[1].requires_grad_(False)
        t.shard(model)
        with torch.autocast(device, BF16):
            loss = loss_of(model(data(0)))
        loss.backward()
        t.average(model)
        return gradients(model)

    run_ranks(lambda: compare(loop, make_mesh(), levels=[3]), device=device)


@on_ranks(8, device="npu", fake=True)
def test_offload_leaves_the_device_empty_and_wastes_little_pinned_memory():
    timeline.state.compute_up_to = 0
    width = 2944  # each layer's shard is just over a power of two
    plain = wide_model(24, width)
    shards = sum(param.nbytes for param in plain.parameters()) / 8
    blocks, empty = [], torch.empty

    def note(*args, **options):
        tensor = empty(*args, **options)
        blocks.extend([2 ** (tensor.nbytes - 1).bit_length()] if options.get("pin_memory") else [])
        return tensor

    torch.empty = note
    model = hsdp(plain, make_mesh(), param_dtype=BF16, cpu_offload=True)
    step(model, width)
    assert torch.npu.memory_allocated() < MIB
    assert 2 * shards < sum(blocks) < 2 * shards * 1.2


@pytest.mark.parametrize(("ranks", "divisor"), [(2, 2), (64, 8), (1024, 32)])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older fake backends hand back nothing")
def test_fp16_messages_are_divided_by_the_root_of_the_mesh_size(ranks, divisor, monkeypatch):
    """The fake backend hands back this rank's own row, so the result shows what the message kept."""
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "1")

    @on_ranks(ranks, fake=True)
    def check():
        model = hsdp(nn.Linear(1, ranks, bias=False), make_mesh(), reduce_dtype=FP16)
        (model(torch.ones(1)).sum() * 1e-5).backward()
        sent = (torch.tensor(1e-5).half() / divisor).float()
        assert sent > 0
        torch.testing.assert_close(
            model.weight.grad.to_local()[0, 0], sent * divisor / ranks, atol=0, rtol=1e-6
        )

    check()


@on_ranks(4)
def test_fp16_sums_keep_both_ends_of_the_range(collectives):
    model = hsdp(nn.Linear(1, 2**19, bias=False), make_mesh(2, 2), reduce_dtype=FP16)
    factors = torch.tensor([30000.0, 2**-23]).repeat(2**18)
    (model(torch.ones(1)) * factors).sum().backward()
    assert torch.equal(full(model.weight.grad).flatten(), factors)


@on_ranks(2)
def test_a_gradient_that_is_overwritten_on_its_way_is_reported():
    scratch = torch.zeros(512, 1024)

    class Reusing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, weight: x.clone())
        backward = staticmethod(lambda ctx, grad: (grad, scratch.add_(1)))

    class Careless(Large):
        def forward(self, x):
            return Reusing.apply(x, self.even)

    with pytest.raises(HSDPError, match=r"'layers\.1\.even' was overwritten"):
        loss_of(hsdp(Net(Careless, depth=2), make_mesh())(data(0))).backward()
