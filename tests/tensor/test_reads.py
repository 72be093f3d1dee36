"""Reads of sharded tensors that some ranks make late, or not at all. They give the right number, or raise."""

import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from ranks import host_messages, on_ranks, run_ranks, vanish
from torch import nn
from training import compare, data, full, loss_of, make_mesh, sgd, weights, with_gradients

from hsdp_runtime import HSDPError, full_state_dict, save
from hsdp_runtime.host.watchdog import Watch


@pytest.fixture(autouse=True)
def eager_witnesses(monkeypatch):
    """The pauses decide only when a rank asks the others, so the results must hold with none."""
    monkeypatch.setattr("hsdp_runtime.host.link.FIRST_LOOK_SECONDS", 0.002)
    monkeypatch.setattr("hsdp_runtime.host.link.LONGEST_PAUSE_SECONDS", 0.02)


READS = [
    torch.norm,
    torch.std,
    lambda tensor: tensor[-1, 0],
    lambda tensor: tensor.abs().max(),
    lambda tensor: (tensor.float() ** 2).sum(dim=1).mean(),
    lambda tensor: (data(0) @ tensor).sum(),
    lambda tensor: torch.tensor(tensor.tolist()).median(),
]


@pytest.mark.parametrize("then", ["step", "clip", "stock clip", "scale", "zero_grad"])
@pytest.mark.parametrize(
    ("device", "shape"), [("cpu", (3,)), pytest.param("npu", (2, 2), marks=pytest.mark.slow)]
)
def test_a_log_on_one_rank_has_the_right_numbers(then, device, shape):
    def loop(t):
        model, logged = t.net(), []
        optimizer = sgd(model)

        def log(tensor, rank):
            logged.extend(read(tensor.detach()).item() for read in READS if dist.get_rank() == rank)

        for step in range(2):
            loss = loss_of(model(data(step)))
            log(model.first.weight, 0)
            loss.backward()
            t.average(model)
            log(model.last.weight.grad, 0)
            log(model.first.weight.grad, 2)
            if then == "clip":
                t.clip(model, 0.1)
            elif then == "stock clip":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif then == "scale":
                model.last.weight.grad.mul_(0.5)
            elif then == "zero_grad":
                model.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
            log(model.last.weight, step)
            model.last.weight.data.clamp_(-0.3, 0.3)
        model(data(9))
        return weights(model), logged

    run_ranks(lambda: compare(loop, make_mesh(*shape), [3], atol=1e-5), sum(shape), device=device)


@pytest.mark.parametrize("late", [0, 2])
@on_ranks(3)
def test_a_read_waits_however_often_the_others_have_asked_for_the_late_rank(late, monkeypatch):
    plain, model = with_gradients()
    asked, answer = threading.Semaphore(0), Watch.answer
    monkeypatch.setattr(Watch, "answer", lambda *args: (answer(*args), asked.release())[0])
    for _ in range(2):
        for _ in range(10 * (dist.get_rank() == late)):
            asked.acquire()
        assert model.last.weight.sum().item() == pytest.approx(plain.last.weight.sum().item())


@pytest.mark.parametrize("send", ["batch", "plain"])
@on_ranks(3)
def test_messages_between_other_ranks_are_no_proof_that_they_have_gone_past(send, monkeypatch):
    plain, model = with_gradients()
    rank, asked, answer = dist.get_rank(), threading.Semaphore(0), Watch.answer
    monkeypatch.setattr(Watch, "answer", lambda *args: (answer(*args), asked.release())[0])

    def exchange():
        operation, message = dist.isend if rank == 1 else dist.irecv, torch.ones(1)
        if send == "batch":
            return dist.batch_isend_irecv([dist.P2POp(operation, message, 3 - rank)])[0].wait()
        return operation(message, 3 - rank).wait()

    def dawdle(work):
        for _ in range(10):
            asked.acquire()
        return work

    if rank:
        exchange()
    # Rank 1 is slow to return from a collective that rank 0 has left, and gloo has counted its message.
    all_reduce = dist.ProcessGroup.allreduce
    if rank == 1:
        monkeypatch.setattr(dist.ProcessGroup, "allreduce", lambda *args: dawdle(all_reduce(*args)))
    dist.all_reduce(torch.ones(1))
    assert model.last.weight.sum().item() == pytest.approx(plain.last.weight.sum().item())


CALLS = {
    "norm": lambda model, path: model.last.weight.grad.norm().item(),
    "torch.save": lambda model, path: torch.save(model.state_dict(), io.BytesIO()),
    "pickled copy": lambda model, path: pickle.dumps(model.last.weight.detach().cpu().clone()),
    "full_state_dict": lambda model, path: full_state_dict(model),
    "save": lambda model, path: save(path, model),
    "forward": lambda model, path: model(data(0)),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("npu", marks=pytest.mark.slow)])
def test_a_call_on_one_rank_raises_while_the_others_wait_in_a_barrier_and_training_goes_on(device, tmp_path):
    def loop(t):
        model = t.net()
        loss_of(model(data(0))).backward()
        for reader, call in enumerate(CALLS.values()):
            if t.sharded and dist.get_rank() == reader % 3:
                with pytest.raises(HSDPError, match=r"test_reads\.py:\d+.*has gone on to a barrier"):
                    call(model, tmp_path)
            dist.barrier()
        model.zero_grad()
        return t.fit(model)

    run_ranks(lambda: compare(loop, make_mesh(), [3]), 3, device=device)


@on_ranks(2)
def test_a_file_written_by_one_rank_holds_the_whole_model():
    plain, model = with_gradients()
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), file := io.BytesIO())
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), plain.state_dict())
    model(data(0))


@on_ranks(2)
def test_what_the_others_cannot_serve_is_refused():
    _, model = with_gradients()
    optimizer = sgd(model)
    average = model.last.weight.detach().clone()
    optimizer.step()
    if dist.get_rank() == 0:
        for tensor in (average, optimizer.state[model.last.weight]["momentum_buffer"]):
            with pytest.raises(HSDPError, match=r"computed from 'last\.weight'.*not all ranks run it"):
                tensor.norm().item()
    model(data(0))
    assert average.norm().item() == pytest.approx(full(average).norm().item())


@on_ranks(2)
def test_a_dead_peer_is_reported_as_dead():
    _, model = with_gradients()
    if dist.get_rank():
        vanish()
    with pytest.raises(HSDPError, match=r"test_reads\.py.*Rank 1 has died"):
        model.last.weight.norm().item()


@on_ranks(2)
def test_a_read_on_a_background_thread_is_refused():
    _, model = with_gradients()
    errors = []

    def read():
        with pytest.raises(HSDPError, match="background thread") as caught:
            model.last.weight.norm().item()
        errors.append(caught)

    (thread := threading.Thread(target=read)).start()
    thread.join()
    assert errors


@on_ranks(2)
def test_reads_inside_join_are_whole():
    plain, model = with_gradients()
    model.zero_grad()
    with model.join():
        for micro in range(dist.get_rank()):
            loss_of(model(data(micro))).backward()
        assert model.last.weight.norm().item() == pytest.approx(plain.last.weight.norm().item())
        if dist.get_rank() == 0:
            assert model.first.weight.norm().item() == pytest.approx(plain.first.weight.norm().item())
        loss_of(model(data(2)) @ model.first.weight.T).backward()


@pytest.mark.parametrize("keeps_a_view", [False, True])
@on_ranks(2)
def test_a_hook_after_the_step_logs_on_one_rank(keeps_a_view):
    _, model = with_gradients()
    if keeps_a_view:  # its unit is then gathered right after the step
        model.first.register_forward_hook(lambda module, *_: setattr(module, "view", module.weight.detach()))
        loss_of(model(data(0))).backward()
    optimizer, weight, logged = sgd(model), model.last.weight, []
    optimizer.register_step_post_hook(lambda *_: dist.get_rank() or logged.append(weight.norm().item()))
    optimizer.step()
    model(data(0))
    expected = full(weight).norm().item()
    assert logged == ([] if dist.get_rank() else [pytest.approx(expected)])


@on_ranks(2)
def test_compiled_code_gets_whole_numbers():
    plain, model = with_gradients()
    statistics = torch.compile(lambda x: (x * 2).norm() + x.abs().max() / x.std(), backend="aot_eager")
    expected = statistics(plain.last.weight.detach()).item()
    assert statistics(model.last.weight.detach()).item() == pytest.approx(expected)


@on_ranks(4)
def test_a_read_costs_a_few_small_messages_and_nothing_in_the_store(monkeypatch):
    _, model = with_gradients()
    monkeypatch.setattr("hsdp_runtime.host.link.FIRST_LOOK_SECONDS", 1000)
    store = dist.distributed_c10d._get_default_store()
    dist.barrier()
    keys, sizes = store.num_keys(), host_messages(lambda: model.last.weight.norm().item())
    assert store.num_keys() == keys and 0 < len(sizes) <= 3 and max(sizes) < 200
    dist.barrier()
