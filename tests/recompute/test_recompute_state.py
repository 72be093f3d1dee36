"""A replay draws the numbers and sees the Python state that forward did, and leaves no trace."""

import copy
import gc
import itertools
import random
import threading
import weakref
from collections import Counter, deque, namedtuple
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from ranks import on_ranks
from recompute_models import Config, assert_same_gradients, pair, recomputes
from torch import nn
from torch.utils.checkpoint import checkpoint

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.recompute import checkpoint_wrapper, make_selective_checkpoint_context_fn

CONFIGS = ["full", "selective", Config("auto", memory_budget="1GiB"), Config("full", swap_inputs=True)]
Pair = namedtuple("Pair", "name values")
STEP = 0


@dataclass
class Schedule:
    steps: int = 0
    seen: list = field(default_factory=list)

    def advance(self):
        self.steps += 1
        self.seen.append(self.steps)
        return self.steps + len(self.seen)


@dataclass(slots=True)
class Slotted:
    steps: int = 0


class Settings(dict):
    pass


class History(list):
    pass


def bump(owner, name="steps"):
    setattr(owner, name, getattr(owner, name, 0) + 1)
    return getattr(owner, name)


def bump_item(owner, key="steps"):
    owner[key] += 1
    return float(owner[key])


def append(values):
    values.append(len(values))
    return sum(values)


def counting_function():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    return count


# What makes the state, and what takes a number from it.
STATES = {
    "torch generator": (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g)),
    "Random": (lambda: random.Random(1), lambda g: g.gauss(0, 1)),
    "numpy Generator": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "numpy RandomState": (lambda: np.random.RandomState(1), lambda g: g.randn()),
    "global random": (lambda: None, lambda _: random.random()),
    "global numpy": (lambda: None, lambda _: np.random.randn()),
    "tensor": (lambda: torch.zeros(()), lambda count: count.add_(1).clone()),
    "array": (lambda: np.zeros(1), lambda array: bump_item(array, 0)),
    "list": (list, append),
    "long list": (lambda: [0] * 300, append),
    "deque": (lambda: deque(maxlen=2), append),
    "dict": (lambda: {"steps": 0}, bump_item),
    "Counter": (Counter, bump_item),
    "dict subclass": (lambda: Settings(steps=0), bump_item),
    "list subclass": (History, append),
    "nested": (lambda: {"a": Pair("b", [torch.zeros(())])}, lambda s: s["a"].values[0].add_(1).clone()),
    "object": (Schedule, Schedule.advance),
    "slots": (Slotted, bump),
    "namespace": (SimpleNamespace, bump),
    "bound method": (lambda: Schedule().advance, lambda advance: advance()),
    "closure": (counting_function, lambda count: count()),
    "count": (lambda: itertools.count(1, 2), next),
    "iterator": (lambda: iter(range(100)), next),
    "module": (lambda: nn.BatchNorm1d(1), lambda norm: norm(torch.rand(3, 1))[0] + norm.num_batches_tracked),
}


class Scaled(nn.Linear):
    """It scales by a number from its own state, or from the one that it is given."""

    def __init__(self, take, state=None):
        super().__init__(4, 4)
        self.take, self.state = take, state

    def forward(self, x, state=None):
        return super().forward(x * (self.take(self.state if state is None else state) / 4)).sin()


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def gradients_after_replays(layers, *args):
    """The gradients after steps in which two graphs are alive, and one is replayed twice."""
    for _ in range(2):
        losses = []
        for _ in range(2):
            x = torch.ones(2, 4)
            for layer in layers:
                x = layer(x, *args)
            losses.append(x.sum())
        losses[0].backward(retain_graph=True)
        sum(losses).backward()
    return [weight.grad for layer in layers for weight in (layer.weight, layer.bias)]


@pytest.mark.parametrize("place", ["attribute", "argument"])
@pytest.mark.parametrize("kind", STATES)
def test_gradients_and_state_are_those_of_the_plain_layers(kind, place):
    make, take = STATES[kind]

    def run(config):
        seed()
        state = make()
        layers = [
            checkpoint_wrapper(Scaled(take, state if place == "attribute" else None), config) for _ in "ab"
        ]
        gradients = gradients_after_replays(layers, *[state] * (place == "argument"))
        assert config == "off" or recomputes(layers[0])[0]
        return gradients, float(torch.as_tensor(take(state)).detach())

    expected = run("off")
    for config in CONFIGS:
        torch.testing.assert_close(run(config), expected)


def test_counters_on_the_module_its_class_a_closure_and_a_global():
    def run(config):
        global STEP
        STEP = calls = 0

        class Counting(nn.Linear):
            total = 0

            def forward(self, x):
                global STEP
                nonlocal calls
                STEP, calls = STEP + 1, calls + 1
                Counting.total += 1
                self.average = getattr(self, "average", 0) * 0.9 + x.detach().mean()
                return (
                    super()
                    .forward(x * (STEP + calls + Counting.total + bump(self)) / 50 + self.average)
                    .sin()
                )

        seed()
        layers = [checkpoint_wrapper(Counting(4, 4), config) for _ in range(2)]
        return (
            gradients_after_replays(layers),
            STEP,
            calls,
            Counting.total,
            layers[0].steps,
            layers[1].average,
        )

    torch.testing.assert_close(run("full"), run("off"))


@on_ranks(2)
def test_sharded_layers_count_once():
    def gradients(config, inner):
        seed()
        model = nn.Sequential(*(nn.Sequential(Scaled(Schedule.advance, Schedule()), nn.Tanh()) for _ in "ab"))
        hsdp(model, units=[each[0] if inner else each for each in model], activation_checkpoint=config)
        for _ in range(2):
            model(torch.ones(2, 4)).sum().backward()
        assert model[0][0].state == Schedule(2, [1, 2])
        return [weight.grad.full_tensor() for weight in model.parameters()]

    for inner in (False, True):
        torch.testing.assert_close(
            gradients(Config("full", layers=["0", "1"]), inner), gradients("off", inner)
        )


def test_a_skipped_operator_still_advances_its_own_generator():
    def take(generator):
        return torch.rand((), generator=generator) + torch.randn((), generator=generator)

    def run(**options):
        seed()
        return gradients_after_replays(
            [checkpoint_wrapper(Scaled(take, torch.Generator().manual_seed(1)), **options)]
        )

    torch.testing.assert_close(run(op_policy=[torch.ops.aten.rand]), run(mode="off"))


@pytest.mark.parametrize("kind", ["torch generator", "global random", "global numpy"])
def test_context_fn_sets_generators_back(kind):
    make, take = STATES[kind]

    def run(call):
        seed()
        layer = Scaled(take, make())
        call(layer, torch.ones(2, 4)).sum().backward()
        return layer.weight.grad, take(layer.state)

    options = {"use_reentrant": False, "context_fn": make_selective_checkpoint_context_fn()}
    torch.testing.assert_close(run(lambda *args: checkpoint(*args, **options)), run(Scaled.__call__))


def test_a_mode_and_a_hook_that_end_before_backward_still_hold_in_the_replay():
    plain = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Linear(4, 4), nn.Tanh())
    layer = checkpoint_wrapper(copy.deepcopy(plain))
    for each in (layer, plain):
        seed()
        with each[0].register_forward_hook(lambda _, args, output: output + 1):
            loss = each(torch.ones(8, 4)).sum()
        each.eval()
        loss.backward()
    assert_same_gradients(layer, plain)
    torch.testing.assert_close(layer(torch.ones(4)), plain(torch.ones(4)))


def test_what_the_first_call_builds_is_built_once():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.scale = nn.LazyLinear(4), None, None

        def forward(self, x):
            if self.second is None:
                self.second, self.scale = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
            return (self.second(self.first(x)) * self.scale).sin()

    def gradients(mode):
        layer = Lazy()
        seed()
        layer.first(torch.ones(3))
        checkpoint_wrapper(layer, mode)(torch.ones(3)).sum().backward()
        return {name: weight.grad for name, weight in layer.named_parameters()}

    torch.testing.assert_close(gradients("full"), gradients("off"))


def test_a_number_from_state_that_cannot_be_set_back_is_refused():
    layer = checkpoint_wrapper(Scaled(next, (step / 2 for step in itertools.count(1))))
    loss = layer(torch.ones(4, requires_grad=True)).sum()
    with pytest.raises(HSDPError, match=r"replay of Scaled computes with 0\.25.* plain attribute"):
        loss.backward()


def test_an_object_that_serves_threads_is_not_set_back():
    class Meter:
        def __init__(self):
            self.lock, self.steps = threading.Lock(), 0

    layer = checkpoint_wrapper(Scaled(lambda meter: bump(meter) * 0 + 1, Meter()))
    layer(torch.ones(4)).sum().backward()
    assert layer.state.steps == 2


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: {"x": [x]}, Schedule, lambda x: SimpleNamespace(x=x)]
)
def test_a_statistic_that_a_layer_keeps_does_not_keep_earlier_steps_alive(wrap):
    class Noting(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            statistic = x.sin()  # no backward frees its graph
            self.note = wrap(statistic)
            references.add(statistic)
            return x.cos()

    references = weakref.WeakSet()
    layer = checkpoint_wrapper(Noting(4, 4))
    for _ in range(4):
        layer(torch.ones(4)).sum().backward()
    gc.collect()
    assert len(references) == 1


@pytest.mark.parametrize("mode", ["full", "selective"])
def test_a_compiled_layer_that_breaks_the_graph_keeps_its_state(mode):
    class Breaking(nn.Linear):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x * bump(self)).sin()

    torch.compiler.reset()
    model, plain = pair(nn.Sequential(Breaking(4, 4), Breaking(4, 4)), Config(mode, layers=["*"]))
    for layer in model:
        layer.compile(backend="aot_eager")
    for each in (model, plain, model, plain):
        each(torch.ones(4)).sum().backward()
    assert_same_gradients(model, plain)
    assert model[0].steps == 2
    torch.compiler.reset()
