"""`chunk_loss` against each model's own loss and gradients."""

import copy
import inspect
import pickle
import weakref
from functools import partial
from types import MethodType

import pytest
import torch
import torch.distributed as dist
import torch.distributed.fsdp
import torch.nn.functional as F
from language_models import MODELS, VOCAB, batch, build, llama, loss_and_gradients, with_own_head
from ranks import on_ranks
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from training import Trainer, compare, full, gradients, make_mesh

from hsdp_runtime import Config, HSDPError, hsdp, stats, token_log_probs
from hsdp_runtime.integrations.fsdp2 import install
from hsdp_runtime.loss import chunks, softmax
from hsdp_runtime.loss.logits import LazyLogits


@on_ranks(2, backend_timeout=30)
def test_architectures_have_their_own_loss_and_gradients():
    mesh = make_mesh()
    for name in MODELS:

        def loop(t, name=name):
            model, rows = build(name), []
            head = model.get_output_embeddings()
            head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
            result = loss_and_gradients(t, model, units=with_own_head(model))
            if t.sharded:
                assert max(rows) <= 3 and sum(rows) <= batch()["labels"].numel()
                (unit,) = (unit for each, unit in stats(model).units.items() if "lm_head" in each)
                assert (unit.gathers, unit.reductions) == (1, 1)
            return {name: result}

        compare(loop, mesh, [3], atol=1e-5)


def with_arguments(**more):
    return lambda model: model(**batch() | more).loss


def in_one_graph(model):
    """Two losses with factors of their own, whose graph is used twice."""
    loss = 3 * model(**batch()).loss - model(**batch(1)).loss.square() / 9
    loss.backward(retain_graph=True)
    return loss


@on_ranks(2, backend_timeout=30)
def test_ways_to_ask_for_the_loss():
    mesh, ids = make_mesh(), batch()["input_ids"]
    for loss_of in (
        with_arguments(num_items_in_batch=7),
        with_arguments(num_items_in_batch=torch.tensor(7.5), shift_labels=ids.flip(1)),
        with_arguments(ignore_index=5, labels=ids),
        lambda model: model(**batch(), return_dict=False)[0],
        lambda model: model.forward(**batch()).loss,
        in_one_graph,
    ):
        compare(partial(llama, loss_of=loss_of), mesh, [3], atol=1e-5)


@on_ranks(2, backend_timeout=30)
def test_a_rank_with_no_targets_adds_nothing():
    def loop(t, loss_of):
        loss, grads = llama(t, loss_of)
        assert all(each.isfinite().all() and each.any() for each in grads.values())
        return loss.isnan(), grads

    mesh, labels = make_mesh(), batch()["labels"]
    none = {"labels": torch.full_like(labels, -100)} if dist.get_rank() == 0 else {}
    for more in ({}, {"num_items_in_batch": 5 * dist.get_rank()}, {"num_items_in_batch": 5}):
        compare(partial(loop, loss_of=with_arguments(**none, **more)), mesh, [3], atol=1e-5)
    kept = torch.arange(labels.shape[1] * dist.get_rank())  # the first rank's head gets no token
    empty = with_arguments(logits_to_keep=kept, labels=labels[:, kept])
    compare(partial(loop, loss_of=empty), mesh, [3], atol=1e-5)


@pytest.mark.slow
@on_ranks(2, backend_timeout=30)
def test_with_the_other_options():
    def loop(t, joined=False, tied=False, **options):
        model = build(tie_word_embeddings=tied, use_cache=False, attn_implementation="eager")
        model = t.shard(model, chunk_loss=True, **{"units": with_own_head(model)} | options)

        def backward(step):
            with t.join(model) if joined else t.no_sync(model):
                for index in range(1 + joined * dist.get_rank()):
                    (model(**batch(2 + index)).loss / 3).backward()
            model(**batch(step)).loss.backward()

        return t.fit(model, backward, steps=2)

    mesh = make_mesh()
    compare(loop, mesh, atol=1e-5)
    compare(partial(loop, joined=True, tied=True), mesh, atol=1e-5)
    for options in ({"activation_checkpoint": "full"}, {"activation_checkpoint": "selective"}, {"units": ()}):
        compare(partial(loop, **options), mesh, [3], atol=1e-5)
    compare(loop, make_mesh(2, 1), [3], atol=1e-5, shard_over_replicas=True)


@on_ranks(2, backend_timeout=60, device="npu")
def test_on_the_virtual_npu():
    def loop(t, **options):
        model = build("Gemma2ForCausalLM", num_hidden_layers=0, use_cache=False)
        return loss_and_gradients(t, model, units=with_own_head(model), **options)

    softmax._TILE = 2**25
    for offload in (False, True):
        compare(partial(loop, cpu_offload=offload), make_mesh(), [3], atol=1e-5)


@on_ranks(2, backend_timeout=30)
def test_half_precision_is_as_exact_as_without_chunks():
    def error(dtype, autocast, chunk_loss):
        model = build()
        hsdp(model, mesh, param_dtype=None if autocast else dtype, chunk_loss=chunk_loss)
        with torch.autocast("cpu", dtype, autocast):
            loss = model(**batch(length=60), num_items_in_batch=1e6).loss
        (loss * 2**15).backward()  # as a GradScaler does
        return full(model.lm_head.weight.grad)

    mesh = make_mesh()
    exact = error(torch.float32, False, False)
    for case in ((torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)):
        whole, chunked = (error(*case, chunk_loss) for chunk_loss in (False, True))
        assert (chunked - exact).norm() < 1.1 * (whole - exact).norm(), case
        assert (chunked - whole).norm() < 0.005 * whole.norm(), case


@on_ranks(2, backend_timeout=30)
def test_a_head_may_depend_on_other_trainable_tensors():
    def scaled(model):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits * model.model.norm.weight.mean())
        return model

    def own_loss(model):
        def loss(logits, labels, **_):
            logits = logits[:, :-1, :-1] + torch.arange(VOCAB - 1.0)[None] / 9
            rows = labels[:, 1:] % 3 != 0
            return F.cross_entropy(logits[rows], labels[:, 1:][rows], reduction="none").square().sum() / 99

        model.loss_function = loss
        return model

    for change in (scaled, own_loss):
        compare(partial(llama, change=change), make_mesh(), [3], atol=1e-5)


@on_ranks(1)
def test_a_hook_on_the_heads_weight_runs_once():
    def loop(t, is_ignored):
        model = build()
        model = t.shard(model, chunk_loss=True, ignored_params=[model.lm_head.weight] * is_ignored)
        model.lm_head.weight.register_hook(lambda grad: grad.clamp(max=0.01) * 2)
        model(**batch(length=9)).loss.backward()
        return gradients(model)

    for is_ignored in (False, True):
        compare(partial(loop, is_ignored=is_ignored), make_mesh(), [3], atol=1e-5)


@on_ranks(2, backend_timeout=30)
def test_a_head_under_tensor_parallelism():
    def run(is_parallel):
        model, mesh = build(vocab_size=VOCAB + 1), make_mesh(1, 2)
        if is_parallel:
            parallelize_module(model.lm_head, mesh["shard"], ColwiseParallel(output_layouts=Replicate()))
            hsdp(model, mesh["replicate"], chunk_loss=True)
        ids = torch.arange(3, 14)[None]
        model(ids, labels=ids).loss.backward()
        return gradients(model)

    torch.testing.assert_close(run(True), run(False))


@on_ranks(2, backend_timeout=30)
def test_logits_are_computed_when_they_are_read():
    def with_z_loss(model):
        output = model(**batch())
        assert output.logits.shape == (*batch()["labels"].shape, VOCAB)
        with torch.no_grad():
            assert torch.equal(output.logits[..., :-1, :].argmax(-1), output["logits"].argmax(-1)[:, :-1])
        return output.loss + output.logits.float().logsumexp(-1).mean()

    mesh = make_mesh()
    for options in ({}, {"tied": True}, {"units": "auto"}):
        compare(partial(llama, loss_of=with_z_loss, **options), mesh, [3], atol=1e-5)

    model = hsdp(build("Gemma2ForCausalLM"), mesh, param_dtype=torch.bfloat16, chunk_loss=True)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    with torch.no_grad():
        expected = model(**batch()).logits
    assert type(expected) is torch.Tensor
    early, late = model(**batch()), model(**batch())
    early.loss.backward()
    assert early.logits.dtype is expected.dtype
    torch.testing.assert_close(early.logits, expected)
    torch.testing.assert_close(pickle.loads(pickle.dumps(early.logits)), expected)
    optimizer.step()
    with pytest.raises(HSDPError, match=r"chunk_loss.*before optimizer\.step"):
        late.logits.argmax(-1)


@on_ranks(2, backend_timeout=30)
def test_logits_that_one_rank_reads_alone_raise():
    model = hsdp(build(), make_mesh(), chunk_loss=True)
    output = model(**batch())
    assert dist.get_rank() or f"shape=[2, 2, {VOCAB}]" in f"{output} {output.logits}"
    with pytest.raises(HSDPError, match="chunk_loss.*all ranks" if dist.get_rank() == 0 else None):
        output.logits.argmax() if dist.get_rank() == 0 else output.loss.backward()


@on_ranks(1)
def test_what_cannot_be_chunked_is_refused_by_name():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)

    with pytest.raises(HSDPError, match="chunk_loss needs a transformers model"):
        hsdp(torch.nn.Linear(2, 2), chunk_loss=True)
    with pytest.raises(HSDPError, match="chunk_loss must be True or False"):
        hsdp(build(), chunk_loss="yes")
    model = hsdp(build(), chunk_loss=True)
    with pytest.raises(HSDPError, match="chunk_loss, the loss cannot be differentiated twice"):
        model(**batch()).loss.backward(create_graph=True)
    with pytest.raises(HSDPError, match=r"chunk_loss.*custom autograd Function"):
        Twice.apply(model(**batch()).logits).sum().backward()
    for loss in (
        lambda logits, labels, **_: logits.logsumexp(-1).mean(),
        lambda logits, labels, **_: (logits * labels[..., None]).view(-1, VOCAB),
        lambda logits, labels, **_: F.cross_entropy(
            logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1
        ),
    ):
        model.loss_function = loss
        with pytest.raises(HSDPError, match=r"LlamaForCausalLM applies \w+\(\) .* chunk_loss"):
            model(**batch())


@on_ranks(1)
def test_the_model_is_otherwise_unchanged():
    plain, ids = build(), batch(length=5)["input_ids"]
    model = Config.from_dict({"hsdp": {"chunk_loss": True}}).shard(build())
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    assert type(model(ids).logits) is torch.Tensor and type(model(ids, labels=ids).logits) is LazyLogits
    assert torch.equal(*(each.generate(ids, max_new_tokens=3, do_sample=False) for each in (model, plain)))
    assert (
        type(model.forward.__func__(model, ids, None, labels=ids).logits) is LazyLogits
    )  # as Accelerate does
    twin, alive = copy.deepcopy(model), weakref.ref(model)
    del model
    assert alive() is None
    output = twin(ids, labels=ids)
    assert type(output.logits) is LazyLogits
    torch.testing.assert_close(output.loss, plain(ids, labels=ids).loss)


@on_ranks(1)
def test_a_forward_that_a_library_has_replaced():
    for as_method in (True, False):
        model = build()
        found = model.forward
        model.forward = (
            MethodType(lambda self, found=found, **given: found(**given), model)
            if as_method
            else partial(found)
        )
        assert type(hsdp(model, chunk_loss=True)(**batch(length=6)).logits) is LazyLogits
        assert inspect.ismethod(model.forward) == as_method


@on_ranks(2, backend_timeout=30)
def test_an_image_in_fp32_before_a_head_in_bf16():
    def run(chunk_loss):
        model = build("Qwen3VLForConditionalGeneration", image_token_id=VOCAB - 1, vision_start_token_id=2)
        hsdp(
            model, make_mesh(), units=with_own_head(model), param_dtype=torch.bfloat16, chunk_loss=chunk_loss
        )
        ids = torch.tensor([[2, VOCAB - 1, *range(3, 8 + 4 * dist.get_rank())]])
        image = {"pixel_values": torch.rand(4, 96), "image_grid_thw": torch.tensor([[1, 2, 2]])}
        loss = model(input_ids=ids, labels=ids, mm_token_type_ids=(ids == VOCAB - 1).int(), **image).loss
        loss.backward()
        return loss.detach(), gradients(model)

    (loss, grads), (expected_loss, expected) = run(True), run(False)
    torch.testing.assert_close(loss, expected_loss, atol=0.01, rtol=0)
    for name in ("lm_head.weight", "model.visual.merger.linear_fc2.weight"):
        assert (grads[name] - expected[name]).norm() < 0.05 * expected[name].norm()


@pytest.mark.slow
@on_ranks(2, backend_timeout=60)
def test_a_compiled_model():
    def loop(t):
        return llama(
            t,
            lambda model: (torch.compile(model, backend="aot_eager") if t.sharded else model)(**batch()).loss,
        )

    compare(loop, make_mesh(), [3], atol=1e-5)


@on_ranks(2, device="npu", fake=True)
def test_memory_stays_far_below_the_logits_and_the_host_never_waits():
    from virtual_npu.timeline import state, watch

    state.compute_up_to, chunks.MOST_TOKENS, (tokens, vocabulary) = 0, 4096, (16384, 50000)
    softmax._TILE = 2**25
    model = build(vocab_size=vocabulary, num_hidden_layers=0, use_cache=False)
    hsdp(model, make_mesh(), param_dtype=torch.bfloat16, chunk_loss=True)
    ids = torch.zeros(1, tokens, dtype=torch.long, device="npu")
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device="npu")  # so that transformers reads no values

    def by_hand():
        hidden = model.model(ids, mask).last_hidden_state
        return token_log_probs(model.lm_head, hidden, ids).sum()

    for loss_of in (lambda: model(ids, mask, labels=ids).loss, by_hand):
        loss_of().backward()
        torch.npu.reset_peak_memory_stats()
        with watch() as watched:
            loss_of().backward()
        assert not watched.host_waits
        assert torch.npu.max_memory_allocated() < tokens * vocabulary * 2 / 5


@on_ranks(2, backend_timeout=30)
def test_an_fsdp2_program_has_no_logits_from_its_first_step_on():
    expected = llama(Trainer())
    install(Config.from_dict({"hsdp": {"chunk_loss": True}}))
    model = build(tie_word_embeddings=False)
    for module in (*model.model.layers, model):
        torch.distributed.fsdp.fully_shard(module, mesh=make_mesh())
    output = model(**batch())
    assert type(output.logits) is LazyLogits
    output.loss.backward()
    torch.testing.assert_close((output.loss.detach(), gradients(model)), expected)
