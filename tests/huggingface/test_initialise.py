"""Plain modules that start on the meta device."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from hsdp_runtime import HSDPError, full_state_dict, hsdp, init_weights

TOKENS = torch.tensor([[0, 1, 6]])


class Table(nn.Module):
    """Computes its buffer in the constructor only."""

    def __init__(self):
        super().__init__()
        self.register_buffer("angles", torch.arange(6.0), persistent=False)

    def forward(self, x):
        return x * self.angles


class AssortedLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 6, padding_idx=6)
        self.table = Table()
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(6, 2, 9, dropout=0.0) for _ in range(2))
        self.rnn, self.norm = nn.GRU(6, 6), nn.BatchNorm1d(3)
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(6, 2))

    def forward(self, tokens):
        x = self.table(self.embed(tokens))
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(self.rnn(x)[0]))


def blank(kind=AssortedLayers):
    with torch.device("meta"):
        return kind()


def fill_table(module):
    if isinstance(module, Table):
        module.angles = torch.arange(6.0)


def refine(module):
    fill_table(module)
    if isinstance(module, nn.TransformerEncoderLayer):
        module.linear2.weight.data.mul_(0.01)


@pytest.mark.parametrize(("shape", "units"), [((1,), "auto"), ((3,), ()), ((2, 2), "auto")])
def test_same_weights_on_any_mesh(shape, units):
    reference = blank()
    torch.manual_seed(0)
    init_weights(reference, refine)
    assert not reference.embed.weight[6].any()
    assert 0 < reference.layers[0].linear2.weight.abs().max() < 0.01
    assert not torch.equal(*(layer.linear1.weight for layer in reference.layers))

    def on_rank():
        model = hsdp(blank(), init_device_mesh("cpu", shape), units=units)
        torch.manual_seed(dist.get_rank())
        init_weights(model, refine)
        state = full_state_dict(model)
        torch.testing.assert_close(model(TOKENS), reference(TOKENS))
        return state, torch.rand(()).item()

    states, draws = zip(*run_ranks(on_rank, torch.Size(shape).numel()), strict=True)
    torch.testing.assert_close(states[0], reference.state_dict(), rtol=0, atol=0)
    assert len(set(draws)) == len(draws)  # each rank has its own generator back


@on_ranks()
def test_what_nothing_fills_is_an_error_that_can_be_mended():
    model = hsdp(blank())
    with pytest.raises(HSDPError, match=r"Nothing gives values to 'table.angles'"):
        init_weights(model)
    with pytest.raises(HSDPError, match="ZeroDivisionError"):
        init_weights(model, lambda module: 1 / 0)
    with pytest.raises(HSDPError, match="has no weights yet"):
        model(TOKENS)
    init_weights(model, fill_table)
    assert model(TOKENS).isfinite().all()
    with pytest.raises(HSDPError, match="all of this model has values"):
        init_weights(model)


@on_ranks()
def test_tensors_with_values_keep_them():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    kept = model[0].weight.detach().clone()
    hsdp(model)
    init_weights(model, lambda module: isinstance(module, nn.Linear) and nn.init.ones_(module.weight))
    assert torch.equal(model[0].weight.full_tensor(), kept)
    assert model[1].weight.full_tensor().eq(1).all()


@on_ranks()
def test_to_empty_leaves_nothing_unwritten_unnoticed():
    model = hsdp(blank(lambda: nn.Sequential(nn.Linear(6, 6), Table())))
    x = torch.ones(6)
    model.to_empty(device="cpu")
    model[0].weight.data.fill_(1)
    with torch.no_grad():
        model[0].bias.mul_(2)  # computed from nothing
    with pytest.raises(HSDPError, match=r"'0.bias' was built on the meta device"):
        model(x)
    nn.init.zeros_(model[0].bias)
    with pytest.raises(HSDPError, match=r"'1\.angles' was built"):
        model(x)
    model[1].angles.copy_(torch.arange(6))
    assert model(x).tolist() == [0, 6, 12, 18, 24, 30]
    model.to_empty(device="cpu")
    assert model(x).tolist() == [0, 6, 12, 18, 24, 30]


@on_ranks()
def test_a_meta_buffer_alone_stops_the_model():
    model = hsdp(nn.Sequential(nn.Linear(6, 6), blank(Table)))
    with pytest.raises(HSDPError, match=r"'1\.angles' was built"):
        model(torch.ones(6))


def test_plain_models_do_not_import_hugging_face(tmp_path):
    program = f"""
import sys, torch, hsdp_runtime as h
model = torch.nn.Linear(2, 2, device="meta")
h.init_weights(model)
h.save_pretrained(model, {str(tmp_path)!r})
h.load_pretrained(model, {str(tmp_path)!r})
assert not {{"transformers", "peft", "accelerate"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
