"""Parameters that stay each rank's own: `ignored_params`, DDP's marks, and those outside the model."""

import copy

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from training import WIDTH, Net, compare, data, full, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, clip_grad_norm_, full_state_dict, hsdp, init_weights, load, save


@on_ranks(2)
def test_ignored_parameters_are_left_as_they_are(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = Net()
        ignored = list(model.layers[1].expand.parameters())
        return hsdp(model, ignored_params=iter(ignored)), ignored

    rank = dist.get_rank()
    model, ignored = build(rank)
    torch.manual_seed(rank)
    assert torch.equal(ignored[0], Net().layers[1].expand.weight)  # not broadcast
    assert model.layers[1].expand.weight is ignored[0] and not isinstance(ignored[0], DTensor)
    optimizer = sgd(model)
    loss_of(copy.deepcopy(model)(data(0))).backward()
    loss_of(model(data(0))).backward()
    norms, own = [None, None], torch.stack([param.grad.norm() for param in ignored]).norm().item()
    dist.all_gather_object(norms, own)
    assert norms[0] != norms[1]  # not reduced
    norms += [full(param.grad).norm().item() for param in model.parameters() if isinstance(param, DTensor)]
    assert clip_grad_norm_(model.parameters(), 0.1).item() == pytest.approx(torch.tensor(norms).norm().item())
    optimizer.step()

    save(tmp_path, model, optimizer)
    resumed, _ = build(7)
    load(tmp_path, resumed, fresh := sgd(resumed))
    torch.testing.assert_close(weights(resumed), weights(model), rtol=0, atol=0)
    momenta = [
        each.state[net.layers[1].expand.weight] for each, net in ((fresh, resumed), (optimizer, model))
    ]
    torch.testing.assert_close(*momenta, rtol=0, atol=0)
    with pytest.raises(HSDPError, match=r"only one rank's 'layers\.1\.expand\.weight'"):
        full_state_dict(model)


@on_ranks(2)
def test_ignored_parameters_that_the_program_averages_train_and_clip_alike():
    def loop(t):
        model = Net()
        t.shard(model, ignored_params=model.last.parameters())
        optimizer = sgd(model)
        for step in range(2):
            loss_of(model(data(step))).backward()
            t.average(model)
            for param in model.last.parameters():
                dist.all_reduce(param.grad.div_(2))
            t.clip(model, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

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
