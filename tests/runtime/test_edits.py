"""Edits to weights, and paths that differ between ranks. None of them may be lost or go unnoticed."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from training import WIDTH, Layer, Net, compare, data, each, full, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, clip_grad_norm_, hsdp, init_weights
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


@on_ranks(2)
def test_ranks_that_evaluate_different_things_raise():
    skipping = hsdp(Net(run=lambda layers, x: layers[dist.get_rank()](x)))
    models = [hsdp(Net()), hsdp(Net())]
    with torch.no_grad():
        for model in (skipping, models[dist.get_rank()]):
            with pytest.raises(HSDPError, match=r"different.*join\(\)"):
                model(data(0))
        assert models[0](data(0)).isfinite().all()


class Slow(nn.Parameter):
    def rate(self):
        return 0.001


@on_ranks(2)
def test_a_parameter_stays_an_instance_of_its_class():
    def loop(t):
        model = Net()
        model.last.weight = Slow(model.last.weight.data)
        model.last.register_forward_pre_hook(lambda module, args: args[0] * (1 + module.weight.rate()))
        model = copy.deepcopy(t.shard(model))
        groups = [
            {"params": each, "lr": each.rate() if isinstance(each, Slow) else 0.1}
            for each in model.parameters()
        ]
        return t.fit(model, optimizer=torch.optim.SGD(groups, foreach=True))

    compare(loop, make_mesh())


@on_ranks(2)
def test_assigned_values_bring_their_dtype():
    def loop(t):
        build = lambda: nn.Sequential(nn.Linear(WIDTH, 4), nn.BatchNorm1d(4))  # noqa: E731
        model = t.shard(build())
        model.load_state_dict(build().double().state_dict(), assign=True)
        return t.fit(model, lambda step: loss_of(model(data(step).double())).backward()), model[1].running_var

    compare(loop, make_mesh())


@pytest.mark.parametrize("allocates_first", [False, True])
@on_ranks(2)
def test_a_meta_model_keeps_its_split_buffer_and_fills_its_ignored_parameter(allocates_first):
    mesh = make_mesh()
    with torch.device("meta"):
        model = Net()
        model.register_buffer("table", DTensor.from_local(torch.empty(2), mesh, [Shard(0)]))
    hsdp(model, mesh, ignored_params=[model.last.bias])
    if allocates_first:
        model.to_empty(device="cpu")
        assert isinstance(model.table, DTensor) and not (model.table.is_meta or model.last.bias.is_meta)
    init_weights(model, lambda module: module is model and module.table.copy_(torch.arange(4)))
    assert model.table.to_local().tolist() == [2 * dist.get_rank(), 2 * dist.get_rank() + 1]
    assert type(model.last.bias) is nn.Parameter and model(data(0)).isfinite().all()


@on_ranks(2)
def test_what_is_marked_for_ddp_stays_each_ranks_own_and_counts_in_the_norm():
    rank, model = dist.get_rank(), Net()
    model.layers[0].register_buffer("load", torch.tensor(rank))
    model.layers[0]._ddp_params_and_buffers_to_ignore = ["load", "norm.bias"]
    model._ddp_params_and_buffers_to_ignore = ["last.bias"]
    nn.init.constant_(model.last.bias, rank)
    hsdp(model)
    assert model.layers[0].load == rank and model.last.bias.tolist() == [rank] * WIDTH
    for param in (model.last.bias, model.layers[0].norm.bias):
        param.grad = torch.full([WIDTH], 1.0 + rank)
    assert clip_grad_norm_(model.parameters(), 100).item() == pytest.approx((2 * WIDTH * (1 + 4)) ** 0.5)


@on_ranks(2)
def test_a_parameter_from_outside_the_model_is_clipped_once_its_gradient_is_averaged():
    model, temperature = hsdp(Net()), nn.Parameter(torch.ones(2))
    loss_of(model(data(0)) * temperature[0]).backward()
    with pytest.raises(HSDPError, match="all-reduce its gradient first"):
        clip_grad_norm_([*model.parameters(), temperature], 1.0)
    dist.all_reduce(temperature.grad)
    expected = torch.cat([full(each.grad).flatten() for each in (*model.parameters(), temperature)]).norm()
    torch.testing.assert_close(clip_grad_norm_([*model.parameters(), temperature], 1.0), expected)
