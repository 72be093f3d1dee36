"""From a checkpoint through the meta device and training to an export, against the unsharded model."""

import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, assert_same_tensors, fine_tune
from ranks import run_ranks
from safetensors.torch import load_file
from training import EXACT

from hsdp_runtime import full_state_dict, hsdp, init_weights, load_pretrained, save_pretrained


def saved_keys(folder):
    return {key for path in folder.glob("*.safetensors") for key in load_file(path)}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_load_train_and_export(name, tmp_path):
    architecture = ARCHITECTURES[name]
    reference = architecture.write(tmp_path / "in", max_shard_size="4KB")
    assert len(list(tmp_path.glob("in/*.safetensors"))) > 1

    def on_rank():
        model = hsdp(architecture.build("meta")).eval()
        load_pretrained(model, tmp_path / "in")
        torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), **EXACT)
        batch = architecture.batch(99)
        torch.testing.assert_close(model(**batch).loss, reference(**batch).loss)
        fine_tune(model, architecture, [dist.get_rank()])
        save_pretrained(model, tmp_path / "out")

    run_ranks(on_rank)
    fine_tune(reference, architecture, [0, 1])
    exported, report = architecture.kind.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    assert_same_tensors(exported, reference)
    assert saved_keys(tmp_path / "out") == saved_keys(tmp_path / "in")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_from_scratch_as_transformers_would(name):
    architecture = ARCHITECTURES[name]
    torch.manual_seed(0)  # as on the ranks: wav2vec2 draws one parameter even on the meta device
    unsharded, constructed = architecture.build("meta"), architecture.build()
    init_weights(unsharded, seed=5)
    torch.testing.assert_close(dict(unsharded.named_buffers()), dict(constructed.named_buffers()))
    for (key, ours), theirs in zip(unsharded.named_parameters(), constructed.parameters(), strict=True):
        if ours.numel() >= 200:
            assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.3), key

    def on_rank():
        model = hsdp(architecture.build("meta"))
        init_weights(model, seed=5)
        return full_state_dict(model)

    torch.testing.assert_close(run_ranks(on_rank, 3)[0], unsharded.state_dict(), **EXACT)


@pytest.mark.parametrize("name", ["gpt2", "t5", "mixtral", "whisper", "llava", "mamba"])
def test_bfloat16_with_the_models_own_checkpointing(name, tmp_path):
    architecture = ARCHITECTURES[name]
    reference = architecture.write(tmp_path).train()
    batch = architecture.batch(0)

    def on_rank():
        gradients = []
        for reentrant in (None, False, True):
            model = hsdp(architecture.build("meta"), param_dtype=torch.bfloat16)
            load_pretrained(model, tmp_path)
            if reentrant is not None:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            torch.manual_seed(1)
            loss = model(**batch, use_cache=False).loss
            loss.backward()
            grads = [
                param.grad.full_tensor().flatten() for param in model.parameters() if param.grad is not None
            ]
            gradients.append(torch.cat(grads))
        for other in gradients[1:]:
            assert (other - gradients[0]).norm() < 0.01 * gradients[0].norm()
        return loss.item()

    torch.manual_seed(1)
    expected = reference(**batch).loss.item()
    assert run_ranks(on_rank) == pytest.approx([expected] * 2, rel=0.02)
