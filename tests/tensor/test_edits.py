"""Edits to weights inside `unsharded()`. None of them may be lost or go unnoticed."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import WIDTH, Layer, Net, compare, data, each, full, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.comm.collectives import Communicator

BF16 = torch.bfloat16
EDITS = {
    "in place": lambda model: model.last.weight.mul_(0.5),
    "data": lambda model: model.last.weight.data.mul_(0.5),
    "numpy": lambda model: model.last.weight.detach().numpy().fill(0.25),
    "swapped rows": lambda model: model.last.weight.data.copy_(model.last.weight.flip(0)),
    "load_state_dict": lambda model: model.load_state_dict(Net().state_dict()),
    "assign": lambda model: model.load_state_dict(Net().state_dict(), assign=True),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@on_ranks(2)
def test_edits_inside_unsharded_are_kept(edit):
    def loop(t):
        model = t.net()
        with t.unsharded(model), torch.no_grad():
            edit(model)
            inside = model(data(0))
        return inside, t.fit(model, steps=1)

    compare(loop, make_mesh())


@on_ranks(2)
def test_only_edited_weights_travel_and_only_from_the_first_rank(mocker):
    plain = Net()
    model = hsdp(copy.deepcopy(plain), make_mesh(), param_dtype=BF16)
    shards, broadcast = list(model.parameters()), mocker.spy(Communicator, "broadcast")
    with model.unsharded():
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
        model.last.weight.data.norm()
    with model.unsharded(writeback=False), torch.no_grad():
        model.last.weight.zero_()
        if dist.get_rank() == 0:  # no collectives in here
            assert torch.equal(model(data(0))[0], plain.last.bias.to(BF16))
    with pytest.raises(KeyError), model.unsharded(), torch.no_grad():
        model.last.weight.zero_()
        raise KeyError
    with pytest.raises(HSDPError, match=r"'last\.weight' was edited on some ranks"), model.unsharded():
        if dist.get_rank():
            nn.init.zeros_(model.last.weight)
    assert not broadcast.called
    with model.unsharded():
        nn.init.constant_(model.first.weight, 1 + dist.get_rank())
    assert {call.args[2] for call in broadcast.call_args_list} == {"the edited weight 'first.weight'"}
    assert torch.equal(full(model.last.weight), plain.last.weight)
    assert torch.equal(full(model.first.weight), torch.ones(WIDTH, WIDTH))
    assert all(old is new for old, new in zip(shards, model.parameters(), strict=True))


@on_ranks(2)
def test_a_step_inside_unsharded_is_not_undone():
    def loop(t):
        model = t.net()
        optimizer = sgd(model)
        loss_of(model(data(0))).backward()
        with t.unsharded(model):
            t.step(model, optimizer)
            nn.init.zeros_(model.last.bias)
        return weights(model)

    compare(loop, make_mesh())
    model = hsdp(Net())
    optimizer = sgd(model)
    loss_of(model(data(0))).backward()
    with pytest.raises(HSDPError, match="One would undo the other"), model.unsharded():
        nn.init.zeros_(model.last.bias)
        optimizer.step()


@on_ranks(2)
def test_an_edit_inside_join_waits_for_a_rank_in_an_earlier_micro_batch():
    def loop(t):
        skipped = []
        model = t.net(run=each(lambda layer, x: x if layer in skipped else layer(x)))
        with t.join(model):
            skipped += [] if dist.get_rank() else model.layers[:2]
            with t.no_sync(model):
                loss_of(model(data(0))).backward()
            with torch.no_grad():
                model.layers[0].shrink.weight.mul_(0.5)
            skipped.clear()
            loss_of(model(data(1))).backward()
        t.step(model, sgd(model))
        return weights(model)

    compare(loop, make_mesh())


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
@on_ranks(2)
def test_a_write_through_a_kept_view_is_refused(alias):
    class Keeping(Layer):
        def forward(self, x):
            self.row = alias(self.expand.weight)[0]
            return super().forward(x)

    model = hsdp(Net(Keeping))
    for use in (lambda: model(data(0)), lambda: model.layers[0].expand.weight.norm(), sgd(model).step):
        model(data(0))
        model.layers[0].row.zero_()
        with pytest.raises(HSDPError, match=r"'layers\.0\.expand\.weight' was written through a view"):
            use()
