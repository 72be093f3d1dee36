"""`stream_weights` against the files that the unsharded model saves."""

import copy
import itertools

import peft
import pytest
import torch
import torch.distributed as dist
from architectures import ARCHITECTURES, DECODER, LLAMA, hf
from mixtures import mixture_net, spread
from ranks import on_ranks, rank_device, run_ranks
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from training import Heavy, Net, data, loss_of, make_mesh, sgd, weights
from virtual_npu import timeline

from hsdp_runtime import HSDPError, hsdp, offload, reload, stats, stream_weights

slow = pytest.mark.slow


def streamed(model, *args, **options):
    items = [(name, tensor) for name, tensor in stream_weights(model, *args, **options)]
    assert all(type(x) is torch.Tensor and x.device.type == rank_device() for _, x in items)
    assert not any(x.requires_grad for _, x in items) and len(dict(items)) == len(items)
    return {name: tensor.cpu() for name, tensor in items}


def cast(state, dtype):
    return {name: x.detach().to(dtype if x.is_floating_point() else x.dtype) for name, x in state.items()}


def saved(model, folder, file="model.safetensors", **options):
    model.save_pretrained(folder, **options)
    return load_file(folder / file)


@pytest.mark.parametrize(
    "name", ["mixtral", *(pytest.param(each, marks=slow) for each in ("gpt2", "t5", "resnet", "llava"))]
)
def test_it_gives_what_save_pretrained_writes(name, tmp_path):
    model = ARCHITECTURES[name].write(tmp_path / "base")
    expected = saved(model, tmp_path / "out")

    def check():
        assert_close(streamed(hsdp(model)), expected, rtol=0, atol=0)
        assert_close(streamed(model, torch.bfloat16), cast(expected, torch.bfloat16), rtol=0, atol=0)

    run_ranks(check, 3)


LORA = {"r": 3, "lora_alpha": 5, "init_lora_weights": False}
ADAPTERS = {
    "head": ("llama", {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["lm_head"]}),
    "dora": ("gpt2", {"target_modules": ["c_attn", "wpe"], "use_dora": True, "bias": "all"}),
    "experts": (
        "mixtral",
        {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]},
    ),
    "tokens": (
        "bert",
        {"target_modules": ["query"], "trainable_token_indices": {"position_embeddings": [1]}},
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["head", *(pytest.param(each, marks=slow) for each in list(ADAPTERS)[1:])])
def test_adapters_are_merged_or_come_alone_and_the_model_stays(case, tmp_path):
    name, options = ADAPTERS[case]
    model = peft.get_peft_model(
        ARCHITECTURES[name].write(tmp_path / "base"), peft.LoraConfig(**LORA | options)
    )
    with torch.no_grad():
        for param in (param for param in model.parameters() if param.requires_grad):
            param.add_(torch.randn_like(param), alpha=0.05)
    adapter = saved(model, tmp_path / "adapter", "adapter_model.safetensors", save_embedding_layers=False)
    merged = saved(copy.deepcopy(model).merge_and_unload(), tmp_path / "merged")
    batch = ARCHITECTURES[name].batch(0)
    loss = model.eval()(**batch).loss

    def check():
        hsdp(model)
        assert_close(streamed(model, adapters="only"), adapter, rtol=0, atol=0)
        assert_close(streamed(model), merged)
        assert_close(streamed(model, torch.bfloat16), cast(merged, torch.bfloat16), rtol=0.02, atol=0.01)
        assert_close(model(**batch).loss, loss)

    run_ranks(check)


@slow
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_one_of_two_tied_weights_and_one_that_transformers_added(tmp_path):
    model = LLAMA.write(tmp_path / "base")
    embedding = model.lm_head.weight.detach().clone()
    model.add_adapter(peft.LoraConfig(**LORA, target_modules=["lm_head"]))
    head = embedding + model.lm_head.get_delta_weight("default").detach()
    names = {f"base_model.model.lm_head.lora_{each}.weight" for each in "AB"}

    def check():
        merged = streamed(hsdp(model))
        assert_close((merged["model.embed_tokens.weight"], merged["lm_head.weight"]), (embedding, head))
        stats(model, reset=True)
        assert streamed(model, adapters="only").keys() == names
        assert sum(unit.shard_bytes for unit in stats(model).units.values()) < embedding.nbytes
        model.disable_adapters()
        assert "lm_head.weight" not in streamed(model)

    run_ranks(check)


@slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels
def test_qlora_is_dequantised_and_merged_while_offloaded(name, tmp_path):
    bnb = pytest.importorskip("bitsandbytes")
    plain = ARCHITECTURES[name].write(tmp_path)
    four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = type(plain).from_pretrained(tmp_path, quantization_config=four_bits)
    expected = saved(plain, tmp_path / "out")
    targets = ["q_proj", "up_proj", "c_attn"]
    model = peft.get_peft_model(model, peft.LoraConfig(**LORA, target_modules=targets))
    for path, layer in model.get_base_model().named_modules():
        if hasattr(layer, "lora_A") or (isinstance(layer, bnb.nn.Linear4bit) and "base_layer" not in path):
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            weight += layer.get_delta_weight("default").detach() if hasattr(layer, "lora_A") else 0
            expected[f"{path}.weight"] = weight.T if name == "gpt2" else weight

    def check():
        offload(hsdp(model))
        idle = torch.npu.memory_allocated()
        assert_close(streamed(model), expected)
        assert torch.npu.memory_allocated() - idle < 2**16

    run_ranks(check, device="npu")


def heavy(*shape, **options):
    torch.manual_seed(0)
    model = Net(Heavy, depth=5)
    expected = {name: value.clone() for name, value in model.state_dict().items()}
    return hsdp(model, make_mesh(*shape), **options), expected


@on_ranks(2, device="npu")
def test_it_casts_first_prefetches_and_holds_two_units_also_when_offloaded():
    model, expected = heavy()
    for move in (reload, offload):
        move(model)
        stats(model, reset=True)
        torch.npu.reset_peak_memory_stats()
        idle = torch.npu.memory_allocated()
        with timeline.watch():
            for name, tensor in stream_weights(model, torch.bfloat16):
                assert torch.equal(tensor.cpu(), expected[name].bfloat16())
                if name == "layers.1.norm.weight":
                    assert [stats(model).units[f"layers.{at}"].gathers for at in (2, 3)] == [1, 0]
        del tensor
        unit = Heavy.BYTES // 2
        assert unit <= stats(model).units["layers.1"].shard_bytes < 1.1 * unit
        # Beside two units there is this rank's half of the next. From the host that half comes in fp32 too.
        assert torch.npu.max_memory_allocated() - idle < (2.6 if move is reload else 3.6) * unit


@on_ranks(2)
def test_ranks_may_stop_anywhere():
    model, expected = heavy()
    twin, _ = heavy()
    kept = []
    for counts in [(1, 1), (None, 6), (0, None), (12, 3), "kept", "raise"]:
        if counts == "kept":  # closed only after the ranks have gone on, and not at the same time
            kept.append(stream_weights(model))
            next(kept[0])
        elif counts == "raise":
            with pytest.raises(KeyError):
                for name, _ in stream_weights(model):
                    if name.startswith(f"layers.{2 * dist.get_rank()}"):
                        raise KeyError(name)
        else:
            got = dict(itertools.islice(stream_weights(model), counts[dist.get_rank()]))
            assert len(got) == (len(expected) if counts[dist.get_rank()] is None else counts[dist.get_rank()])
            assert_close(got, {name: expected[name] for name in got})
        dist.barrier()
        for each in (model, twin):
            loss_of(each(data(0))).backward()
        if dist.get_rank():
            kept.clear()
    assert_close(*([param.grad.to_local() for param in each.parameters()] for each in (model, twin)))


@slow
@on_ranks(4, device="npu")
def test_over_replicas_from_the_host_and_with_experts_on_their_own_mesh():
    model, expected = heavy(2, 2, shard_over_replicas=True, cpu_offload=True)
    assert_close(streamed(model, torch.float16), cast(expected, torch.float16), rtol=0, atol=0)
    model = mixture_net()
    model.first.scale = nn.Parameter(torch.tensor(3.0))
    expected = cast(model.state_dict(), torch.bfloat16)
    hsdp(model, make_mesh(), param_meshes={"*.experts": spread(model, 2, 2)})
    got = dict(itertools.islice(stream_weights(model, torch.bfloat16), None if dist.get_rank() else 2))
    assert_close(got, {name: expected[name] for name in got}, check_device=False)
    assert_close(streamed(model, torch.bfloat16), expected)


@slow
@on_ranks(2, device="npu")
def test_splitting_experts_copies_no_layer():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3, "num_local_experts": 16}
    model = hsdp(hf.MixtralForCausalLM(hf.MixtralConfig(**DECODER | sizes)))
    unit = sum(param.nbytes for param in model.model.layers[0].parameters())
    torch.npu.reset_peak_memory_stats()
    idle = torch.npu.memory_allocated()
    assert sum(name.endswith(".w3.weight") for name, _ in stream_weights(model)) == 3 * 16
    assert torch.npu.max_memory_allocated() - idle < 2.6 * unit  # with this rank's half of the next


@on_ranks(2)
def test_refusals():
    model, _ = heavy()
    for arguments, message in [
        ((Net(),), "not a plain Net"),
        ((model, "bf16"), "dtype must be"),
        ((model, None, "both"), "adapters must be"),
        ((model, None, "only"), "found no adapter"),
    ]:
        with pytest.raises(HSDPError, match=message):
            stream_weights(*arguments)
    with torch.device("meta"):
        empty = Net()
    with pytest.raises(HSDPError, match="has no weights yet"):
        stream_weights(hsdp(empty))
    loss_of(model(data(0))).backward()
    stream = stream_weights(model)
    next(stream)
    sgd(model).step()
    with pytest.raises(HSDPError, match="mix old weights with new"):
        next(stream)
    assert_close(streamed(model), weights(model))


@slow
@on_ranks(2)
def test_inside_the_models_blocks():
    model, expected = heavy(param_dtype=torch.bfloat16)
    with model.unsharded(readonly=True):
        assert_close(streamed(model), expected, rtol=0, atol=0)
    with model.no_sync():
        loss_of(model(data(0))).backward()
    assert_close(streamed(model), expected, rtol=0, atol=0)
    with model.join():
        if dist.get_rank():
            loss_of(model(data(1))).backward()
        assert_close(streamed(model), expected, rtol=0, atol=0)


@slow
@on_ranks(2)
def test_a_quantised_subclass_comes_dequantised():
    quantisation = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(32, 32, bias=False)
    layer.weight = nn.Parameter(quantisation.to_nf4(layer.weight.detach(), 16, 8), requires_grad=False)
    expected = {"weight": layer.weight.get_original_weight()}
    assert_close(streamed(hsdp(layer)), expected)
