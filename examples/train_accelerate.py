"""Train a small language model with Accelerate, and export it.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_accelerate.py --out run

Run it again with more --epochs to resume, on any number of ranks.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from hsdp_runtime.integrations.accelerate import HSDPAccelerator

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--out", type=Path, default=Path("trained"))
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--precision", choices=["no", "bf16", "fp16"], default="no")
parser.add_argument("--ddp", action="store_true", help="use Accelerate as it is, to compare")
args = parser.parse_args()

kind = Accelerator if args.ddp else HSDPAccelerator  # the one line that differs
accelerator = kind(
    cpu=not torch.accelerator.is_available(), mixed_precision=args.precision, gradient_accumulation_steps=2
)
accelerator.print(f"{accelerator.num_processes} x {accelerator.device.type}")

torch.manual_seed(0)
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
rows = torch.tensor(list("".join(topics.values()).encode()[: 48 * 32])).view(48, 32)  # Python's help topics
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, DataLoader(rows, 4), schedule)

# A marker is written after each checkpoint, so that one that a crash cut short is passed over.
done = max((int(path.parent.name) for path in args.out.glob("epochs/*/complete")), default=0)
if done:
    accelerator.load_state(args.out / "epochs" / str(done))
for epoch in range(done + 1, args.epochs + 1):
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(batch, labels=batch).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    accelerator.print(f"epoch {epoch}  loss {accelerator.reduce(loss.detach(), 'mean').item():.4f}")
    folder = accelerator.save_state(args.out / "epochs" / str(epoch))
    (folder / "complete").touch()
accelerator.save_model(model, args.out / "model")
accelerator.end_training()
