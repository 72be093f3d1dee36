"""Tiny checkpoints with the keys of well-known ones on the hub, against `from_pretrained`."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import ARCHITECTURES, LLAMA, TEXT, Architecture, fine_tune, with_lora
from ranks import run_ranks
from test_pretrained import loaded, rewrite

from hsdp_runtime import HSDPError, full_state_dict, hsdp, load_pretrained, save_pretrained

BERT = Architecture(hf.BertForPreTraining, TEXT)
SPEECH = Architecture(hf.Wav2Vec2ForCTC, ARCHITECTURES["wav2vec2"].settings)


def on_meta(auto, folder, **changes):
    with torch.device("meta"):
        return auto.from_config(hf.AutoConfig.from_pretrained(folder, **changes))


@pytest.mark.parametrize(
    ("auto", "skipped"),
    [(hf.AutoModel, "'cls.predictions.bias'"), (hf.AutoModelForMaskedLM, "'bert.pooler.dense.bias'")],
)
def test_heads_that_the_model_lacks_are_skipped_in_one_line(tmp_path, caplog, auto, skipped):
    BERT.write(tmp_path)

    def on_rank():
        caplog.clear()
        state = loaded(on_meta(auto, tmp_path), tmp_path)
        lines = [each.getMessage() for each in caplog.records if each.name.startswith("hsdp_runtime")]
        assert len(lines) == (dist.get_rank() == 0)
        assert all(skipped in line and "\n" not in line for line in lines)
        return state

    expected = auto.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(run_ranks(on_rank)[0], expected, rtol=0, atol=0)


def test_an_optional_tensor_is_initialised(tmp_path):
    optional = "wav2vec2.masked_spec_embed"
    expected = SPEECH.write(tmp_path).state_dict()
    rewrite(tmp_path, lambda state: {key: value for key, value in state.items() if key != optional})
    state = run_ranks(lambda: loaded(on_meta(hf.AutoModelForCTC, tmp_path), tmp_path))[0]
    drawn = state.pop(optional)
    assert drawn.min() >= 0 and drawn.max() < 1 and drawn.std() > 0.1
    del expected[optional]
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def write_with_a_separate_head(architecture, folder, rows=slice(None)):
    """As in google/flan-t5-small, whose config cannot say so in transformers 5."""
    head = architecture.write(folder).lm_head.weight.detach().clone()
    head[rows] += 0.1
    rewrite(folder, lambda state: state | {"lm_head.weight": head})
    reference = architecture.kind.from_pretrained(folder)
    reference.lm_head.weight = torch.nn.Parameter(head)  # transformers 4 follows the config
    return reference


@pytest.mark.parametrize(
    ("name", "rows", "options"),
    [("t5", slice(None), {}), ("llama", -1, {"shard_level": 1, "activation_checkpoint": "full"})],
)
def test_a_head_that_the_file_keeps_apart_is_untied(tmp_path, name, rows, options):
    architecture = ARCHITECTURES[name]
    reference = write_with_a_separate_head(architecture, tmp_path / "in", rows)

    def on_rank():
        model = hsdp(architecture.build("meta"), **options).eval()
        load_pretrained(model, tmp_path / "in")
        fine_tune(model, architecture, [dist.get_rank()])
        save_pretrained(model, tmp_path / "out")
        return full_state_dict(model), loaded(architecture.build("meta"), tmp_path / "out")

    trained, again = run_ranks(on_rank)[0]
    fine_tune(reference, architecture, [0, 1])
    torch.testing.assert_close(trained, reference.state_dict())
    torch.testing.assert_close(again, trained, rtol=0, atol=0)


def test_untying_under_an_adapter_and_after_an_optimizer(tmp_path):
    reference, batch = write_with_a_separate_head(LLAMA, tmp_path), LLAMA.batch(0)

    def on_rank():
        for shard in (hsdp, lambda model: model):
            model = shard(with_lora(LLAMA.build("meta"), modules_to_save=["lm_head"]))
            load_pretrained(model, tmp_path)
            torch.testing.assert_close(model(**batch).logits, reference(**batch).logits)
        model = hsdp(LLAMA.build("meta"))
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(HSDPError, match="Build the optimizer after load_pretrained"):
            load_pretrained(model, tmp_path)
        assert len(list(model.parameters())) == len(optimizer.param_groups[0]["params"])

    run_ranks(on_rank)


def test_wrong_and_incomplete_checkpoints_stay_errors(tmp_path):
    bert, llama = tmp_path / "bert", tmp_path / "llama"
    BERT.write(bert)
    LLAMA.write(llama)
    rewrite(llama, lambda state: state | {"lm_head.bias": torch.ones(67)})
    cases = [
        (r"no place for 'bert.encoder.layer.1", on_meta(hf.AutoModel, bert, num_hidden_layers=1), bert),
        (r"lacks 'encoder.layer.2", on_meta(hf.AutoModel, bert, num_hidden_layers=3), bert),
        (r"lacks 'classifier.bias'", on_meta(hf.AutoModelForSequenceClassification, bert), bert),
        (r"no place for 'lm_head.bias'", LLAMA.build("meta"), llama),
        (r"lacks 'embeddings", on_meta(hf.AutoModel, bert), llama),
    ]

    def on_rank():
        for message, model, folder in cases:
            with pytest.raises(HSDPError, match=message):
                loaded(model, folder)

    run_ranks(on_rank)
