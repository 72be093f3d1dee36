"""A tiny Llama, its tokenizer and some data, in files that every program and release can read."""

import json
import random

import pytest
import torch

SPECIAL = ["<unk>", "<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
WORDS = ["system", "user", "assistant", "Human", "Assistant", ":", *map(str, range(55))]
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }} {{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_model(folder / "model", tied=False)
    write_model(folder / "tied-model", tied=True)
    write_model(folder / "even-model", tied=True, padding=1)
    write_data(folder)
    return folder


def write_model(folder, tied, padding=0):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM

    vocabulary = {word: index for index, word in enumerate(SPECIAL + WORDS)}  # odd, so its shards are uneven
    config = LlamaConfig(
        vocab_size=len(vocabulary) + padding, hidden_size=16, intermediate_size=24, num_hidden_layers=2,
        num_attention_heads=2, max_position_embeddings=128, tie_word_embeddings=tied, initializer_range=0.2,
        pad_token_id=1, bos_token_id=2, eos_token_id=3,
    )  # fmt: skip
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(zip(["unk_token", "pad_token", "bos_token", "eos_token"], SPECIAL, strict=False))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"model_input_names": ["input_ids", "attention_mask"]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_data(folder):
    """The answer counts on from the question. Lengths differ, and so do the ranks' numbers of tokens."""
    import pandas

    draw, rows = random.Random(0), []
    for _ in range(48):
        start = draw.randrange(10)
        numbers = [str(start + step) for step in range(draw.randrange(6, 12))]
        rows.append({"question": " ".join(numbers[:3]), "answer": " ".join(numbers[3:])})
    chats = [
        [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in rows
    ]
    pandas.DataFrame(rows).to_json(folder / "questions.jsonl", orient="records", lines=True)
    pandas.DataFrame({"messages": chats}).to_json(folder / "chats.jsonl", orient="records", lines=True)
    pandas.DataFrame({"messages": chats}).to_parquet(folder / "chats.parquet")
    (folder / "texts").mkdir()
    texts = pandas.DataFrame({"text": [" ".join(row.values()) for row in rows]})
    texts.to_json(folder / "texts" / "train.jsonl", orient="records", lines=True)
