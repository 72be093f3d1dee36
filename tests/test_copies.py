"""Both implementations of the copies, held against plain Python."""

import copy
import math
import pickle
import random
import warnings

import pytest
import torch

from hsdp_runtime.compat.fused import concatenate_chunks
from hsdp_runtime.errors import HSDPError
from hsdp_runtime.sharding import copies
from hsdp_runtime.sharding.aten_copies import AtenCopies
from hsdp_runtime.sharding.copies import Copies, add, has_native_copies
from hsdp_runtime.sharding.layout import Layout

CPU = torch.device("cpu")
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
OTHERS = [torch.float64, torch.complex64, torch.int64, torch.int8, torch.bool, torch.float8_e4m3fn]
SCALES = [1.0, 0.5, 1 / 3, 1 / 24, 1000.1, 1e-7, 0.0, -0.3, math.inf]
SEEDS = range(40)


@pytest.fixture(params=["native", "aten"])
def path(request, monkeypatch):
    monkeypatch.setenv("HSDP_NATIVE_COPIES", "1" if request.param == "native" else "0")
    if request.param == "native" and not has_native_copies():
        pytest.skip("the extension is not built")
    return request.param


def random_layout(rng, dtype, flags=False):
    lengths = [0, 1, 2, 3, 5, 8, 13]
    shapes = [rng.choices(lengths, k=rng.randrange(4)) for _ in range(rng.randrange(7))]
    return Layout(shapes, dtype, rng.choice([1, 2, 3, 4, 8]), flags)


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
        row += [int(tensor is not None) for tensor in tensors]
        message += row + [0] * (layout.width - len(row))
    return torch.tensor(message, dtype=layout.dtype)


def packed(layout, tensors, scale, device=CPU):
    message = torch.full((layout.rows * layout.width,), math.nan, dtype=layout.dtype, device=device)
    Copies(layout, device).pack(tensors, message, scale)
    return message


@pytest.mark.parametrize("dtype", FLOATS + OTHERS, ids=str)
def test_unpack_moves_each_chunk_and_nothing_else(path, dtype):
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
        Copies(layout, CPU).unpack(message, unpacked)
        assert raw(unpacked) == expected, seed
        assert raw(message) == source, seed


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_pack_casts_scales_pads_and_flags(path, dtype, scale):
    for seed in SEEDS:
        torch.manual_seed(seed)
        rng = random.Random(seed)
        layout = random_layout(rng, dtype, flags=True)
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
        message = packed(Layout([values.shape], target, 1, flags=True), [values], scale)
        assert_same_bits(message[: len(values)], values.to(target, copy=True).mul_(scale))
    total = values.roll(777).to(target)
    expected = total.clone().add_(values)
    add(total, [values])
    assert_same_bits(total, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_pack_reads_values_rather_than_bytes(path, dtype):
    negated = torch.tensor([1 + 2j]).conj().imag
    tensors = [negated, torch.randn(3, dtype=dtype).conj(), torch.eye(3).to_sparse()]
    layout = Layout([tensor.shape for tensor in tensors], dtype, 2, flags=True)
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


LAYOUT = Layout([(4, 3), (5,)], torch.float32, 2, flags=True)
GOOD = [torch.ones(4, 3), torch.ones(5)]
MISTAKES = {
    "short message": lambda c, out: c.pack(GOOD, out[:-1], 1.0),
    "message dtype": lambda c, out: c.pack(GOOD, out.view(torch.int32), 1.0),
    "strided message": lambda c, out: c.pack(GOOD, out[:1].expand(len(out)), 1.0),
    "too few tensors": lambda c, out: c.pack(GOOD[:1], out, 1.0),
    "long last tensor": lambda c, out: c.pack([GOOD[0], torch.ones(6)], out, 1.0),
    "no flags": lambda c, out: Copies(Layout(LAYOUT.shapes, torch.float32, 2), CPU).pack(GOOD, out, 1.0),
    "short source": lambda c, out: c.unpack(torch.ones(len(out) - 1), out),
    "source elsewhere": lambda c, out: c.unpack(torch.ones(len(out), device="meta"), out),
    "short target": lambda c, out: c.unpack(torch.ones(len(out)), out[:-1]),
    "target dtype": lambda c, out: c.unpack(torch.ones(len(out)), out.view(torch.float16)),
    "short last part": lambda c, out: add(out, [torch.ones(len(out)), torch.ones(1)]),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_bad_arguments_raise_before_any_write(path, mistake):
    out = torch.full((LAYOUT.rows * LAYOUT.width,), 7.0)
    with pytest.raises(HSDPError):
        MISTAKES[mistake](Copies(LAYOUT, CPU), out)
    assert out.eq(7).all()


@pytest.mark.parametrize("field", ["offsets", "chunks", "starts", "numels"])
def test_extension_refuses_a_layout_that_points_outside_its_buffers(field):
    native = pytest.importorskip("hsdp_runtime._native")
    layout = copy.deepcopy(LAYOUT)
    getattr(layout, field)[-1] += 1000
    with pytest.raises(ValueError, match="does not fit"):
        native.plan(layout)


def test_environment_picks_the_implementation(path, mocker):
    spies = [mocker.spy(AtenCopies, name) for name in ("pack", "unpack")]
    message = packed(LAYOUT, [torch.ones(3, 4).t(), torch.ones(5, dtype=torch.float64)], 1.0)
    Copies(LAYOUT, CPU).unpack(message, torch.empty(LAYOUT.unpacked_numel))
    assert has_native_copies() == (path == "native")
    assert [spy.called for spy in spies] == [path == "aten"] * 2


def test_missing_extension_warns_once_and_gives_the_same_result(monkeypatch, tmp_path):
    monkeypatch.delenv("HSDP_NATIVE_COPIES", raising=False)
    monkeypatch.setattr(copies, "_import_failure", f"not in {tmp_path}")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert torch.equal(packed(LAYOUT, GOOD, 0.5), reference_pack(LAYOUT, GOOD, 0.5))
    assert not has_native_copies()
    assert ["C++ extension" in str(warning.message) for warning in caught] == [True]


def test_copies_survive_deepcopy_and_pickle(path):
    original = Copies(LAYOUT, CPU)
    assert copy.deepcopy(original) is original
    message = torch.empty(LAYOUT.rows * LAYOUT.width)
    pickle.loads(pickle.dumps(original)).pack(GOOD, message, 2.0)
    assert torch.equal(message, reference_pack(LAYOUT, GOOD, 2.0))


def test_concatenate_chunks_pads_and_widens():
    out = torch.empty(2, 4)
    concatenate_chunks([torch.tensor([1, 2, 3]).half(), torch.tensor([[4, 5]]).half()], out)
    assert out.tolist() == [[1, 2, 4, 5], [3, 0, 0, 0]]


@pytest.mark.device
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_device_packs_and_unpacks_like_the_cpu(dtype):
    device = torch.accelerator.current_accelerator()
    for seed in SEEDS:
        rng = random.Random(seed)
        layout = random_layout(rng, dtype, flags=True)
        tensors = [random_gradient(rng, shape, rng.choice(FLOATS)) for shape in layout.shapes]
        message = packed(layout, [None if t is None else t.to(device) for t in tensors], 0.25, device)
        assert_same_bits(message.cpu(), reference_pack(layout, tensors, 0.25))
        expected, unpacked = (
            torch.zeros(layout.unpacked_numel, dtype=dtype, device=d) for d in (CPU, device)
        )
        Copies(layout, CPU).unpack(message.cpu(), expected)
        Copies(layout, device).unpack(message, unpacked)
        assert_same_bits(unpacked.cpu(), expected)
