"""`chunk_loss` with adapters, also on the head itself."""

from functools import partial
from unittest.mock import patch

import peft
import pytest
from language_models import llama
from ranks import on_ranks
from training import compare, make_mesh

from hsdp_runtime import discovery


def with_lora(**settings):
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    return lambda model: peft.get_peft_model(model, config)


def with_prompt(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:.*save_embedding_layers")
@on_ranks(2, backend_timeout=30)
def test_peft():
    mesh = make_mesh()
    for change in (
        with_lora(target_modules=["q_proj"]),
        with_lora(target_modules=["q_proj", "lm_head"]),
        with_lora(target_modules=["lm_head"], use_dora=True),
        with_lora(target_modules=["q_proj"], modules_to_save=["lm_head"]),
        with_lora(target_modules=["q_proj"], trainable_token_indices=[4, 9]),
        with_prompt,
    ):
        for tied in (False, True):
            with patch.object(discovery, "_LARGE_NUMEL", 1000):  # the head is a unit, inside its adapter
                compare(partial(llama, change=change, tied=tied, units="auto"), mesh, [3], atol=1e-5)
