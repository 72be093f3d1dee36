"""Checkpointing inside sharded units, on real ranks, against the unsharded model."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from ranks import on_ranks, run_ranks
from recompute_models import (
    MODELS,
    MODES,
    Block,
    Config,
    Decoder,
    choices,
    config_for,
    held,
    loss_of,
    recomputes,
    unchecked_bytes,
)
from torch.distributed.device_mesh import init_device_mesh
from virtual_npu.timeline import watch

from hsdp_runtime import HSDPError, hsdp, stats
from hsdp_runtime.recompute import apply_activation_checkpointing, layer_stats

AMPLE = Config("auto", memory_budget="1GiB")


def check_step(model, plain, step=0, lengths=(8, 8)):
    model.zero_grad()
    plain.zero_grad()
    loss_of(model, lengths[dist.get_rank()], seed=2 * step + dist.get_rank()).backward()
    for rank, length in enumerate(lengths):
        (loss_of(plain, length, seed=2 * step + rank) / 2).backward()
    for (name, shard), weight in zip(model.named_parameters(), plain.parameters(), strict=True):
        gradient = None if shard.grad is None else shard.grad.full_tensor()
        torch.testing.assert_close({name: gradient}, {name: weight.grad})


def sharded_pair(plain, config, **options):
    return hsdp(copy.deepcopy(plain), activation_checkpoint=config, **options), plain


@pytest.mark.parametrize(("name", "level"), [*((name, 3) for name in MODELS), ("decoder", 1), ("decoder", 2)])
@on_ranks(2)
def test_gradients_match_in_every_mode(name, level):
    plain = MODELS[name]()
    for mode in MODES:
        model, _ = sharded_pair(plain, config_for(mode, plain), shard_level=level)
        for step in range(2 if mode == "auto" else 1):
            check_step(model, plain, step)
        assert stats(model).layers == layer_stats(model)
        assert all(recomputes(model)) and list(model.state_dict()) == list(plain.state_dict())


@on_ranks(2)
def test_layers_that_hold_several_units_match_in_every_mode():
    plain = Decoder()
    for mode in MODES:
        model = copy.deepcopy(plain)
        units = [part for layer in model.layers for part in (layer.attn, layer.mlp)]
        hsdp(model, units=units, activation_checkpoint=config_for(mode, plain))
        for step in range(2):
            check_step(model, plain, step)


@on_ranks(2)
def test_gathered_weights_are_neither_counted_nor_kept():
    gathered = []

    class Spied(Block):
        def forward(self, x):
            gathered.append(weakref.ref(self.attn.qkv.weight.untyped_storage()))
            return super().forward(x)

    save_all = Config("selective", op_policy=lambda *args, **kwargs: True)
    for config in (AMPLE, save_all, Config("full", layers=2)):
        model, plain = sharded_pair(Decoder(block=Spied), config)
        apply_activation_checkpointing(plain, config)
        for step in range(2):
            check_step(model, plain, step)
        gathered.clear()
        loss = loss_of(model)
        assert held(model) == held(plain) > 0
        # The pool may hand one buffer to every layer, but only if no layer holds on to it.
        assert len({id(storage()) for storage in gathered if storage() is not None}) <= 2
        loss.backward()


@on_ranks(2, device="npu")
def test_swap_beside_the_runtimes_own_transfers():
    plain = Decoder().npu()
    with watch() as device:
        model, _ = sharded_pair(plain, config_for("swap", plain))
        check_step(model, plain)
    assert {"to_host", "to_device"} <= {entry.kind for entry in device.trace if entry.stream == "side"}
    assert "all_gather" in {entry.kind for entry in device.trace}


def test_ranks_agree_on_the_plan_that_the_longest_batch_needs():
    def on_rank():
        plain = Decoder()
        budget = unchecked_bytes(plain) * 3 // 4
        model, _ = sharded_pair(plain, Config("auto", memory_budget=budget))
        for step in range(2):
            check_step(model, plain, step, lengths=(2, 8))
        assert held(model) <= budget
        return choices(model)

    short, long = run_ranks(on_rank)
    assert short == long and len(set(short)) > 1


@on_ranks(2)
def test_a_budget_too_small_for_one_rank_fails_on_all():
    model = hsdp(Decoder(), activation_checkpoint=Config("auto", memory_budget=5000))
    with pytest.raises(HSDPError, match="minimum for this batch is 16384 bytes"):
        loss_of(model, length=(2, 32)[dist.get_rank()])


class Talking(Block):
    def forward(self, x):
        mean = x.detach().mean()
        dist.all_reduce(mean)
        return super().forward(x + 0 * mean)


@pytest.mark.parametrize("kind", ["plain", "collective", "inner units"])
@pytest.mark.filterwarnings("ignore:This batch does not fit")
@on_ranks(2, limit=30)
def test_one_ranks_longer_batch_changes_only_layers_without_collectives(kind):
    plain = Decoder(block=Talking if kind == "collective" else Block)
    model = copy.deepcopy(plain)
    units = [part for layer in model.layers for part in (layer.attn, layer.mlp)]
    config = Config("auto", memory_budget=unchecked_bytes(Decoder()) + 100)
    hsdp(model, units=units if kind == "inner units" else "auto", activation_checkpoint=config)
    for step, lengths in enumerate([(8, 8), (8, 8), (8, 16)]):
        check_step(model, plain, step, lengths)
    assert ("full" in choices(model)) == (kind == "plain" and dist.get_rank() == 1)


@on_ranks(2, limit=30)
def test_a_layer_with_collectives_stays_checkpointed_where_ranks_cannot_agree():
    blocks = iter([Block, Talking])
    model = apply_activation_checkpointing(Decoder(2, lambda: next(blocks)()), AMPLE)
    for _ in range(2):
        loss_of(model).backward()
    assert choices(model) == ["none", "full"]


class TalkingFunctionally(Block):
    def forward(self, x):
        return super().forward(x + 0 * functional.all_reduce(x.detach().mean(), "sum", dist.group.WORLD))


@on_ranks(2, device="npu", limit=30)
def test_peers_outside_the_mesh_agree_although_their_shapes_differ():
    mesh = init_device_mesh("npu", (1, 2), mesh_dim_names=("data", "tensor"))["data"]
    config = Config("auto", memory_budget=2 * unchecked_bytes(Decoder().npu()))
    for block in (Talking, TalkingFunctionally):
        model = hsdp(Decoder(block=block).npu(), mesh, activation_checkpoint=config)
        for _ in range(2):
            loss = loss_of(model, length=(8, 32)[dist.get_rank()])
            dist.all_gather_object(plans := [None, None], choices(model))
            assert plans[0] == plans[1]
            loss.backward()
        assert set(choices(model)) != {"none"}


@on_ranks(2, limit=30)
def test_ranks_that_skip_layers_still_agree():
    class Dropping(Decoder):
        def forward(self, ids):
            return self.layers[ids.shape[1] % 2](self.embed(ids)).square().mean()

    model, plain = sharded_pair(Dropping(2), AMPLE, units=())
    for step in range(2):
        check_step(model, plain, step, lengths=(8, 7))
    assert choices(model)[dist.get_rank()] == "none"


@on_ranks(2, limit=30)
def test_uneven_numbers_of_batches_put_the_plan_off():
    model, plain = sharded_pair(Decoder(2), AMPLE)
    with model.join():
        for _ in range(1 + 2 * dist.get_rank()):
            loss_of(model).backward()
    assert choices(model) == ["full"] * 2
    for step in range(2):
        check_step(model, plain, step)
    assert choices(model) == ["none"] * 2


@on_ranks(2)
def test_a_copy_of_a_sharded_model_makes_its_own_plan():
    model, plain = sharded_pair(Decoder(2), AMPLE)
    twin = copy.deepcopy(model)
    for step in range(2):
        check_step(twin, plain, step)
    assert choices(twin) == ["none"] * 2 and choices(model) == ["full"] * 2


@on_ranks(2)
def test_compiled_units():
    model, plain = sharded_pair(Decoder(2, lambda: Block(dropout=0)), "selective")
    for layer in model.layers:
        layer.compile(backend="aot_eager")
    check_step(model, plain)


@on_ranks(2)
def test_a_replay_casts_as_forward_did():
    plain = MODELS["llama"]()
    gradients = []
    for config in ("off", "full", "selective", config_for("swap", plain), AMPLE):
        model, _ = sharded_pair(plain, config, param_dtype=torch.bfloat16)
        for step in range(2):
            loss_of(model, seed=step).backward()
        gradients.append([shard.grad.to_local() for shard in model.parameters()])
    torch.testing.assert_close(gradients[1:], gradients[:1] * 4, rtol=0, atol=0)
