"""What programs and libraries do with Trainer and Accelerate under DDP, and must still be able to do."""

import copy
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from accelerate import Accelerator
from architectures import LLAMA, with_lora
from ranks import on_ranks
from safetensors.torch import load_file, save_file
from test_accelerate import make as make_accelerator
from test_hf_trainer import make
from torch.testing import assert_close
from training import weights

from hsdp_runtime import HSDPError, save_pretrained
from hsdp_runtime.__main__ import main
from hsdp_runtime.integrations.trainer import HSDPTrainer, sharded_trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SHORT = {"max_steps": 2, "gradient_accumulation_steps": 1, "optim": "sgd", "save_strategy": "no"}
PROMPT = torch.tensor([[3, 4, 5]])


def llama():
    torch.manual_seed(0)
    return LLAMA.build()


def callback(**events):
    return type(
        "Callback", (hf.TrainerCallback,), {name: staticmethod(code) for name, code in events.items()}
    )()


def tensors_in(folder):
    dist.barrier()
    return {str(file.relative_to(folder)): load_file(file) for file in Path(folder).rglob("*.safetensors")}


class SavesItsParts(hf.Trainer):
    """As sentence-transformers does, it lets the model write itself, and runs it for a model card."""

    def _save(self, output_dir=None, state_dict=None):
        if self.args.should_save:
            self.model.save_pretrained(output_dir)
            save_file({"logits": self.model(PROMPT).logits}, Path(output_dir, "example.safetensors"))
            state = self.accelerator.get_state_dict(self.model)
            save_file({key: state[key] for key in state if "mlp" in key}, Path(output_dir, "mlp.safetensors"))


class SavesInHalf(hf.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {key: value.half() for key, value in self.model.state_dict().items()})


class SavesOnAllRanks(hf.Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        self.model.get_decoder().save_pretrained(output_dir, is_main_process=self.args.should_save)
        self.accelerator.wait_for_everyone()


@pytest.mark.slow
@on_ranks(2)
def test_a_subclass_saves_in_its_own_way(tmp_path):
    def saved(kind, model, folder):
        trainer = make(kind, model, folder, **SHORT | {"max_steps": 1})
        trainer.add_callback(
            callback(on_train_end=lambda *a, **k: trainer.save_model(folder / "final/early"))
        )
        trainer.train()
        trainer.save_model(folder / "final")
        return tensors_in(folder / "final")

    cases = (SavesItsParts, llama), (SavesItsParts, lambda: with_lora(llama())), (SavesInHalf, llama)
    for number, (kind, build) in enumerate((*cases, (SavesOnAllRanks, llama))):
        expected = saved(kind, build(), tmp_path / f"ddp{number}")
        assert expected
        assert_close(saved(sharded_trainer(kind), build(), tmp_path / f"ours{number}"), expected)


@pytest.mark.slow
@on_ranks(2)
def test_a_subclass_may_use_our_export_and_its_errors_reach_all_ranks(tmp_path):
    class Exports(hf.Trainer):
        def save_model(self, output_dir=None, _internal_call=False):
            save_pretrained(self.model, output_dir)
            if self.args.should_save:
                raise OSError("No space left")

    trainer = make(sharded_trainer(Exports), llama(), tmp_path)
    with pytest.raises(HSDPError, match="on rank 0: OSError: No space left"):
        trainer.save_model(tmp_path / "final")
    assert_close(LLAMA.kind.from_pretrained(tmp_path / "final").state_dict(), llama().state_dict())
    assert trainer.model.state_dict()["lm_head.weight"].to_local().shape[0] < 40


@pytest.mark.slow
@on_ranks(2)
def test_accelerates_hooks_save_and_load_as_under_ddp(tmp_path):
    def run(accelerator, folder):
        def saving(models, states, folder):
            if accelerator.is_main_process:
                states.pop()
                accelerator.unwrap_model(models[1]).save_pretrained(Path(folder, "adapter"))
                states[0] = {key: value + 1 for key, value in states[0].items() if "norm" in key}

        def loading(models, folder):
            seen.append(len(models))
            models.clear()

        accelerator.prepare(llama(), with_lora(llama()))
        seen = []
        accelerator.register_save_state_pre_hook(saving)
        accelerator.register_load_state_pre_hook(loading)
        accelerator.save_state(folder)
        saved = tensors_in(folder)
        accelerator.load_state(folder)
        return saved, seen

    expected = run(make_accelerator(Accelerator), tmp_path / "ddp")
    assert len(expected[0]) == 2
    assert_close(run(make_accelerator(), tmp_path / "ours"), expected)


@on_ranks(2)
def test_callbacks_generate_at_their_own_pace(tmp_path):
    def run(kind):
        samples, copies, rank = [], [], dist.get_rank()

        def sample(model, length):
            return model.generate(PROMPT, min_new_tokens=length, max_new_tokens=length).tolist()

        def alone(*_, model, **kwargs):
            samples.append(sample(model, 2))

        def shared(*_, model, **kwargs):
            dist.all_gather_object(both := [None, None], sample(model, 1 + 2 * rank))
            samples.append(both)

        def in_turn(*_, model, **kwargs):
            copies.append(copy.deepcopy(model))
            if rank == 0:
                samples.append(sample(model, 2))
            trainer.accelerator.wait_for_everyone()

        def by_hand(*_, model, **kwargs):
            with getattr(model, "join", torch.no_grad)():
                samples.extend(model(PROMPT).logits.argmax().item() for _ in range(1 + rank))
            dist.barrier()

        trainer = make(kind, llama(), tmp_path, **SHORT)
        trainer.add_callback(callback(on_step_end=shared, on_train_begin=in_turn, on_train_end=by_hand))
        if rank == 0:
            trainer.add_callback(callback(on_step_end=alone, on_log=lambda *a, **k: None, on_epoch_end=alone))
        trainer.train()
        if rank == 0:
            trainer.log({"alone": 1.0})
        copies[0].model.norm.weight.detach().neg_()  # a copy must generate with its own weights
        samples.append(sample(copies[0], 3))
        return samples, weights(trainer.model)

    (samples, trained), (expected_samples, expected) = run(HSDPTrainer), run(hf.Trainer)
    assert samples == expected_samples
    assert_close(trained, expected)


@pytest.mark.slow
@on_ranks(2, backend_timeout=1000)
def test_a_call_on_the_main_process_raises_without_waiting_for_the_timeout(tmp_path):
    trainer = make(HSDPTrainer, llama(), tmp_path, **SHORT)
    accelerator, model = trainer.accelerator, trainer.accelerator.prepare(trainer.model)
    calls = (
        trainer.save_model,
        lambda: accelerator.save_state(tmp_path),
        lambda: accelerator.save_model(model, tmp_path),
        lambda: accelerator.get_state_dict(model),
        lambda: model.generate(PROMPT, max_new_tokens=2),
    )
    for call in calls:
        for wait in (dist.barrier, accelerator.wait_for_everyone):
            if accelerator.is_main_process:
                with pytest.raises(HSDPError, match="every rank"):
                    call()
            dist.barrier() if accelerator.is_main_process else wait()
    with pytest.raises(HSDPError, match="different calls"):
        trainer.save_model() if accelerator.is_main_process else trainer.train()
    trainer.add_callback(
        callback(on_save=lambda *a, **k: accelerator.is_main_process and trainer.save_model())
    )
    with pytest.raises(HSDPError, match=r"inside join\(\)|Inside join\(\)"):
        trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)
    trainer.save_model()
    assert_close(LLAMA.kind.from_pretrained(tmp_path).state_dict(), llama().state_dict())


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError, pytest.param(RuntimeError, marks=pytest.mark.slow)]
)
@on_ranks(2)
def test_a_smaller_batch_is_tried_when_one_rank_runs_out_of_memory(error, tmp_path):
    """Some releases of torch-npu raise a plain RuntimeError."""

    def limit(module, args):
        if len(args[0]) > 2 and dist.get_rank() == 1:
            raise error("NPU out of memory. Tried to allocate 2.00 GiB")

    (model := llama()).model.layers[1].mlp.register_forward_pre_hook(limit)
    finding = {
        "auto_find_batch_size": True,
        "per_device_train_batch_size": 3,
        "ddp_find_unused_parameters": False,
    }
    make(HSDPTrainer, model, tmp_path, **SHORT | finding).train()
    make(hf.Trainer, plain := llama(), tmp_path, **SHORT).train()
    assert_close(weights(model), weights(plain))


ADAPTERS = {
    "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "encoder": lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    "named": lambda: peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False),
}


@pytest.mark.parametrize(
    "name", ["prompt", *(pytest.param(each, marks=pytest.mark.slow) for each in ("encoder", "named"))]
)
@on_ranks(2)
def test_the_best_adapter_comes_back_from_weights_alone(name, tmp_path):
    model, seen = peft.get_peft_model(llama(), ADAPTERS[name](), "own" if name == "named" else "default"), []
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "save_only_model": True}
    trainer = make(HSDPTrainer, model, tmp_path, **SHORT | every_step | best, label_names=["labels"])
    trainer.compute_metrics = lambda _: seen.append(copy.deepcopy(weights(model))) or {"score": -len(seen)}
    trainer.train()
    assert any(not torch.equal(seen[0][key], seen[1][key]) for key in seen[0])
    assert_close(weights(model), seen[0], rtol=0, atol=0)


@pytest.mark.slow
@on_ranks(2)
def test_checkpoints_of_adapters_leave_out_a_base_that_peft_has_not_changed(tmp_path):
    for start, is_held in ((True, False), ("pissa", True)):
        folder = tmp_path / str(start)
        trainer = make(HSDPTrainer, with_lora(llama(), init_lora_weights=start), folder, max_steps=1)
        trainer.train()
        trainer.accelerator.save_state(folder / "state")
        for each in ("checkpoint-1", "state"):
            (metadata,) = (folder / each).glob("hsdp/*/.metadata")
            assert (b"base_layer.weight" in metadata.read_bytes()) == is_held
        if dist.get_rank() == 0:
            main(["export", str(folder / "checkpoint-1"), str(folder / "out")])
        assert_close(tensors_in(folder / "out"), tensors_in(folder / "checkpoint-1"), rtol=0, atol=0)
