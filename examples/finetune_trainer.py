"""Fine-tune a model from the hub on a text file with Hugging Face's Trainer, and export it.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune_trainer.py --text book.txt --out run

Run the same command again, with any number of ranks, to resume.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from hsdp_runtime import hsdp, load_pretrained
from hsdp_runtime.integrations.trainer import HSDPTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, help="by default, Python's own help topics")
parser.add_argument("--out", type=Path, default=Path("finetuned"))
parser.add_argument("--lora", action="store_true")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--save-every", type=int, default=5)
parser.add_argument("--batch", type=int, default=2, help="sequences on each rank")
parser.add_argument("--length", type=int, default=64, help="tokens in a sequence")
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
text = args.text.read_text(encoding="utf-8", errors="replace") if args.text else "\n".join(topics.values())
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < 2:
    parser.error("the text is too short to learn from")
length = min(args.length, len(tokens))
samples = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, length, length)]

arguments = TrainingArguments(
    output_dir=str(args.out),
    max_steps=args.steps,
    save_steps=args.save_every,
    save_total_limit=2,
    per_device_train_batch_size=args.batch,
    learning_rate=args.lr,
    logging_steps=1,
    disable_tqdm=True,
    report_to="none",
    use_cpu=not torch.accelerator.is_available(),
)

with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
if args.lora:
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
model = hsdp(model)
load_pretrained(model, args.model)

trainer = HSDPTrainer(model, arguments, torch.utils.data.default_collate, samples, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=trainer.last_checkpoint())
trainer.save_model(str(args.out / "model"))
torch.distributed.destroy_process_group()
