"""All stages of a pipeline make one checkpoint, or one export."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from mixtures import Experts, Mixture
from pipeline_models import Chain, Pipeline, adamw, pipeline_mesh, shard, train_whole
from ranks import on_ranks, run_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import WIDTH, Layer, weights

from hsdp_runtime import HSDPError, build_optimizer, hsdp, load, save, save_pretrained


def test_a_run_moves_between_splits(tmp_path):
    def leg(step, shape, schedule, wait, one_optimizer, **options):
        pipeline = Pipeline(pipeline_mesh(*shape), schedule, seed=step, **options)
        parts = [pipeline.params] if one_optimizer else [each.parameters() for each in pipeline.modules]
        optimizers = list(map(adamw, parts))
        assert load(tmp_path, pipeline.modules, optimizers, group=pipeline.across) == step
        with pytest.raises(HSDPError, match=r"This optimizer lacks .* which the saved one trained"):
            load(tmp_path, pipeline.modules, adamw(pipeline.params[2:]), group=pipeline.across)
        pipeline.train(optimizers, [step])
        future = save(tmp_path, pipeline.modules, optimizers, step + 1, wait=wait, group=pipeline.across)
        assert wait or future.result() is None

    model = Chain()
    train_whole(model, optimizer := adamw(model.parameters()), [0])
    save(tmp_path, model, optimizer, 1)
    run_ranks(partial(leg, 1, (2, 2), ScheduleInterleaved1F1B, False, False, shard_level=1), 4)
    run_ranks(partial(leg, 2, (3, 1), ScheduleGPipe, True, True, shard_level=2), 3)
    run_ranks(partial(leg, 3, (2, 2), Schedule1F1B, True, True, activation_checkpoint="full"), 4)
    resumed = Chain(seed=9)
    resumed_optimizer = adamw(resumed.parameters())
    assert load(tmp_path, resumed, resumed_optimizer) == 4
    train_whole(resumed, resumed_optimizer, [4])
    train_whole(model, optimizer, range(1, 5))
    torch.testing.assert_close(weights(resumed), weights(model), rtol=1e-4, atol=2e-6)


class EvenLayer(Layer):
    def __init__(self):
        super().__init__()
        self.expand, self.shrink = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)


def with_spread_experts(module, mesh, inner):
    for experts in (each for each in module.modules() if isinstance(each, Experts)):
        experts.group = inner["inner"].get_group()
        for name, whole in list(experts.named_parameters()):
            setattr(
                experts, name, nn.Parameter(distribute_tensor(whole.detach(), inner["inner"], [Shard(0)]))
            )
    return shard(module, mesh, param_meshes={"*.experts": inner["outer"]})


def with_tensor_parallelism(module, mesh, inner):
    for layer in module.layers.values():
        parallelize_module(layer, inner["inner"], {"expand": ColwiseParallel(), "shrink": RowwiseParallel()})
    return shard(module, mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "split"), [(Mixture, with_spread_experts), (EvenLayer, with_tensor_parallelism)]
)
def test_stages_that_are_split_in_a_further_way(tmp_path, layer, split):
    def run():
        inner = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("stage", "outer", "inner"))
        meshes = pipeline_mesh(2, 4) if layer is Mixture else (inner["stage"], inner["outer"])
        for step in range(2):
            pipeline = Pipeline(meshes, seed=step, build=build, shard=split, inner=inner)
            job, group = (pipeline.modules, [torch.optim.AdamW(pipeline.params, eps=1e-3)]), pipeline.across
            if step:
                assert load(tmp_path / "run", *job, group=group) == dist.get_rank()
            torch.testing.assert_close(pipeline.train(job[1], [step]), [norms[step]])
            save(tmp_path / "run", *job, dist.get_rank(), wait=False, group=group).result()
        save_pretrained(pipeline.modules, tmp_path / "export", group=group)

    build = partial(Chain, layer=layer)
    whole, resumed = build(), build(seed=9)
    norms = train_whole(whole, torch.optim.AdamW(whole.parameters(), eps=1e-3), range(2))
    run_ranks(run, 8)
    load(tmp_path / "run", resumed, torch.optim.AdamW(resumed.parameters()))
    for state in (resumed.state_dict(), load_file(tmp_path / "export" / "model.safetensors")):
        torch.testing.assert_close(dict(state), dict(whole.state_dict()))


@on_ranks(4)
def test_each_rank_of_each_stage_gets_its_own_state_back(tmp_path):
    (across, mesh), rank = pipeline_mesh(2, 2), dist.get_rank()

    def start(seed):
        module = hsdp(Chain(across.get_local_rank(), 2, seed), mesh)
        next(iter(module.layers.values())).register_buffer("count", torch.tensor(seed * rank))
        module.table.fill_(seed * (rank // 2))
        torch.manual_seed(seed * rank)
        return module, build_optimizer(module, torch.optim.AdamW, lr=seed * (1.0 + rank // 2))

    module, optimizer = start(1)
    average = [2 * param.detach() for param in module.parameters()]  # the same keys on both stages
    save(tmp_path, module, optimizer, {"rank": rank, "average": average}, group=across)
    drawn, (loaded, loaded_optimizer) = torch.rand(1), start(7)
    extra = load(tmp_path, loaded, loaded_optimizer, group=dist.group.WORLD)
    assert (extra["rank"], torch.rand(1)) == (rank, drawn)
    assert loaded_optimizer.param_groups[0]["lr"] == 1.0 + rank // 2
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(module.named_buffers()))
    assert all(torch.equal(*pair) for pair in zip(extra["average"], average, strict=True))

    # With no pipeline, a rank gets each buffer from the stage that had it.
    whole = hsdp(Chain(), mesh)
    for at in "02":
        whole.layers[at].register_buffer("count", torch.tensor(-1))
    load(tmp_path, whole)
    assert [whole.layers[at].count.item() for at in "02"] == [rank % 2, 2 + rank % 2]
    with pytest.raises(HSDPError, match=r"were saved with lr=[12].0 and [12].0"):
        load(tmp_path, whole, torch.optim.AdamW(whole.parameters()))
    with pytest.raises(HSDPError, match="If it is one stage of a pipeline, pass group="):
        load(tmp_path, loaded)
    with pytest.raises(HSDPError, match="is AdamW, but this one is SGD"):
        load(tmp_path, loaded, torch.optim.SGD(loaded.parameters()), group=across)


@pytest.mark.parametrize("is_sharded", [True, False])
@on_ranks(4)
def test_stages_cannot_overwrite_each_other(tmp_path, is_sharded):
    across, mesh = pipeline_mesh(2, 2)
    stage = across.get_local_rank()
    module = hsdp(Chain(stage, 2), mesh) if is_sharded else Chain(stage, 2)
    if is_sharded:
        save(tmp_path / "run", module, extra="kept", group=across)
        with pytest.raises(HSDPError, match=r"would overwrite each other's checkpoint.* pass group="):
            save(tmp_path / "run", module)
        assert load(tmp_path / "run", module, group=across) == "kept"
    else:  # a plain model does not wait for others, so the first one succeeds
        if stage == 0:
            save(tmp_path / "plain", module)
        dist.barrier()
        if stage == 1:
            with pytest.raises(HSDPError, match="would overwrite"):
                save(tmp_path / "plain", module)
    save(tmp_path / f"stage{stage}", module, extra=stage)
    assert load(tmp_path / f"stage{stage}", module) == stage


@on_ranks(2)
def test_stages_that_renumber_their_layers_are_refused(tmp_path):
    across, mesh = pipeline_mesh(2, 1)
    module, other = (hsdp(nn.Sequential(nn.Linear(2, 2)), mesh) for _ in range(2))
    for call in (save, lambda path, model, **group: save_pretrained(model, path, **group)):
        with pytest.raises(HSDPError, match=r"Several stages of the pipeline have '0\.weight'"):
            call(tmp_path, module, group=across)
        with pytest.raises(HSDPError, match=r"Several stages of the pipeline have '0\.weight'"):
            call(tmp_path, [module, other])
    assert not list(tmp_path.iterdir())


@on_ranks(4)
def test_an_export_has_all_stages(tmp_path):
    pipeline = Pipeline(pipeline_mesh(2, 2), ScheduleInterleaved1F1B)
    save_pretrained(pipeline.modules, tmp_path, group=pipeline.across)
    assert [file.name for file in tmp_path.iterdir()] == ["model.safetensors"]
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(Chain().state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [False, True])
def test_transformers_and_peft_open_the_export_of_a_pipeline(tmp_path, adapted):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 17, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **sizes))
    config = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    whole = get_peft_model(copy.deepcopy(base), config) if adapted else base
    with torch.no_grad():
        for param in (param for param in whole.parameters() if param.requires_grad):
            param.add_(0.1)

    def export():
        across, mesh = pipeline_mesh(2, 2)
        stage, llama = across.get_local_rank(), whole.get_base_model() if adapted else whole
        llama.model.layers = nn.ModuleDict({str(stage): llama.model.layers[stage]})
        if stage == 0:
            llama.model.norm = llama.lm_head = None
        else:
            llama.model.embed_tokens = None
        save_pretrained(hsdp(whole, mesh), tmp_path, group=across)

    run_ranks(export, 4)
    opened = (
        PeftModel.from_pretrained(base, tmp_path) if adapted else LlamaForCausalLM.from_pretrained(tmp_path)
    )
    torch.testing.assert_close(opened.state_dict(), whole.state_dict())
