"""Trainers with `chunk_loss`, against the same trainers with DDP."""

import pytest
import test_hf_trainer
import test_trl
import torch
import transformers as hf
from accelerate.utils import convert_to_fp32
from architectures import LLAMA
from ranks import run_ranks

from hsdp_runtime.integrations.trainer import sharded_trainer
from hsdp_runtime.loss import chunks
from hsdp_runtime.loss.logits import LazyLogits

pytestmark = pytest.mark.slow


@pytest.fixture
def base(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "MOST_TOKENS", 3)
    return test_trl.write_model(tmp_path / "base")


class WithAccuracy(hf.Trainer):
    """It reads the logits for a metric, as the SFTTrainer of TRL's older releases does."""

    def compute_loss(self, model, inputs, return_outputs=False, **others):
        loss, outputs = super().compute_loss(model, inputs, True, **others)
        guesses = outputs.logits[..., :-1, :].contiguous().argmax(-1)
        self.seen.append((type(outputs.logits), (guesses == inputs["labels"][..., 1:]).sum().item()))
        return (loss, outputs) if return_outputs else loss


def test_a_trainer_that_reads_the_logits(base, tmp_path):
    def run(kind):
        options = {"eval_strategy": "steps", "eval_steps": 2, "gradient_checkpointing": True}
        trainer = test_hf_trainer.make(kind, LLAMA.kind.from_pretrained(base), tmp_path / "run", **options)
        trainer.seen = []
        trainer.train()
        kinds, hits = zip(*trainer.seen, strict=True)
        return kinds[0], [*test_hf_trainer.logged(trainer, "loss", "grad_norm", "eval_loss"), *hits]

    def on_rank():
        (_, expected), (kind, figures) = (
            run(WithAccuracy),
            run(sharded_trainer(WithAccuracy, chunk_loss=True)),
        )
        assert kind is LazyLogits and len(figures) > 18
        assert figures == pytest.approx(expected, rel=1e-5)

    run_ranks(on_rank)


@pytest.mark.parametrize("lora", [False, True])
def test_trls_sft_trainer(base, tmp_path, lora):
    def run(folder, sharding):
        trainer = test_trl.make("sft", base, tmp_path / folder, sharding, lora)
        trainer.train()
        return test_trl.logged(trainer)

    def on_rank():
        expected = run("ddp", None)
        assert len(expected) >= 10
        assert run("ours", {"chunk_loss": True}) == pytest.approx(expected, rel=1e-3, abs=1e-5)

    run_ranks(on_rank)


def test_a_trainer_in_bf16_never_computes_whole_logits(base, tmp_path):
    """Accelerate casts every output to fp32."""

    def on_rank():
        model, rows = LLAMA.kind.from_pretrained(base), []
        model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
        kind = sharded_trainer(hf.Trainer, chunk_loss=True)
        test_hf_trainer.make(kind, model, tmp_path / "run", bf16=True, max_steps=1).train()
        assert max(rows) == 3
        output = convert_to_fp32(
            model(**{name: each[None] for name, each in test_hf_trainer.samples(1)[0].items()})
        )
        assert output.logits.dtype is torch.float32 and max(rows) == 3

    run_ranks(on_rank)
