"""What `estimate()` accepts, what it says, and that it leaves nothing behind."""

import inspect
import json
import resource
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from planning_models import DECODER, adamw, from_transformers, language_loss
from ranks import on_ranks, run_ranks
from torch import nn
from training import Net, ShardedTrainer, compare, make_mesh

from hsdp_runtime import HSDPError, estimate

MIB = 2**20


def stack(depth=4, width=1024):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(depth)))


def loss_of(model, rows=64):
    return model(torch.randn(rows, 1024)).sum()


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def test_nccls_all_to_all_is_counted_where_it_is_turned_on(monkeypatch):
    def parts(device_type):
        return estimate(
            partial(stack, 1), loss_of, 8, device_type=device_type, param_dtype=torch.bfloat16
        ).parts

    assert "NCCL's all-to-all" not in parts("cuda")
    monkeypatch.setenv("HSDP_STANDARD_COLLECTIVES", "0")
    assert parts("cuda") == parts("npu") | {"NCCL's all-to-all": 3 * 10**9}


def test_the_table_names_each_part():
    result = estimate(stack, partial(loss_of, rows=8192), (2, 4), adamw, units=nn.Linear)
    assert result.parts["shards"] == 4 * MIB and result.parts["optimizer state"] == 8 * MIB
    assert result.parts["gathered weights"] == 8 * MIB  # one layer, and the one before it prefetched
    assert result.parts["activations"] >= 4 * 32 * MIB and result.peak_bytes == sum(result.parts.values())
    assert result.peak_at == "in backward, at '2'"  # the first layer to hold a whole gradient at each end
    assert (result.replicate_bytes, result.host_bytes, result.copied_bytes) == (4 * MIB, 0, 0)
    lines = [" ".join(line.split()) for line in str(result).splitlines()]
    assert {"shards 4.0 MiB", "traffic on the replicate dimension 4.0 MiB"} < set(lines)
    assert all(word in lines[-1] for word in ("fragmentation", "workspaces", "communicators"))


def test_sharding_over_replicas_halves_the_state_and_keeps_a_copy_of_the_nodes_shard():
    step = partial(estimate, stack, partial(loss_of, rows=8192), (2, 2), adamw, units=nn.Linear)
    usual, spread = step(), step(shard_over_replicas=True)
    assert [usual.parts[name] // MIB for name in ("shards", "optimizer state")] == [8, 16]
    assert [spread.parts[name] // MIB for name in ("shards", "optimizer state")] == [4, 8]
    assert spread.parts["gathered weights"] == usual.parts["gathered weights"] + 8 * MIB
    assert spread.shard_bytes == usual.shard_bytes
    assert spread.replicate_bytes == 2 * 8 * MIB  # the node's shard is gathered, and its gradient scattered


def test_logits_are_a_part_of_their_own_which_chunk_loss_takes_away():
    """The model's MLP is as wide as its vocabulary, and does not count."""
    build = from_transformers("LlamaForCausalLM", **DECODER | {"vocab_size": 4096, "num_hidden_layers": 1})
    step = partial(estimate, build, partial(language_loss, tokens=2**14), 8)
    whole, chunked = step().peaks.values(), step(chunk_loss=True).peaks.values()
    in_fp32 = 2**14 * 4096 * 4
    assert max(parts["logits"] for parts in whole) == 3 * in_fp32  # the softmax, and two gradients
    assert 0 < max(parts["logits"] for parts in chunked) < in_fp32 / 4


def test_auto_fills_a_share_of_the_memory_that_is_given():
    step = partial(estimate, partial(stack, 8), loss_of, 8, units=nn.Linear, keep_gathered="auto")
    roomy, tight = step(), step(memory="40MiB")
    assert "a device of 64.0 GiB" in roomy.assumptions[0] and tight.assumptions == ("no optimizer",)
    assert tight.peak_bytes <= 36 * MIB < roomy.peak_bytes and tight.shard_bytes > roomy.shard_bytes
    assert step(memory_limit=36 * MIB) == tight


def test_the_temporaries_of_an_optimizer_can_be_the_peak():
    result = estimate(
        partial(stack, 16), loss_of, 1, lambda m: torch.optim.AdamW(m.parameters()), units=nn.Linear
    )
    assert result.peak_at == "in the optimizer's step"
    assert [result.parts[name] // MIB for name in ("gradients", "optimizer temporaries")] == [64, 64]


def test_offload_moves_the_state_to_the_host():
    result = estimate(stack, loss_of, 4, adamw, units=nn.Linear, cpu_offload=True)
    assert result.parts["shards"] == result.parts["optimizer state"] == 0
    assert 16 * MIB <= result.host_bytes <= 20 * MIB  # shards, gradients, two moments, and temporaries
    assert result.copied_bytes == (7 + 4) * MIB  # the last layer is gathered only once


def test_attention_is_fused_and_takes_memory_in_proportion_to_the_length():
    def run(model, length):
        heads = model(torch.randn(1, length, 1024)).view(1, length, 8, 128).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1, is_causal=True).sum()

    short, long = (estimate(stack, partial(run, length=n), 8).parts["activations"] for n in (2**15, 2**17))
    assert long == pytest.approx(4 * short, rel=0.01)


BATCH = torch.randn(4096, 1024)


@pytest.mark.parametrize(
    "place",
    [
        lambda model: BATCH.to(next(model.parameters()).device),
        lambda model: BATCH.cuda(),
        lambda model: BATCH.to("npu:0"),
        lambda model: torch.randn(4096, 1024, device="cuda"),
    ],
)
def test_a_batch_may_name_any_accelerator(place):
    expected = estimate(stack, partial(loss_of, rows=4096), 8).peak_bytes
    assert estimate(lambda: stack().to("cuda"), lambda m: m(place(m)).sum(), 8).peak_bytes == expected


def test_accumulation_inside_run_equals_micro_batches():
    def run(model):
        with model.no_sync():
            for _ in range(5):
                loss_of(model).backward()
        return loss_of(model)

    by_hand, counted = estimate(stack, run, (2, 4)), estimate(stack, loss_of, (2, 4), micro_batches=6)
    assert (by_hand.peak_bytes, by_hand.shard_bytes) == (counted.peak_bytes, counted.shard_bytes)


def test_ignored_and_frozen_parameters_count_as_they_are():
    def build():
        model = stack()
        model[1].requires_grad_(False)
        return model

    parts = estimate(build, loss_of, 4, adamw, ignored_params=lambda model: model[0].parameters()).parts
    assert (parts["shards"], parts["optimizer state"]) == ((4 + 3) * MIB, 2 * (4 + 2) * MIB)


def test_a_model_that_exists_already_stays_as_it_is():
    model = stack()
    before = [(param, param.detach().clone()) for param in model.parameters()]
    assert estimate(lambda: model, loss_of, 8) == estimate(stack, loss_of, 8)
    assert type(model) is nn.Sequential
    for param, (same, value) in zip(model.parameters(), before, strict=True):
        assert param is same and torch.equal(param, value)


def test_whole_weights_that_the_program_still_refers_to_do_not_count():
    kept = []

    def build():
        model = stack()
        kept.extend(param.detach() for param in model.parameters())
        return model

    assert estimate(build, loss_of, 8) == estimate(stack, loss_of, 8)


def test_values_that_depend_on_no_weight_are_real():
    seen = []

    def run(model):
        mask = torch.tensor([[1, 1, 0, 1]]).bool()
        positions = torch.arange(4) * 2
        positions[1:3] += 1
        rows = model(torch.randn(1, 4, 1024))[mask]
        seen.append((positions.tolist(), int(mask.sum()), bool(mask.all()), tuple(rows.shape)))
        return rows.sum()

    assert estimate(stack, run, 8, adamw).assumptions == ()
    assert seen[-1] == ([0, 3, 5, 6], 3, False, (3, 1024))


def test_routing_is_assumed_to_be_balanced():
    seen = {}

    def run(model):
        x = model(torch.randn(64, 1024))
        seen["line"] = next_line()
        chosen = x[:, :8].topk(2).indices
        seen["counts"] = torch.bincount(chosen.flatten()).tolist()
        return sum(x[torch.where(chosen == expert)[0]].sum() for expert in range(8))

    table = str(estimate(stack, run, 8))
    assert f"Assumed: balanced routing at {seen['line']}." in table
    assert seen["counts"] == [16] * 8


def test_a_guessed_flag_or_number_is_stated():
    lines = []

    def run(model):
        loss = loss_of(model)
        lines.append(next_line())
        assert not loss.isnan() and loss.item() == 0
        return loss

    assert estimate(stack, run, 8, adamw).assumptions == (
        f"the value False at {lines[0]}",
        f"the value 0.0 at {lines[0]}",
    )


def wait_for_convergence(x):
    while not x.sum() < 1:
        pass


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x[: int((x > 0).sum())],
        lambda x: x.tolist(),
        lambda x: x.detach().cpu().numpy(),
        pytest.param(wait_for_convergence, marks=pytest.mark.slow),
    ],
)
def test_code_that_needs_real_values_is_named(read):
    line = read.__code__.co_firstlineno + (read is wait_for_convergence)
    with pytest.raises(HSDPError, match=f"test_estimate.py:{line} needs values"):
        estimate(stack, lambda model: read(model(torch.randn(4, 1024))), 8)


@torch.library.custom_op("planning_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_an_operator_without_a_rule_for_shapes_is_named():
    with pytest.raises(HSDPError, match=r"planning_tests.opaque.*test_estimate.py:\d+.*register_fake"):
        estimate(stack, lambda model: opaque(loss_of(model)), 8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"mesh_shape": shape}, "mesh_shape must be") for shape in (0, (2, 2, 2), (), "8", 2.0, (2**20,))),
        ({"micro_batches": 0}, "micro_batches must be"),
        ({"memory": "much"}, "memory must be"),
        ({"build": nn.Linear(1, 1)}, "build must be a function"),
        ({"build": lambda: None}, "must return an nn.Module"),
        ({"run": lambda model: model(torch.randn(2, 1024))}, r"return the loss.*\[2, 1024\]"),
        ({"optimizer": "AdamW"}, "optimizer must be a function"),
        ({"shard_level": 4}, "shard_level must be"),
    ],
)
def test_wrong_arguments_are_refused(changes, message):
    with pytest.raises(HSDPError, match=message):
        estimate(**{"build": stack, "run": loss_of, "mesh_shape": 8} | changes)


def global_state():
    heads = torch.empty(1, 1, 4, 8, device="meta", requires_grad=True)
    return [
        dist.is_initialized(),
        sys.excepthook,
        torch.get_default_device(),
        torch.get_rng_state().tolist(),
        hasattr(torch, "meta"),
        heads.is_meta,
        torch.autocast.__init__,
        torch.is_autocast_enabled,
        type(F.scaled_dot_product_attention(heads, heads, heads).grad_fn).__name__,
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
    ]


def test_nothing_is_left_behind_even_by_a_failure():
    before = global_state()
    estimate(stack, loss_of, (2, 4), adamw)
    with pytest.raises(ZeroDivisionError):
        estimate(stack, lambda model: loss_of(model) + 1 / 0, 8)
    assert global_state() == before
    # The ranks are forked, and so inherit whatever this process has kept.
    run_ranks(lambda: compare(lambda trainer: trainer.fit(trainer.net()), make_mesh(), levels=[3]))


@on_ranks(1)
def test_a_running_job_is_refused_and_goes_on():
    with pytest.raises(HSDPError, match="before init_process_group"):
        estimate(stack, loss_of, 8)
    assert ShardedTrainer(make_mesh(), 3).shard(Net())(torch.ones(5)).shape == (5,)


def test_it_works_beside_a_real_accelerator():
    expected = estimate(stack, loss_of, 8, adamw, cpu_offload=True)

    def beside():
        dist.destroy_process_group()
        return estimate(stack, loss_of, 8, adamw, cpu_offload=True), torch.npu.max_memory_allocated()

    assert run_ranks(beside, 1, device="npu") == [(expected, 0)]


@pytest.mark.slow
@pytest.mark.parametrize(("mesh_shape", "offload"), [((8, 128), False), ((8,), True)])
def test_70_billion_parameters_take_no_memory(mesh_shape, offload):
    def measure():
        import transformers as hf

        dist.destroy_process_group()
        config = hf.LlamaConfig(**json.loads((Path(__file__).parent / "llama-3-70b/config.json").read_text()))

        def run(model):
            tokens = torch.ones(1, 4096, dtype=torch.int64)
            return model(tokens, labels=tokens, use_cache=False).loss

        options = {"param_dtype": torch.bfloat16, "activation_checkpoint": "full", "cpu_offload": offload}
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        result = estimate(lambda: hf.LlamaForCausalLM(config), run, mesh_shape, adamw, **options)
        return result, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024

    ((result, growth),) = run_ranks(measure, 1, limit=600)
    shards = 4 * 70_553_706_496 / mesh_shape[-1]
    assert growth < 2**30
    if offload:
        assert 4 * shards < result.host_bytes < 4.2 * shards
    else:
        assert result.parts["shards"] == pytest.approx(shards, rel=0.001)
