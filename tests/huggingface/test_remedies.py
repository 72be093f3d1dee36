"""Each refusal of the integrations and of loading, and then what it says to do, which must work."""

import shutil
from functools import partial
from unittest.mock import PropertyMock, patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import Accelerator, DistributedType
from architectures import ARCHITECTURES, CLASSIFIER, LLAMA, fine_tune, with_lora
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from test_accelerate import make as make_accelerator
from test_hf_trainer import make
from test_trainer_habits import ADAPTERS, SHORT, llama, tensors_in
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from training import Net, data, gradients, loss_of, weights

from hsdp_runtime import (
    HSDPError,
    build_optimizer,
    hsdp,
    init_weights,
    load,
    load_pretrained,
    save,
    save_pretrained,
)
from hsdp_runtime.integrations.accelerate import HSDPAccelerator
from hsdp_runtime.integrations.trainer import HSDPTrainer, sharded_trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
BATCH = LLAMA.batch(0)


def refused(remedy):
    return pytest.raises(HSDPError, match=remedy)


def on_meta(build, *args):
    with torch.device("meta"):
        return hsdp(build(*args))


def on_first_rank(action, *args):
    if dist.get_rank() == 0:
        action(*args)
    dist.barrier()


def assert_same_logits(model, reference):
    assert_close(model.eval()(**BATCH).logits, reference.eval()(**BATCH).logits)


@on_ranks(2)
def test_of_the_accelerator(tmp_path):
    def step(accelerator, model, count=1):
        for number in range(count):
            accelerator.backward(loss_of(model(data(number))))

    with refused("must be a dict"):
        make_accelerator(hsdp_options=3)
    with refused(r"no option 'level'\. It takes.* shard_level"):
        make_accelerator(hsdp_options={"level": 2})
    with patch.object(HSDPAccelerator, "distributed_type", DistributedType.FSDP), refused("Turn off FSDP"):
        make_accelerator()
    accelerator = make_accelerator(hsdp_options={"shard_level": 2})

    alone = init_device_mesh("cpu", (2, 1), mesh_dim_names=("apart", "shard"))["shard"]
    with refused("Shard over all ranks"):
        accelerator.prepare(hsdp(Net(), alone))
    with refused("Use .*HSDPAccelerator"):
        make_accelerator(Accelerator).prepare(model := hsdp(Net()))
    accelerator.prepare(model)

    with refused(r"inside `with model\.join"):
        accelerator.join_uneven_inputs([model])
    with model.join():
        step(accelerator, model, 1 + dist.get_rank())
    assert all(grad.any() for grad in gradients(model).values() if grad is not None)

    with model.join():
        if dist.get_rank() == 0:
            with refused("make the call on every rank"):
                accelerator.gather(torch.ones(1))
    with model.join():
        assert accelerator.gather(torch.ones(1)).tolist() == [1, 1]

    accelerator, model = make_accelerator(), Net()
    with refused("Prepare the model first"):
        accelerator.prepare(model, build_optimizer(model, torch.optim.AdamW))
    accelerator = make_accelerator()
    model = accelerator.prepare(Net())
    optimizer, before = accelerator.prepare(build_optimizer(model, torch.optim.AdamW)), weights(model)
    step(accelerator, model)
    optimizer.step()
    assert not torch.equal(weights(model)["last.weight"], before["last.weight"])

    plain = make_accelerator(Accelerator)
    plain.prepare(reference := Net())
    plain.save_state(tmp_path)
    dist.barrier()
    with refused(r"call load_pretrained\(\)"):
        accelerator.load_state(tmp_path)
    load_pretrained(model, tmp_path)
    assert_close(weights(model), weights(reference))


@on_ranks(2)
def test_of_the_trainer(tmp_path):
    def trained(kind, model, **options):
        trainer = make(kind, model, tmp_path / kind.__name__, **SHORT | {"max_steps": 1} | options)
        trainer.train()
        return weights(model)

    expected = trained(hf.Trainer, llama(), save_strategy="steps")
    with refused("takes a subclass of transformers.Trainer"):
        sharded_trainer(dict)
    with refused(r"Pass options to hsdp\(\) or to sharded_trainer\(\)"):
        trained(sharded_trainer(hf.Trainer, shard_level=2), hsdp(llama()))
    with (
        patch.object(hf.TrainingArguments, "n_gpu", PropertyMock(return_value=2)),
        refused("one process for each"),
    ):
        trained(HSDPTrainer, llama())
    with patch.object(hf.TrainingArguments, "use_vllm", True, create=True), refused("Set use_vllm=False"):
        trained(HSDPTrainer, llama())
    with refused(r"or sharded_trainer\(\) for a trainer"):
        trained(hf.Trainer, model := hsdp(llama(), shard_level=2))
    with patch.object(hf.TrainingArguments, "use_vllm", False, create=True):
        assert_close(trained(sharded_trainer(hf.Trainer), model), expected)

    trainer = make(HSDPTrainer, llama(), tmp_path / "new", **SHORT | {"max_steps": 1})
    with refused(r"resume_from_checkpoint=trainer\.last_checkpoint\(\)"):
        trainer.train(resume_from_checkpoint=True)
    trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
    assert_close(weights(trainer.model), expected)

    trainer = make(HSDPTrainer, llama(), tmp_path / "new", **SHORT | {"learning_rate": 0.0})
    with refused(r"call load_pretrained\(\) and train without resuming"):
        trainer.train(resume_from_checkpoint=str(tmp_path / "Trainer/checkpoint-1"))
    load_pretrained(trainer.model, tmp_path / "Trainer/checkpoint-1")
    trainer.train()
    assert_close(weights(trainer.model), expected)


@on_ranks(2)
def test_of_init_weights():
    class Scaled(nn.Linear):
        def __init__(self, size=2):
            super().__init__(2, 2)
            self.scale = nn.Parameter(torch.ones(size))

    def widen(module):
        module.scale = nn.Parameter(torch.full((3,), 2.0))

    with refused("build the model inside"):
        init_weights(hsdp(nn.Linear(2, 2)))
    model = on_meta(Scaled)
    with refused("init must be a function"):
        init_weights(model, "xavier")
    with refused("seed must be an integer"):
        init_weights(model, seed=-1)
    with refused("or in the `init` of init_weights"):
        init_weights(model)
    with refused("Build it in that shape"):
        init_weights(model, widen)
    with model.unsharded(), refused(r"cannot run inside unsharded\(\)"):
        init_weights(model)
    init_weights(model, lambda module: nn.init.constant_(module.scale, 2), seed=1)
    init_weights(wider := on_meta(Scaled, 3), widen, seed=1)
    assert_close(weights(model), weights(wider) | {"scale": torch.full((2,), 2.0)})


@on_ranks(2)
def test_of_load_pretrained(tmp_path):
    reference, base = llama(), tmp_path / "base"
    on_first_rank(reference.save_pretrained, base)
    saved = load_file(base / "model.safetensors")

    def edited(name, tensors):
        on_first_rank(save_file, tensors, file := tmp_path / f"{name}.safetensors")
        return file

    def loads_with(ignore, model, file, remedy):
        with refused(remedy):
            load_pretrained(model, file)
        load_pretrained(model, file, ignore=ignore)
        found = weights(model)
        assert_close(found["model.embed_tokens.weight"], saved["model.embed_tokens.weight"])
        assert all(value.isfinite().all() for value in found.values())
        return found

    loads_with(["score.*"], on_meta(CLASSIFIER.build, "meta"), base, "pass patterns for these names")
    narrow = edited("narrow", saved | {"model.norm.weight": torch.ones(3)})
    loads_with(
        "model.norm.weight", on_meta(LLAMA.build, "meta"), narrow, "leave this tensor out with `ignore`"
    )
    twice = edited("twice", saved | {"norm.weight": torch.zeros(16)})
    found = loads_with(
        "norm.weight", on_meta(LLAMA.build, "meta"), twice, "a name that only the checkpoint has"
    )
    assert_close(found["model.norm.weight"], saved["model.norm.weight"])

    def tied():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = model[0].weight
        return model

    apart = edited("apart", {"0.weight": torch.ones(2, 2), "1.weight": torch.zeros(2, 2)})
    with refused("leave one of them out with `ignore`"):
        load_pretrained(model := on_meta(tied), apart)
    load_pretrained(model, apart, ignore="0.weight")
    assert not weights(model)["0.weight"].any()

    own_head = edited("head", saved | {"lm_head.weight": torch.ones_like(reference.lm_head.weight)})
    optimizer = torch.optim.SGD((model := on_meta(LLAMA.build, "meta")).parameters())
    with refused(r"Build the optimizer after load_pretrained\(\)"):
        load_pretrained(model, own_head)
    del optimizer
    load_pretrained(model, own_head)
    assert weights(model)["lm_head.weight"].eq(1).all()

    copy = shutil.copytree(base, tmp_path / f"host{dist.get_rank()}")
    save_file(
        {key: value + dist.get_rank() for key, value in saved.items()},
        copy / "model.safetensors",
        {"format": "pt"},
    )
    with refused("Copy the same files to every host"):
        load_pretrained(model := on_meta(LLAMA.build, "meta"), copy)
    load_pretrained(model, shutil.copytree(base, copy, dirs_exist_ok=True))
    assert_same_logits(model, reference)


@pytest.mark.skipif(hf.__version__ < "5", reason="transformers 4 fuses nothing")
def test_of_experts_that_cannot_be_fused(tmp_path):
    mixtral = ARCHITECTURES["mixtral"]
    reference, file = mixtral.write(tmp_path / "base"), tmp_path / "broken.safetensors"
    saved = load_file(tmp_path / "base/model.safetensors")
    save_file(saved | {next(key for key in saved if "0.w2" in key): torch.ones(1)}, file)
    with refused(r"'model\.layers\.0\.mlp\.experts\.down_proj' cannot be put together.*`ignore`"):
        load_pretrained(model := mixtral.build("meta"), file)
    load_pretrained(model, file, ignore="model.layers.0.mlp.experts.down_proj")
    assert_close(model.model.layers[1].state_dict(), reference.model.layers[1].state_dict())


@on_ranks(2)
def test_of_adapters(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    on_first_rank(llama().save_pretrained, base)
    on_first_rank((reference := with_lora(llama(), init_lora_weights=False)).save_pretrained, adapter)
    with refused(r"Apply get_peft_model\(\) with the adapter's config.*PeftModel\.from_pretrained"):
        load_pretrained(hsdp(llama()), adapter)
    model = hsdp(peft.get_peft_model(LLAMA.build("meta"), peft.PeftConfig.from_pretrained(adapter)))
    for folder in (base, adapter):
        load_pretrained(model, folder)
    assert_same_logits(model, reference)
    assert_same_logits(hsdp(peft.PeftModel.from_pretrained(llama(), adapter)), reference)

    from_vocabulary = partial(
        peft.PromptTuningConfig, task_type="CAUSAL_LM", prompt_tuning_init="SAMPLE_VOCAB"
    )
    for adapt in (
        partial(with_lora, init_lora_weights="pissa"),
        lambda model: peft.get_peft_model(model, from_vocabulary(num_virtual_tokens=2)),
    ):
        with refused("Apply PEFT to a model that has its weights"), torch.device("meta"):
            load_pretrained(hsdp(adapt(LLAMA.build("meta"))), base)
        assert_same_logits(hsdp(adapt(llama())), adapt(llama()))

    def with_encoder():
        return hsdp(peft.get_peft_model(llama(), ADAPTERS["encoder"]()).eval())

    fine_tune(model := with_encoder(), LLAMA, [dist.get_rank()], steps=1)
    save_pretrained(model, tmp_path / "prompt")
    with refused(r"use save\(\) and load\(\).*PeftModel\.from_pretrained"):
        load_pretrained(again := with_encoder(), tmp_path / "prompt")
    save(tmp_path / "run", model, trainable_only=True)
    load(tmp_path / "run", again)
    assert_same_logits(again, model)
    assert_same_logits(hsdp(peft.PeftModel.from_pretrained(llama(), tmp_path / "prompt")), model)


@on_ranks(2)
def test_of_saving_pissa_as_lora(tmp_path):
    conversion = {"path_initial_model_for_weight_conversion": str(tmp_path / "start")}
    plain, model = (with_lora(llama(), init_lora_weights="pissa") for _ in range(2))
    plain.peft_config["default"].init_lora_weights = True
    on_first_rank(plain.save_pretrained, tmp_path / "start")
    fine_tune(hsdp(model), LLAMA, [dist.get_rank()])
    with refused(r"Call hsdp_runtime\.save_pretrained\(model, folder\) on all ranks"):
        model.save_pretrained(tmp_path / "lora", **conversion)
    with refused("no option 'variant'.*It takes group.*path_initial_model"):
        save_pretrained(model, tmp_path / "lora", variant="fp16")
    save_pretrained(model, tmp_path / "lora", **conversion)
    assert tensors_in(tmp_path / "lora") and model.training
    assert_same_logits(peft.PeftModel.from_pretrained(llama(), tmp_path / "lora"), model)
    fine_tune(model, LLAMA, [dist.get_rank()])
    for _ in range(2):
        fine_tune(plain, LLAMA, [0, 1])
    assert_close(weights(model), weights(plain))
