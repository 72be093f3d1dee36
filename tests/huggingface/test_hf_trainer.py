"""HSDPTrainer against Trainer with DDP, on the same ranks."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import ARCHITECTURES, LLAMA, VOCAB, assert_same_tensors, with_lora
from launched import as_if_launched
from ranks import run_ranks

from hsdp_runtime import HSDPError, HSDPModule, full_state_dict, hsdp, load_pretrained
from hsdp_runtime.integrations.trainer import HSDPSeq2SeqTrainer, HSDPTrainer, sharded_trainer


def samples(count):
    """Some labels are masked, so that batches differ in weight."""
    rows = torch.randint(3, VOCAB, (count, 7), generator=torch.Generator().manual_seed(count))
    return [{"input_ids": row, "labels": row.masked_fill(row % 5 == 0, -100)} for row in rows]


def make(kind, model, folder, arguments=hf.TrainingArguments, **options):
    as_if_launched()
    settings = {
        "use_cpu": True,
        "max_steps": 4,
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_steps": 2,
        "disable_tqdm": True,
        "report_to": "none",
    }
    return kind(model, arguments(folder, **settings | options), None, samples(48), samples(5))


def sharded(folder, adapt=lambda model: model, **options):
    model = hsdp(adapt(LLAMA.build("meta")), **options)
    load_pretrained(model, folder)
    return model


def logged(trainer, *keys):
    return [entry[key] for entry in trainer.state.log_history for key in keys if key in entry]


@pytest.fixture
def base(tmp_path):
    LLAMA.write(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize(
    ("level", "options"),
    [(3, {}), (1, {"ddp_find_unused_parameters": False}), (2, {"gradient_checkpointing": True})],
)
def test_matches_ddp(base, tmp_path, level, options):
    options |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}

    def on_rank():
        plain = make(hf.Trainer, LLAMA.kind.from_pretrained(base), tmp_path / "ddp", **options)
        plain.train()
        assert isinstance(plain.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        ours = make(HSDPTrainer, sharded(base, shard_level=level), tmp_path / "ours", **options)
        ours.train()
        keys = "loss", "grad_norm", "eval_loss"
        assert len(logged(ours, *keys)) == 10
        assert min(logged(ours, "grad_norm")) > ours.args.max_grad_norm
        assert logged(ours, *keys) == pytest.approx(logged(plain, *keys), rel=1e-5)
        ours.save_model(tmp_path / "final")
        assert_same_tensors(LLAMA.kind.from_pretrained(tmp_path / "final"), plain.model, atol=1e-4, rtol=0)

    run_ranks(on_rank)


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_resumes_exactly_and_on_more_ranks(base, tmp_path, adapt):
    def run(resume=None):
        trainer = make(HSDPTrainer, sharded(base, adapt), tmp_path / "run")
        trainer.train(resume_from_checkpoint=resume)
        return logged(trainer, "loss"), full_state_dict(trainer.model)

    expected = run_ranks(run)[0]
    (tmp_path / "run/checkpoint-4/trainer_state.json").unlink()  # as if killed while saving
    torch.testing.assert_close(run_ranks(lambda: run(True))[0], expected, rtol=0, atol=0)

    losses, _ = run_ranks(lambda: run(str(tmp_path / "run/checkpoint-2")), 3)[0]
    assert losses[:2] == expected[0][:2]
    assert len(losses) == 4


@pytest.mark.parametrize("adapt", [lambda model: model, with_lora], ids=["full", "lora"])
def test_resumes_from_weights_alone(base, tmp_path, adapt):
    def on_rank():
        first = make(HSDPTrainer, sharded(base, adapt), tmp_path / "run", max_steps=2, save_only_model=True)
        first.train()
        second = make(HSDPTrainer, sharded(base, adapt), tmp_path / "run", learning_rate=0.0)
        second.train(resume_from_checkpoint=True)
        torch.testing.assert_close(full_state_dict(second.model), full_state_dict(first.model))

    run_ranks(on_rank)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["optimizers", "model_init"])
def test_an_ordinary_model_is_sharded_however_it_is_passed(base, tmp_path, way):
    def run(kind, folder, resume=None):
        def construct(model, *args):
            if way == "model_init":
                return kind(None, *args, model_init=lambda: LLAMA.kind.from_pretrained(base))
            return kind(model, *args, optimizers=(torch.optim.Adam(model.parameters(), 0.01), None))

        trainer = make(construct, LLAMA.kind.from_pretrained(base), tmp_path / folder)
        trainer.train(resume_from_checkpoint=resume)
        assert isinstance(trainer.model, HSDPModule) == (kind is not hf.Trainer)
        return logged(trainer, "loss", "grad_norm")

    def on_rank():
        expected = run(hf.Trainer, "ddp")
        for resume in (None, str(tmp_path / "ours/checkpoint-2")):
            assert run(sharded_trainer(hf.Trainer), "ours", resume) == pytest.approx(expected, rel=1e-4)

    run_ranks(on_rank)


def test_generates_to_different_lengths(tmp_path):
    t5 = ARCHITECTURES["t5"]
    reference = t5.write(tmp_path / "base")

    def predict(kind, model):
        trainer = make(kind, model, tmp_path, hf.Seq2SeqTrainingArguments, predict_with_generate=True)
        return trainer.predict(samples(5), max_new_tokens=3 + 2 * dist.get_rank())

    def on_rank():
        model = hsdp(t5.build("meta"))
        load_pretrained(model, tmp_path / "base")
        ours, plain = predict(HSDPSeq2SeqTrainer, model), predict(hf.Seq2SeqTrainer, reference)
        assert ours.predictions.tolist() == plain.predictions.tolist()
        assert ours.metrics["test_loss"] == pytest.approx(plain.metrics["test_loss"])

    run_ranks(on_rank)


def test_refuses_what_it_cannot_do(base, tmp_path):
    def on_rank():
        with pytest.raises(HSDPError, match="takes a subclass"):
            sharded_trainer(dict)
        with pytest.raises(HSDPError, match="no option 'level'"):
            sharded_trainer(hf.Trainer, level=2)
        with pytest.raises(HSDPError, match="already sharded"):
            make(sharded_trainer(hf.Trainer, shard_level=2), sharded(base), tmp_path)
        with pytest.raises(HSDPError, match=r"sharded_trainer\(\)"):
            make(hf.Trainer, sharded(base), tmp_path).train()
        trainer = make(HSDPTrainer, sharded(base), tmp_path)
        with pytest.raises(HSDPError, match="no complete checkpoint"):
            trainer.train(resume_from_checkpoint=True)
        (base / "optimizer.pt").touch()
        with pytest.raises(HSDPError, match="optimizer cannot be restored"):
            trainer.train(resume_from_checkpoint=str(base))

    run_ranks(on_rank)
