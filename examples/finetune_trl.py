"""Fine-tune a model from the hub with TRL and LoRA, and export the adapter.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune_trl.py --out run

Run the same command again to resume, with any number of ranks that divides --batch.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from hsdp_runtime.integrations.trainer import sharded_trainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--out", type=Path, default=Path("finetuned"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--batch", type=int, default=6, help="paragraphs in a step, over all ranks")
parser.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
parser.add_argument("--ddp", action="store_true", help="use TRL as it is, to compare")
args = parser.parse_args()
ranks = int(os.environ.get("WORLD_SIZE", 1))
if args.batch < 1 or args.batch % ranks:
    parser.error(f"--batch must be a positive multiple of the {ranks} ranks")

# Python's own help topics.
paragraphs = [each for topic in topics.values() for each in topic.split("\n\n") if len(each) > 200]

Trainer = SFTTrainer if args.ddp else sharded_trainer(SFTTrainer)  # the one line that differs
trainer = Trainer(
    model=args.model,
    train_dataset=Dataset.from_dict({"text": paragraphs}),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    args=SFTConfig(
        output_dir=str(args.out),
        max_steps=args.steps,
        save_steps=args.save_every,
        per_device_train_batch_size=args.batch // ranks,
        max_length=32,
        learning_rate=2e-3,
        bf16=args.precision == "bf16",
        fp16=args.precision == "fp16",
        logging_steps=1,
        disable_tqdm=True,
        report_to="none",
        use_cpu=not torch.accelerator.is_available(),
    ),
)
for module in trainer.model.modules():  # without dropout, the losses do not depend on the number of ranks
    if isinstance(module, torch.nn.Dropout):
        module.p = 0.0
trainer.accelerator.print(f"{ranks} x {trainer.args.device.type}")
trainer.train(resume_from_checkpoint=None if args.ddp else trainer.last_checkpoint())
trainer.save_model(str(args.out / "adapter"))
trainer.accelerator.end_training()
