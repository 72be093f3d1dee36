"""A property of `extra`: either `save` refuses a value, or `load` returns its equal."""

import random
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from hsdp_runtime import HSDPError, load, save

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = ["", "\0", "a\0", "é😀", "\ud800", "type", "a.b", "~", "tensor"]
NUMPY_DTYPES = [*"?bBhHiIlLqQefdgFDG", ">f4", "S3", "U2", "M8[ns]", "M8[D]", "m8[s]", "V2", "O", "i2,f4"]
TORCH_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
SHAPES = [(), (0,), (1,), (3, 0), (2, 4), (2, 4, 4)]


def some_numpy(rng):
    if rng.random() < 0.3:
        text = rng.choice(TEXTS[:4])
        return rng.choice([np.str_(text), np.bytes_(text.encode()), np.array([text]), np.datetime64("NaT")])
    shape = rng.choice(SHAPES)
    array = np.arange(int(np.prod(shape))).astype(rng.choice(NUMPY_DTYPES)).reshape(shape)
    return rng.choice([array, array.T, array[()]])


def some_tensor(rng):
    dtype, shape = rng.choice(TORCH_DTYPES), rng.choice(SHAPES)
    if str(dtype).startswith("torch.q"):
        return torch.quantize_per_tensor(torch.ones(2), 1.0, 0, torch.qint8)
    raw = torch.tensor(
        [rng.randrange(2) for _ in range(torch.Size(shape).numel() * dtype.itemsize)], dtype=torch.uint8
    )
    tensor = (
        (raw if len(raw) else torch.empty(dtype.itemsize, dtype=torch.uint8))
        .view(dtype)[: len(raw)]
        .view(shape)
    )
    return rng.choice([tensor, tensor.conj(), tensor.expand(2, *shape), tensor.transpose(0, -1)])


def some_sparse(rng):
    dense = torch.eye(4).expand(*rng.choice([(), (2,)]), 4, 4).contiguous()
    layout = rng.choice(
        [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc]
    )
    blocks = rng.choice([(2, 2), (1, 4)]) if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    hybrid = rng.random() < 0.3
    sparse = (dense[..., None] if hybrid else dense).to_sparse(
        layout=layout, blocksize=blocks, dense_dim=int(hybrid)
    )
    if rng.random() < 0.3:  # an explicit zero
        sparse.values().view(-1)[0] = 0
    return sparse


def some_key(rng, depth=2):
    if depth and rng.random() < 0.2:
        return rng.choice([tuple, frozenset])(some_key(rng, depth - 1) for _ in range(rng.randrange(3)))
    numbers = [0, -(2**80), 10**5000, True, -0.0, 1e-320, float("inf"), complex("inf-0j")]
    others = [None, b"", b"\xff", Path(), torch.float8_e4m3fn, torch.device("meta"), torch.Size([]), range(2)]
    return rng.choice([*TEXTS, *numbers, *others])


def some_value(rng, depth=3):
    if not depth or rng.random() < 0.5:
        return rng.choice([some_key, some_numpy, some_tensor, some_sparse])(rng)
    items = [some_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if rng.random() < 0.5:
        return rng.choice([list, tuple, deque])(items * rng.randrange(1, 3))
    return rng.choice([dict, OrderedDict, Counter])({some_key(rng): item for item in items})


def described(value):
    """Equal for values that are equal in type and in every bit."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            return value.layout, value.dense_dim(), described(value.to_dense())
        plain = torch.empty(value.shape, dtype=value.dtype).copy_(value)
        return value.dtype, value.shape, plain.view(-1).view(torch.uint8).tolist()
    if isinstance(value, np.ndarray | np.generic):
        return isinstance(value, np.ndarray), value.dtype, value.shape, repr(np.asarray(value).tolist())
    if isinstance(value, dict):
        return type(value), [(described(key), described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | deque):
        return type(value), list(map(described, value))
    return type(value), sorted(map(repr, map(described, value))) if isinstance(value, frozenset) else repr(
        value
    )


def check(path, values):
    """Returns how many of the values were accepted."""
    model, last, accepted = nn.Identity(), None, 0
    save(path, model)
    for value in values:
        try:
            save(path, model, extra=value)
            last, accepted = value, accepted + 1
        except HSDPError:
            pass
        assert described(load(path, model)) == described(last)
    return accepted


@pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.slow)])
def test_a_value_is_refused_or_comes_back(tmp_path, count):
    assert check(tmp_path, (some_value(random.Random(seed)) for seed in range(count))) > count / 2


def test_values_at_the_edges_are_accepted(tmp_path):
    deep = None
    for _ in range(100):
        deep = {"in": deep}
    blocks = torch.eye(4).to_sparse_bsr((1, 2))
    assert check(tmp_path, [deep, np.str_(""), np.bytes_(b"a\0"), blocks]) == 4
    assert load(tmp_path, nn.Identity()).values().shape == blocks.values().shape
    with pytest.raises(HSDPError, match="more than 100 levels"):
        save(tmp_path, nn.Identity(), extra=[deep])
