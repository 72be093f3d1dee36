"""Our `fully_shard` trains to FSDP2's weights. With SGD, since Adam would hide a wrong divisor."""

import copy
import gc
import inspect
import weakref
from abc import ABC

import pytest
import torch
import torch.distributed as dist
from both_runtimes import OURS, THEIRS, fit, resident, run, same_on_both, shard_by_layer, unit_names
from ranks import on_ranks, rank_device, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from training import WIDTH, Layer, Net, Trainer, data, full, gradients, loss_of, make_mesh, sgd, weights

from hsdp_runtime import HSDPError, stats
from hsdp_runtime.integrations.fsdp2 import fully_shard, methods
from hsdp_runtime.model import ShardedTensor, units_in

BF16 = torch.bfloat16


def test_every_public_method_of_torchs_class_has_been_decided_on():
    public = {name for name in vars(FSDPModule) if not name.startswith("_")}
    assert public - {*vars(methods.Methods), *methods.ONLY_SPEED, *methods.REFUSED} == set()
    for name in public & vars(methods.Methods).keys() - {"set_reduce_scatter_divide_factor"}:
        assert _arguments(getattr(methods.Methods, name)) == _arguments(getattr(FSDPModule, name)), name


def _arguments(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def test_the_signature_is_torchs():
    theirs = _arguments(THEIRS.fully_shard)
    assert _arguments(fully_shard)[: len(theirs)] == theirs


@pytest.mark.parametrize("device", ["cpu", pytest.param("npu", marks=pytest.mark.slow)])
def test_training_matches_fsdp2_and_the_unsharded_model(device):
    def ranks():
        mesh = make_mesh()
        torch.manual_seed(0)
        trainer = Trainer()
        expected = trainer.fit(trainer.shard(Net()))
        for reshard in (None, True, False):
            actual = same_on_both(
                lambda runtime, flag=reshard: fit(shard_by_layer(runtime, mesh, reshard_after_forward=flag))
            )
            torch.testing.assert_close(actual, expected)

        def offloaded(runtime):
            model = shard_by_layer(runtime, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
            # The inputs stay on the host too.
            result = fit(model, lambda step: loss_of(model(data(step).cpu())).backward())
            assert all(param.device.type == "cpu" for param in model.parameters())
            return result

        torch.testing.assert_close(run(offloaded, OURS), expected)

    run_ranks(ranks, device=device)


@on_ranks()
def test_the_parameters_stay_the_same_objects_and_none_of_fsdp2_runs():
    model = shard_by_layer(OURS, make_mesh())
    before, early_state = list(model.parameters()), model.layers[0].state_dict()
    assert all(type(param) is DTensor for param in before) and isinstance(model, FSDPModule | Net)
    with torch.profiler.profile() as profile:
        fit(model)
    assert not [event.name for event in profile.events() if event.name.startswith("FSDP::")]
    assert all(
        old is new and type(new) is ShardedTensor for old, new in zip(before, model.parameters(), strict=True)
    )
    assert isinstance(model, FSDPModule) and type(model).__name__ == "Net"
    assert all(module._is_fsdp_managed_module for module in model.modules())
    # torchtitan takes a state dict once, and saves it later.
    torch.testing.assert_close({k: full(v) for k, v in early_state.items()}, weights(model.layers[0]))
    assert [unit.groups[0].shard.flat is not None for unit in units_in(model)] == [True, False, True, True]
    alive = weakref.ref(model.layers[1]), weakref.ref(model)
    del model, profile
    gc.collect()
    assert [each() for each in alive] == [None, None]


@on_ranks()
def test_each_rank_keeps_its_own_values_and_buffers():
    def program(runtime):
        torch.manual_seed(dist.get_rank())
        model = Net()
        model.register_buffer("own", torch.randn(3))
        return fit(shard_by_layer(runtime, make_mesh(), model)), model.own

    same_on_both(program)


@on_ranks()
def test_precision():
    mesh, seen = make_mesh(), []
    policies = [
        MixedPrecisionPolicy(BF16),
        MixedPrecisionPolicy(BF16, torch.float32),
        MixedPrecisionPolicy(BF16, torch.float32, output_dtype=torch.float32),
        MixedPrecisionPolicy(None, BF16),
    ]
    for policy in policies:

        def program(runtime, policy=policy):
            model = Net()
            for layer in model.layers:
                runtime.fully_shard(layer, mesh=mesh, mp_policy=policy)
            runtime.fully_shard([model.first, model.last], mesh=mesh, mp_policy=policy)
            runtime.fully_shard(model, mesh=mesh, mp_policy=policy)
            model.first.register_forward_hook(lambda *call: seen.append(call[2].dtype))
            output = model(data(0))
            loss_of(output).backward()
            return output, gradients(model)

        if policy.output_dtype is None or hasattr(FSDPModule, "reset_iter_state"):  # older ones cast less
            _, grads = same_on_both(program, rtol=0, atol=0)
            is_rounded = all(torch.equal(grad, grad.to(BF16).float()) for grad in grads.values())
            assert is_rounded == (policy.reduce_dtype is not torch.float32)

    def mixed(runtime):
        model = Net()
        runtime.fully_shard(model.layers[1], mesh=mesh, mp_policy=policies[2])
        return fit(runtime.fully_shard(model, mesh=mesh))

    same_on_both(mixed)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@on_ranks()
def test_changes_before_the_first_forward():
    mesh = make_mesh()

    def from_meta(runtime):
        values = Net().state_dict()
        with torch.device("meta"):
            model = shard_by_layer(runtime, mesh)
        assert all(param.is_meta for param in model.parameters())
        for name, old in list(model.named_parameters()):
            owner, _, own = name.rpartition(".")
            new = nn.Parameter(distribute_tensor(values[name], old.device_mesh, old.placements))
            setattr(model.get_submodule(owner), own, new)
        model.last.weight = model.first.weight
        return fit(model)

    def emptied_on_one_rank(runtime):
        values = Net().state_dict()
        with torch.device("meta" if dist.get_rank() else "cpu"):
            model = shard_by_layer(runtime, mesh)
        model.to_empty(device="cpu") if dist.get_rank() else model.to("cpu", non_blocking=True)
        model.load_state_dict({k: distribute_tensor(v, mesh, [Shard(0)]) for k, v in values.items()})
        return fit(model)

    def with_adapter(runtime):
        model = shard_by_layer(runtime, mesh).requires_grad_(False)
        model.layers[1].expand = adapter = Adapted(model.layers[1].expand)
        for param in (adapter.down.weight, adapter.up.weight):
            param.register_post_accumulate_grad_hook(lambda param: dist.all_reduce(param.grad))
        return fit(model, optimizer=sgd(model, foreach=False))

    def with_other_layers(runtime):
        model = shard_by_layer(runtime, mesh)
        removed, model.layers[1] = model.layers[1], runtime.fully_shard(Layer(), mesh=mesh)
        result = fit(model), removed(data(0))
        assert runtime is THEIRS or unit_names(model) == ["Net", "layers.0", "layers.1", "layers.2"]
        return result

    for program in (emptied_on_one_rank, with_adapter, with_other_layers):
        same_on_both(program)
    torch.manual_seed(0)
    plain = Net()
    plain.last.weight = plain.first.weight
    torch.testing.assert_close(run(from_meta, OURS), expected := Trainer().fit(plain))

    def tied_across_calls(runtime):
        model = Net()
        model.last.weight = model.first.weight
        runtime.fully_shard(model.first, mesh=mesh)
        return fit(shard_by_layer(runtime, mesh, model))

    def tied_between_calls(runtime):
        model = Net()
        model.last.weight = runtime.fully_shard(model.first, mesh=mesh).weight
        return fit(shard_by_layer(runtime, mesh, model))

    for program in (tied_across_calls, tied_between_calls):
        torch.testing.assert_close(run(program, OURS), expected)

    def averaging(runtime):
        model = shard_by_layer(runtime, mesh)
        params = [param.detach() for param in model.parameters()]
        averages = [param.clone() for param in params]
        fit(model)
        torch._foreach_lerp_(averages, params, 0.5)
        with torch.no_grad():
            for average, param in zip(averages, model.parameters(), strict=True):
                param.copy_(average.lerp_(param, 0.5))
        return fit(model), [full(average) for average in averages]

    same_on_both(averaging)


@pytest.mark.slow
@on_ranks()
def test_units():
    mesh, made = make_mesh(), []

    def lora(runtime, factor=None):
        model = Net().requires_grad_(False)
        for layer in model.layers:
            layer.expand = Adapted(layer.expand)
            runtime.fully_shard(layer.expand.down, mesh=mesh)
            runtime.fully_shard(layer.expand.up, mesh=mesh)
        made.append(shard_by_layer(runtime, mesh, model))
        if factor is not None:  # for one of two matrices that share a message
            model.layers[0].expand.up.set_force_sum_reduction_for_comms(True)
            model.layers[0].expand.up.set_gradient_divide_factor(factor)
        return fit(model)

    same_on_both(lora)
    same_on_both(lambda runtime: lora(runtime, 0.5))
    assert unit_names(made[-1]) == ["Net", "layers.0", "layers.1", "layers.2"]

    model = Net()
    model.first = Adapted(nn.Linear(WIDTH, WIDTH))
    for module in (model.first.down, model.first.up, model.layers[0], model):
        fully_shard(module, mesh=mesh)
    model(data(0))
    assert unit_names(model) == ["Net", "layers.0"]

    def ignoring(runtime):
        model = Net()
        return fit(shard_by_layer(runtime, mesh, model, ignored_params={model.layers[0].norm.bias}),
                   optimizer=sgd(model, foreach=False))  # fmt: skip

    def with_no_root(runtime):
        model = Net()
        first, second, third = model.layers
        for unit in ([first, second], third) if runtime is OURS else model.layers:
            runtime.fully_shard(unit, mesh=mesh)
        return fit(model, optimizer=sgd(model, foreach=False))

    def by_columns(runtime):
        model = nn.Sequential(nn.Linear(WIDTH, 4), nn.Linear(4, 3))
        runtime.fully_shard(
            model, mesh=mesh, shard_placement_fn=lambda p: Shard(-1) if p.shape == (3, 4) else None
        )
        assert model[1].weight.placements == (Shard(1),)
        return fit(model), model[1].weight.to_local()

    def abstract(runtime):
        return fit(shard_by_layer(runtime, mesh, type("Abstract", (ABC, Net), {})()))

    def past_the_call(runtime):
        model = shard_by_layer(runtime, mesh)
        forward = model.forward if runtime is OURS else model
        return fit(model, lambda step: loss_of(forward(data(step))).backward())

    for program in (ignoring, with_no_root, by_columns, past_the_call):
        same_on_both(program)
    torch.testing.assert_close(run(abstract, OURS), run(past_the_call, OURS))


@pytest.mark.slow
@on_ranks(4)
def test_meshes_and_divisors():
    hybrid = make_mesh(2, 2)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    world = make_mesh()

    def accumulating(runtime, switch):
        model = shard_by_layer(runtime, hybrid)

        def backward(step):
            for last in (False, False, True):
                getattr(model, switch)(last)
                loss_of(model(data(3 * step + last))).backward()

        return fit(model, backward)

    for switch in ("set_requires_gradient_sync", "set_requires_all_reduce"):
        same_on_both(lambda runtime, switch=switch: accumulating(runtime, switch))
    same_on_both(lambda runtime: fit(shard_by_layer(runtime, make_mesh(1, 4))))

    def experts(runtime, factor=None):
        model = Net()
        layer = model.layers[1]
        with torch.no_grad():
            layer.expand.weight += grid.get_local_rank("tp")
        runtime.fully_shard(layer.expand, mesh=grid["dp"])
        shard_by_layer(runtime, world, model)
        model(data(0))  # a divisor may change later too
        for module in (model, layer.expand):
            module.reshard()
            if factor is not None:
                module.set_force_sum_reduction_for_comms(True)
                module.set_gradient_divide_factor(factor)
        return fit(model, optimizer=sgd(model, foreach=False))

    same_on_both(experts)
    same_on_both(lambda runtime: experts(runtime, 3.0))

    def experts_by_placement(runtime):
        from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult

        model = Net()
        own = ShardPlacementResult(Shard(0), FSDPMeshInfo(grid["dp"], shard_mesh_dim=0))
        experts = {layer.expand.weight for layer in model.layers}
        shard_by_layer(
            runtime, world, model, shard_placement_fn=lambda param: own if param in experts else None
        )
        return fit(model, optimizer=sgd(model, foreach=False))

    if hasattr(FSDPModule, "reset_iter_state"):  # torch 2.10 has no such results
        same_on_both(experts_by_placement)

    def tensor_parallel(runtime):
        model = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, WIDTH, bias=False))
        parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        runtime.fully_shard(model, mesh=grid["dp"])
        rows = torch.randn(2, 4, WIDTH)[grid.get_local_rank("dp")]
        result = fit(model, lambda _: loss_of(model(rows)).backward())
        return result, [param.to_local() for param in model.parameters()]

    same_on_both(tensor_parallel)


@on_ranks()
def test_methods():
    mesh = make_mesh()

    def by_hand(runtime):
        model = Net()
        runtime.fully_shard(
            model.last, mesh=mesh, mp_policy=MixedPrecisionPolicy(BF16, output_dtype=torch.float32)
        )
        fit(shard_by_layer(runtime, mesh, model), steps=[0])
        model.last.unshard(async_op=True).wait()
        whole = model.last.weight.detach().clone()
        assert not isinstance(whole, DTensor)
        model.last.reshard()
        assert isinstance(model.last.weight, DTensor)
        for module in (model, model.last):
            module.unshard()
        fit(model, optimizer=sgd_of_state(model), steps=[1, 2])
        return whole, weights(model)

    def sgd_of_state(model):
        assert all(isinstance(value, DTensor) for value in model.state_dict().values())
        return sgd(model)

    same_on_both(by_hand)

    def chunked_head(runtime):
        """As torchtitan computes its loss."""
        model = Net()
        head, model.last = model.last, nn.Identity()
        model.head = runtime.fully_shard(head, mesh=mesh)
        shard_by_layer(runtime, mesh, model)

        def backward(step):
            hidden = model(data(step))
            chunks = [chunk.detach().requires_grad_() for chunk in hidden.chunk(2)]
            head.set_reshard_after_forward(False)
            head.set_reshard_after_backward(False)
            head.unshard()
            for chunk in chunks:
                head.set_requires_gradient_sync(chunk is chunks[-1], recurse=False)
                loss_of(head(chunk)).backward()
            head.set_reshard_after_forward(True)
            head.set_reshard_after_backward(True)
            head.reshard()
            hidden.backward(torch.cat([chunk.grad for chunk in chunks]))

        result = fit(model, backward)
        if runtime is OURS:  # once in each step, and not for each chunk
            counts = stats(model).units["head"]
            assert (counts.gathers, counts.reductions) == (3, 3), counts
        return result

    same_on_both(chunked_head)

    class Encoder(Net):
        def encode(self, seed):
            return self.layers[0](data(seed) @ self.first.weight)

    def registered(runtime):
        model = shard_by_layer(runtime, mesh, Encoder())
        runtime.register(model, "encode")
        runtime.register(nn.Identity(), "absent")
        return fit(model, lambda step: loss_of(model.encode(step)).backward())

    same_on_both(registered)

    def unused(runtime):
        model = Net()
        model.spare = nn.Parameter(torch.ones(4))
        shard_by_layer(runtime, mesh, model).set_reduce_scatter_unused_params(True)
        return fit(model)

    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        assert (same_on_both(unused)["spare"] < 1).all()

    model = shard_by_layer(OURS, mesh, Net(depth=4))
    model.set_requires_all_reduce(False)  # there are no replicas, so nothing waits
    loss_of(model(data(0))).backward()
    first = gradients(model)
    model.layers[0].set_reshard_after_forward(False)
    output = model(data(0))
    assert "layers.0" in resident(model) and "layers.1" not in resident(model)
    model.layers[0].reshard()
    assert "layers.0" not in resident(model)
    model.set_requires_gradient_sync(False)
    loss_of(output).backward()
    for flag in (True, False):
        model.set_reshard_after_backward(flag)
        loss_of(model(data(0))).backward()
        assert resident(model) == ([] if flag else ["Net", "layers.0"])
    model.reset_iter_state()
    torch.testing.assert_close(gradients(model), first)


@on_ranks()
def test_penalties_and_clipping_written_by_hand():
    def program(runtime):
        model = shard_by_layer(runtime, make_mesh())
        for module in (model, *model.layers):
            module.set_force_sum_reduction_for_comms(True)
            module.set_gradient_divide_factor(1.0)

        def backward(step):
            (loss_of(model(data(step))) + model.last.weight.pow(2).sum()).backward()
            model.layers[0].expand.weight.pow(2).sum().full_tensor().backward()
            squares = torch.tensor(sum(param.grad.pow(2).sum().item() for param in model.parameters()))
            squares += sum(param.grad.pow(2).sum() for param in model.parameters()).item()
            squares += sum(param.grad.norm().item() ** 2 for param in model.parameters())
            dist.all_reduce(squares)
            for param in model.parameters():
                param.grad.div_(squares.sqrt().item())

        return fit(model, backward, steps=[0])

    same_on_both(program)


@on_ranks()
def test_weights_that_are_asked_to_stay_serve_the_next_token():
    def program(runtime):
        model, outputs = shard_by_layer(runtime, make_mesh()), []
        model.layers[0].set_reshard_after_forward(False)
        for step in range(2):
            with torch.no_grad():
                outputs += [model(data(0)), model(data(1))]
            assert runtime is THEIRS or resident(model) == ["Net", "layers.0"]
            for module in (model, *model.layers):
                module.reshard() if runtime is THEIRS else None
            fit(model, steps=[step])
        return outputs

    same_on_both(program)


@pytest.mark.slow
@on_ranks()
def test_moving_a_started_model_and_compiling_its_blocks():
    mesh = make_mesh()

    def program(runtime):
        model = Net()
        for layer in model.layers if runtime is OURS else ():
            layer.compile(backend="aot_eager", fullgraph=True)
        fit(shard_by_layer(runtime, mesh, model), steps=[0])
        model.double().to("cpu", non_blocking=True).float()
        return fit(model)

    expected = same_on_both(program)

    def as_a_whole(runtime):
        model = shard_by_layer(runtime, mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
        compiled = torch.compile(model, backend="aot_eager")
        fit(model, lambda step: loss_of(compiled(data(step))).backward(), steps=[0])
        return fit(model, lambda step: loss_of(compiled(data(step))).backward())

    torch.testing.assert_close(run(as_a_whole, OURS), expected)


@on_ranks()
def test_refusals():
    mesh = make_mesh()
    model = shard_by_layer(OURS, mesh)
    for name in methods.REFUSED:
        with pytest.raises(HSDPError, match=rf"Net.{name}\(\) does not work"):
            getattr(model, name)(print)
    wrong = {
        "already sharded": lambda: fully_shard(model, mesh=mesh),
        "a module or a list": lambda: fully_shard([], mesh=mesh),
        "mesh, not 2": lambda: fully_shard(Layer(), mesh=2),
        "partial_dtensor": lambda: fully_shard(Layer(), mesh=mesh, dp_mesh_dims="shard"),
        "shard_placement_fn gave": lambda: fully_shard(
            Layer(), mesh=mesh, shard_placement_fn=lambda _: Shard(3)
        ),
        "finite number": lambda: model.set_gradient_divide_factor(0),
        "Copy it before": lambda: copy.deepcopy(model),
    }
    for message, call in wrong.items():
        with pytest.raises(HSDPError, match=message):
            call()
    kept = model.last.bias
    model.last.bias = nn.Parameter(distribute_tensor(torch.zeros(WIDTH), mesh, [Replicate()]))
    with pytest.raises(HSDPError, match=r"'last\.bias' was sharded as"):
        model(data(0))
    model.last.bias = kept
    fit(model)
    with torch.device("meta"):
        model = shard_by_layer(OURS, mesh)
    with pytest.raises(HSDPError, match="still on the meta device"):
        model(data(0).to(rank_device()))


@on_ranks()
def test_the_remedies_of_refusals_work():
    """Other tests follow the rest: a (replicate, shard) mesh, a tensor-parallel one, a valid placement."""
    mesh = make_mesh()

    def program(runtime):
        model = shard_by_layer(runtime, mesh, copy.deepcopy(plain := Net()))  # copied before fully_shard
        if runtime is THEIRS:
            for module in (*model.layers, model):
                module.set_all_reduce_hook(lambda grads: grads.mul_(0.5))

        def backward(step):
            loss_of(model(data(step))).backward()
            for param in model.parameters() if runtime is OURS else ():  # in place of the hook
                param.grad.mul_(0.5)

        return fit(model, backward), plain.state_dict()

    same_on_both(program)
    plain = Net()
    with torch.device("meta"):
        model = shard_by_layer(OURS, mesh)
    with pytest.raises(HSDPError, match=r"Call to_empty\(\) and give it values"):
        model(data(0))
    model.to_empty(device="cpu")
    model.load_state_dict(
        {name: distribute_tensor(each, mesh, [Shard(0)]) for name, each in plain.state_dict().items()}
    )
    torch.testing.assert_close(model(data(0)), plain(data(0)))
