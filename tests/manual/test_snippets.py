"""Each Python block of the manual runs on real ranks, or is an excerpt of an example that a test runs.

A function here stands for one section. It gets a `run` for each of that section's blocks, calls it with the
names that the block assumes, and looks at the names that the block leaves behind.
"""

import re
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers as hf
from huggingface.launched import as_if_launched
from launch import ROOT, run_python
from manual_pages import blocks
from ranks import rank_device, run_ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close
from transformers import LlamaForCausalLM

import hsdp_runtime
from hsdp_runtime import hsdp, load, save, stats

#: The imports that the manual leaves out.
IMPORTS = {
    **{name: getattr(hsdp_runtime, name) for name in hsdp_runtime.__all__},
    **{"torch": torch, "nn": nn, "F": F, "dist": dist, "dcp": dcp, "signal": signal},
    **{
        each.__name__: each
        for each in (
            *(init_device_mesh, DTensor, Shard, get_state_dict),
            *(parallelize_module, ColwiseParallel, RowwiseParallel),
            *(hf.AutoConfig, hf.AutoModelForCausalLM, hf.BitsAndBytesConfig, LlamaForCausalLM),
            *(peft.LoraConfig, peft.get_peft_model),
        )
    },
}
#: For each section whose blocks are excerpts, the example and the test that runs it.
EXCERPTS = {
    "docs/trainers.md#lightning": ("examples/train_lightning.py", "tests/huggingface/test_lightning.py"),
}
SECTIONS = {}
VOCABULARY, WIDTH = 32, 16


def section(link, *marks, world=2, device="cpu"):
    """With `world=0`, the function runs in the test's own process, which has no process group."""

    def register(function):
        SECTIONS[link] = pytest.param(link, function, world, device, marks=marks, id=function.__name__)
        return function

    return register


def llama_config():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaConfig(vocab_size=VOCABULARY, **sizes)


def llama():
    torch.manual_seed(0)
    return LlamaForCausalLM(llama_config())


def saved_llama():
    if dist.get_rank() == 0:
        llama().save_pretrained("base")
    dist.barrier()
    return "base"


def tokens(seed=0):
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    return torch.randint(3, VOCABULARY, (2, 8), generator=generator).to(rank_device())


def batches(count):
    return [{"input_ids": tokens(seed), "labels": tokens(seed)} for seed in range(count)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def job(build=llama):
    model = hsdp(build())
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}


def take_step(model, optimizer=None, **_):
    if isinstance(model, Stack):
        model(torch.ones(2, WIDTH, device=rank_device())).float().square().mean().backward()
    else:
        model(**batches(1)[0]).loss.backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    whole = {
        name: each.full_tensor() if isinstance(each, DTensor) else each
        for name, each in model.named_parameters()
    }
    return {name: each.detach().cpu().clone() for name, each in whole.items()}


def has_trained(model):
    return not torch.equal(weights(model)["lm_head.weight"], llama().lm_head.weight)


@section("README.md#hsdp_runtime")
def first_screen(run):
    assert has_trained(run(model=llama(), loader=batches(2))["model"])


@section("docs/start.md#your-own-loop")
def whole_program(run):
    assert run(imports={})["loss"] < 0.39  # that of a model which always says 0


@section("docs/start.md#accumulating-gradients")
def accumulating(run):
    assert has_trained(run(**job(), micro_batches=batches(3))["model"])


@section("docs/start.md#an-fsdp2-program-hsdp-run")
def installing(run):
    run(imports={})
    take_step(model := fsdp.fully_shard(Stack()))
    assert stats(model).units


@section("docs/memory.md#ask-before-launch", world=0)
def estimating(run):
    assert run(config=llama_config(), length=8)["result"].peak_bytes > 0


@section("docs/memory.md#the-logits")
def logits(chunked, by_hand):
    assert chunked(model=llama(), tokens=tokens())["model"].lm_head.weight.grad is not None
    names = by_hand(
        **job(), tokens=tokens(), labels=tokens(), reference_log_probs=torch.zeros(2, 7), beta=0.1
    )
    assert_close(names["sft"], llama()(**batches(1)[0]).loss)
    names["dpo"].backward()


@section("docs/memory.md#activation-checkpointing", device="npu")
def swapping_inputs(run):
    take_step(model := run(model=Stack())["model"])
    assert stats(model).layers["layers.0"].swapped_bytes > 0


@section("docs/memory.md#optimizer-state-and-shards-on-the-host", device="npu")
def swapping_state(run):
    take_step(**run(model=Stack()))


@section("docs/memory.md#quantised-weights", pytest.mark.slow)
def qlora(run):
    take_step(model := run(name=saved_llama())["model"])
    assert model.base_model.model.model.layers[0].mlp.up_proj.base_layer.weight.dtype == torch.uint8


@section("docs/speed.md#make-it-fast", device="npu")
def fast(run):
    names = run(model=llama())
    for _ in range(3):
        take_step(**names)
    assert stats(names["model"]).memory.activation_bytes > 0


@section("docs/speed.md#optimizers")
def muon(run):
    take_step(model := hsdp(Stack()))
    before = weights(model)
    for optimizer in run(model=model)["optimizers"]:
        optimizer.step()
    assert not torch.equal(weights(model)["layers.0.up.weight"], before["layers.0.up.weight"])


@section(
    "docs/speed.md#torchcompile",
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.10", reason="the compiler of torch 2.9 raises"),
)
def compiling(run):
    torch.compile = lambda *args, compile=torch.compile, **kwargs: compile(
        *args, **kwargs, backend="aot_eager"
    )
    take_step(**run(model=Stack()))


@section("docs/speed.md#find-out-what-a-step-waits-for")
def timing(run):
    names = job(Stack)
    assert run(**names, batches=[None] * 5, train_step=lambda _: take_step(**names))["waits"].seconds > 0


@section("docs/checkpoints.md#saving-and-resuming")
def resuming(run):
    names = job(Stack)
    assert (
        run(**names, step=7, schedule=torch.optim.lr_scheduler.StepLR(names["optimizer"], 1))["extra"]["step"]
        == 7
    )


@section("docs/checkpoints.md#saving-in-the-background")
def background(run):
    run(**job(Stack), step=7)
    assert load("runs/demo", **job(Stack)) == {"step": 7}


@section("docs/checkpoints.md#saving-on-preemption")
def preemption(run):
    names, expected, resumed = job(), job(), job()

    def train_step(step):
        if step == 2 and dist.get_rank() == 1:
            names["model"].lm_head.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
        take_step(**names)

    run(**names, device="cpu", start=0, steps=9, train_step=train_step)
    assert load("runs/demo", **resumed) == {"step": 3}
    for _ in range(3):
        take_step(**expected)
    assert_close(weights(resumed["model"]), weights(expected["model"]), rtol=0, atol=0)


@section("docs/checkpoints.md#checkpoints-of-fsdp2")
def from_fsdp2(run):
    old = fsdp.fully_shard(Stack())
    take_step(old, its_optimizer := torch.optim.AdamW(old.parameters()))
    names = run(**job(Stack), old_model=old, old_optimizer=its_optimizer, step=7)
    assert names["extra"] == {"step": 7}
    assert_close(weights(names["model"]), weights(old))


@section("docs/checkpoints.md#pretrained-weights")
def pretrained(run):
    run(name=saved_llama())
    assert_close(weights(LlamaForCausalLM.from_pretrained("finetuned")), weights(llama()))


@section("docs/checkpoints.md#peft")
def adapters(run):
    saved = peft.get_peft_model(
        llama(), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    if dist.get_rank() == 0:
        saved.save_pretrained("adapter")
    with torch.device("meta"):
        meta_model = llama()
    assert_close(weights(run(meta_model=meta_model, name=saved_llama())["model"]), weights(saved))


@section("docs/checkpoints.md#random-weights")
def initialising(run):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.width = WIDTH
            self.register_buffer("angles", torch.empty(WIDTH), persistent=False)

    with torch.device("meta"):
        model = Stack()
        model.rotary = Rotary()
    take_step(**run(model=hsdp(model), Rotary=Rotary, rotary_table=torch.ones))
    assert model.rotary.angles.sum() == WIDTH and weights(model)["layers.0.up.weight"].std() < 0.03


@section("docs/trainers.md#trainer-and-trl", pytest.mark.slow)
def trl_trainer(run):
    import tokenizers
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    as_if_launched()
    if dist.get_rank() == 0:
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "word": 1}, unk_token="word"))
        hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>").save_pretrained("base")
    run(
        SFTTrainer=SFTTrainer,
        name=saved_llama(),
        config=SFTConfig("run", max_steps=2, use_cpu=True, bf16=False, report_to="none"),
        data=Dataset.from_dict({"text": ["word"] * 32}),
        lora=peft.LoraConfig(target_modules="all-linear"),
    )
    assert Path("run/model/adapter_model.safetensors").exists()


@section("docs/trainers.md#accelerate", device="npu")
def accelerate(run):
    as_if_launched()
    model = Stack()
    loader = torch.utils.data.DataLoader(range(4))
    names = run(model=model, optimizer=torch.optim.AdamW(model.parameters()), loader=loader)
    take_step(**names)
    assert stats(model).units["layers.0"].gathers == 1


@section("docs/trainers.md#with-an-inference-engine", device="npu")
def engine(run):
    loaded, names = {}, job()
    run(**names, engine=SimpleNamespace(load_weight=loaded.__setitem__, generate=list), prompts=[])
    assert loaded.keys() == llama().state_dict().keys()
    take_step(**names)


@section("docs/trainers.md#with-the-models-own-generate")
def generating(run):
    names = run(**job(), prompts=tokens(), length=2 + dist.get_rank())
    assert torch.equal(names["sequences"], llama().generate(tokens(), max_new_tokens=names["length"]))


@section("docs/parallelism.md#tensor-parallelism", world=4, device="npu")
def tensor_parallelism(run):
    take_step(**(names := run(build_model=Stack, shard_size=2, tp_size=2)))
    assert names["model"].layers[0].up.weight.to_local().shape == (WIDTH // 2, WIDTH)
    assert names["data_rank"] == dist.get_rank() // 2


@section("docs/parallelism.md#expert-parallelism", world=4, device="npu")
def expert_parallelism(run):
    model = Stack()
    for layer in model.layers:
        layer.experts = nn.Linear(WIDTH, 8, bias=False)
    expected = weights(model)
    run(model=model, ranks=4, ep_size=2)
    assert model.layers[0].experts.weight.to_local().shape == (2, WIDTH)
    assert_close(weights(model), expected)


@section(
    "docs/parallelism.md#pipelines",
    pytest.mark.skipif(torch.__version__ < "2.10", reason="the schedules of torch 2.9 abort on gloo"),
    world=4,
)
def pipelines(run):
    def stage(*indices):
        module = nn.Sequential()
        for index in indices:
            module.add_module(str(index), Block())
        return module

    loader = [(torch.randn(8, WIDTH), torch.randn(8, WIDTH))]
    names = run(
        device=torch.device("cpu"),
        stages=2,
        shard_size=2,
        build_stage=stage,
        loss_fn=F.mse_loss,
        loader=loader,
    )
    load("runs/demo", whole := hsdp(stage(0, 1)))
    mine = weights(names["module"])
    assert_close({name: each for name, each in weights(whole).items() if name in mine}, mine)


@section("docs/clusters.md#choosing-a-mesh", world=4, device="npu")
def two_levels(run):
    take_step(model := run(model=Stack(), replicas=2, shard_size=2)["model"])
    assert model.layers[0].down.weight.to_local().shape == (WIDTH // 4, 2 * WIDTH)


@section("docs/limits.md#ranks-that-take-different-paths")
def joining(run):
    assert has_trained(run(**job(), my_micro_batches=batches(2 * dist.get_rank()))["model"])


@section("docs/limits.md#going-on-after-running-out-of-memory")
def out_of_memory(run):
    def loss_of(output):
        if dist.get_rank() == 1 and len(output) > 2:
            raise torch.OutOfMemoryError("as a device would")
        return output.square().mean()

    assert run(**job(Stack), loader=[torch.ones(4, WIDTH)], loss_of=loss_of)["parts"] == 2


@section("docs/reference.md#activation-checkpointing", device="npu")
def policy(run):
    take_step(model := run(model=llama())["model"])
    assert stats(model).layers["model.layers.0"].choice == "selective"


@section("docs/reference.md#configuration-files")
def configuration(run):
    if dist.get_rank() == 0:
        Path("examples").symlink_to(ROOT / "examples")
    dist.barrier()
    take_step(**run(model=Stack()))


@section("docs/contributing/checkpoint-format.md#format-2")
def reading_with_torch(run):
    save("run", saved := hsdp(Stack()))
    names = run(model=hsdp(Stack()), subfolder=Path("run", Path("run/hsdp-latest").read_text().strip()))
    assert_close(weights(names["model"]), weights(saved))


@pytest.mark.parametrize(("link", "function", "world", "device"), SECTIONS.values())
def test_the_blocks_of_a_section_run(link, function, world, device, tmp_path, monkeypatch):
    own = [block for block in blocks("python") if block.section == link]

    def try_section():
        unused = set(own)

        def runner(block):
            def run(imports=IMPORTS, **names):
                names |= imports
                # With these empty lines, a traceback shows the block's place in its page.
                exec(compile("\n" * (block.line - 1) + block.code, ROOT / block.page, "exec"), names)
                unused.discard(block)
                return names

            return run

        function(*map(runner, own))
        assert not unused

    monkeypatch.chdir(tmp_path)
    if world:
        run_ranks(try_section, world, device=device)
    else:
        try_section()


def test_every_block_is_covered():
    assert {block.section for block in blocks("python")} == {*SECTIONS, *EXCERPTS}


@pytest.mark.parametrize("block", [each for each in blocks("python") if each.section in EXCERPTS], ids=str)
def test_an_excerpt_stands_in_an_example_that_a_test_runs(block):
    example, test = EXCERPTS[block.section]
    assert block.code in (ROOT / example).read_text()
    assert example in (ROOT / test).read_text()


@pytest.mark.slow
def test_the_readmes_fsdp2_program_trains_under_hsdp_run():
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    status, output = run_python(
        "-m", "hsdp_runtime", "run", *torchrun, "examples/train_fsdp2.py", "--steps", 20
    )
    assert status == 0 and "fully_shard runs on hsdp_runtime" in output, output
    first, last = map(float, re.findall(r"  loss (\S+)", output))
    assert last < first - 1
