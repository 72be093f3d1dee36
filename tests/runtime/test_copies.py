"""Both implementations of the copies, held against plain Python."""

import math
import random

import pytest
import torch
from launch import run_python

from hsdp_runtime import has_native_copies
from hsdp_runtime.comm.cpu.copies import add, packing_class

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
OTHERS = [torch.float64, torch.complex64, torch.int64, torch.int8, torch.bool, torch.float8_e4m3fn]
SCALES = [1.0, 0.5, 1 / 3, 1 / 24, 1000.1, 1e-7]
SEEDS = range(40)


@pytest.fixture(params=["native", "aten"])
def path(request, monkeypatch):
    monkeypatch.setenv("HSDP_NATIVE_COPIES", "1" if request.param == "native" else "0")
    if request.param == "native" and not has_native_copies():
        pytest.skip("the extension is not built")
    return request.param


def packing(shapes, dtype, rows, device=CPU):
    return packing_class(device)(shapes, dtype, rows, 512 // dtype.itemsize)


def random_layout(rng, dtype, device=CPU):
    lengths = [0, 1, 2, 3, 5, 8, 13]
    shapes = [rng.choices(lengths, k=rng.randrange(4)) for _ in range(rng.randrange(7))]
    return packing([*shapes, [3]], dtype, rng.choice([1, 2, 3, 4, 8]), device)


def random_bytes(rng, numel, dtype):
    """Any bit pattern, at an offset into its storage, so that nothing may count on alignment."""
    offset = rng.randrange(4)
    values = torch.randint(2 if dtype is torch.bool else 256, ((numel + offset) * dtype.itemsize,))
    return values.to(torch.uint8).view(dtype)[offset:] if numel else torch.empty(0, dtype=dtype)


def random_gradient(rng, shape, dtype):
    values = (torch.randn(shape, dtype=torch.float64) * 10.0 ** rng.randrange(-8, 6)).to(dtype)
    reversed_dims = list(range(len(shape)))[::-1]
    transposed = values.permute(reversed_dims).contiguous().permute(reversed_dims)
    expanded = torch.randn(()).to(dtype).expand(shape)
    return rng.choice([None, values, values, values, transposed, expanded])


def raw(tensor):
    return tensor.view(torch.uint8).tolist() if tensor.numel() else []


def assert_same_bits(actual, expected):
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.isnan(), expected.isnan())
    assert raw(actual[~actual.isnan()]) == raw(expected[~expected.isnan()])


def reference_pack(layout, tensors, scale):
    values = [
        [] if t is None else t.to(layout.dtype, copy=True).mul_(scale).flatten().tolist() for t in tensors
    ]
    message = []
    for rank in range(layout.rows):
        row = []
        for flat, chunk in zip(values, layout.chunks, strict=True):
            part = flat[rank * chunk : (rank + 1) * chunk]
            row += part + [0] * (chunk - len(part))
        message += row + [0] * (layout.width - len(row))
    return torch.tensor(message, dtype=layout.dtype)


def packed(layout, tensors, scale, device=CPU):
    message = torch.full((layout.rows * layout.width,), math.nan, dtype=layout.dtype, device=device)
    layout.pack(tensors, message, scale)
    return message


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_unpack_moves_each_chunk_and_nothing_beyond(path, dtype):
    for seed in SEEDS:
        torch.manual_seed(seed)
        rng = random.Random(seed)
        layout, size = random_layout(rng, dtype), dtype.itemsize
        message = random_bytes(rng, layout.rows * layout.width, dtype)
        unpacked = random_bytes(rng, layout.unpacked_numel + rng.randrange(2), dtype)
        source, expected = raw(message), raw(unpacked)
        for chunk, offset, start in zip(layout.chunks, layout.offsets, layout.starts, strict=True):
            for row in range(layout.rows):
                begin, target = (row * layout.width + offset) * size, (start + row * chunk) * size
                expected[target : target + chunk * size] = source[begin : begin + chunk * size]
        layout.unpack(message, unpacked)
        found = raw(unpacked)
        spans = [
            (start, start + layout.rows * chunk)
            for start, chunk in zip(layout.starts, layout.chunks, strict=True)
        ]
        for start, stop in [*spans, (layout.unpacked_numel, len(unpacked))]:
            assert found[start * size : stop * size] == expected[start * size : stop * size], seed
        assert raw(message) == source, seed


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_pack_casts_scales_and_pads(path, dtype, scale):
    for seed in SEEDS:
        torch.manual_seed(seed)
        rng = random.Random(seed)
        layout = random_layout(rng, dtype)
        dtypes = rng.sample([*FLOATS, torch.float64], rng.choice([1, 1, 4]))
        tensors = [random_gradient(rng, shape, rng.choice(dtypes)) for shape in layout.shapes]
        before = [None if tensor is None else tensor.tolist() for tensor in tensors]
        assert_same_bits(packed(layout, tensors, scale), reference_pack(layout, tensors, scale))
        assert [None if tensor is None else tensor.tolist() for tensor in tensors] == before


def hard_values(dtype):
    """Every half-precision value; in fp32, every tie between two of them and the tie's neighbours."""
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32)
    if dtype is not torch.float32:
        return patterns.to(torch.int16).view(dtype)
    halves = hard_values(torch.float16).float()
    ties = torch.cat([((halves[1:] + halves[:-1]) / 2).view(torch.int32), patterns << 16 | 0x8000])
    edges = torch.tensor([65520.0, math.inf, -math.inf, 0.0]).view(torch.int32)
    return torch.cat([bits + step for bits in (ties, edges) for step in (-1, 0, 1)]).view(dtype)


@pytest.mark.parametrize("source", FLOATS, ids=str)
@pytest.mark.parametrize("target", FLOATS, ids=str)
def test_rounding_is_torchs_for_ties_subnormals_and_overflow(path, source, target):
    values = hard_values(source)
    for scale in (1.0, 1 / 3):
        message = packed(packing([values.shape], target, 1), [values], scale)
        assert_same_bits(message[: len(values)], values.to(target, copy=True).mul_(scale))
    total = values.roll(777).to(target)
    expected = total.clone().add_(values)
    add(total, [values])
    assert_same_bits(total, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_pack_reads_values_rather_than_bytes(path, dtype):
    negated = torch.tensor([1 + 2j]).conj().imag
    tensors = [negated, torch.randn(3, dtype=dtype).conj(), torch.eye(3).to_sparse()]
    layout = packing([tensor.shape for tensor in tensors], dtype, 2)
    expected = reference_pack(layout, [tensor.to_dense() for tensor in tensors], 0.5)
    assert torch.equal(packed(layout, tensors, 0.5), expected)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_add_rounds_after_each_part(path, dtype):
    for seed in SEEDS:
        torch.manual_seed(seed)
        rng = random.Random(seed)
        numel = rng.choice([0, 1, 7, 33, 1000, 16384 + 5])
        total = torch.randn(numel + 1).to(dtype)[1:]
        parts = [torch.randn(numel).to(rng.choice([*FLOATS, dtype])) for _ in range(rng.randrange(5))]
        expected = total.clone()
        for part in parts:
            sums = [a + b for a, b in zip(expected.tolist(), part.tolist(), strict=True)]
            expected = torch.tensor(sums, dtype=torch.promote_types(dtype, torch.float32)).to(dtype)
        add(total, parts)
        assert_same_bits(total, expected)


GOOD = [torch.ones(4, 3), torch.ones(5)]
MISTAKES = {
    "short message": lambda native, plan, out: native.pack(plan, GOOD, out[:-1], 1.0),
    "message dtype": lambda native, plan, out: native.pack(plan, GOOD, out.view(torch.int32), 1.0),
    "strided message": lambda native, plan, out: native.pack(plan, GOOD, out[:1].expand(len(out)), 1.0),
    "too few tensors": lambda native, plan, out: native.pack(plan, GOOD[:1], out, 1.0),
    "long last tensor": lambda native, plan, out: native.pack(plan, [GOOD[0], torch.ones(6)], out, 1.0),
    "short source": lambda native, plan, out: native.unpack(plan, torch.ones(len(out) - 1), out),
    "source elsewhere": lambda native, plan, out: native.unpack(plan, out.to("meta"), torch.ones(512)),
    "short target": lambda native, plan, out: native.unpack(plan, torch.ones(len(out)), out),
    "target dtype": lambda native, plan, out: native.unpack(plan, torch.ones(len(out)), out.view(torch.half)),
    "short last part": lambda native, plan, out: native.add(out, [torch.ones(len(out)), torch.ones(1)]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_extension_declines_bad_arguments_before_any_write(mistake):
    native = pytest.importorskip("hsdp_runtime._native")
    layout = packing([(4, 3), (5,)], torch.float32, 2)
    out = torch.full((layout.rows * layout.width,), 7.0)
    assert MISTAKES[mistake](native, native.plan(layout), out) is False
    assert out.eq(7).all()


@pytest.mark.parametrize("field", ["offsets", "chunks", "starts", "numels"])
def test_extension_refuses_a_layout_that_points_outside_its_buffers(field):
    native = pytest.importorskip("hsdp_runtime._native")
    layout = packing([(4, 3), (5,)], torch.float32, 2)
    getattr(layout, field)[-1] += 1000
    with pytest.raises(ValueError, match="does not fit"):
        native.plan(layout)


def test_environment_picks_the_implementation(path):
    layout = packing([(4, 3), (5,)], torch.float32, 2)
    with torch.profiler.profile() as profile:
        message = packed(layout, [torch.ones(3, 4).t(), torch.ones(5, dtype=torch.float64)], 1.0)
        layout.unpack(message, torch.empty(layout.unpacked_numel))
    fused = {"aten::_chunk_cat", "aten::split_with_sizes_copy"}
    assert has_native_copies() == (path == "native")
    assert fused & {event.name for event in profile.events()} == (fused if path == "aten" else set())


WITHOUT_THE_EXTENSION = """
import sys, warnings
sys.modules["hsdp_runtime._native"] = None
import torch, hsdp_runtime
warnings.simplefilter("always")
for _ in range(2):
    model = hsdp_runtime.hsdp(torch.nn.Linear(2, 1))
    model(torch.tensor([2.0, 3.0])).backward()
print("result", hsdp_runtime.has_native_copies(), model.weight.grad.full_tensor().tolist())
"""


def test_missing_extension_warns_once_and_gives_the_same_result(monkeypatch):
    monkeypatch.delenv("HSDP_NATIVE_COPIES", raising=False)
    status, output = run_python("-c", WITHOUT_THE_EXTENSION)
    assert status == 0 and "result False [[2.0, 3.0]]" in output, output
    assert output.count("C++ extension did not load") == 1


@pytest.mark.device
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_device_packs_and_unpacks_like_the_cpu(dtype):
    device = torch.accelerator.current_accelerator()
    for seed in SEEDS:
        rng = random.Random(seed)
        on_cpu, layout = random_layout(random.Random(seed), dtype), random_layout(rng, dtype, device)
        tensors = [random_gradient(rng, shape, rng.choice(FLOATS)) for shape in layout.shapes]
        message = packed(layout, [None if t is None else t.to(device) for t in tensors], 0.25, device)
        assert_same_bits(message.cpu(), reference_pack(layout, tensors, 0.25))
        expected, unpacked = (
            torch.zeros(layout.unpacked_numel, dtype=dtype, device=d) for d in (CPU, device)
        )
        on_cpu.unpack(message.cpu(), expected)
        layout.unpack(message, unpacked)
        for start, numel in zip(layout.starts, layout.numels, strict=True):
            assert_same_bits(unpacked[start : start + numel].cpu(), expected[start : start + numel])
