"""Tiny transformers models of every kind, with batches for them. Odd sizes make shards uneven."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import transformers as hf
from training import train, trainable

VOCAB = 67
BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = BLOCKS | {"vocab_size": VOCAB}
DECODER = TEXT | {"num_key_value_heads": 1, "pad_token_id": 0}
VISION = BLOCKS | {"image_size": 8, "patch_size": 4}
IMAGE_TOKEN = VOCAB - 1


def tokens():
    ids = torch.randint(3, VOCAB - 1, (2, 7))
    return {"input_ids": ids, "labels": ids}


def labelled(key, *shape):
    return lambda: {key: torch.randn(2, *shape), "labels": torch.randint(2, (2,))}


def labelled_tokens():
    return tokens() | {"labels": torch.randint(2, (2,))}


def speech():
    return {"input_features": torch.randn(2, 4, 12), "labels": tokens()["labels"]}


def captioned_images():
    batch = tokens()
    batch["input_ids"][:, :4] = IMAGE_TOKEN
    return batch | {"pixel_values": torch.randn(2, 3, 8, 8)}


def image_text_pairs():
    return {"input_ids": tokens()["input_ids"], "pixel_values": torch.randn(2, 3, 8, 8), "return_loss": True}


@dataclass
class Architecture:
    kind: type
    settings: dict
    draw: Callable[[], dict] = tokens

    def build(self, device="cpu"):
        with torch.device(device):
            return self.kind(self.kind.config_class(**self.settings))

    def write(self, folder, **options):
        """Save random weights. None keeps its initial value, so one that is not loaded shows."""
        torch.manual_seed(0)
        model = self.build()
        with torch.no_grad():
            for param in model.parameters():
                param.add_(torch.randn_like(param), alpha=0.05)
        model.save_pretrained(folder, **options)
        reference = self.kind.from_pretrained(folder)
        for loaded, built in zip(reference.parameters(), model.parameters(), strict=True):
            loaded.requires_grad_(built.requires_grad)  # from_pretrained thaws what the constructor froze
        return reference

    def batch(self, seed):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.draw()


SEQ2SEQ = {"vocab_size": VOCAB, "d_model": 16, "decoder_start_token_id": 1, "pad_token_id": 0}
ARCHITECTURES = {
    "gpt2": Architecture(
        hf.GPT2LMHeadModel,
        {"vocab_size": VOCAB, "n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "llama": Architecture(hf.LlamaForCausalLM, DECODER | {"tie_word_embeddings": True}),
    "gemma3": Architecture(hf.Gemma3ForCausalLM, DECODER | {"head_dim": 8}),
    "bert": Architecture(hf.BertForMaskedLM, TEXT),
    "t5": Architecture(
        hf.T5ForConditionalGeneration, SEQ2SEQ | {"d_kv": 8, "d_ff": 22, "num_layers": 2, "num_heads": 2}
    ),
    "mixtral": Architecture(hf.MixtralForCausalLM, DECODER | {"num_local_experts": 11}),
    "vit": Architecture(hf.ViTForImageClassification, VISION, labelled("pixel_values", 3, 8, 8)),
    "resnet": Architecture(
        hf.ResNetForImageClassification,
        {"embedding_size": 5, "hidden_sizes": [8, 12], "depths": [2, 1]},
        labelled("pixel_values", 3, 16, 16),
    ),
    "wav2vec2": Architecture(
        hf.Wav2Vec2ForSequenceClassification,
        BLOCKS
        | {"conv_dim": (6, 6), "conv_stride": (2, 2), "conv_kernel": (3, 3)}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2},
        labelled("input_values", 60),
    ),
    "whisper": Architecture(
        hf.WhisperForConditionalGeneration,
        SEQ2SEQ
        | {"num_mel_bins": 4, "max_source_positions": 6, "bos_token_id": 1, "eos_token_id": 2}
        | {
            f"{side}_{name}": size
            for side in ("encoder", "decoder")
            for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 22}.items()
        },
        speech,
    ),
    "llava": Architecture(
        hf.LlavaForConditionalGeneration,
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "clip_vision_model"},
            "image_token_index": IMAGE_TOKEN,
        },
        captioned_images,
    ),
    "clip": Architecture(
        hf.CLIPModel,
        {"text_config": TEXT | {"bos_token_id": 1, "eos_token_id": 2}, "vision_config": VISION},
        image_text_pairs,
    ),
    "mamba": Architecture(
        hf.MambaForCausalLM, {"vocab_size": VOCAB, "hidden_size": 16, "num_hidden_layers": 2}
    ),
}
LLAMA = ARCHITECTURES["llama"]
CLASSIFIER = Architecture(hf.LlamaForSequenceClassification, LLAMA.settings, labelled_tokens)


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], **options))


def fine_tune(model, architecture, ranks, steps=2):
    """SGD on the mean loss of the batches of `ranks`."""

    def backward(model, step):
        for rank in ranks:
            (model(**architecture.batch(10 * step + rank)).loss / len(ranks)).backward()

    train(model, torch.optim.SGD(trainable(model), lr=0.05), range(steps), backward)


def assert_same_tensors(model, reference, **tolerance):
    """For unsharded models. Buffers that are never saved count too."""
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), **tolerance)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), **tolerance)
