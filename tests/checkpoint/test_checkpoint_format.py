"""What `extra` can hold, and the checkpoints of each format that every later release must open.

format_1/ and format_2/ were written once, by `write_fixture` on two ranks, and format_2_stages/ by
`write_stages_fixture`. Leave them be: a new format gets a new folder.
"""

import enum
import math
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from resume_models import assert_same
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.optim import SGD, AdamW, lr_scheduler
from training import full, weights

from hsdp_runtime import HSDPError, hsdp, load, save

HERE = Path(__file__).parent


def every_kind_of_value():
    return {
        "plain": [None, True, 2**70, -0.1, "é\n", {"type": "tensor"}],
        "text": (
            math.inf,
            -math.inf,
            1 - 2j,
            b"\x00\xff",
            Path("a/b"),
            torch.bfloat16,
            torch.device("cuda", 1),
        ),
        "collections": [{1, 2}, frozenset("a"), torch.Size([2, 3]), deque([1], maxlen=4), (), {}],
        "mappings": [OrderedDict(b=1, a=2), Counter([3, 3])],
        "keys": {1: torch.tensor(1), "1": torch.tensor([True]), (None, 2.5): torch.ones(0, 3)},
        "tensors": [
            torch.arange(6).view(2, 3).t().bfloat16(),
            torch.tensor([1j]).conj(),
            torch.eye(2).to_sparse(),
        ],
        "numpy": np.float32(0.5),
    }


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 3), nn.Linear(2, 3, bias=False)
        self.second.weight = self.first.weight
        self.scale = nn.Parameter(torch.zeros(()))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("table", torch.zeros(2), persistent=False)
        self.note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def known_weights():
    return {
        "scale": torch.tensor(7.0),
        "first.weight": torch.arange(6.0).view(3, 2),
        "first.bias": -torch.arange(3.0),
    }


def seed_everything(seed):
    for seeder in (random.seed, np.random.seed, torch.manual_seed):
        seeder(seed)


def draws():
    return random.random(), np.random.rand(), torch.rand(1).item()


def write_fixture(path):
    model, rank = Tiny(), dist.get_rank()
    model.load_state_dict(known_weights() | {"_extra_state": ("note", 1)}, strict=False)
    hsdp(model)
    model.count += 10 + rank
    model.table += 0.5
    optimizer = AdamW(model.parameters(), lr=0.0, betas=(0.5, 0.75))
    for param in model.parameters():
        param.grad = param.detach() * 2
    optimizer.step()
    seed_everything(5)
    torch.manual_seed(rank)
    extra = {"values": every_kind_of_value(), "rank": rank, "average": model.first.weight.detach() + 1}
    save(path, model, optimizer, extra)


def check_fixture(path):
    model, rank = (hsdp(Tiny()), dist.get_rank()) if dist.is_initialized() else (Tiny(), 0)
    optimizer = AdamW(model.parameters())
    torch.manual_seed(2)
    extra = load(path, model, optimizer)
    drawn = draws()
    seed_everything(5)
    torch.manual_seed(rank)
    assert drawn == draws()

    assert_same(weights(model), known_weights())
    assert (model.count.item(), model.table.tolist(), model.note) == (10 + rank % 2, [0.5, 0.5], ("note", 1))
    assert optimizer.param_groups[0]["betas"] == (0.5, 0.75)
    for param in model.parameters():
        state = {key: full(value) for key, value in optimizer.state[param].items()}
        assert_same(
            state, {"step": torch.tensor(1.0), "exp_avg": full(param), "exp_avg_sq": full(param) ** 2}
        )
    assert_same(full(extra.pop("average") - model.first.weight), torch.ones(3, 2))
    assert_same(extra, {"values": every_kind_of_value(), "rank": rank % 2})


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_each_format_opens_unsharded_and_on_three_ranks(name):
    check_fixture(HERE / name)
    run_ranks(lambda: check_fixture(HERE / name), 3)


def write_stages_fixture(path):
    rank, model = dist.get_rank(), nn.Module()
    model.register_parameter(f"of_stage_{rank}", nn.Parameter(torch.full((2,), 1.0 + rank)))
    (param,) = model.parameters()
    param.grad, optimizer = -param.detach(), SGD([param], lr=0.0, momentum=0.5)
    optimizer.step()
    save(path, model, optimizer, extra=rank, group=dist.group.WORLD)


def test_the_stages_of_format_2_open_as_one_model():
    model = nn.ParameterDict({f"of_stage_{stage}": torch.zeros(2) for stage in range(2)})
    optimizer = SGD(model.parameters())
    assert load(HERE / "format_2_stages", model, optimizer) == 0
    assert [param.tolist() for param in model.parameters()] == [[1, 1], [2, 2]]
    assert [state["momentum_buffer"].tolist() for state in optimizer.state.values()] == [[-1, -1], [-2, -2]]


def test_a_checkpoint_does_not_record_where_it_is(tmp_path):
    save(tmp_path / "telltale", Tiny())
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"telltale" in file.read_bytes()]


def round_trip(path, extra):
    save(path, nn.Identity(), extra=extra)
    return load(path, nn.Identity())


def test_extra_keeps_its_types(tmp_path):
    assert_same(round_trip(tmp_path, every_kind_of_value()), every_kind_of_value())
    arrays = [np.arange(6).reshape(2, 3).T, np.array(["ab"]), np.zeros((0, 2)), np.array(True)]
    nan, loaded, counts, version, param = round_trip(
        tmp_path, [math.nan, arrays, defaultdict(int, a=1), torch.__version__, nn.Parameter(torch.ones(1))]
    )
    assert math.isnan(nan)
    assert_same([counts, version, param], [{"a": 1}, str(torch.__version__), torch.ones(1)])
    for actual, expected in zip(loaded, arrays, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.writeable


def test_values_that_would_come_back_as_something_else_are_refused(tmp_path):
    for value in (namedtuple("Pair", "a b")(1, 2), enum.IntEnum("Mode", "ON").ON, np.array([None]), object()):
        with pytest.raises(HSDPError, match=rf"'extra\.odd' is a {type(value).__name__}"):
            round_trip(tmp_path, {"odd": value})
    loop = []
    loop.append(loop)
    with pytest.raises(HSDPError, match="contains itself"):
        round_trip(tmp_path, loop)


def test_schedulers_and_the_grad_scaler_resume(tmp_path):
    def start():
        model = nn.Linear(1, 1)
        optimizer = SGD(model.parameters(), lr=1.0)
        stages = [
            lr_scheduler.LambdaLR(optimizer, lambda step: step / 2),
            lr_scheduler.MultiStepLR(optimizer, [2, 3]),
        ]
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        return model, optimizer, [lr_scheduler.SequentialLR(optimizer, stages, [2]), scaler]

    def run(model, optimizer, others):
        schedule, scaler = others
        for _ in range(3):
            scaler.scale(model(torch.ones(1)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
        return weights(model), schedule.get_last_lr(), scaler.get_scale()

    first, second = start(), start()
    run(*first)
    save(tmp_path, *first[:2], extra=[each.state_dict() for each in first[2]])
    for each, state in zip(second[2], load(tmp_path, *second[:2]), strict=True):
        each.load_state_dict(state)
    assert_same(run(*second), run(*first))


@on_ranks(2)
def test_a_partial_sum_in_extra_comes_back_summed(tmp_path):
    model = hsdp(Tiny())
    total = DTensor.from_local(torch.tensor(1.0 + dist.get_rank()), model.scale.device_mesh, [Partial()])
    save(tmp_path, model, extra=total)
    assert_same(load(tmp_path, model), torch.tensor(3.0))
