"""What cannot work raises an HSDPError that names the cause, on every rank, and loses nothing."""

import copy
import io
import os
import pickle
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.checkpoint import checkpoint
from training import Layer, Net, compare, data, gradients, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, HSDPModule, clip_grad_norm_, hsdp


def assert_refused(model, mesh, message, **options):
    before = list(model.parameters())
    with pytest.raises(HSDPError, match=message):
        hsdp(model, mesh, **options)
    assert not isinstance(model, HSDPModule)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


@on_ranks(2)
def test_wrong_options_on_one_rank_or_all():
    mesh, model = make_mesh(), Net()
    wrong = {
        "shard_level": [0, 4, True, 2.0, "full", None],
        "param_dtype": ["bf16", torch.int8],
        "reduce_dtype": [torch.bool],
        "cast_inputs": ["no"],
        "comm_async": [None],
        "cpu_offload": [1],
        "prefetch": [-1, 1.5, True],
        "grad_scale": [float("nan"), "1", torch.ones(())],
        "units": ["all", 3, [3], [Layer()], nn.Conv1d, lambda module: False, None],
    }
    for name, values in wrong.items():
        for value in values:
            assert_refused(model, mesh, name, **{name: value})
            assert_refused(model, mesh, name, **{name: value} if dist.get_rank() else {})
    assert_refused(model, mesh, "'layers' has no forward", units=[model.layers])
    assert_refused(model, mesh, "selective", activation_checkpoint="some")
    assert_refused(model, mesh, "option prefetch is 0 on rank 0 but 1 on rank 1", prefetch=dist.get_rank())
    loss_of(hsdp(model, mesh, "LEVEL2")(data(0))).backward()


@on_ranks(2)
def test_wrong_meshes():
    assert_refused(Net(), dist.group.WORLD, "must be a DeviceMesh")
    assert_refused(Net(), init_device_mesh("cpu", (1, 1, 2)), "3 dimensions")
    assert_refused(Net(), DeviceMesh("cpu", [1, 0]), "must ascend")
    first_only = DeviceMesh("cpu", [0])
    if dist.get_rank():
        assert_refused(Net(), first_only, "Rank 1 is not in")


@on_ranks(2)
def test_models_that_differ_between_ranks():
    mesh, rank = make_mesh(), dist.get_rank()
    assert_refused(Net(depth=2 + rank), mesh, "unit 'layers.2' is absent on rank 0")
    changes = {
        r"'last.weight' is torch.float32 \[5, 5\].* but torch.float32 \[6, 5\]": lambda m: m.add_module(
            "last", nn.Linear(5, 6)
        ),
        "'last.weight' .* but torch.float64": lambda model: model.last.double(),
        "'first.bias' .*trainable.* but .*frozen": lambda model: model.first.bias.requires_grad_(False),
        "buffer 'count' is absent": lambda model: model.register_buffer("count", torch.zeros(1)),
    }
    for message, change in changes.items():
        model = Net()
        if rank:
            change(model)
        assert_refused(model, mesh, message)


@on_ranks(2)
def test_models_that_cannot_be_sharded():
    mesh = make_mesh()
    changes = {
        "'last.weight' is lazy": lambda model: model.add_module("last", nn.LazyLinear(3)),
        "'first.weight' already has a gradient": lambda model: model(data(0)).sum().backward(),
        "share memory": lambda model: setattr(model.last.weight, "data", model.first.weight.data),
        "not a plain dense": lambda model: setattr(model, "edges", nn.Parameter(torch.eye(2).to_sparse())),
        "'last' is a TorchScript": lambda model: model.add_module("last", torch.jit.script(model.last)),
        "Net.join would clash": lambda model: model.add_module("join", nn.Linear(2, 2)),
    }
    for message, change in changes.items():
        model = Net()
        change(model)
        assert_refused(model, mesh, message)
    with pytest.raises(HSDPError, match="not str"):
        hsdp("model", mesh)
    model = hsdp(Net(), mesh)
    for again in (model, model.layers[0], model.first):
        with pytest.raises(HSDPError, match="already sharded"):
            hsdp(again, mesh)


@on_ranks(2)
def test_tensors_kept_from_before_sharding():
    model = Net()
    optimizer, old = sgd(model), model.last.weight
    loss = loss_of(hsdp(model, make_mesh())(data(0)))
    loss.backward()
    with pytest.raises(HSDPError, match="optimizer was built before hsdp"):
        optimizer.step()
    with pytest.raises(HSDPError, match=r"'last\.weight' was before hsdp"):
        old.sum().backward()
    torch.save(old, io.BytesIO())


@pytest.mark.parametrize("level", [1, 3])
@on_ranks(2)
def test_pending_gradients_cannot_be_used_but_are_kept(level):
    model = hsdp(Net(), make_mesh(), level)
    twin, optimizer = copy.deepcopy(model), sgd(model)
    with model.no_sync():
        loss_of(model(data(0))).backward()
    for use in (
        optimizer.step,
        lambda: optimizer.step(lambda: None),
        lambda: clip_grad_norm_(model.parameters(), 1.0),
    ):
        with pytest.raises(HSDPError, match="pending from no_sync"):
            use()
    loss_of(model(data(1))).backward()
    (loss_of(twin(data(0))) + loss_of(twin(data(1)))).backward()
    torch.testing.assert_close(gradients(model), gradients(twin))

    model.set_requires_grad_sync(False)
    loss_of(model(data(0))).backward()
    with pytest.raises(HSDPError, match="pending from no_sync"):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(HSDPError, match="pending from no_sync"):
        optimizer.step()
    optimizer.zero_grad()
    before = weights(model)
    optimizer.step()
    torch.testing.assert_close(weights(model), before)


@on_ranks(2)
def test_pending_gradients_cannot_be_read_in_any_way():
    model = hsdp(Net(), make_mesh())
    loss_of(model(data(0))).backward()
    weight, kept = model.last.weight, model.last.weight.grad
    with model.no_sync():
        loss_of(model(data(1))).backward()
    for use in (
        lambda: weight.grad / 2,
        lambda: weight.grad.norm(),
        lambda: weight.grad.data.mul_(2),
        lambda: weight.grad.detach().full_tensor(),
        lambda: weight.grad.to_local(),
        lambda: weight.grad.tolist(),
        lambda: torch._foreach_mul_([weight.grad], 2),
        lambda: weight.detach() + kept,
        lambda: model.half(),
    ):
        with pytest.raises(HSDPError, match="pending from no_sync"):
            use()
    loss_of(model(data(2))).backward()
    assert weight.grad is kept and kept.norm().item() > 0


@on_ranks(2)
def test_changes_to_the_model_after_sharding():
    mesh = make_mesh()
    changes = {
        "'last.weight' was added, replaced": lambda model: model.add_module("last", nn.Linear(5, 5)),
        "'first.bias' was added, replaced": lambda model: setattr(model.first, "bias", None),
        "'layers.0.extra' was added": lambda model: setattr(model.layers[0], "extra", nn.Parameter(data(0))),
        "'last.bias' is sharded as .5., and cannot take": lambda model: setattr(
            model.last.bias, "data", data(0)
        ),
        "cannot move to meta": lambda model: model.to("meta"),
        "do not wrap it in DistributedDataParallel": nn.parallel.DistributedDataParallel,
        "cannot be pickled": pickle.dumps,
        "'layers.1' is sharded and cannot be pickled": lambda model: pickle.dumps(model.layers[1]),
    }
    for message, change in changes.items():
        model = hsdp(Net(), mesh)
        model(data(0))
        with pytest.raises(HSDPError, match=message):
            change(model)
            model(data(0))


@on_ranks(2)
def test_autograd_grad_refuses_parameters():
    model = hsdp(Net(), make_mesh())
    with pytest.raises(HSDPError, match=r"'layers\.1\.norm\.bias'.*backward\(inputs"):
        torch.autograd.grad(model(data(0)).sum(), model.layers[1].norm.bias, allow_unused=True)
    model(data(0)).sum().backward(create_graph=True)
    with pytest.raises(HSDPError, match=r"gradient of 'last\.weight' cannot be differentiated"):
        model.last.weight.grad.full_tensor().square().sum().backward()


@pytest.mark.parametrize("level", [2, 3])
@on_ranks(2)
def test_saved_tensors_that_were_modified_are_reported(level):
    class Careless(Layer):
        def forward(self, x):
            return self.shrink(self.expand(x).tanh().mul_(2))

    mesh = make_mesh()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hsdp(Net(Careless), mesh, level)(data(0)).sum().backward()
    model = hsdp(Net(), mesh, level)
    loss = model(data(0)).sum()
    with torch.no_grad():
        model.layers[1].expand.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on_ranks(2)
def test_ranks_that_diverge_outside_join_all_raise_and_can_go_on(collectives):
    order = [0, 1, 2] if dist.get_rank() else [0, 2, 1]
    model = hsdp(
        Net(run=lambda layers, x: nn.Sequential(*(layers[index] for index in order))(x)), make_mesh()
    )
    expected = r"ranks \[0\] issued the all-gather of 'layers.2'; ranks \[1\] .* 'layers.1'.*model.join\(\)"
    with pytest.raises(HSDPError, match=expected):
        loss_of(model(data(0))).backward()
    assert all(param.grad is None for param in model.parameters())
    order.sort()
    loss_of(model(data(0))).backward()
    assert all(param.grad is not None for param in model.parameters())


@on_ranks(2)
def test_ranks_that_freeze_different_parameters_of_one_size():
    model = hsdp(Net(), make_mesh())
    list(model.layers[1].norm.parameters())[dist.get_rank()].requires_grad_(False)
    with pytest.raises(HSDPError, match="froze different parameters"):
        loss_of(model(data(0))).backward()


@on_ranks(2)
def test_parameters_are_shards_again_after_a_failed_replay():
    class Fragile(Layer):
        def forward(self, x):
            return checkpoint(self.replayed, x, use_reentrant=True)

        def replayed(self, x):
            y = self.branch(x)
            if y.requires_grad:
                raise MemoryError
            return y

    model = hsdp(Net(Fragile), make_mesh())
    before = list(model.parameters())
    with pytest.raises(MemoryError):
        loss_of(model(data(0))).backward()
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


@on_ranks(2)
def test_a_failed_backward_that_is_caught_inside_join_spoils_the_block():
    def explode(grad):
        raise MemoryError

    model = hsdp(Net(), make_mesh())
    with pytest.raises(HSDPError, match="gradients were discarded"), model.join():
        x = data(0).requires_grad_()
        if dist.get_rank():
            x.register_hook(explode)
        with suppress(MemoryError):
            loss_of(model(x)).backward()
    assert all(param.grad is None for param in model.parameters())


@on_ranks(2, backend_timeout=3)
def test_a_divergence_that_blocks_is_reported():
    model = hsdp(Net(run=lambda layers, x: layers[0](x) if dist.get_rank() else x), make_mesh())
    with pytest.raises(HSDPError, match=r"rank 1 has gone on to gather|was waiting for .* of 'layers.0'"):
        loss_of(model(data(0))).backward()


def test_a_dead_rank_is_reported(collectives, tmp_path):
    @on_ranks(2, backend_timeout=20)
    def check():
        model = hsdp(Net(), make_mesh())
        if dist.get_rank():
            os._exit(0)
        with pytest.raises(HSDPError, match=r"starting a forward at 'Net'.*Rank 1 has died"):
            model(data(0))
        (tmp_path / "reported").touch()
        os._exit(0)

    with pytest.raises(FileNotFoundError):  # neither rank leaves a result
        check()
    assert (tmp_path / "reported").exists()


@on_ranks(2)
def test_an_error_on_one_rank_inside_join_reaches_all():
    model = hsdp(Net(), make_mesh())
    twin, optimizer = copy.deepcopy(model), sgd(model)
    with pytest.raises(KeyError if dist.get_rank() else HSDPError, match="1"), model.join():
        loss = loss_of(model(data(0)))
        if dist.get_rank():
            raise KeyError(1)
        loss.backward()
    with (
        pytest.raises(HSDPError, match="already left the block" if dist.get_rank() else r"Ranks \[1\]"),
        model.join(),
    ):
        if dist.get_rank():
            optimizer.step()
    for each in (model, twin):
        loss_of(each(data(1))).backward()
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=0, atol=0)


@on_ranks(2)
def test_an_optimizer_of_an_old_bitsandbytes_is_refused_before_it_steps(mocker):
    # Such a release has no torch operators. Its kernels need a GPU, so only its package's name is borrowed.
    mocker.patch.object(torch.ops, "bitsandbytes", object(), create=True)
    eight_bit = type("SGD8bit", (torch.optim.SGD,), {"__module__": "bitsandbytes.optim.sgd"})
    model = hsdp(Net(), make_mesh())
    before = [param.full_tensor().detach().clone() for param in model.parameters()]
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    with pytest.raises(HSDPError, match=r"bitsandbytes, SGD8bit .*swap=True"):
        eight_bit(model.parameters(), lr=1.0).step()
    torch.testing.assert_close([param.full_tensor() for param in model.parameters()], before)


@on_ranks(1)
def test_wrong_arguments_of_clipping_are_refused():
    model = hsdp(Net(), make_mesh())
    params = list(model.parameters())
    for arguments, message in [
        ((params, "x"), "max_norm >= 0"),
        ((params, 1.0, -2), "norm_type > 0"),
        ((model, 1.0), "takes tensors"),
        ((model.named_parameters(), 1.0), "takes tensors"),
    ]:
        with pytest.raises(HSDPError, match=message):
            clip_grad_norm_(*arguments)


def hand_written_checkpoint_that_saves_its_weights(t):
    class Replaying(torch.autograd.Function):
        @staticmethod
        def forward(ctx, run, *tensors):
            ctx.run = run
            ctx.save_for_backward(*tensors)
            return run(tensors[0])

        @staticmethod
        def backward(ctx, grad):
            x, *params = ctx.saved_tensors
            with torch.enable_grad():
                y = ctx.run(x := x.detach().requires_grad_())
            return None, *torch.autograd.grad(y, (x, *params), grad, allow_unused=True)

    class Diffusing(Layer):
        def forward(self, x):
            return x + Replaying.apply(self.branch, x, *self.parameters())

    return t.fit(t.net(Diffusing))


@on_ranks(2)
def test_a_replay_that_cannot_reach_its_saved_weights_is_refused():
    compare(hand_written_checkpoint_that_saves_its_weights, make_mesh(), [1, 2])
    with pytest.raises(HSDPError, match=r"Replaying runs a part of 'layers\.2' again.*attribute of ctx"):
        compare(hand_written_checkpoint_that_saves_its_weights, make_mesh(), [3])


@on_ranks(2)
def test_ranks_that_evaluate_different_things_raise():
    skipping = hsdp(Net(run=lambda layers, x: layers[dist.get_rank()](x)))
    models = [hsdp(Net()), hsdp(Net())]
    with torch.no_grad():
        for model in (skipping, models[dist.get_rank()]):
            with pytest.raises(HSDPError, match=r"different.*join\(\)"):
                model(data(0))
        assert models[0](data(0)).isfinite().all()
