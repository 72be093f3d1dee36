"""A job that resumes from FOLDER, and in which a rank dies once at each step in DEATHS.

job.py FOLDER [own-group] [DEATHS ...]
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from hsdp_runtime import full_state_dict, hsdp, load, save

folder = Path(sys.argv[1])
if "own-group" in sys.argv:
    dist.init_process_group("gloo")
torch.manual_seed(0)
model = hsdp(torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)))
optimizer = torch.optim.AdamW(model.parameters())
first = load(folder / "run", model, optimizer)["step"] if (folder / "run").exists() else 0
for step in range(first, 4):
    is_last_rank, death = dist.get_rank() == dist.get_world_size() - 1, folder / f"died at {step}"
    if is_last_rank and str(step) in sys.argv[2:] and not death.exists():
        death.touch()
        os._exit(1)
    batch = torch.randn(3, 4, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 3 and (weights := full_state_dict(model)) and dist.get_rank() == 0:
        torch.save(weights, folder / "weights.pt")
    save(folder / "run", model, optimizer, extra={"step": step + 1})
