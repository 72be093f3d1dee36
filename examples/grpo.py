"""GRPO on a model from the hub, with an inference engine in a second process beside each rank.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/grpo.py

The trainer and the engine take turns on the device. The reward is the share of capitalised words.
"""

import argparse
import multiprocessing
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from hsdp_runtime import (
    clip_grad_norm_,
    hsdp,
    load_pretrained,
    offload,
    reload,
    stream_weights,
    token_log_probs,
)

PROMPTS = ["Yesterday we went to", "The best thing about", "I have heard of", "She wrote a letter to"]


def reward(text: str) -> float:
    words = text.split()
    return sum(word[0].isupper() for word in words) / max(len(words), 1)


def sample(model: torch.nn.Module, prompts: torch.Tensor, tokens: int) -> torch.Tensor:
    """From the model's own distribution, with no early end, so that no completion needs a mask."""
    plain = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0, "repetition_penalty": 1.0}
    mask = torch.ones_like(prompts)
    return model.generate(
        prompts, attention_mask=mask, max_new_tokens=tokens, eos_token_id=[], pad_token_id=0, **plain
    )


def run_engine(trainer: Connection, args: argparse.Namespace, device: torch.device, seed: int) -> None:
    """It stands for vLLM or SGLang: it knows nothing of shards, and takes weights by their names in files."""
    logging.disable_progress_bar()
    torch.manual_seed(seed)
    config = AutoConfig.from_pretrained(args.model)
    while (prompts := trainer.recv()) is not None:
        weights = {}
        while message := trainer.recv_bytes():
            weights |= load(message)
        kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model = kind.from_pretrained(None, config=config, state_dict=weights, dtype=args.dtype).to(device)
        sequences = sample(model, torch.tensor(prompts, device=device), args.tokens).tolist()
        del model
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()
        trainer.send(sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--bf16", action="store_true", help="compute in bf16")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--group", type=int, default=8, help="completions of one prompt on each rank")
    parser.add_argument("--tokens", type=int, default=12, help="in a completion")
    parser.add_argument("--lr", type=float, default=1e-4)
    args = parser.parse_args()
    args.dtype = torch.bfloat16 if args.bf16 else torch.float32

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(args.model), dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear")) if args.lora else base
    model = hsdp(model, param_dtype=args.dtype).eval()  # dropout would make it another policy
    load_pretrained(model, args.model)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=args.lr)
    rank, device = dist.get_rank(), model.device
    torch.manual_seed(rank)

    spawn = multiprocessing.get_context("spawn")
    engine, its_end = spawn.Pipe()
    process = spawn.Process(target=run_engine, args=(its_end, args, device, rank), daemon=True)
    process.start()
    its_end.close()

    def prompts_of(step: int) -> list[list[int]]:
        return [tokenizer(PROMPTS[(step + rank) % len(PROMPTS)]).input_ids] * args.group

    def rewards_of(completions: torch.Tensor) -> tuple[torch.Tensor, float]:
        """This rank's, and the mean over all ranks."""
        rewards = torch.tensor([reward(text) for text in tokenizer.batch_decode(completions)], device=device)
        dist.all_reduce(total := rewards.mean())
        return rewards, total.item() / dist.get_world_size()

    def evaluate(when: str) -> None:
        """A short rollout needs no engine. Inside the block the ranks are independent of one another."""
        with model.unsharded(readonly=True):
            sequences = sample(model, torch.tensor(prompts_of(0), device=device), args.tokens)
        _, mean = rewards_of(sequences[:, -args.tokens :])
        if rank == 0:
            print(f"{when} training: reward {mean:.3f}, as in {tokenizer.decode(sequences[0])!r}", flush=True)

    evaluate("before")
    for step in range(1, args.steps + 1):
        offload(model, optimizer)
        engine.send(prompts_of(step))
        for name, weight in stream_weights(model, args.dtype):
            engine.send_bytes(save({name: weight.cpu()}))
        engine.send_bytes(b"")
        del weight  # it would keep its unit's buffer on the device
        sequences = torch.tensor(engine.recv(), device=device)
        reload(model, optimizer)

        completions = sequences[:, -args.tokens :]
        rewards, mean = rewards_of(completions)
        advantages = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-6)
        hidden = base.base_model(input_ids=sequences[:, :-1], use_cache=False).last_hidden_state
        log_probs = token_log_probs(base.get_output_embeddings(), hidden[:, -args.tokens :], completions)
        # With one update for each rollout, GRPO's ratio is 1 and its clipping does nothing.
        (-advantages[:, None] * log_probs).mean().backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step}: reward {mean:.3f}", flush=True)
    evaluate("after")

    engine.send(None)
    process.join()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
