"""diffusers' models, from the meta device to diffusers' own `from_pretrained`."""

import diffusers
import peft
import pytest
import torch
import torch.distributed as dist
from ranks import run_ranks
from safetensors.torch import load_file, save_file
from training import train, trainable

from hsdp_runtime import HSDPError, full_state_dict, hsdp, load_pretrained, save_pretrained

BLOCKS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 8}
MODELS = {
    "unet": (
        diffusers.UNet2DModel,
        {"block_out_channels": (8, 8), "norm_num_groups": 2, "layers_per_block": 1, "in_channels": 4}
        | {"down_block_types": ("DownBlock2D", "AttnDownBlock2D")}
        | {"up_block_types": ("AttnUpBlock2D", "UpBlock2D")},
        lambda: {"sample": torch.randn(2, 4, 8, 8), "timestep": torch.randint(999, (2,))},
    ),
    # Its table of positions is a buffer that no checkpoint holds.
    "dit": (
        diffusers.DiTTransformer2DModel,
        BLOCKS | {"sample_size": 8, "num_embeds_ada_norm": 11},
        lambda: (
            {"hidden_states": torch.randn(2, 4, 8, 8), "timestep": torch.randint(999, (2,))}
            | {"class_labels": torch.randint(11, (2,))}
        ),
    ),
    # Its rotary table is a plain attribute.
    "qwen": (
        diffusers.QwenImageTransformer2DModel,
        BLOCKS | {"in_channels": 4, "out_channels": 1, "joint_attention_dim": 6, "axes_dims_rope": (2, 2, 4)},
        lambda: (
            {"hidden_states": torch.randn(2, 4, 4), "encoder_hidden_states": torch.randn(2, 3, 6)}
            | {"timestep": torch.rand(2), "img_shapes": [(1, 2, 2)] * 2}
        ),
    ),
}


def write(name, folder, **options):
    kind, settings, _ = MODELS[name]
    torch.manual_seed(0)
    model = kind(**settings)
    model.save_pretrained(folder, **options)
    return model


def on_meta(name):
    with torch.device("meta"):
        return MODELS[name][0](**MODELS[name][1])


def fine_tune(model, name, ranks):
    def backward(model, step):
        for rank in ranks:
            torch.manual_seed(10 * step + rank)
            (model(**MODELS[name][2]()).sample.square().mean() / len(ranks)).backward()

    train(model, torch.optim.SGD(trainable(model), lr=0.1), range(2), backward)


@pytest.mark.parametrize("name", MODELS)
def test_trains_and_exports_over_the_earlier_weights(tmp_path, name):
    reference = write(name, tmp_path, max_shard_size="20KB")
    assert list(tmp_path.glob("*.index.json"))

    def on_rank():
        model = hsdp(on_meta(name))
        load_pretrained(model, tmp_path)
        fine_tune(model, name, [dist.get_rank()])
        save_pretrained(model, tmp_path)

    run_ranks(on_rank)
    fine_tune(reference, name, [0, 1])
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.json",
        "diffusion_pytorch_model.safetensors",
    }
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path))
    torch.testing.assert_close(exported.state_dict(), reference.state_dict())


def test_a_model_of_a_pipeline_with_a_variant_and_early_names(tmp_path):
    reference = write("unet", tmp_path / "unet", variant="fp16")
    (tmp_path / "model_index.json").write_text("{}")
    path = tmp_path / "unet/diffusion_pytorch_model.fp16.safetensors"
    save_file({key.replace(".to_q.", ".query."): each.clone() for key, each in load_file(path).items()}, path)

    def on_rank():
        model = hsdp(on_meta("unet"))
        with pytest.raises(HSDPError, match="subfolder='unet'"):
            load_pretrained(model, tmp_path)
        load_pretrained(model, tmp_path, subfolder="unet", variant="fp16")
        return full_state_dict(model)

    torch.testing.assert_close(run_ranks(on_rank)[0], reference.state_dict(), rtol=0, atol=0)


def test_exports_an_adapter_as_diffusers_reads_it(tmp_path):
    reference = write("qwen", tmp_path / "base")

    def on_rank():
        model = on_meta("qwen")
        model.add_adapter(peft.LoraConfig(r=3, lora_alpha=6, target_modules=["to_q", "to_v"]))
        load_pretrained(hsdp(model), tmp_path / "base")
        fine_tune(model, "qwen", [dist.get_rank()])
        model.proj_out.bias.requires_grad_(True)
        with pytest.raises(HSDPError, match=r"'proj_out\.bias' is trained"):
            save_pretrained(model, tmp_path / "lora")
        model.proj_out.bias.requires_grad_(False)
        save_pretrained(model, tmp_path / "lora")
        return full_state_dict(model)

    state = run_ranks(on_rank)[0]
    assert all(value.any() for key, value in state.items() if "lora_B" in key)
    reference.load_lora_adapter(
        tmp_path / "lora", None, adapter_name="default", weight_name="pytorch_lora_weights.safetensors"
    )
    torch.testing.assert_close(reference.state_dict(), state, rtol=0, atol=0)
