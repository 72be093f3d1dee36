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
from ranks import run_ranks
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from hsdp_runtime import HSDPError, HSDPModule, full_state_dict, load_pretrained, stats
from hsdp_runtime.integrations.trainer import sharded_trainer

WORDS = ["<pad>", "<s>", "</s>", *(f"w{index}" for index in range(3, VOCAB))]
slow = pytest.mark.slow


def write_model(folder, architecture=LLAMA):
    architecture.write(folder)
    numbers = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, unk_token="<s>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>").save_pretrained(
        folder
    )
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
}


def make(method, model, folder, sharding=None, lora=False, rewards=reward, **options):
    """`sharding` is None for DDP."""
    as_if_launched()
    kind, config, columns = METHODS[method]
    settings = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "optim": "sgd",
        "learning_rate": 0.3,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }
    extra = {}
    if method == "grpo":
        # A fifth of the words end a completion, so the ranks stop at different times.
        stops = {"eos_token_id": list(range(2, VOCAB, 5))}
        settings |= {"num_generations": 2, "max_completion_length": 9, "generation_kwargs": stops}
        extra["reward_funcs"] = rewards
    if lora:
        extra["peft_config"] = peft.LoraConfig(
            r=3, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
        )
    return (kind if sharding is None else sharded_trainer(kind, **sharding))(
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
@pytest.mark.parametrize("method", METHODS)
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
def test_an_error_in_one_ranks_loss_ends_all_ranks(base, tmp_path):
    def on_rank():
        trainer = make("sft", base, tmp_path, {})
        if dist.get_rank():
            trainer.model.model.norm.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError if dist.get_rank() else HSDPError):
            trainer.train()

    run_ranks(on_rank, limit=60)
