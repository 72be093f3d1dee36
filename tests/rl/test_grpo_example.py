"""examples/grpo.py and benchmarks/rl.py, with models small enough for a test."""

import re

import pytest
import torch
from launch import run_python, run_torchrun
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

pytestmark = pytest.mark.slow


def test_the_example_raises_its_reward(tmp_path):
    words = ["other", "the", "to", "of", "we", "a", "Paris", "Rome"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "other"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(words), n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    status, output = run_torchrun(2, "examples/grpo.py", "--model", tmp_path, "--lr", 0.03, "--steps", 12)
    assert status == 0, output
    # The steps' rewards are the engine's, so they rise only if it gets the new weights.
    before, first, *_, last, after = map(float, re.findall(r"reward (\d\.\d+)", output))
    assert max(before, first) < 0.5 and min(last, after) > 0.7, output


def test_the_benchmark_runs():
    status, output = run_python("benchmarks/rl.py", "--shrink", 16, virtual_npu=True)
    assert status == 0, output
    assert "Modelled" in output and output.count("Compute waited") == 2
