"""`param_meshes` and fused weights with few rows, against the unsharded model."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from launch import ROOT, run_torchrun
from mixtures import Experts, mixture_net, spread
from ranks import on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close
from training import Trainer, compare, data, full, gradients, loss_of, make_mesh, sgd, train, weights

import hsdp_runtime
from hsdp_runtime import (
    Config,
    HSDPError,
    build_optimizer,
    hsdp,
    load,
    load_pretrained,
    save,
    save_pretrained,
    stats,
)


def shard(t, model, *shape):
    """With no `shape`, every rank computes with all experts."""
    meshes = {"*.experts": spread(model, *shape)} if shape and t.sharded else None
    return t.shard(model, units=list(model.layers), param_meshes=meshes)


def parallel(model, *shape, level=3, **options):
    return hsdp(model, make_mesh(), level, param_meshes={"*.experts": spread(model, *shape)}, **options)


def clipped_accumulation(t, shape, **sizes):
    def backward(model, step):
        t.accumulate(model, step)
        return gradients(model), t.clip(model, 0.1)

    model = shard(t, mixture_net(**sizes), *shape)
    seen = train(model, sgd(model), range(2), backward)
    assert seen[0][1] > 0.1
    return seen, weights(model)


@on_ranks(4)
def test_expert_parallelism_matches_the_unsharded_model():
    compare(partial(clipped_accumulation, shape=(2, 2)), make_mesh())
    compare(
        partial(clipped_accumulation, shape=(2, 2), count=2),
        make_mesh(2, 2),
        [3],
        activation_checkpoint="full",
    )


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 4), (4, 1), (2, 1, 2), (2, 2)])
@on_ranks(4)
def test_every_expert_mesh_at_every_level(shape):
    compare(partial(clipped_accumulation, shape=shape), make_mesh(2, 2), activation_checkpoint="full")
    compare(partial(clipped_accumulation, shape=shape), make_mesh(), [3], activation_checkpoint="selective")


@pytest.mark.slow
@on_ranks(4, device="npu")
def test_experts_on_a_device():
    compare(partial(clipped_accumulation, shape=(2, 2)), make_mesh())
    compare(partial(clipped_accumulation, shape=(2, 2), count=2), make_mesh(), [3], cpu_offload=True)
    compare(partial(clipped_accumulation, shape=(), count=2, hidden=7), make_mesh(), [3])


@on_ranks(4)
def test_a_block_and_its_experts_are_one_unit():
    model = parallel(mixture_net(), 2, 2)
    loss_of(model(data(0))).backward()
    assert list(stats(model).units) == ["Net", "layers.0", "layers.1"]
    assert stats(model).units["layers.1"].reductions == 1
    up = model.layers[0].experts.up
    assert up.shape[0] == 4 and up.to_local().shape[0] == 1
    assert up.norm().item() == pytest.approx(mixture_net().layers[0].experts.up.norm().item())


@on_ranks(4)
def test_plain_parameters_take_another_mesh_of_the_same_ranks():
    def loop(t):
        model = mixture_net()
        t.shard(model, param_meshes={Experts: make_mesh(), model.last: make_mesh(4, 1)})
        assert not t.sharded or model.last.weight.to_local().shape == model.last.weight.shape
        return t.fit(model)

    compare(loop, make_mesh(2, 2), [3])


@on_ranks(4)
def test_join_with_more_batches_in_one_expert_group():
    def loop(t):
        model = shard(t, mixture_net(), 2, 2)

        def backward(step):
            with t.join(model):
                for extra in range(1 + dist.get_rank() // 2):
                    loss_of(model(data(step + 5 * extra))).backward()

        return t.fit(model, backward, steps=2)

    compare(loop, make_mesh(), [1, 3])


@on_ranks(4)
def test_a_loss_term_on_the_experts_themselves():
    def loop(t):
        model = shard(t, mixture_net(), 2, 2)
        up, down = model.layers[0].experts.up, model.layers[1].experts.down

        def backward(step):
            penalty = up.square().sum() * data(step).mean()
            (loss_of(model(data(step))) + penalty + (down @ data(step).T).tanh().mean()).backward()

        return t.fit(model, backward, steps=2)

    compare(loop, make_mesh(), [3])


@on_ranks(4)
def test_a_run_moves_between_expert_parallel_sizes(tmp_path):
    def adam(model):
        return build_optimizer(model, torch.optim.AdamW, lr=0.02, eps=1e-4)

    for step, shape in enumerate([(2, 2), (1, 4), (4, 1)]):
        with torch.device("meta" if step else "cpu"):
            model = mixture_net()
        optimizer = adam(model := parallel(model, *shape, level=3 - step))
        if step:
            load(tmp_path, model, optimizer)
        loss_of(model(data(step))).backward()
        optimizer.step()
        save(tmp_path, model, optimizer)
    reference = mixture_net()
    expected = Trainer().fit(reference, optimizer=torch.optim.AdamW(reference.parameters(), 0.02, eps=1e-4))
    assert_close(weights(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor])
@on_ranks(4, device="npu")
def test_built_optimizers_step_experts(kind):
    def loop(t, shape):
        model = shard(t, mixture_net(count=2), *shape)
        options = {"eps": 1e-4} if kind is torch.optim.AdamW else {}
        build = partial(build_optimizer, optimizer_class=kind, swap=bool(options)) if t.sharded else kind
        return t.fit(model, optimizer=build(model.parameters(), lr=0.02, **options), steps=2)

    for shape in ((2, 2), ()):
        compare(partial(loop, shape=shape), make_mesh(), [3])


@on_ranks(2)
def test_a_running_module_may_swap_its_weights_and_put_them_back():
    class Swapping(Experts):
        def forward(self, x):
            up = self.up
            self._parameters.update(up=2 * up)
            try:
                return super().forward(x)
            finally:
                self._parameters["up"] = up

    def loop(t):
        model = mixture_net()
        model.layers[1].experts.__class__ = Swapping
        return t.fit(shard(t, model, 1, 2), steps=2)

    compare(loop, make_mesh(), [3])


@on_ranks(4)
def test_an_export_has_all_experts_and_loads_again(tmp_path):
    expected = mixture_net(2).state_dict()
    save_pretrained(parallel(mixture_net(2), 2, 2), tmp_path)
    assert_close(load_file(tmp_path / "model.safetensors"), dict(expected))
    with torch.device("meta"):
        blank = mixture_net(2)
    load_pretrained(parallel(blank, 2, 2), tmp_path)
    assert_close(weights(blank), dict(expected))


@on_ranks(4)
def test_experts_have_values_only_if_every_group_has_them():
    with torch.device("meta" if dist.get_rank() else "cpu"):
        model = mixture_net()
    parallel(model, 2, 2)
    with pytest.raises(HSDPError, match=r"experts\.up' was built on the meta device"):
        model(data(0))
    hsdp_runtime.init_weights(model)
    assert model(data(0)).isfinite().all()


@on_ranks(4)
def test_wrong_param_meshes_are_refused():
    mesh, model, plain = make_mesh(), mixture_net(), mixture_net()
    own, cube = spread(model, 2, 2), init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("a", "b", "c"))
    copies, few = mixture_net(), mixture_net()
    copies.last.bias = nn.Parameter(DTensor.from_local(copies.last.bias.detach(), cube["c"], [Replicate()]))
    few.last.bias = nn.Parameter(DTensor.from_local(few.last.bias.detach(), cube["c"], [Shard(0)]))
    for module, meshes, message in [
        (model, None, "Experts get such a slice in param_meshes"),
        (model, [own], "must be a dict"),
        (model, {"*.expert": own}, r"'\*\.expert' matches no parameter"),
        (model, {nn.Linear(1, 1): own}, "Linear matches no parameter"),
        (model, {3: own}, "takes name patterns"),
        (model, {"*.experts": "ep"}, "a DeviceMesh, not str"),
        (model, {"*.experts": own, "*.up": mesh}, "two different meshes"),
        (model, {"*.experts": mesh}, "cannot be combined"),
        (model, {"*.experts": cube}, "leave the expert-parallel dimension out"),
        (plain, {"*.experts": spread(plain, 2, 2, plain=True)}, r"plain tensor .*DTensor\.from_local"),
        (copies, {"last.bias": cube["a"]}, "would drift apart"),
        (few, {"last.bias": cube["b"]}, "leaves out ranks"),
    ]:
        with pytest.raises(HSDPError, match=message):
            hsdp(module, mesh, param_meshes=meshes)
    with pytest.raises(HSDPError, match="must lie within"):
        hsdp(plain, cube["c"], param_meshes={"last": mesh})
    hsdp(model, mesh, param_meshes={"*.experts": own})  # the failures changed nothing


@on_ranks(4)
def test_plain_experts_that_differ_by_rank_are_neither_clipped_nor_exported(tmp_path):
    nested, ignoring, copies = mixture_net(), mixture_net(), mixture_net().requires_grad_(False)
    own = spread(nested, 2, 2, plain=True)
    for layer in (*nested.layers, *copies.layers):
        hsdp(layer.experts, own)
    loss_of(hsdp(nested, make_mesh())(data(0))).backward()
    with pytest.raises(HSDPError, match=r"whole model's norm: 'layers.0.experts.up'.*param_meshes"):
        hsdp_runtime.clip_grad_norm_(nested.parameters(), 1.0)
    spread(ignoring, 2, 2, plain=True)
    hsdp(
        ignoring, ignored_params=[param for layer in ignoring.layers for param in layer.experts.parameters()]
    )
    for model in (nested, ignoring):
        with pytest.raises(HSDPError, match=r"only one rank's 'layers\.0\.experts\.up'.*broadcast"):
            hsdp_runtime.full_state_dict(model)
        with pytest.raises(HSDPError, match=r"only one rank's 'layers\.0\.experts\.up'"):
            save_pretrained(model, tmp_path)
    save_pretrained(hsdp(copies, ignored_params=copies.last.parameters()), tmp_path)  # equal on all ranks
    assert_close(load_file(tmp_path / "model.safetensors"), dict(mixture_net().state_dict()))
    for param in (param for layer in ignoring.layers for param in layer.experts.parameters()):
        dist.broadcast(param.detach(), 0)
    assert bool(hsdp_runtime.full_state_dict(ignoring)) == (dist.get_rank() == 0)


@pytest.mark.slow
@on_ranks(4)
def test_ignored_parameters_beside_experts_clip_all_ranks_alike():
    model = mixture_net()
    parallel(model, 2, 2, ignored_params=model.last.parameters())
    loss_of(model(data(0))).backward()
    params = [*model.layers[0].experts.parameters(), model.last.bias]
    with pytest.raises(HSDPError, match="all-reduce its gradient first"):
        hsdp_runtime.clip_grad_norm_(params, 1.0)
    dist.all_reduce(model.last.bias.grad)
    norm = hsdp_runtime.clip_grad_norm_(params, 1.0)
    dist.all_gather_object(norms := [None] * 4, norm.item())
    assert len(set(norms)) == 1


@on_ranks(2)
def test_a_config_names_the_experts_dimensions():
    both = init_device_mesh("cpu", (1, 2), mesh_dim_names=("expert_shard", "ep"))
    for key in ("Experts", "layers.*.experts", "layers.*.experts.*"):
        config, model = Config.from_dict({"hsdp": {"param_meshes": {key: "expert_shard"}}}), mixture_net()
        assert Config.from_dict(config.to_dict()) == config and hash(config.hsdp) != hash(Config().hsdp)
        spread(model, 1, 2)
        with pytest.raises(HSDPError, match=r"must be among the mesh's dimensions \['shard'\]"):
            config.shard(model, make_mesh())
        assert config.shard(model, None, both).layers[1].experts.up.device_mesh == both
    for wrong in (["ep"], {"Experts": 2}, {"Experts": []}, {1: "ep"}):
        with pytest.raises(HSDPError, match=r"hsdp\.param_meshes: expected patterns"):
            Config.from_dict({"hsdp": {"param_meshes": wrong}})


# Fused weights with few rows


@pytest.mark.parametrize("count, hidden", [(2, 8), (2, 7), (1, 7)])
@on_ranks(4)
def test_few_experts_are_sharded_along_another_dimension(count, hidden):
    experts = hsdp(mixture_net(count, hidden)).layers[0].experts
    assert (experts.up.placements, experts.down.placements) == ((Shard(2),), (Shard(1),))
    assert experts.up.to_local().shape == (count, 5, 2 if dist.get_rank() < 3 else hidden - 6)
    compare(partial(clipped_accumulation, shape=(), count=count, hidden=hidden), make_mesh(), [1, 3])


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "npu"])
@pytest.mark.parametrize("hidden", [2**17, 2**15 + 2**14 + 1, 2**15 + 2**14 + 2**13])
def test_large_experts_with_few_rows(device, hidden):
    """Each expert in place by itself; uneven; and large only when taken together."""

    @on_ranks(4, device=device)
    def check():
        torch.manual_seed(0)
        expected = Trainer().shard(Experts(2, hidden))
        models = {dtype: copy.deepcopy(expected) for dtype in (None, torch.bfloat16)}
        loss_of(expected(data(0))).backward()
        Trainer().average(expected)
        for dtype, model in models.items():
            loss_of(hsdp(model, make_mesh(), param_dtype=dtype)(data(0))).backward()
            for actual, param in zip(model.parameters(), expected.parameters(), strict=True):
                assert (full(actual.grad) - param.grad).norm() < (0.05 if dtype else 1e-5) * param.grad.norm()

    check()


@on_ranks(4)
def test_a_weight_with_few_rows_behaves_as_a_whole_tensor():
    def loop(t):
        model = t.shard(mixture_net(2, 7))
        up, down = model.layers[0].experts.up, model.layers[0].experts.down
        with torch.no_grad():
            up[1].mul_(2)
            down[0, 2:5] = 0.25
            down.view(-1)[::3] += 0.1
        with t.unsharded(model), torch.no_grad():
            model.layers[1].experts.down[1, 6] = 1.0
        return full(up.sum(0)), full(down[0].T), t.fit(copy.deepcopy(model), steps=1)

    compare(loop, make_mesh(), [3])


def numbered_experts():
    return nn.ParameterDict({"fused": torch.arange(56.0).view(2, 4, 7)})


@on_ranks(4)
def test_format_1_opens_into_another_dimension():
    """Four ranks wrote it, with the weight sharded by rows and its negative as the momentum."""
    with torch.device("meta"):
        model = numbered_experts()
    optimizer = torch.optim.SGD(hsdp(model).parameters())
    load(ROOT / "tests" / "checkpoint" / "format_1_few_rows", model, optimizer)
    momentum = optimizer.state[model.fused]["momentum_buffer"]
    assert model.fused.placements == momentum.placements == (Shard(1),)
    assert_close([full(model.fused), -full(momentum)], [numbered_experts().fused.detach()] * 2)


@on_ranks(64, device="npu", fake=True)
def test_eight_experts_on_64_ranks_are_not_padded():
    model = nn.ParameterDict({"fused": torch.zeros(8, 128, 64), "lora": torch.zeros(8, 128)})
    hsdp(model, make_mesh())
    assert model.fused.to_local().numel() == model.fused.numel() // 64
    assert model.lora.placements == (Shard(0),)  # too small to be worth another copy
    with model.unsharded():
        (unit,) = stats(model).units.values()
    assert unit.shard_bytes == model.fused.nbytes + 8 * model.lora.nbytes


@pytest.mark.slow
def test_the_example_trains_resumes_and_exports_what_transformers_opens(tmp_path):
    from pydoc_data.topics import topics

    from transformers import AutoModelForCausalLM

    losses = []
    for ranks, steps in ((4, 2), (2, 4)):
        status, output = run_torchrun(ranks, "examples/experts.py", "--steps", steps, "--out", tmp_path)
        assert status == 0, output
        losses += map(float, re.findall(r"step \d: loss ([\d.]+)", output))
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.3
    opening = torch.tensor([list("\n".join(topics.values()).encode()[:64])])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    reported = float(re.search(r"with loss (\S+)", output)[1])
    assert model(opening, labels=opening).loss.item() == pytest.approx(reported, abs=1e-4)

    @on_ranks(4)
    def read_one_expert_at_a_time():
        with torch.device("meta"):
            blank = AutoModelForCausalLM.from_config(model.config)
        both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("expert_shard", "ep"))
        experts = blank.model.layers[0].mlp.experts
        for name, whole in list(experts.named_parameters()):
            setattr(experts, name, nn.Parameter(DTensor.from_local(whole[:4], both["ep"], [Shard(0)])))
        load_pretrained(hsdp(blank, param_meshes={experts: both["expert_shard"]}), tmp_path / "model")
        assert_close(weights(blank), weights(model))

    read_one_expert_at_a_time()
