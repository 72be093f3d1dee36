"""A plain FSDP2 program, which never imports hsdp_runtime. Start it with and without `hsdp run` to compare.

    hsdp run torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_fsdp2.py

It trains a small decoder on the bytes of Python's own help topics.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

BYTES, WIDTH, HEADS, LAYERS, BATCH, LENGTH = 256, 64, 4, 3, 8, 64


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(BYTES, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Linear(WIDTH, BYTES)

    def forward(self, tokens):
        x = self.embed(tokens) + self.positions(torch.arange(LENGTH, device=tokens.device))
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=tokens.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(x)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=100)
args = parser.parse_args()

found = torch.accelerator.current_accelerator(check_available=True)
device = found.type if found and found.type != "mps" else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
model = Decoder()
for layer in model.layers:
    fully_shard(layer, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH + 1, 1)
torch.manual_seed(dist.get_rank())  # each rank draws its own batches
for step in range(1, args.steps + 1):
    batch = windows[torch.randint(len(windows), (BATCH,))].to(device)
    loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and (step in (1, args.steps) or step % 20 == 0):
        print(f"step {step:4}/{args.steps}  loss {loss.item():.3f}", flush=True)
dist.barrier()
dist.destroy_process_group()
