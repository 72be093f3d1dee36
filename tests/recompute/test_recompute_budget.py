"""Mode "auto" keeps real memory within the budget, at the least recomputation."""

import copy
import itertools
import random
import re

import pytest
import torch
from recompute_models import (
    MODELS,
    Block,
    Config,
    Decoder,
    assert_same_gradients,
    choices,
    held,
    loss_of,
    pair,
    recomputes,
    tokens,
    train_both,
    unchecked_bytes,
    watch_step,
)
from torch import nn

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import (
    apply_activation_checkpointing,
    checkpoint_wrapper,
    knapsack,
    layer_stats,
    plan_checkpointing,
)
from hsdp_runtime.recompute.tracker import CHOICES, Cost
from hsdp_runtime.sizes import parse_bytes

pytestmark = pytest.mark.filterwarnings("error:This batch does not fit")


def auto(model, budget, **options):
    return pair(model, Config("auto", memory_budget=budget, **options))


@pytest.mark.parametrize("name", MODELS)
def test_budgets_hold_and_recompute_less_than_full(name):
    original = MODELS[name]()
    full = apply_activation_checkpointing(copy.deepcopy(original), "full")
    alive, backward = watch_step(full)
    outside_layers, work = alive - held(full), [backward.products]
    unchecked = watch_step(copy.deepcopy(original))[0] - outside_layers
    for percent in (25, 50, 75):
        budget = unchecked * percent // 100
        model, _ = auto(copy.deepcopy(original), budget)
        for _ in range(2):
            model.zero_grad()
            alive, backward = watch_step(model)
            assert alive - outside_layers <= budget and held(model) <= budget
        assert_same_gradients(model, full)
        work.append(backward.products)
    assert work[0] > work[1] and work == sorted(work, reverse=True)


def test_starts_fully_checkpointed_and_stops_recomputing_when_all_fits():
    model, plain = auto(Decoder(), "1 GiB")
    train_both(model, plain, steps=1)
    assert choices(model) == ["full"] * 4
    train_both(model, plain)
    assert choices(model) == ["none"] * 4 and recomputes(model) == [1] * 4
    # Each layer also holds a copy of its input, in case that the budget makes it drop the rest.
    assert watch_step(model)[0] == watch_step(plain)[0] + 4 * 2 * 8 * 16 * 4


def test_memory_goes_to_the_layer_where_it_saves_most_work():
    def cheap():
        return nn.Sequential(nn.Linear(16, 16), *(nn.Tanh() for _ in range(8)))

    def costly():
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(8)), nn.Tanh())

    builders = iter([cheap, costly, cheap])
    model, plain = auto(Decoder(3, lambda: next(builders)()), (3 + 9) * 2 * 8 * 16 * 4)
    train_both(model, plain)
    assert choices(model) == ["full", "none", "full"]


def test_a_longer_batch_is_checkpointed_in_the_same_step():
    model = Decoder()
    budget = unchecked_bytes(model)
    model, plain = auto(model, budget)
    train_both(model, plain)
    assert choices(model) == ["none"] * 4
    train_both(model, plain, steps=1, length=15)
    assert choices(model) == ["none", "none", "full", "full"]
    for length in (9, 15, 30, 80):
        assert watch_step(model, length=length)[0] - 2 * length * 12 - 4 == held(model) <= budget
    train_both(model, plain, steps=1)
    assert choices(model) == ["none"] * 4


def test_a_later_batch_that_cannot_fit_runs_fully_checkpointed_and_warns_once():
    model, plain = auto(Decoder(), 30_000)
    train_both(model, plain)
    with pytest.warns(UserWarning, match="does not fit in memory_budget") as caught:
        train_both(model, plain, steps=1, length=100)
    assert len(caught) == 1 and choices(model) == ["full"] * 4


def test_a_budget_below_the_minimum_states_the_minimum():
    with pytest.raises(HSDPError, match=r"minimum for this batch is \d+ bytes") as error:
        loss_of(auto(Decoder(), 100)[0])
    minimum = int(re.search(r"is (\d+) bytes \(", str(error.value))[1])
    with pytest.raises(HSDPError):
        loss_of(auto(Decoder(), minimum - 1)[0])
    model, plain = auto(Decoder(), minimum)
    train_both(model, plain)
    assert held(model) == minimum


def test_the_budget_covers_all_live_graphs():
    model = Decoder()
    budget = unchecked_bytes(model)
    model, plain = auto(model, budget)
    train_both(model, plain)
    for each in (model, plain):
        (loss_of(each, seed=1) + loss_of(each, seed=2)).backward()
    assert_same_gradients(model, plain)
    assert budget // 2 < held(model) <= budget


def test_an_unused_side_output_does_not_count_in_the_next_step():
    class Monitored(Block):
        def forward(self, x):
            self.statistic = x.mean(0).square().sum()
            return super().forward(x)

    model, plain = auto(Decoder(block=Monitored), unchecked_bytes(Decoder(block=Monitored)))
    train_both(model, plain, steps=4)
    assert choices(model) == ["none"] * 4 and recomputes(model) == [1] * 4


def test_layers_that_are_not_chosen_count_too():
    model = Decoder()
    budget = unchecked_bytes(model) * 4 // 5
    model, plain = auto(model, budget, layers=2)
    train_both(model, plain)
    assert held(model) <= budget and recomputes(model)[1::2] == [0, 0]


def test_a_layer_that_the_first_batch_skipped_is_planned_later():
    class Skipping(Decoder):
        def forward(self, ids):
            return nn.Sequential(*self.layers[: ids.shape[1] // 4])(self.embed(ids)).square().mean()

    model, plain = auto(Skipping(), "1GiB")
    train_both(model, plain)
    train_both(model, plain, length=16)
    assert choices(model) == ["none"] * 4


def test_layers_called_without_the_models_forward():
    model, _ = auto(Decoder(), "1GiB")
    for _ in range(2):
        nn.Sequential(*model.layers)(model.embed(tokens())).sum().backward()
    assert choices(model) == ["none"] * 4


def test_the_plan_stays_safe_until_the_ranks_can_meet():
    model, answers = Decoder(), []

    def agree(figures):
        answers.append(figures if len(answers) == 2 else None)
        return answers[-1]

    plan_checkpointing(model, Config("auto", memory_budget="1GiB")).apply(agree)
    seen = []
    for _ in range(5):
        with torch.no_grad():
            loss_of(model)
        loss_of(model).backward()
        seen.append(layer_stats(model)["layers.0"].choice)
    assert seen == ["full"] * 3 + ["none"] * 2 and len(answers) == 3


def test_without_hsdp_a_budget_must_be_given():
    with pytest.raises(HSDPError, match="needs a budget"):
        apply_activation_checkpointing(Decoder(), "auto")


def test_one_wrapped_module_keeps_a_budget_of_its_own():
    block = checkpoint_wrapper(Block(), memory_budget=10_000)
    for _ in range(2):
        block(torch.randn(2, 8, 16)).sum().backward()
    assert choices(block) == ["selective"] and held(block) <= 10_000


def random_costs(generator, count):
    return [
        {choice: Cost(generator.randrange(10**6), generator.randrange(10**6)) for choice in CHOICES}
        for _ in range(count)
    ]


def total(layers, plan):
    return Cost(
        *map(sum, zip(*(costs[choice] for costs, choice in zip(layers, plan, strict=True)), strict=True))
    )


@pytest.mark.parametrize("seed", range(10))
def test_the_plan_is_the_cheapest_of_all_that_fit(seed, monkeypatch):
    generator = random.Random(seed)
    layers, budget = random_costs(generator, 6), generator.randrange(10**6, 4 * 10**6)
    totals = [total(layers, plan) for plan in itertools.product(CHOICES, repeat=6)]
    best = min((cost.flops for cost in totals if cost.bytes <= budget), default=None)
    plan = knapsack.cheapest_plan(layers, budget)
    assert (plan and total(layers, plan).flops) == best
    monkeypatch.setattr(knapsack, "_MOST_PLANS", 2)
    rough = knapsack.cheapest_plan(layers, budget)
    assert (rough is None) if best is None else total(layers, rough).bytes <= budget


def test_sizes_as_text():
    sizes = ["12GiB", "1.5 kib", "2MB", "64", 1e3]
    assert [parse_bytes(size, "budget") for size in sizes] == [12 * 2**30, 1536, 2_000_000, 64, 1000]
