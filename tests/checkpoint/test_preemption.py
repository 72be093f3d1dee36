"""A scheduler's SIGTERM: saving from its handler. tests/manual runs the loop that the docs advise instead."""

import signal

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from resume_models import net, train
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
