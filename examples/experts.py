"""Train a small Qwen3 mixture of experts from transformers with expert parallelism, and export it.

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/experts.py --expert-parallel 2

Run the same command again, with other numbers of ranks too, to resume.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

from hsdp_runtime import clip_grad_norm_, hsdp, init_weights, load, save, save_pretrained

EXPERTS, BATCH, LENGTH = 8, 8, 64


class AllToAll(torch.autograd.Function):
    """Send `sent[r]` rows to rank r and get `received[r]` from it. Gradients go the other way."""

    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
        return arrived

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.back), None, None, None


class ParallelExperts(nn.Module):
    """Takes the place of transformers' experts, under the same parameter names. Each rank holds its share."""

    def __init__(self, experts, mesh):
        super().__init__()
        self.mesh = mesh
        for name, whole in experts.named_parameters():
            mine = whole.detach().chunk(mesh.size())[mesh.get_local_rank()].clone()
            setattr(self, name, nn.Parameter(DTensor.from_local(mine, mesh, [Shard(0)])))

    def reset_parameters(self):
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)

    def forward(self, tokens, choices, shares):
        group, ranks = self.mesh.get_group(), self.mesh.size()
        # One row for each choice of each token, sorted by expert and so by rank.
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=EXPERTS)
        dist.all_to_all_single(arriving := torch.empty_like(counts), counts, group=group)
        sent, received = (each.view(ranks, -1).sum(1).tolist() for each in (counts, arriving))
        rows = AllToAll.apply(tokens[order // choices.shape[1]], sent, received, group)

        # While the block runs, these are whole experts: hsdp() has gathered them.
        mine = list(zip(self.gate_up_proj.to_local(), self.down_proj.to_local(), strict=True))
        results = []
        for part, (gate_up, down) in zip(rows.split(arriving.tolist()), mine * ranks, strict=True):
            gate, up = F.linear(part, gate_up).chunk(2, -1)
            results.append(F.linear(F.silu(gate) * up, down))

        returned = AllToAll.apply(torch.cat(results), received, sent, group)[order.argsort()]
        return (returned.view(*choices.shape, -1) * shares.unsqueeze(-1)).sum(1)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--expert-parallel", type=int, default=2, choices=[1, 2, 4, 8])
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--out", type=Path, default=Path("mixture"))
args = parser.parse_args()
ranks = int(os.environ.get("WORLD_SIZE", 0))
if not ranks or ranks % args.expert_parallel or BATCH % ranks:
    parser.error(f"start it with torchrun, on a multiple of --expert-parallel ranks that divides {BATCH}")

accelerator = torch.accelerator.current_accelerator(check_available=True)
device = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
mesh = init_device_mesh(device, (ranks,), mesh_dim_names=("shard",))
# The same ranks again. Neighbours exchange tokens, and ranks with the same experts shard them.
expert_mesh = init_device_mesh(
    device, (ranks // args.expert_parallel, args.expert_parallel), mesh_dim_names=("expert_shard", "ep")
)

config = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    moe_intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=EXPERTS,
    num_experts_per_tok=2,
    use_cache=False,
)
with torch.device("meta"):
    model = Qwen3MoeForCausalLM(config)
for layer in model.model.layers:
    layer.mlp.experts = ParallelExperts(layer.mlp.experts, expert_mesh["ep"])
model = hsdp(
    model, mesh, param_meshes={"*.experts": expert_mesh["expert_shard"]}, activation_checkpoint="full"
)
init_weights(model, seed=0)  # or load_pretrained(model, "Qwen/Qwen3-30B-A3B"), with that model's config
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH, 1)
rank, checkpoint = dist.get_rank(), args.out / "checkpoint"
done = load(checkpoint, model, optimizer)["step"] if (checkpoint / "hsdp-latest").exists() else 0
for step in range(done + 1, args.steps + 1):
    starts = torch.randint(len(windows), (BATCH,), generator=torch.Generator().manual_seed(step))
    batch = windows[starts.chunk(ranks)[rank]].to(device)  # every rank has data of its own
    loss = model(input_ids=batch, labels=batch).loss
    loss.backward()
    norm = clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(mean := loss.detach() / ranks)
    if rank == 0:
        print(f"step {step}: loss {mean.item():.4f}, gradient norm {norm.item():.4f}", flush=True)

save(checkpoint, model, optimizer, extra={"step": max(done, args.steps)})
save_pretrained(model, args.out / "model")
with torch.no_grad():
    opening = windows[:1].to(device)
    loss = model(input_ids=opening, labels=opening).loss
if rank == 0:
    print(f"exported to {args.out / 'model'}, with loss {loss.item():.6f} on the opening of the text")
dist.destroy_process_group()
