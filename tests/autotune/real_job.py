"""Trains distilgpt2 on Python's help topics in four ways, and writes the losses to a folder."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hsdp_runtime import hsdp, stats
from hsdp_runtime.integrations.trainer import sharded_trainer

NAME, STEPS, LENGTH, RATE = "distilbert/distilgpt2", 3, 32, 0.001
OPTIONS = {
    "chunk_loss": True,
    "activation_checkpoint": "auto",
    "keep_gathered": "auto",
    "memory_limit": "8GiB",
}
folder = Path(sys.argv[1])
dist.init_process_group("gloo")
text = AutoTokenizer.from_pretrained(NAME)(topics["assignment"][:3000]).input_ids
batches = torch.tensor(text[: 2 * STEPS * LENGTH]).view(STEPS, 2, LENGTH)


def build():
    return AutoModelForCausalLM.from_pretrained(NAME, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0).train()


def loop(model, rows):
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for batch in batches[:, rows]:
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def outcome(model, losses):
    dist.all_reduce(mean := torch.tensor(losses) / 2)
    return {"losses": mean.tolist(), "choices": [layer.choice for layer in stats(model).layers.values()]}


def own_loop():
    return outcome(model := hsdp(build(), **OPTIONS), loop(model, [dist.get_rank()]))


def fsdp2_program():
    model = build()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    return outcome(model, loop(model, [dist.get_rank()]))


def trainer():
    class InOrder(Trainer):
        def _get_train_sampler(self, *_):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    plain = {"optim": "sgd", "learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    arguments = TrainingArguments(
        str(folder), per_device_train_batch_size=1, max_steps=STEPS, use_cpu=True, **plain, **quiet
    )
    # Nothing predicts the first token, so the trainer must not count it.
    rows = [{"input_ids": row, "labels": F.pad(row[1:], (1, 0), value=-100)} for row in batches.flatten(0, 1)]
    job = sharded_trainer(InOrder, **OPTIONS)(build(), arguments, torch.utils.data.default_collate, rows)
    job.train()
    return outcome(job.model, [entry["loss"] for entry in job.state.log_history if "loss" in entry])


results = {way.__name__: way() for way in (own_loop, fsdp2_program, trainer)}
if dist.get_rank() == 0:
    (folder / "results.json").write_text(json.dumps([loop(build(), [0, 1]), results]))
dist.destroy_process_group()
