"""Quantised weights against the unsharded model: bitsandbytes' 4-bit layers, and tensor subclasses."""

import copy
import weakref
from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, rank_device
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only
from training import compare, full, loss_of, make_mesh, train, trainable

from hsdp_runtime import (
    HSDPError,
    full_state_dict,
    hsdp,
    init_weights,
    load,
    load_pretrained,
    save,
    save_pretrained,
    stats,
)
from hsdp_runtime.__main__ import main

WIDTH = 64
HOOK_CALLS = Counter()


class Adapted(nn.Module):
    """A base layer with a trainable adapter."""

    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = base, nn.Linear(WIDTH, 3), nn.Linear(3, WIDTH)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


def stack(make_base, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(Adapted(make_base()) for _ in range(4)))


def four_bit(storage=torch.uint8, nested=True, quantise=True):
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(
        WIDTH, WIDTH, quant_type="nf4", quant_storage=storage, compress_statistics=nested
    )
    return layer.to("cpu") if quantise and not layer.weight.is_meta else layer


def nf4():
    import torchao.quantization

    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight = nn.Parameter(
        torchao.quantization.to_nf4(layer.weight.detach(), 16, 8), requires_grad=False
    )
    return layer


def float8():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return convert_to_float8_training(nn.Linear(WIDTH, WIDTH), config=config)


class SentInHalf(torch.Tensor):
    """A subclass with the later form of FSDP's hooks. It computes with its values rounded to bf16."""

    def fsdp_pre_all_gather(self, mesh, shape, stride, module, policy):
        assert mesh.ndim == 1 and shape == (WIDTH, WIDTH) and isinstance(module, nn.Linear)
        HOOK_CALLS["pre"] += 1
        return (self.bfloat16(),), policy.param_dtype

    def fsdp_post_all_gather(self, gathered, metadata, param_dtype, *, out=None):
        assert metadata == param_dtype
        HOOK_CALLS["post"] += 1
        return gathered[0].to(param_dtype), gathered


class WrappedSentInHalf(SentInHalf):
    __torch_function__ = nn.Parameter.__torch_function__

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=values.device
        )

    def __init__(self, values):
        self.values = values

    def __tensor_flatten__(self):
        return ["values"], None

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, stride):
        return WrappedSentInHalf(inner["values"])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        result = op(*tree_map_only(cls, lambda each: each.values, args), **kwargs or {})
        return cls(result) if op is torch.ops.aten.detach.default else result


def sent_in_half(wraps):
    layer = nn.Linear(WIDTH, WIDTH)
    values = layer.weight.detach()
    layer.weight = nn.Parameter(WrappedSentInHalf(values) if wraps else values.as_subclass(SentInHalf))
    return layer


@pytest.fixture
def base(request):
    """Imports the library here, once, and not on every rank."""
    name, _, storage = request.param.partition("-")
    pytest.importorskip("bitsandbytes" if name == "four_bit" else "torchao.quantization")
    if storage:
        return partial(four_bit, getattr(torch, storage), nested=False)
    globals()[name]()
    return globals()[name]


def bases(*names):
    return pytest.mark.parametrize("base", names, indirect=True)


def batch(step):
    generator = torch.Generator().manual_seed(97 * step + dist.get_rank())
    return torch.randn(16, WIDTH, generator=generator).to(rank_device())


def momentum(model):
    return torch.optim.SGD(trainable(model), lr=0.5, momentum=0.8, foreach=False)


def fine_tuning(t, make_base):
    def backward(model, step):
        t.accumulate(model, step, batch)
        return t.clip(model, 0.01)

    model = stack(make_base)
    if t.sharded:
        t.shard(model, units=Adapted)
    seen = train(model, momentum(model), range(2), backward)
    assert seen[0] > 0.01
    with t.unsharded(model), torch.no_grad():
        seen.append(model(batch(0)))
    return seen, [full(param) + 0 for param in trainable(model)]


@bases("four_bit")
@on_ranks(2)
def test_qlora_matches_the_unsharded_model(base):
    compare(partial(fine_tuning, make_base=base), make_mesh(), [3], activation_checkpoint="full")


@pytest.mark.slow
@bases("four_bit", "four_bit-bfloat16", "nf4", "float8")
@on_ranks(3)
def test_training_at_every_level_with_uneven_shards(base):
    compare(partial(fine_tuning, make_base=base), make_mesh(), activation_checkpoint="full")
    for mode in ("off", "selective"):
        compare(partial(fine_tuning, make_base=base), make_mesh(), [3], activation_checkpoint=mode)


@pytest.mark.slow
@bases("nf4", "float8")
@on_ranks(4)
def test_subclasses_on_a_mesh_that_replicates(base):
    compare(partial(fine_tuning, make_base=base), make_mesh(2, 2), [3])


@pytest.mark.slow
@bases("four_bit-bfloat16", "four_bit-float32", "nf4")
@on_ranks(2)
def test_packed_bytes_are_never_cast(base):
    expected = stack(base)(batch(0))
    model = hsdp(stack(base), param_dtype=torch.float16, units=Adapted)
    before = model[0].base.weight.to_local().view(torch.uint8).clone()
    assert_close(model(batch(0)).float(), expected, atol=0.01, rtol=0)
    assert_close(model.half()(batch(0)).float(), expected, atol=0.01, rtol=0)
    with pytest.raises(HSDPError, match="packed bytes, which a cast"):
        model[0].base.weight.data = model[0].base.weight.data.double()
    assert torch.equal(model[0].base.weight.to_local().view(torch.uint8), before)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "npu"])
@bases("four_bit", "nf4", "float8")
def test_mixed_precision_on_the_host_and_offloaded_from_a_device(base, device):
    @on_ranks(2, device=device)
    def check():
        expected, x = stack(base), torch.randn(16, WIDTH)
        options = {"param_dtype": torch.bfloat16} if device == "cpu" else {"cpu_offload": True}
        model = hsdp(stack(base), units=Adapted, **options)
        for _ in range(2):  # the second step prefetches
            loss_of(model(x.to(device))).backward()
            loss_of(expected(x)).backward()
        tolerance = 0.1 if device == "cpu" else 1e-4
        for actual, param in zip(trainable(model), trainable(expected), strict=True):
            assert (full(actual.grad).cpu() - param.grad).norm() < tolerance * param.grad.norm()

    check()


@pytest.mark.slow
@bases("four_bit", "nf4", "float8")
@on_ranks(2)
def test_few_bytes_travel_and_forward_keeps_none(base):
    model, buffers = hsdp(stack(base), units=nn.Linear), []

    def note(layer, _):
        weight = layer.weight
        names = weight.__tensor_flatten__()[0] if hasattr(weight, "__tensor_flatten__") else ["data"]
        buffers.append(weakref.ref(getattr(weight, names[0]).untyped_storage()))

    model[1].base.register_forward_pre_hook(note)
    loss = loss_of(model(batch(0)))
    unit = stats(model).units["1.base"]
    assert unit.gathers == 1 and unit.shard_bytes <= WIDTH * WIDTH + 2048
    storage = buffers[0]()  # on a CPU, the pool may have it
    assert storage is None or torch._C._storage_Use_Count(storage._cdata) <= 2
    loss.backward()
    assert stats(model).units["1.base"].gathers == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "base, level", [("four_bit", 1), ("four_bit-bfloat16", 3), ("nf4", 2), ("float8", 3)], indirect=["base"]
)
@on_ranks(3)
def test_a_run_resumes_from_the_meta_device_on_other_ranks(base, level, tmp_path):
    def step(model, optimizer):
        loss_of(model(batch(0))).backward()
        optimizer.step()
        optimizer.zero_grad()
        return model(batch(1))

    first = hsdp(stack(base), make_mesh(), level, units=Adapted)
    step(first, optimizer := momentum(first))
    save(tmp_path, first, optimizer)
    with torch.device("meta"):
        second = stack(base)
    hsdp(second, make_mesh(3, 1), level % 3 + 1, units=Adapted)
    load(tmp_path, second, resumed := momentum(second))
    assert_close(step(second, resumed), step(first, optimizer))


@pytest.mark.slow
@bases("four_bit", "nf4", "float8")
@on_ranks(2)
def test_the_first_ranks_weights_count_and_survive_copies(base):
    expected = stack(base)
    with torch.device("meta" if dist.get_rank() else "cpu"):
        sparse = stack(base)
    for model in (hsdp(stack(base, dist.get_rank())), hsdp(sparse), copy.deepcopy(sparse)):
        assert_close(model(batch(0)), expected(batch(0)))
    other = hsdp(stack(base, 5))
    other.load_state_dict(expected.state_dict())
    assert_close(other(batch(0)), expected(batch(0)))
    for key, value in full_state_dict(other).items():
        original = expected.state_dict()[key]
        assert torch.equal(*(each.to(each.dtype) + 0 for each in (value, original))), key


@pytest.mark.slow
@bases("four_bit", "nf4")
@on_ranks(2)
def test_a_plain_checkpoint_is_quantised_as_it_loads(base, tmp_path):
    save_pretrained(hsdp(stack(partial(nn.Linear, WIDTH, WIDTH))), tmp_path)
    with torch.device("meta"):
        model = stack(base)
    hsdp(model)
    with pytest.raises(HSDPError, match=r"quantised '0\.base\.weight'.* cannot be initialised"):
        init_weights(model)
    load_pretrained(model, tmp_path)
    assert_close(model(batch(0)), stack(base)(batch(0)))


@bases("four_bit")
@on_ranks(2)
def test_hsdp_quantises_a_layer_that_has_not_been_moved_yet(base):
    model = stack(partial(base, quantise=False))
    model[0].base.support_avx512bf16_for_cpu = True
    with torch.no_grad():
        assert_close(hsdp(model).eval()(batch(0)), stack(base)(batch(0)))


@bases("four_bit")
@on_ranks(2)
def test_a_layer_takes_a_new_weight_only_in_its_own_quantisation(base):
    model, expected = hsdp(stack(base)), stack(base)
    model[0].base.weight = expected[0].base.weight = stack(base, seed=1)[0].base.weight
    with pytest.raises(HSDPError, match=r"'0\.base\.weight' takes only a weight of its own"):
        model[0].base.weight = four_bit(nested=False).weight
    assert_close(model(batch(0)), expected(batch(0)))


@pytest.mark.slow
@bases("nf4")
@on_ranks(2)
def test_what_cannot_work_is_refused(base, tmp_path):
    model = stack(base)
    model[1].base.weight.requires_grad_()
    with pytest.raises(HSDPError, match=r"'1\.base\.weight' is a quantised NF4Tensor.*frozen"):
        hsdp(model)
    with pytest.raises(HSDPError, match=r"NF4Tensor, which safetensors cannot hold"):
        save_pretrained(hsdp(stack(base)), tmp_path)
    save(tmp_path / "run", hsdp(stack(base)))
    if dist.get_rank() == 0:
        with pytest.raises(SystemExit):
            main(["export", str(tmp_path / "run"), str(tmp_path / "out")])


@pytest.mark.parametrize(
    "device, offload, wraps",
    [("cpu", False, True), ("cpu", False, False), ("npu", False, True), ("npu", True, True)],
)
def test_a_subclass_decides_what_travels(device, offload, wraps):
    @on_ranks(3, device=device)
    def check():
        expected = stack(partial(nn.Linear, WIDTH, WIDTH)).to(device)
        for layer in expected:
            layer.base.weight.data = layer.base.weight.data.bfloat16().float()
        model = hsdp(stack(partial(sent_in_half, wraps)), make_mesh(), units=Adapted, cpu_offload=offload)
        x = torch.ones(2, WIDTH, device=device)
        for _ in range(2):  # the second step prefetches
            for each in (model, expected):
                loss_of(each(x)).backward()
        assert_close([full(p.grad) for p in model.parameters()], [p.grad for p in expected.parameters()])
        assert HOOK_CALLS["pre"] == sum(stats(model).units[str(at)].gathers for at in range(4))
        assert HOOK_CALLS["post"] == 8

    check()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family, source", [("llama", "4bit"), ("llama", "plain"), ("gpt2", "plain")])
def test_qlora_with_transformers_and_peft(family, source, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # On some CPUs, bitsandbytes would repack the reference for a less precise kernel.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
    from transformers.quantizers import AutoHfQuantizer

    sizes = {"vocab_size": 50, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model(family, intermediate_size=96, bos_token_id=0, eos_token_id=0, **sizes)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    lora = partial(peft.LoraConfig, r=3, target_modules="all-linear", task_type="CAUSAL_LM")
    tokens = torch.arange(12).view(2, 6)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "plain")
    whole = AutoModelForCausalLM.from_pretrained(tmp_path / "plain", quantization_config=four_bits)
    whole.save_pretrained(tmp_path / "4bit")

    def build():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        AutoHfQuantizer.from_config(four_bits).preprocess_model(model, device_map=None)
        model.is_loaded_in_4bit = True
        model = hsdp(peft.get_peft_model(model, lora()), activation_checkpoint="full").eval()
        return model, torch.optim.AdamW(trainable(model), lr=0.01)

    @on_ranks(2)
    def check():
        # DoRA dequantises the base weight as it runs.
        dora = peft.get_peft_model(copy.deepcopy(whole), lora(use_dora=True)).eval()
        assert_close(dora(tokens).logits, hsdp(dora)(tokens).logits)
        model, optimizer = build()
        load_pretrained(model, tmp_path / source)
        assert_close(model(tokens).logits, whole(tokens).logits)
        model(tokens + dist.get_rank(), labels=tokens).loss.backward()
        optimizer.step()
        save(tmp_path / "run", model, optimizer)
        resumed = build()
        load(tmp_path / "run", *resumed)
        save_pretrained(resumed[0], tmp_path / "adapter")
        trained = model(tokens).logits
        assert not torch.allclose(trained, whole(tokens).logits, atol=1e-3)
        assert_close(peft.PeftModel.from_pretrained(whole, tmp_path / "adapter")(tokens).logits, trained)

    check()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
@pytest.mark.parametrize("way", ["between_calls", "unsharded", "copy"])
def test_qlora_merges_saves_and_dequantises(way, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    import peft
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=50, attention_bias=True, **sizes)).save_pretrained(
        tmp_path / "base"
    )
    tokens = torch.arange(12).view(2, 6)

    def build():
        torch.manual_seed(0)
        nested = way == "unsharded"
        four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=nested)
        base = LlamaForCausalLM.from_pretrained(tmp_path / "base", quantization_config=four_bits)
        return peft.get_peft_model(
            base, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )

    def assert_alike(model, plain):
        assert_close(model(tokens).logits, plain(tokens).logits)

    @on_ranks(2)
    def check():
        plain, model = build(), hsdp(build(), shard_level=2 if way == "copy" else 3)
        model = copy.deepcopy(model) if way == "copy" else model
        save(tmp_path / "small", model, trainable_only=True)
        (metadata,) = tmp_path.glob("small/*/.metadata")
        assert way == "copy" or b"base_layer" not in metadata.read_bytes()
        load(tmp_path / "small", hsdp(build()))
        with model.unsharded() if way == "unsharded" else nullcontext():
            for each in (model, plain):
                each.merge_adapter()
                each.unmerge_adapter()
                each.merge_adapter()
            assert_alike(model, plain)
        for each in (model, plain):
            each.unmerge_adapter()
        assert_alike(model, plain)
        with pytest.raises(HSDPError, match="other frozen weights"):
            load(tmp_path / "small", model)

        model, plain = model.merge_and_unload(), plain.merge_and_unload()
        with pytest.raises(HSDPError, match=r"save_pretrained\(model, folder\).*dequantise it there"):
            model.dequantize()
        assert_alike(model, plain)
        save_pretrained(model, tmp_path / "merged")
        save(tmp_path / "whole", model)
        if dist.get_rank() == 0:
            main(["export", str(tmp_path / "whole"), str(tmp_path / "exported")])
            plain.dequantize()
            for folder in ("merged", "exported"):
                assert_alike(LlamaForCausalLM.from_pretrained(tmp_path / folder).dequantize(), plain)

    check()


@on_ranks(2)
def test_level_1_refuses_a_local_write_to_a_weight_with_hooks():
    model = hsdp(sent_in_half(wraps=False), make_mesh(), 1)
    held = model.weight.detach().to_local().data
    with model.no_sync():
        for step in range(2):
            model(batch(step)).sum().backward()
        held.mul_(2)
        with pytest.raises(HSDPError, match="'weight' was written through to_local"):
            model(batch(2))
