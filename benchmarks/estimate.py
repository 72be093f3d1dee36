"""The time and memory that `estimate()` takes for Llama 3 70B on 1,024 ranks, imports included."""

import resource
import time

START = time.perf_counter()


def main() -> None:
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from hsdp_runtime import build_optimizer, estimate

    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
    )
    tokens = torch.ones(1, 4096, dtype=torch.int64)
    result = estimate(
        build=lambda: LlamaForCausalLM(config),
        run=lambda model: model(tokens, labels=tokens).loss,
        mesh_shape=(8, 128),
        optimizer=lambda model: build_optimizer(model, torch.optim.AdamW),
        param_dtype=torch.bfloat16,
        activation_checkpoint="full",
    )
    print(result)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{time.perf_counter() - START:.0f} s, {resident:.0f} MiB resident")


if __name__ == "__main__":
    main()
