"""A scheduler's SIGTERM: saving from its handler, and the loop that the docs show in place of that."""

import re
import signal

import pytest
import torch
import torch.distributed as dist
from launch import ROOT
from ranks import on_ranks
from resume_models import assert_same, net, train, weights
from torch.optim import SGD

from hsdp_runtime import HSDPError, hsdp, load, save
from hsdp_runtime.checkpoint import files


def terminate(*_):
    signal.raise_signal(signal.SIGTERM)


def job():
    model = hsdp(net())
    return model, SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize("place", ["forward", "backward", "before the step", "step", "another save"])
@on_ranks(2)
def test_a_handler_inside_a_step_is_refused_without_waiting_for_the_other_ranks(tmp_path, place):
    (model, optimizer), refusals = job(), []

    def handler(*_):
        with pytest.raises(HSDPError, match=r"inside a step.*only set a flag") as raised:
            save(tmp_path / "refused", model, optimizer)
        refusals.append(raised)

    def at(here):
        return lambda *_: terminate() if here == place and dist.get_rank() == 1 else None

    signal.signal(signal.SIGTERM, handler)
    model.blocks[0].up.register_forward_hook(at("forward"))
    model.blocks[1].up.register_full_backward_hook(at("backward"))
    optimizer.register_step_post_hook(at("step"))
    write = files._write_pieces
    files._write_pieces = lambda *args: at("another save")() or write(*args)

    model(torch.arange(4)).backward()
    at("before the step")()
    optimizer.step()
    optimizer.zero_grad()
    save(tmp_path / "run", model, optimizer)
    assert len(refusals) == dist.get_rank() and not (tmp_path / "refused").exists()


@on_ranks(2)
def test_a_handler_between_steps_saves(tmp_path):
    model, optimizer = job()
    signal.signal(signal.SIGTERM, lambda *_: save(tmp_path, model, optimizer, extra="saved"))
    train(model, optimizer, [0])
    terminate()
    assert load(tmp_path, *job()) == "saved"


@on_ranks(2)
def test_a_handler_between_steps_raises_if_another_rank_has_begun_the_next(tmp_path):
    (model, optimizer), errors = job(), []

    def handler(*_):
        with pytest.raises(HSDPError) as raised:
            save(tmp_path / "run", model, optimizer)
        errors.append(str(raised.value))

    signal.signal(signal.SIGTERM, handler)
    train(model, optimizer, [0])
    if dist.get_rank():
        terminate()
    else:
        with pytest.raises(HSDPError) as raised:
            train(model, optimizer, [1])
        errors.append(str(raised.value))
    assert "save()" in errors[0] and not (tmp_path / "run").exists()


@on_ranks(2)
def test_the_program_may_save_after_a_failed_backward_and_before_the_optimizer(tmp_path):
    model, optimizer = job()
    with model.blocks[0].up.register_full_backward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        train(model, optimizer, [0])
    save(tmp_path, model, optimizer)
    model(torch.arange(4)).backward()
    save(tmp_path, model, optimizer, extra="with gradients")
    assert load(tmp_path, *job()) == "with gradients"


@on_ranks(2)
def test_the_documented_loop_saves_one_step_on_all_ranks(tmp_path, monkeypatch):
    section = (ROOT / "docs/checkpoints.md").read_text().partition("## Saving on preemption")[2]
    (model, optimizer), (expected, its_optimizer) = job(), job()

    def train_step(step):
        if step == 2 and dist.get_rank() == 1:
            model.blocks[0].register_forward_hook(terminate)
        train(model, optimizer, [step])

    monkeypatch.chdir(tmp_path)
    names = {"model": model, "optimizer": optimizer, "device": "cpu", "start": 0, "steps": 9}
    exec(
        re.findall(r"```python(.*?)```", section, re.DOTALL)[0],
        globals() | names | {"train_step": train_step},
    )
    resumed, _ = job()
    assert load("runs/demo", resumed) == {"step": 3}
    train(expected, its_optimizer, range(3))
    assert_same(weights(resumed), weights(expected))
