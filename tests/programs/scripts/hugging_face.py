"""Jobs for `accelerate launch`, one after another, since starting takes longer than training.

A job is named by its client and its options, as in `sft-lora-meta`. It trains, saves after the second step,
evaluates and exports. Then it starts afresh, resumes from that checkpoint and exports again.
"""

import argparse
import json
import os
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, PartialState
from accelerate.state import AcceleratorState, GradientState
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor

STEPS, SAVE_AT, BATCH, ACCUMULATE, RATE = 3, 2, 2, 2, 1e-2
#: What `accelerate launch` would set if its config file had these options.
VARIABLES = {
    "meta": {"FSDP_CPU_RAM_EFFICIENT_LOADING": "true"},
    "offload": {"FSDP_OFFLOAD_PARAMS": "true"},
    "recompute": {"FSDP_ACTIVATION_CHECKPOINTING": "true"},
    "whole": {"FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT"},
    "bf16": {"ACCELERATE_MIXED_PRECISION": "bf16"},
}


class Job:
    def __init__(self, name, inputs):
        self.client, *self.options = name.split("-")
        self.source = inputs / ("tied-model" if "tied" in self.options else "model")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.source)
        self.rows = [json.loads(line) for line in (inputs / "questions.jsonl").read_text().splitlines()]
        self.texts = [" ".join(row.values()) for row in self.rows]
        self.lora = None
        if "lora" in self.options:
            self.lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")

    def run(self, folder, checkpoints=None):
        variables = {name: value for each in self.options for name, value in VARIABLES.get(each, {}).items()}
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        with patch.dict(os.environ, variables):
            PartialState()
            transformers.set_seed(0)
            train = self.own_loop if self.client == "accelerate" else self.trainer
            figures = train(folder, checkpoints and str(checkpoints / f"checkpoint-{SAVE_AT}"))
        dist.barrier()
        return figures

    def load(self, lora=True):
        dtype = torch.bfloat16 if "bf16" in self.options else torch.float32
        model = transformers.AutoModelForCausalLM.from_pretrained(self.source, dtype=dtype)
        model.config.use_cache = False
        return get_peft_model(model, self.lora) if lora and self.lora else model

    def own_loop(self, folder, checkpoint):
        accelerator, model = Accelerator(gradient_accumulation_steps=ACCUMULATE), self.load()
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=RATE)
        model, optimizer = accelerator.prepare(model, optimizer)
        if checkpoint:
            accelerator.load_state(checkpoint)
        mine = self.texts[accelerator.process_index :: accelerator.num_processes]

        def loss_of(index):
            batch = self.tokenizer(mine[index * BATCH :][:BATCH], padding=True, return_tensors="pt")
            batch = batch.to(accelerator.device)
            return model(**batch, labels=batch["input_ids"]).loss

        # Clipping offloaded gradients needs a backend for the host, which Accelerate does not add on NPUs.
        clips, log = "offload" not in self.options, []
        model.train()
        for step in range(SAVE_AT if checkpoint else 0, STEPS):
            total = 0
            for index in range(step * ACCUMULATE, (step + 1) * ACCUMULATE):
                with accelerator.accumulate(model):
                    loss = loss_of(index)
                    accelerator.backward(loss)
                    if clips and accelerator.sync_gradients:
                        norm = accelerator.clip_grad_norm_(model.parameters(), 1.0)
                        log.append(
                            {"grad_norm": float(norm.full_tensor() if isinstance(norm, DTensor) else norm)}
                        )
                    optimizer.step()
                    optimizer.zero_grad()
                total += accelerator.reduce(loss.detach(), "mean").item()
            log.append({"loss": total})
            if step + 1 == SAVE_AT:
                accelerator.save_state(str(folder / f"checkpoint-{SAVE_AT}"))
        accelerator.save_model(model, str(folder / "exported"))
        if checkpoint:
            return log
        model.eval()
        with torch.no_grad():
            log.append({"eval_loss": accelerator.reduce(loss_of(STEPS * ACCUMULATE), "mean").item()})
        if "offload" in self.options:  # generate() moves its inputs to the host, and then fails on FSDP2
            return log
        register_fsdp_forward_method(model, "generate")
        prompt = self.tokenizer(mine[0][:5], return_tensors="pt").to(accelerator.device)
        # One rank stops before the other, and must go on gathering weights for it.
        tokens = model.generate(**prompt, max_new_tokens=2 + 2 * accelerator.process_index, do_sample=False)
        return [*log, *({"token": token} for token in tokens[0].tolist())]

    def trainer(self, folder, checkpoint):
        settings = {
            "output_dir": str(folder), "max_steps": STEPS, "save_steps": SAVE_AT, "logging_steps": 1,
            "learning_rate": RATE, "per_device_train_batch_size": BATCH,
            "gradient_accumulation_steps": ACCUMULATE, "optim": "adamw_torch",
            "bf16": "bf16" in self.options, "gradient_checkpointing": False, "report_to": "none",
            "disable_tqdm": True, "per_device_eval_batch_size": BATCH,
        }  # fmt: skip
        kind, arguments, rows, extra = getattr(self, f"set_up_{self.client}")(settings)
        data = {"train_dataset": Dataset.from_list(rows[4:]), "eval_dataset": Dataset.from_list(rows[:4])}
        trainer = kind(args=arguments, processing_class=self.tokenizer, **data, **extra)
        trainer.train(resume_from_checkpoint=checkpoint)
        if not checkpoint:
            trainer.evaluate()
        trainer.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        trainer.save_model(str(folder / "exported"))
        return [row for row in trainer.state.log_history if not checkpoint or row["step"] > SAVE_AT]

    def set_up_trainer(self, settings):
        arguments = transformers.TrainingArguments(**settings)
        collator = transformers.DataCollatorForLanguageModeling(self.tokenizer, mlm=False)
        rows = [dict(self.tokenizer(text)) for text in self.texts]
        return transformers.Trainer, arguments, rows, {"model": self.load(), "data_collator": collator}

    def set_up_sft(self, settings):
        from trl import SFTConfig, SFTTrainer

        rows = [{"prompt": row["question"], "completion": f" {row['answer']}"} for row in self.rows]
        return SFTTrainer, SFTConfig(**settings), rows, {"model": self.load(False), "peft_config": self.lora}

    def set_up_dpo(self, settings):
        from trl import DPOConfig, DPOTrainer

        rows = [
            {"prompt": row["question"], "chosen": f" {row['answer']}", "rejected": " 40 41"}
            for row in self.rows
        ]
        arguments = DPOConfig(**settings)
        models = {"model": self.load(False), "ref_model": None if self.lora else self.load()}
        return DPOTrainer, arguments, rows, models | {"peft_config": self.lora}

    def set_up_grpo(self, settings):
        from trl import GRPOConfig, GRPOTrainer

        def reward(completion_ids, **_):
            return [sum(tokens) / 100 for tokens in completion_ids]

        arguments = GRPOConfig(**settings, num_generations=2, max_completion_length=3, beta=0.1)
        rows = [{"prompt": row["question"]} for row in self.rows]
        return (
            GRPOTrainer,
            arguments,
            rows,
            {"model": self.load(False), "peft_config": self.lora, "reward_funcs": reward},
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("inputs", type=Path)
    parser.add_argument("jobs", nargs="+")
    parser.add_argument("--resume-from", type=Path, default=Path(), help="another run's folder")
    options = parser.parse_args()
    for name in options.jobs:
        job = Job(name, options.inputs)
        logs = {"trained": job.run(Path(name, "trained"))}
        logs["resumed"] = job.run(Path(name, "resumed"), options.resume_from / name / "trained")
        if dist.get_rank() == 0:
            Path(f"{name}.json").write_text(json.dumps(logs))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
