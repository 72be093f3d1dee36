"""examples/ulysses.py against the model whose sequences are whole."""

import re
import runpy

import pytest
import torch
import torch.distributed as dist
from language_models import VOCAB, build
from launch import ROOT, run_torchrun
from ranks import on_ranks
from training import gradients, make_mesh

from hsdp_runtime import hsdp

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "ulysses.py"))


@on_ranks(4, backend_timeout=30)
def test_split_sequences_give_the_loss_and_gradients_of_whole_ones():
    settings = {"num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = torch.randint(3, VOCAB, (4, 13))
    labels = tokens.clone()
    labels[:2, :9] = -100  # some ranks get no target
    plain = build(**settings)
    expected = plain(input_ids=tokens, labels=labels).loss
    expected.backward()
    for parallel, chunk_loss in ((2, True), (4, False)):
        layout, model = make_mesh(4 // parallel, parallel), build(**settings)
        group, row = layout.get_group(1), layout.get_local_rank(0)
        EXAMPLE["split_attention"](model, group)
        hsdp(model, make_mesh(), activation_checkpoint="full", chunk_loss=chunk_loss)
        mine = (each.chunk(4 // parallel)[row] for each in (tokens, labels))
        loss = model(**EXAMPLE["split_batch"](*mine, group)).loss
        loss.backward()
        dist.all_reduce(mean := loss.detach() / 4)
        torch.testing.assert_close((mean, gradients(model)), (expected.detach(), gradients(plain)))


@pytest.mark.slow
def test_the_example_learns():
    status, output = run_torchrun(2, "examples/ulysses.py", "--steps", 4, "--length", 65)
    assert status == 0, output
    losses = [*map(float, re.findall(r"loss ([\d.]+)", output))]
    assert len(losses) == 4 and losses[-1] < losses[0] - 0.3
