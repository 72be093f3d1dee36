"""The result of `build_optimizer` behaves as any torch optimizer does."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from optim_support import (
    OddShapes,
    assert_same_weights,
    backward,
    batch,
    local,
    local_state,
    pair,
    sharded,
    train,
)
from ranks import on_ranks
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate
from torch.optim.optimizer import register_optimizer_step_post_hook
from training import EXACT, full

from hsdp_runtime import HSDPError, OptimizerSwapConfig, build_optimizer, hsdp

SWAP = OptimizerSwapConfig(True, 3, 0)
EVERYTHING = {"fp32_main_params": True, "swap": SWAP}


class Normalised(optim.Optimizer):
    """Needs whole tensors, and has a method and settings of its own."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and closure()
        for group in self.param_groups:
            group["count"] += 1
            for param in (param for param in group["params"] if param.grad is not None):
                if param not in self.state:
                    self.state[param] = {"total": torch.zeros_like(param)}
                total = self.state[param]["total"].add_(param.grad)
                param.sub_(total / total.square().sum().sqrt() * group["lr"])
        return loss

    @torch.no_grad()
    def halve(self):
        for param in self.param_groups[0]["params"]:
            param.mul_(0.5)


@on_ranks(2)
def test_groups_schedulers_closures_and_hooks():
    plain, model = pair()
    for each, build in (
        (plain, optim.AdamW),
        (model, lambda groups: build_optimizer(groups, optim.AdamW, swap=SWAP)),
    ):
        optimizer = build([{"params": each.blocks.named_parameters(), "weight_decay": 0.5}])
        optimizer.add_param_group({"params": each.head.named_parameters(), "lr": 0.1})
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.02], total_steps=4)
        seen = []
        with register_optimizer_step_post_hook(lambda stepped, *_, seen=seen: seen.append(stepped)):
            for step in range(3):
                each.zero_grad()
                assert optimizer.step(lambda each=each, step=step: backward(each, step) or 7) == 7
                scheduler.step()
        assert seen == [optimizer] * 3
        assert optimizer.param_groups[1]["params"][0] is each.head.weight
        assert optimizer.param_groups[1]["param_names"] == ["weight", "bias"]
    assert_same_weights(model, plain)


@on_ranks(3)
def test_other_optimizers_give_the_unsharded_result():
    for optimizer_class in (Normalised, optim.Adafactor):
        plain, model = pair()
        reference, optimizer = optimizer_class(plain.parameters()), build_optimizer(model, optimizer_class)
        train(plain, reference, range(3))
        train(model, optimizer, range(2))
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        train(model, optimizer, [2])
        assert_same_weights(model, plain)
        assert optimizer.param_groups[0].get("count") == reference.param_groups[0].get("count")


@on_ranks(2)
def test_an_optimizer_s_own_methods_reach_the_weights():
    plain, model = pair(torch.bfloat16)
    build_optimizer(model, Normalised, fp32_main_params=True).halve()
    assert torch.equal(full(model.first.weight), plain.first.weight / 2)


@on_ranks(2)
def test_a_closure_sees_each_trial_of_lbfgs():
    plain = nn.Linear(7, 4).bfloat16()
    model = hsdp(copy.deepcopy(plain))
    for each in (plain, model):
        optimizer = build_optimizer(each, optim.LBFGS, max_iter=3, fp32_main_params=True)
        losses = []

        def closure(each=each, losses=losses):
            each.zero_grad()
            losses.append(each(batch(0, 0).bfloat16()).float().square().mean())
            losses[-1].backward()
            return losses[-1].detach()

        optimizer.step(closure)
        assert losses[2] < losses[1] < losses[0]
    assert_same_weights(model, plain)


@on_ranks(2)
def test_a_step_between_forward_and_backward_is_noticed():
    model = sharded()
    optimizer = build_optimizer(model, optim.SGD)
    backward(model, 0)
    loss = model(batch(1))
    optimizer.step()
    with pytest.raises(RuntimeError, match=r"in.?place"):
        loss.backward()


@on_ranks(2)
def test_state_resumes_bit_for_bit_with_or_without_swap():
    for saving, loading in ((None, SWAP), (SWAP, None)):
        model, resumed = sharded(torch.bfloat16), sharded(torch.bfloat16)
        optimizer = build_optimizer(model, optim.AdamW, lr=0.01, fp32_main_params=True, swap=saving)
        assert all(list(state) == ["main_param"] for state in optimizer.state_dict()["state"].values())
        train(model, optimizer, range(2))
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()))
        assert all(
            saved["state"][1][key].shape == [*model.parameters()][1].shape
            for key in ("exp_avg", "main_param")
        )
        fresh = build_optimizer(resumed, optim.AdamW, fp32_main_params=True, swap=loading)
        resumed.load_state_dict(model.state_dict())
        fresh.load_state_dict(saved)
        train(model, optimizer, range(2, 4))
        train(resumed, fresh, range(2, 4))
        torch.testing.assert_close(local_state(fresh), local_state(optimizer), **EXACT)


@on_ranks(2)
def test_state_loads_from_an_unsharded_run_with_the_other_precision():
    for had_main in (False, True):
        plain, model = pair(torch.bfloat16)
        reference = build_optimizer(plain, optim.AdamW, fp32_main_params=had_main)
        train(plain, reference, [0])
        optimizer = build_optimizer(model, optim.AdamW, fp32_main_params=not had_main, swap=SWAP)
        optimizer.load_state_dict(reference.state_dict())
        state = optimizer.state_dict()["state"][1]
        dtype = torch.bfloat16 if had_main else torch.float32
        expected = reference.state[plain.blocks[0][0].weight]["exp_avg"].to(dtype)
        torch.testing.assert_close(full(state["exp_avg"]), expected, **EXACT)
        assert ("main_param" in state) != had_main
        train(model, optimizer, [1])
        assert optimizer.state[model.gain]["step"] == 2 and reference.state[plain.gain]["step"] == 1


@on_ranks(2)
def test_torch_s_checkpoint_helpers(tmp_path):
    model = sharded(torch.bfloat16)
    optimizer = build_optimizer(model, optim.AdamW, **EVERYTHING)
    train(model, optimizer, range(3))
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
    for options in (StateDictOptions(), StateDictOptions(full_state_dict=True)):
        resumed = sharded(torch.bfloat16)
        fresh = build_optimizer(resumed, optim.AdamW, **EVERYTHING)
        if options.full_state_dict:
            weights, state = get_state_dict(model, optimizer, options=options)
        else:
            weights, state = get_state_dict(resumed, fresh)
            dcp.load({"0": weights, "1": state}, checkpoint_id=tmp_path)
        set_state_dict(resumed, fresh, model_state_dict=weights, optim_state_dict=state, options=options)
        torch.testing.assert_close(local_state(fresh), local_state(optimizer), **EXACT)


@on_ranks(2)
def test_views_of_flat_buffers_can_be_copied_and_pickled():
    model = sharded()
    backward(model, 0)
    tensors = [model.state_dict()["first.bias"], model.first.bias.grad]
    assert all(local(tensor).storage_offset() for tensor in tensors)
    for copies in (copy.deepcopy(tensors), pickle.loads(pickle.dumps(tensors))):
        torch.testing.assert_close([*map(full, copies)], [*map(full, tensors)], **EXACT)


@on_ranks(2)
def test_copies_train_on_by_themselves():
    for model, duplicate in (
        (sharded(torch.bfloat16), copy.deepcopy),
        (OddShapes().bfloat16(), lambda both: pickle.loads(pickle.dumps(both))),
    ):
        optimizer = build_optimizer(model, optim.AdamW, **EVERYTHING)
        train(model, optimizer, [0])
        twin, twin_optimizer = duplicate((model, optimizer))
        train(model, optimizer, [1, 2])
        train(twin, twin_optimizer, [1, 2])
        torch.testing.assert_close(local_state(twin_optimizer), local_state(optimizer), **EXACT)
        assert_same_weights(twin, model, **EXACT)


@on_ranks(2)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing():
    model = sharded(torch.bfloat16)
    optimizer = build_optimizer(model, optim.AdamW, **EVERYTHING)
    train(model, optimizer, [0])
    good = copy.deepcopy(optimizer.state_dict())
    train(model, optimizer, [1])
    before, last = local_state(optimizer), good["state"][4]
    faults = [
        ({}, "needs an optimizer's state_dict"),
        ({**good, "param_groups": good["param_groups"] * 2}, "same parameter groups"),
        ({**last, "exp_avg": local(last["exp_avg"])}, "'exp_avg' of 'blocks.0.2.bias'"),
        ({**last, "main_param": last["main_param"].redistribute(placements=[Replicate()])}, "Replicate"),
        ({"momentum_buffer": last["exp_avg"]}, "AdamW needs"),
        ({**last, "step": "many"}, "AdamW refused the saved state"),
    ]
    for fault, complaint in faults:
        is_whole = not fault or "state" in fault
        with pytest.raises(HSDPError, match=complaint):
            optimizer.load_state_dict(fault if is_whole else {**good, "state": {**good["state"], 4: fault}})
        torch.testing.assert_close(local_state(optimizer), before, **EXACT)
    train(model, optimizer, [2])


def test_state_dict_hooks_run():
    optimizer, calls = build_optimizer(OddShapes(), optim.SGD, lr=0.5), []
    saved = optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: calls.append(loaded.param_groups[0]["lr"]))
    optimizer.load_state_dict({"inner": saved})
    assert calls == [0.5]


@on_ranks(2)
def test_an_optimizer_from_before_hsdp_is_refused():
    model = OddShapes()
    optimizer = build_optimizer(model, optim.SGD)
    with pytest.raises(HSDPError, match="before hsdp"):
        train(hsdp(model), optimizer, [0])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda model: build_optimizer(model, "AdamW"), "must be a class"),
        (lambda model: build_optimizer(model, optim.SGD, fp32_main_params="no"), "True or False"),
        (lambda model: build_optimizer(model, optim.SGD, betas=(0, 0)), "SGD refused.*betas"),
        (lambda model: build_optimizer(model, optim.SGD, differentiable=True), "differentiable"),
        (lambda model: build_optimizer(model, optim.Muon), "Muon refused.*2D"),
        (lambda model: build_optimizer([], optim.SGD), "no parameters"),
        (lambda model: build_optimizer(model.gain, optim.SGD), "not Parameter"),
        (lambda model: build_optimizer([model], optim.SGD), "number 0 is OddShapes"),
        (lambda model: build_optimizer([model.gain * 2], optim.SGD), "computed"),
        (lambda model: build_optimizer([{"lr": 1}], optim.SGD), "'params'"),
        (lambda model: build_optimizer([{"params": {model.gain}}], optim.SGD), "A set"),
        (
            lambda model: build_optimizer(model, optim.SGD).add_param_group({"params": model.gain}),
            "more than one",
        ),
    ],
)
def test_bad_arguments_are_refused(call, complaint):
    with pytest.raises(HSDPError, match=complaint):
        call(OddShapes())
