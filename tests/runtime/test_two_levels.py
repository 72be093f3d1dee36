"""`shard_over_replicas`. test_loops.py and the random programs try ordinary training with it."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from production import production_path
from ranks import on_ranks, run_ranks
from safetensors.torch import save_file
from torch import nn
from training import WIDTH, Layer, Net, compare, data, full, loss_of, make_mesh, sgd, train, weights

from hsdp_runtime import Config, HSDPError, build_optimizer, hsdp, load, load_pretrained, save, stats

two_levels = partial(hsdp, shard_over_replicas=True)


class Odd(Layer):
    """It has a scalar, fewer rows than ranks, and a weight that is sharded along a later dimension."""

    def __init__(self):
        super().__init__()
        self.gain, self.row = nn.Parameter(torch.tensor(0.9)), nn.Parameter(torch.randn(1, WIDTH))
        self.fused = nn.Parameter(torch.randn(1, 7, WIDTH) / 3)

    def forward(self, x):
        return super().forward(x) * self.gain + self.row * (x @ self.fused[0].T).mean()


def accumulating(t, optimizer=sgd):
    model, norms = t.net(Odd), []
    model.layers[0].expand.requires_grad_(False)
    optimizer = optimizer(model)
    for step in range(3):
        for micro in range(2):
            with t.no_sync(model):
                loss_of(model(data(10 * step + micro))).backward()
        loss_of(model(data(step))).backward()
        t.average(model)
        norms += [
            t.clip(model, 0.5),
            full(model.layers[1].fused.grad.sum(0)),
            full(model.last.weight.grad.T[1]),
        ]
        optimizer.step()
        optimizer.zero_grad()
    return weights(model), norms


@pytest.mark.parametrize(
    ("device", "shape", "options"),
    [
        ("cpu", (2, 2), {}),
        ("cpu", (3, 1), {"comm_async": False}),
        ("cpu", (1, 2), {}),
        pytest.param("cpu", (2, 3), {"cpu_offload": True}, marks=pytest.mark.slow),
        pytest.param("npu", (2, 2), {}, marks=pytest.mark.slow),
        pytest.param("npu", (2, 2), {"cpu_offload": True}, marks=pytest.mark.slow),
    ],
)
def test_accumulation_and_clipping_give_the_unsharded_result(device, shape, options):
    def check():
        compare(accumulating, make_mesh(*shape), shard_over_replicas=True, **options)
        with production_path():
            compare(accumulating, make_mesh(*shape), [3], shard_over_replicas=True, **options)

    run_ranks(check, shape[0] * shape[1], device=device)


@on_ranks(4)
def test_any_optimizers_state_is_sharded_over_all_ranks():
    def muon(t):
        model = t.net()
        matrices = [param for param in model.parameters() if param.dim() == 2]
        build = (
            partial(build_optimizer, matrices, torch.optim.Muon)
            if t.sharded
            else partial(torch.optim.Muon, matrices)
        )
        return t.fit(model, optimizer=build(lr=0.02), steps=2)

    mesh = make_mesh(2, 2)
    compare(muon, mesh, [3], atol=2e-3, shard_over_replicas=True)
    adam = lambda model: torch.optim.AdamW(model.parameters(), eps=1e-3)  # noqa: E731
    compare(partial(accumulating, optimizer=adam), mesh, [3], shard_over_replicas=True)
    model = two_levels(nn.Linear(WIDTH, 8), mesh)
    optimizer = adam(model)
    loss_of(model(data(0))).backward()
    optimizer.step()
    for tensor in (model.weight, model.weight.grad, optimizer.state[model.weight]["exp_avg"]):
        assert tensor.to_local().shape == (2, WIDTH)


@pytest.mark.parametrize("joined", [False, True])
@on_ranks(4)
def test_weights_cross_the_replicas_once_a_step_and_frozen_ones_only_once(joined):
    model = Net()
    model.layers[0].requires_grad_(False)
    model.layers[1].expand.requires_grad_(False)
    optimizer, crossings = sgd(two_levels(model, make_mesh(2, 2))), []
    for step in range(3):
        for micro in range(3):
            model.set_requires_grad_sync(micro == 2)
            with model.join() if joined else torch.enable_grad():
                loss_of(model(data(step))).backward()
        optimizer.step()
        optimizer.zero_grad()
        crossings.append([stats(model).units[f"layers.{index}"].all_reduces for index in range(3)])
        stats(model, reset=True)
    assert crossings == [[1, 3, 2], [0, 2, 2], [0, 2, 2]]


@pytest.mark.parametrize("joined", [False, True])
@on_ranks(4)
def test_a_frozen_weight_that_one_rank_writes_through_its_local_tensor_is_gathered_again(joined):
    plain = Net().requires_grad_(False)
    model = two_levels(copy.deepcopy(plain), make_mesh(2, 2))
    model(data(0))
    plain.last.weight[0] = 0
    if dist.get_rank() == 0:
        model.last.weight._local_tensor.data[0] = 0
    with model.join() if joined else torch.no_grad():
        torch.testing.assert_close(model(data(0)), plain(data(0)))
    with model.unsharded():
        if dist.get_rank() == 0:
            torch.testing.assert_close(model(data(0)), plain(data(0)))
    with pytest.raises(HSDPError, match=r"to_local\(\)|raised an error"), model.join():
        model.last.weight.to_local().data.add_(dist.get_rank() == 0)
        model(data(0))


@on_ranks(4)
def test_a_local_tensor_that_was_dropped_costs_one_crossing_of_the_replicas():
    model = two_levels(nn.Linear(WIDTH, 8).requires_grad_(False), make_mesh(2, 2))
    model(data(0))
    for _ in range(10):
        stats(model, reset=True)
        model.weight.to_local().zero_()
        for step in range(3):
            model(data(step))
        assert [unit.all_reduces for unit in stats(model).units.values()] == [1]


@on_ranks(4)
def test_checkpoints_open_with_and_without_it(tmp_path):
    mesh = make_mesh(2, 2)

    def make(over_replicas):
        model = hsdp(Net(Odd), mesh, shard_over_replicas=over_replicas)
        return model, build_optimizer(model, torch.optim.AdamW, lr=0.01, eps=1e-3)

    def step(model, optimizer):
        train(model, optimizer, [0])
        return weights(model)

    for saving in (True, False):
        saved, resumed, (by_torch, _) = make(saving), make(not saving), make(not saving)
        expected = step(*saved)
        save(tmp_path / str(saving), *saved)
        load(tmp_path / str(saving), *resumed)
        dcp.save(saved[0].state_dict(), checkpoint_id=tmp_path / f"torch{saving}")
        dcp.load(by_torch.state_dict(), checkpoint_id=tmp_path / f"torch{saving}")
        torch.testing.assert_close(weights(by_torch), expected, rtol=0, atol=0)
        torch.testing.assert_close(step(*resumed), step(*saved))


def test_pretrained_weights_load_through_a_config(tmp_path):
    plain = Net(Odd)
    save_file(plain.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / "job.yaml").write_text("hsdp:\n  shard_over_replicas: true\n")

    @on_ranks(4)
    def check():
        with torch.device("meta"):
            model = Net(Odd)
        Config.from_yaml(tmp_path / "job.yaml").shard(model, make_mesh(2, 2))
        load_pretrained(model, tmp_path)
        assert not any(each.is_replicate() for each in model.last.weight.placements)
        torch.testing.assert_close(model(data(0)), plain(data(0)))

    check()


@on_ranks(2)
def test_a_mesh_with_one_dimension_is_refused():
    with pytest.raises(HSDPError, match=r'init_device_mesh\("cpu", \(nodes, 8\)'):
        two_levels(Net(), make_mesh())
