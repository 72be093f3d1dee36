"""Fine-tune a model from the hub on a text file, in full or with LoRA, and export it.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --text book.txt --out run

Run the same command again, with any number of ranks, to resume.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hsdp_runtime import clip_grad_norm_, hsdp, load, load_pretrained, save, save_pretrained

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
windows = tokens.unfold(0, min(args.length, len(tokens)), 1)

# On the meta device a model takes no memory, so each rank only ever allocates its own shards.
with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
if args.lora:
    model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
model = hsdp(model)
rank, ranks, device = dist.get_rank(), dist.get_world_size(), model.device
torch.manual_seed(rank)
load_pretrained(model, args.model)
optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], lr=args.lr)

checkpoint = args.out / "checkpoint"
done = load(checkpoint, model, optimizer)["step"] if (checkpoint / "hsdp-latest").exists() else 0
for step in range(done + 1, args.steps + 1):
    # The step alone decides the batch, so there is no data loader to save.
    starts = torch.randint(len(windows), (ranks, args.batch), generator=torch.Generator().manual_seed(step))
    batch = windows[starts[rank]].to(device)
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % args.save_every == 0 or step == args.steps:
        save(checkpoint, model, optimizer, extra={"step": step})
    if rank == 0:
        print(f"step {step}: loss {loss.item():.4f}", flush=True)

save_pretrained(model, args.out / "model")
with torch.no_grad():
    opening = windows[:1].to(device)
    loss = model.eval()(input_ids=opening, labels=opening).loss
if rank == 0:
    tokenizer.save_pretrained(args.out / "model")
    print(f"exported to {args.out / 'model'}, with loss {loss.item():.6f} on the opening of the text")
dist.destroy_process_group()
