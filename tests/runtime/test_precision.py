from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import WIDTH, Layer, Net, Trainer, compare, data, full, gradients, loss_of, make_mesh

from hsdp_runtime import hsdp

BF16 = torch.bfloat16


@pytest.mark.parametrize("level", [1, 3])
@on_ranks(2)
def test_bf16_compute_accumulates_and_reduces_in_fp32(level, collectives):
    plain = Net()
    model = Net()
    model.load_state_dict(plain.state_dict())
    hsdp(model, make_mesh(), level, param_dtype=BF16)
    narrow = Net().to(BF16)
    narrow.load_state_dict(plain.state_dict())
    for micro in range(3):
        model.set_requires_grad_sync(micro == 2)
        loss_of(model(data(micro))).backward()
        grads = torch.autograd.grad(loss_of(narrow(data(micro).to(BF16))), list(narrow.parameters()))
        for param, grad in zip(plain.parameters(), grads, strict=True):
            param.grad = grad.float() if param.grad is None else param.grad + grad
    Trainer().average(plain)
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=1e-6, atol=1e-7)


@on_ranks(2)
def test_fp16_reduction_does_not_overflow():
    model = hsdp(nn.Linear(2, 2, bias=False), make_mesh(), reduce_dtype=torch.float16)
    (model(torch.ones(2)).sum() * 60000).backward()
    torch.testing.assert_close(full(model.weight.grad), torch.full((2, 2), 60000.0))


@on_ranks(2)
def test_wide_and_complex_parameters(collectives):
    class Spectral(Layer):
        def __init__(self):
            super().__init__()
            self.filter = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
            self.precise = nn.Linear(WIDTH, WIDTH, dtype=torch.float64)

        def forward(self, x):
            return (torch.fft.fft(x) * self.filter).real / 4 + self.precise(x.double()).float()

    def loop(t):
        model = t.net(Spectral)
        t.fit(model)
        return model(data(9)).detach()

    compare(loop, make_mesh())


@on_ranks(2)
def test_inputs_are_cast_and_edits_to_them_reach_the_caller():
    @dataclass(frozen=True)
    class Box:
        x: torch.Tensor

    class Probe(nn.Linear):
        def forward(self, x, again, box, notes):
            assert x is again
            notes["dtypes"] = x.dtype, box.x.dtype, notes["ids"].dtype, notes["old"][0].dtype
            notes["parameters"] = next(self.parameters()).dtype
            notes["old"][0].add_(1)

    mesh, x = make_mesh(), data(0)
    for cast, seen in ((True, BF16), (False, torch.float32)):
        old = torch.zeros(2)
        notes = {"ids": torch.arange(2), "old": [old]}
        model = hsdp(Probe(2, 2), mesh, param_dtype=BF16, cast_inputs=cast)
        model(x, x, Box(x), notes=notes)
        assert notes["dtypes"] == (seen, seen, torch.int64, seen)
        assert notes["parameters"] == BF16
        assert notes["old"][0] is old and old.tolist() == [1, 1]
        assert next(model.parameters()).dtype == torch.float32


@on_ranks(2)
def test_unsharded_shows_full_precision_and_keeps_edits_only_on_request():
    plain = Net()
    model = Net()
    model.load_state_dict(plain.state_dict())
    hsdp(model, make_mesh(), param_dtype=BF16)
    shards = list(model.parameters())
    with model.unsharded(), torch.no_grad():
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        model.last.weight.zero_()
        if dist.get_rank() == 0:  # no collectives in here
            assert torch.equal(model(data(0))[0], plain.last.bias.to(BF16))
    with pytest.raises(KeyError), model.unsharded(writeback=True), torch.no_grad():
        model.last.weight.zero_()
        raise KeyError
    with model.unsharded(writeback=True):
        nn.init.constant_(model.first.weight, 1 + dist.get_rank())
    assert torch.equal(full(model.last.weight), plain.last.weight)
    assert torch.equal(full(model.first.weight), torch.ones(WIDTH, WIDTH))
    assert all(old is new for old, new in zip(shards, model.parameters(), strict=True))
