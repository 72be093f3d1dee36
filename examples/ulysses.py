"""Train a small Llama from transformers with each sequence split over ranks (Ulysses).

    torchrun --nproc-per-node 4 --master-addr 127.0.0.1 examples/ulysses.py --sequence-parallel 2

A rank holds a slice of the tokens everywhere but in attention. There an all-to-all trades that slice of
all heads for the whole sequence of a few heads, and a second one trades back.
"""

import argparse
import math
import os
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM

from hsdp_runtime import clip_grad_norm_, hsdp, init_weights

HEADS, IGNORED = 8, -100


class AllToAll(torch.autograd.Function):
    """Cut dimension `cut` into a piece for each rank, and concatenate those that arrive along `join`."""

    @staticmethod
    def forward(ctx, tensor, cut, join, group):
        ctx.back = join, cut, group
        sent = torch.stack(tensor.chunk(group.size(), cut))
        dist.all_to_all_single(arrived := torch.empty_like(sent), sent, group=group)
        return torch.cat(arrived.unbind(), join)

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.back), None, None, None


def attention(group, module, query, key, value, mask, scaling=None, dropout=0.0, **others):
    """Plain causal attention. The tensors come as [batch, heads, this rank's tokens, width]."""
    ranks = group.size()
    if query.shape[1] % ranks:
        raise ValueError(f"{query.shape[1]} attention heads cannot be split over {ranks} ranks")
    if mask is not None or any(
        others.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")
    ):
        raise ValueError("this attention has no masks, windows, soft-capping or sinks")
    copies = ranks // math.gcd(ranks, key.shape[1])  # so that every rank gets whole key heads
    key, value = (each.repeat_interleave(copies, 1) for each in (key, value))
    if ranks > 1:
        query, key, value = (AllToAll.apply(each, 1, 2, group) for each in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, dropout_p=dropout, is_causal=True, scale=scaling, enable_gqa=True
    ).transpose(1, 2)
    return AllToAll.apply(output, 1, 2, group) if ranks > 1 else output, None


def split_attention(model, group):
    AttentionInterface.register("ulysses", partial(attention, group))
    model.set_attn_implementation("ulysses")
    if model.config._attn_implementation != "ulysses":  # transformers only warns
        raise ValueError(f"{type(model).__name__} does not let its attention be replaced")


def split_batch(input_ids, labels, group):
    """The model's arguments for this rank's slice. All ranks of `group` pass the same whole sequences."""
    # Padding at the end changes nothing, since no token attends to a later one.
    padding = -input_ids.shape[1] % group.size()
    input_ids = F.pad(input_ids, (0, padding))
    # Shift before cutting, or the last token of each slice would lose its target.
    targets = F.pad(labels[:, 1:], (0, padding + 1), value=IGNORED)
    positions = torch.arange(input_ids.shape[1], device=input_ids.device).expand_as(input_ids)
    input_ids, targets, positions = (
        each.chunk(group.size(), 1)[group.rank()].contiguous() for each in (input_ids, targets, positions)
    )
    # hsdp() averages gradients over all ranks. If each divides the sum of its tokens' losses by the mean
    # number of targets on a rank, that average is the mean over all targets, however they are spread.
    dist.all_reduce(count := (targets != IGNORED).sum())
    return {
        "input_ids": input_ids,
        "position_ids": positions,
        "labels": targets,  # it only switches the loss on
        "shift_labels": targets,
        "num_items_in_batch": count.clamp(min=1) / dist.get_world_size(),
        "use_cache": False,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sequence-parallel", type=int, default=2, choices=[1, 2, 4, 8])
    parser.add_argument("--length", type=int, default=512, help="tokens in a whole sequence")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    ranks, text = int(os.environ.get("WORLD_SIZE", 0)), "\n".join(topics.values()).encode()
    if not ranks or ranks % args.sequence_parallel:
        parser.error("start it with torchrun, on a multiple of --sequence-parallel ranks")
    if not 2 <= args.length <= len(text):
        parser.error(f"--length must be from 2 to {len(text)}")

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
    mesh = init_device_mesh(device, (ranks,), mesh_dim_names=("shard",))
    # The same ranks again. Neighbours share a sequence, so that the all-to-all stays within a node.
    sequences = ranks // args.sequence_parallel
    layout = init_device_mesh(
        device, (sequences, args.sequence_parallel), mesh_dim_names=("data", "sequence")
    )
    group = layout.get_group("sequence")

    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        max_position_embeddings=args.length,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    split_attention(model, group)
    model = hsdp(model, mesh, activation_checkpoint="full", chunk_loss=True)
    init_weights(
        model, seed=0
    )  # or load_pretrained(model, "meta-llama/Llama-3.1-8B"), with that model's config
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    windows = torch.tensor(list(text)).unfold(0, args.length, 1)
    for step in range(1, args.steps + 1):
        starts = torch.randint(len(windows), (sequences, 1), generator=torch.Generator().manual_seed(step))
        tokens = windows[starts[layout.get_local_rank("data")]].to(device)
        loss = model(**split_batch(tokens, tokens, group)).loss
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(mean := loss.detach() / ranks)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {mean.item():.4f}, gradient norm {norm.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
