"""Tiny checkpoints with the keys of well-known ones on the hub, against `from_pretrained`."""

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from architectures import ARCHITECTURES, LLAMA, TEXT, Architecture
from ranks import run_ranks
from test_pretrained import loaded, rewrite

from hsdp_runtime import HSDPError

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
