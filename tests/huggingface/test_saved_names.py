"""`saving_steps` against the files that transformers writes."""

import pytest
import torch
from architectures import ARCHITECTURES
from safetensors.torch import load_file

from hsdp_runtime.huggingface.saved_names import saving_steps


def assert_saves_alike(model, folder):
    model.save_pretrained(folder)
    state, made = model.state_dict(keep_vars=True), {}
    steps = saving_steps(model, state)
    for step in steps:
        tensors = step.run({key: state[key].detach() for key in step.sources})
        assert {name: each.shape for name, each in tensors.items()} == {
            name: each.shape for name, each in step.outputs.items()
        }
        made |= tensors
    torch.testing.assert_close(made, load_file(folder / "model.safetensors"), rtol=0, atol=0)
    return max(len(step.sources) for step in steps)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_tensor_at_a_time_gives_the_saved_file(name, tmp_path):
    assert assert_saves_alike(ARCHITECTURES[name].write(tmp_path / "base"), tmp_path / "out") == 1


def test_tensors_that_are_fused_when_saved_share_a_step(tmp_path):
    loading = pytest.importorskip("transformers.core_model_loading")
    model = ARCHITECTURES["gemma3"].build()
    parts = ["mlp.gate_proj.weight", "mlp.up_proj.weight"]
    model._weight_conversions = [loading.WeightConverter("mlp.both.weight", parts, [loading.Chunk(dim=0)])]
    assert assert_saves_alike(model, tmp_path) == 2
