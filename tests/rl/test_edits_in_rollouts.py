"""What edits inside `unsharded()`, such as a merged adapter, mean afterwards and for a stream."""

from contextlib import nullcontext

import peft
import pytest
import torch
import torch.distributed as dist
from architectures import LLAMA, hf
from ranks import on_ranks, run_ranks
from torch.testing import assert_close
from training import Net, data, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, hsdp, stream_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapted(**options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["first", "last"], init_lora_weights=False, **options)
    return peft.get_peft_model(Net(depth=1), config)


@pytest.fixture(autouse=True)
def _imported_before_the_ranks_fork():
    adapted(use_dora=True).merge_and_unload()


def streamed(model, *args):
    return dict(stream_weights(model, *args))


def check_dropped(model, run, change):
    expected, before = run(), weights(model)
    blocks = [
        ({"readonly": True, "writeback": False}, nullcontext()),
        ({"writeback": False}, nullcontext()),
        ({"readonly": True}, pytest.raises(HSDPError, match="edit is lost")),
        ({}, pytest.raises(KeyError)),
    ]
    for options, outcome in blocks:
        with outcome, model.unsharded(**options):
            change()
            if not options:
                raise KeyError
        assert_close((run(), weights(model)), (expected, before), rtol=0, atol=0)


@on_ranks(2)
def test_a_merge_or_unmerge_shares_the_fate_of_its_edits():
    for plain, model in ([adapted(use_dora=dora) for _ in "ab"] for dora in (False, True)):
        hsdp(model, make_mesh())
        expected, base = plain(data(0)), weights(model)
        check_dropped(model, lambda model=model: model(data(0)), model.merge_adapter)
        with model.unsharded(), model.unsharded(writeback=False):  # the outer block decides
            model.merge_adapter()
        assert_close(model(data(0)), expected)
        check_dropped(model, lambda model=model: model(data(0)), model.unmerge_adapter)
        with model.unsharded(writeback=False):
            with model.unsharded():
                model.unmerge_adapter()
            model.merge_adapter()
        with pytest.raises(HSDPError, match="only some ranks merged"), model.unsharded():
            if dist.get_rank() == 0:
                model.merge_adapter()
        assert_close((model(data(0)), weights(model)), (expected, base))


@on_ranks(2)
def test_a_merge_that_the_block_cannot_drop_stays_on_record():
    plain, model = adapted(), adapted()
    hsdp(model, make_mesh(), ignored_params=set(model.last.base_layer.parameters()))
    with model.unsharded(writeback=False):
        model.merge_adapter()
    assert_close(model(data(0)), plain(data(0)))


@pytest.mark.slow
@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels
def test_a_merge_into_four_bits_is_dropped_or_kept_with_its_scales(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    kind, batch = type(LLAMA.write(tmp_path)), LLAMA.batch(0)

    def build():
        torch.manual_seed(0)
        base = kind.from_pretrained(tmp_path, quantization_config=hf.BitsAndBytesConfig(load_in_4bit=True))
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))

    def check():
        plain, model = build(), hsdp(build())
        check_dropped(model, lambda: model(**batch).logits, model.merge_adapter)
        plain.merge_adapter()
        with model.unsharded():
            model.merge_adapter()
            inside = streamed(model)
        assert_close(streamed(model), inside, rtol=0, atol=0)
        check_dropped(model, lambda: model(**batch).logits, model.unmerge_adapter)
        assert_close(model(**batch).logits, plain(**batch).logits)

    run_ranks(check)


@on_ranks(2)
def test_a_stream_inside_a_block_has_its_edits():
    model = hsdp(adapted(), make_mesh(), param_dtype=torch.bfloat16)
    merged = adapted().merge_and_unload().state_dict()
    with model.unsharded():
        model.merge_adapter()
        assert_close(streamed(model), merged)
        model.unmerge_adapter()
        assert_close(streamed(model), merged)
    with torch.inference_mode(), model.unsharded(readonly=True, writeback=False):
        model.merge_adapter()
        for dtype in (None, torch.bfloat16, torch.float16):
            assert_close(streamed(model, dtype), merged, rtol=0.02, atol=0.01, check_dtype=False)
        name = next(name for name in merged if name.startswith("layers") and merged[name].dim() == 2)
        assert torch.equal(streamed(model, torch.float16)[name], merged[name].half())

    model = hsdp(Net(), make_mesh())
    loss_of(model(data(0))).backward()
    optimizer = sgd(model)
    with torch.no_grad(), model.unsharded():
        optimizer.step()
        streamed(model)
        model.last.weight.zero_()
        inside = streamed(model)
    assert not inside["last.weight"].any()
    assert_close(inside, weights(model), rtol=0, atol=0)

    with torch.no_grad(), model.unsharded(writeback=False):
        next(stream := stream_weights(model))
        model.last.weight.add_(1)
        with pytest.raises(HSDPError, match=r"'last.weight' was edited.*close the stream"):
            next(stream)
        next(stream := stream_weights(model))
    with pytest.raises(HSDPError, match="has left that block"):
        next(stream)
