"""TRL's trainers through `sharded_trainer`, against the same trainers under DDP."""

import peft
import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers as hf
from architectures import CLASSIFIER, LLAMA, VOCAB
from datasets import Dataset
from launched import as_if_launched
from ranks import rank_device, run_ranks
from training import Trainer as ByHand
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RewardConfig,
    RewardTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)

from hsdp_runtime import HSDPError, HSDPModule, full_state_dict, load_pretrained, stats
from hsdp_runtime.integrations.trainer import sharded_trainer

WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCAB))]
slow = pytest.mark.slow


def write_model(folder, architecture=LLAMA):
    architecture.write(folder)
    numbers = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    settings = {
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    hf.PreTrainedTokenizerFast(tokenizer_object=words, **settings).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def base(tmp_path):
    return write_model(tmp_path / "base")


def texts(folder, count, *columns):
    """On disk, since DPO's ranks share precomputed values through the data set's folder."""
    generator = torch.Generator().manual_seed(count)

    def text():
        length = int(torch.randint(2, 7, (), generator=generator))
        return "".join(
            f" {WORDS[index]}" for index in torch.randint(3, VOCAB, (length,), generator=generator)
        )

    if dist.get_rank() == 0 and not folder.exists():
        Dataset.from_dict({column: [text() for _ in range(count)] for column in columns}).save_to_disk(folder)
    dist.barrier()
    return Dataset.load_from_disk(folder)


def reward(completion_ids, **_):
    return [sum(ids) / len(ids) / VOCAB for ids in completion_ids]


METHODS = {
    "sft": (SFTTrainer, SFTConfig, ["text"]),
    "dpo": (DPOTrainer, DPOConfig, ["prompt", "chosen", "rejected"]),
    "grpo": (GRPOTrainer, GRPOConfig, ["prompt"]),
    "rloo": (RLOOTrainer, RLOOConfig, ["prompt"]),
    "reward": (RewardTrainer, RewardConfig, ["chosen", "rejected"]),
}


def averaging_by_hand(kind):
    """The reference on the virtual NPU, where DDP does not run."""

    class Averaging(kind):
        def _wrap_model(self, model, *args, **kwargs):
            return self.accelerator.prepare_model(model, evaluation_mode=True)

        def _clip_grad_norm(self, model):
            ByHand().average(model)
            return super()._clip_grad_norm(model)

    return Averaging


def make(method, model, folder, sharding=None, lora=False, rewards=reward, **options):
    """`sharding` is None for DDP."""
    as_if_launched()
    torch.manual_seed(0)  # some releases make an adapter or a new head before they set the seed
    kind, config, columns = METHODS[method]
    settings = {
        "use_cpu": rank_device() == "cpu",
        "bf16": False,
        "max_steps": 4,
        "optim": "sgd",
        "learning_rate": 0.3,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }
    extra = {}
    if method in ("grpo", "rloo"):
        # A fifth of the words end a completion, so the ranks stop at different times.
        stops = {"eos_token_id": list(range(2, VOCAB, 5))}
        settings |= {"num_generations": 2, "max_completion_length": 9, "generation_kwargs": stops}
        extra["reward_funcs"] = rewards
    if lora:
        extra["peft_config"] = peft.LoraConfig(
            r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
    if sharding is not None:
        kind = sharded_trainer(kind, **sharding)
    elif rank_device() == "npu":
        kind = averaging_by_hand(kind)
        settings["model_init_kwargs"] = {"device_map": None}
    return kind(
        model=model,
        args=config(str(folder), **settings | options),
        train_dataset=texts(folder / "train", 32, *columns),
        eval_dataset=texts(folder / "eval", 4, *columns),
        **extra,
    )


def logged(trainer):
    keys = "loss", "grad_norm", "eval_loss", "reward", "kl", "rewards/margins", "entropy_coef"
    return [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]


def opened(base, folder, lora):
    if lora:
        return peft.PeftModel.from_pretrained(LLAMA.kind.from_pretrained(base), folder).state_dict()
    return LLAMA.kind.from_pretrained(folder).state_dict()


SYNC = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.3}


@pytest.mark.parametrize(
    ("method", "lora", "level", "options"),
    [
        ("sft", True, 3, {"optim": "adamw_torch_fused", "learning_rate": 0.01}),
        pytest.param("sft", False, 3, {}, marks=slow),
        pytest.param("sft", False, 1, {"gradient_checkpointing": False}, marks=slow),
        pytest.param("dpo", False, 3, {}, marks=slow),
        pytest.param("dpo", True, 3, {}, marks=slow),
        pytest.param("dpo", False, 2, {"precompute_ref_log_probs": True}, marks=slow),
        pytest.param("dpo", True, 3, {"precompute_ref_log_probs": True}, marks=slow),
        pytest.param("dpo", False, 3, SYNC, marks=slow),
        ("grpo", False, 3, {"beta": 0.1}),
        pytest.param("grpo", True, 3, {"beta": 0.1}, marks=slow),
        pytest.param("grpo", False, 1, {"steps_per_generation": 1}, marks=slow),
        pytest.param("grpo", False, 2, {"ddp_find_unused_parameters": False, "beta": 0.1} | SYNC, marks=slow),
    ],
)
def test_matches_ddp_and_resumes(base, tmp_path, method, lora, level, options):
    def run(folder, sharding, resume=None):
        trainer = make(method, base, tmp_path / folder, sharding, lora, **options)
        trainer.train(resume_from_checkpoint=resume)
        trainer.save_model(tmp_path / folder / "final")
        return trainer

    def on_rank():
        plain, ours = run("ddp", None), run("ours", {"shard_level": level})
        assert isinstance(plain.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        assert isinstance(ours.model, HSDPModule)
        if getattr(plain, "ref_model", None):
            assert isinstance(ours.ref_model, HSDPModule)
        assert len(logged(ours)) >= 10
        assert logged(ours) == pytest.approx(logged(plain), rel=1e-3, abs=1e-5)
        resumed = run("resumed", {"shard_level": level}, str(tmp_path / "ours/checkpoint-2"))
        assert logged(resumed) == pytest.approx(logged(ours), abs=1e-6)

    run_ranks(on_rank)
    ddp, ours, resumed = (
        opened(base, tmp_path / name / "final", lora) for name in ("ddp", "ours", "resumed")
    )
    torch.testing.assert_close(ours, ddp, rtol=0, atol=1e-4)
    torch.testing.assert_close(resumed, ours, rtol=0, atol=0)
    halfway = opened(base, tmp_path / "ours/checkpoint-2", lora)
    assert max((ours[key] - halfway[key]).abs().max() for key in ours) > 3e-4


@slow
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_bf16_gathers_in_bf16_unless_told_otherwise(base, tmp_path, method):
    def run(sharding):
        trainer = make(method, base, tmp_path, sharding, bf16=True, max_steps=2, save_strategy="no")
        seen = set()
        for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
            model.model.norm.register_forward_hook(lambda norm, *_: seen.add(norm.weight.dtype))
        trainer.train()
        assert {param.dtype for param in trainer.model.parameters()} == {torch.float32}
        return seen, logged(trainer)

    def on_rank():
        (_, expected), (low, rounded), (high, same) = map(run, (None, {}, {"param_dtype": None}))
        assert (low, high) == ({torch.bfloat16}, {torch.float32})
        assert same == pytest.approx(expected, rel=0.02, abs=1e-3)
        if method != "grpo":  # there, rounding changes which words are drawn
            assert rounded == pytest.approx(expected, rel=0.05, abs=0.01)

    run_ranks(on_rank)


@slow
def test_fp16_skips_the_steps_that_overflow_on_any_rank(base, tmp_path):
    """Accelerate scales losses only on a device."""

    def run(folder, sharding, resume=None, **options):
        options |= {
            "fp16": True,
            "learning_rate": 0.003,
            "gradient_accumulation_steps": 1,
            "eval_strategy": "no",
        }
        trainer = make("sft", base, tmp_path / folder, sharding, **options)

        def overflow_once(module, inputs, output):
            if trainer.state.global_step == 1 and dist.get_rank() == 1 and output.requires_grad:
                output.register_hook(lambda grad: grad * torch.inf)

        trainer.model.model.norm.register_forward_hook(overflow_once)
        trainer.train(resume_from_checkpoint=resume)
        return logged(trainer), trainer.accelerator.scaler.get_scale()

    def on_rank():
        expected, scale = run("ddp", None, optim="adamw_torch")
        assert scale < 2**16
        for resume in (None, str(tmp_path / "ours/checkpoint-2")):
            actual = run("ours", {}, resume, optim="adamw_torch_fused")
            assert actual[1] == scale
            finite = [torch.tensor(each).nan_to_num(-1, -1) for each in (actual[0], expected)]
            torch.testing.assert_close(*finite, rtol=5e-3, atol=0)

    run_ranks(on_rank, device="npu")


@slow
@pytest.mark.parametrize(
    ("method", "options"), [("dpo", {"precompute_ref_log_probs": True}), ("grpo", {"beta": 0.1} | SYNC)]
)
def test_matches_unsharded_training_on_the_virtual_npu(base, tmp_path, method, options):
    def run(folder, sharding):
        trainer = make(method, base, tmp_path / folder, sharding, max_steps=2, **options)
        trainer.train()
        return logged(trainer)

    def on_rank():
        expected = run("ddp", None)
        assert run("ours", {}) == pytest.approx(expected, rel=1e-3, abs=1e-5)

    run_ranks(on_rank, device="npu")


@slow
def test_a_model_on_the_meta_device_is_filled_after_the_trainer_is_built(base, tmp_path):
    def on_rank():
        with torch.device("meta"):
            model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base))
        ours, plain = make("sft", model, tmp_path, {}, lora=True), make("sft", base, tmp_path, lora=True)
        load_pretrained(ours.model, base)
        before = ours.evaluate()["eval_loss"]
        assert before == pytest.approx(plain.evaluate()["eval_loss"])
        ours.train()
        state = full_state_dict(ours.model)
        assert all(value.any() for key, value in state.items() if "lora_B" in key)

    run_ranks(on_rank)


@slow
def test_a_reward_model_is_sharded(base, tmp_path):
    judge = write_model(tmp_path / "judge", CLASSIFIER)

    def run(sharding):
        rewards = CLASSIFIER.kind.from_pretrained(judge)
        trainer = make("grpo", base, tmp_path, sharding, rewards=rewards, max_steps=2, save_strategy="no")
        trainer.train()
        return logged(trainer), rewards

    def on_rank():
        (expected, _), (actual, rewards) = run(None), run({"units": ()})
        assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert all(unit.gathers for unit in stats(rewards).units.values())

    run_ranks(on_rank)


@slow
@pytest.mark.parametrize("method", ["rloo", "reward"])
def test_other_trainers_match_ddp(base, tmp_path, method):
    def run(sharding):
        trainer = make(method, base, tmp_path, sharding, max_steps=2)
        trainer.train()
        return logged(trainer)

    def on_rank():
        expected = run(None)
        assert len(expected) >= 5
        assert run({}) == pytest.approx(expected, rel=1e-3, abs=1e-5)

    run_ranks(on_rank)


def test_another_generation_engine_is_refused(base, tmp_path):
    def on_rank():
        with pytest.raises(HSDPError, match="Set use_vllm=False"):
            make("grpo", base, tmp_path, {}, use_vllm=True)

    run_ranks(on_rank)


@slow
def test_an_error_in_one_ranks_loss_ends_all_ranks(base, tmp_path):
    def on_rank():
        trainer = make("sft", base, tmp_path, {})
        if dist.get_rank():
            trainer.model.model.norm.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError if dist.get_rank() else HSDPError):
            trainer.train()

    run_ranks(on_rank, limit=60)
