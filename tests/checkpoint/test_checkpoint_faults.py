"""Killed ranks, full disks, damaged files and wrong arguments: all ranks raise, and nothing is lost."""

import itertools
import json
import multiprocessing
import os
import pickle
import resource
import shutil
import signal
import sys
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from resume_models import StatefulNet, assert_same, net, snapshot, train
from torch import nn
from torch.optim import SGD, AdamW
from training import weights

from hsdp_runtime import HSDPError, hsdp, load, save
from hsdp_runtime.checkpoint.manifest import Manifest, checksums, write_manifest

FORK = multiprocessing.get_context("fork")


def job(seed=0, **options):
    model = hsdp(net(seed, **options))
    optimizer = AdamW(model.parameters())
    train(model, optimizer, [seed])
    return model, optimizer


def subfolder(path):
    return path / (path / "hsdp-latest").read_text().strip()


@contextmanager
def refused(match, model, optimizer):
    before = snapshot(model, optimizer)
    with pytest.raises(HSDPError, match=match):
        yield
    assert_same(snapshot(model, optimizer), before)


def small(seed):
    torch.manual_seed(seed)
    return nn.Linear(2, 4)


def loaded_version(path):
    """The seed of the model at `path`, having checked that it is there in full."""
    model = small(100)
    seed = load(path, model)
    assert_same(weights(model), weights(small(seed)))
    return seed


def save_and_die(path, scratch, world, victim, deadly_call):
    """Save, with `kill -9` for `victim` before that one of its calls to the filesystem. How did each end?"""
    outcomes = FORK.Array("i", world)
    finished = FORK.Semaphore(0)

    def rank_main(rank):
        dist.init_process_group(
            "gloo", f"file://{scratch}/store{deadly_call}", timedelta(seconds=120), world, rank
        )
        model, calls = hsdp(small(2)), itertools.count()
        dist.barrier()

        def watch(event, args):
            touches = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir") and str(
                path
            ) in str(args[0])
            if touches and next(calls) == deadly_call:
                outcomes[rank] = 3
                finished.release()
                os.kill(os.getpid(), signal.SIGKILL)

        if rank == victim:
            sys.addaudithook(watch)
        try:
            save(path, model, extra=2)
            outcomes[rank] = 1
        except HSDPError:
            outcomes[rank] = 2
        finished.release()
        signal.pause()  # a survivor that exited would alert the others by closing its sockets

    ranks = [FORK.Process(target=rank_main, args=(rank,)) for rank in range(world)]
    for rank in ranks:
        rank.start()
    try:
        for _ in ranks:
            assert finished.acquire(timeout=30), f"some ranks hang: {list(outcomes)}"
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()
    return [{1: "saved", 2: "raised", 3: "killed"}[outcome] for outcome in outcomes]


@pytest.mark.slow
@pytest.mark.parametrize(("world", "victim"), [(2, 0), (5, 3)])
def test_a_rank_is_killed_at_every_point_of_a_save(tmp_path, world, victim):
    path, versions = tmp_path / "checkpoint", []
    for deadly_call in itertools.count():
        save(path, small(1), extra=1)
        assert len(list(path.iterdir())) == 2  # what the killed save left has gone
        outcomes = save_and_die(path, tmp_path, world, victim, deadly_call)
        if outcomes == ["saved"] * world:
            break
        assert outcomes == ["killed" if rank == victim else "raised" for rank in range(world)]
        versions.append(loaded_version(path))
    assert loaded_version(path) == 2
    # Only the first rank goes on, to remove old files, after the pointer has moved.
    assert versions == sorted(versions) and set(versions) == ({1, 2} if victim == 0 else {1})


@pytest.mark.parametrize("victim", [0, 1])
@on_ranks(2)
def test_a_full_disk_on_one_rank(tmp_path, victim):
    save(tmp_path, hsdp(small(1)), extra=1)
    model, limits = hsdp(small(2)), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (0, 3000):
        if dist.get_rank() == victim:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(HSDPError, match=f"on rank {victim}.*File too large"):
                save(tmp_path, model, extra=torch.full((2000,), dist.get_rank()))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        assert loaded_version(tmp_path) == 1
        assert len(list(tmp_path.iterdir())) == 2
    save(tmp_path, model, extra=2)
    assert loaded_version(tmp_path) == 2


def test_two_jobs_may_save_to_one_path_at_once(tmp_path):
    def saver():
        for _ in range(5):
            save(tmp_path, small(dist.get_rank()), extra=dist.get_rank())
            assert loaded_version(tmp_path) in (0, 1)

    run_ranks(saver, 2)


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@on_ranks(2)
def test_damage_to_any_file_is_named_before_anything_changes(tmp_path):
    save(tmp_path, *job())
    model, optimizer = job(1)
    files = [tmp_path / "hsdp-latest", *sorted(subfolder(tmp_path).iterdir())]
    assert len(files) == 5
    originals = {file: file.read_bytes() for file in files}
    for file, damage in itertools.product(files, [None, flip, lambda data: data[:-9], lambda data: b""]):
        dist.barrier()
        if dist.get_rank() == 0:
            file.write_bytes(damage(originals[file])) if damage else file.unlink()
        dist.barrier()
        with refused(file.name, model, optimizer):
            load(tmp_path, model, optimizer)
        if dist.get_rank() == 0:
            file.write_bytes(originals[file])
    load(tmp_path, model, optimizer)
    assert_same(weights(model), weights(job()[0]))


def test_a_newer_format_is_refused(tmp_path):
    save(tmp_path, small(1))
    file = subfolder(tmp_path) / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 4}))
    with pytest.raises(HSDPError, match=r"manifest\.json.*newer format version 4"):
        load(tmp_path, small(1))


@pytest.mark.parametrize("name", [".metadata", "__0_0_0.distcp"])
def test_loading_runs_no_code_even_where_the_checksums_match(tmp_path, name):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save(tmp_path, small(1))
    folder = subfolder(tmp_path)
    manifest = Manifest(folder)
    with open(folder / name, "r+b") as file:
        pickle.dump(MakesAFolder(), file, protocol=2)
    write_manifest(folder, [0], [0], manifest.files | {name: checksums(folder / name)})
    with pytest.raises(HSDPError, match="mkdir"):
        load(tmp_path, small(1))
    assert not (tmp_path / "made").exists()


@on_ranks(2)
def test_a_different_model_or_optimizer_is_named_before_anything_changes(tmp_path):
    def untied():
        model = net()
        model.head.weight = nn.Parameter(torch.zeros(11, 5))
        return model

    def counts_in_floats():
        model = net()
        model.seen = model.seen.float()
        return model

    model, optimizer = job(1)
    for saved, match in [
        (net(depth=1), "it lacks 'blocks.1.up.weight' and 3 more"),
        (net(depth=3), "this one lacks 'blocks.2.up.weight'"),
        (net(width=4), r"'shift' is torch.float32 of shape \[1, 4\]"),
        (untied(), "'head.weight' is tied to 'embed.weight'"),
        (counts_in_floats(), "'seen' is torch.float32"),
        (net(), "0 optimizer"),
    ]:
        save(tmp_path, hsdp(saved))
        with refused(match, model, optimizer):
            load(tmp_path, model, optimizer)

    source = hsdp(net())
    first, *others = source.parameters()
    for saved, match in [
        (SGD(source.parameters()), "is SGD, but this one is AdamW"),
        (AdamW([{"params": [first]}, {"params": others}]), "2 param_groups"),
        (AdamW(others), "saved optimizer lacks 'gain'"),
    ]:
        save(tmp_path, source, saved)
        with refused(match, model, optimizer):
            load(tmp_path, model, optimizer)

    save(tmp_path, *job())
    with refused("this optimizer lacks 'gain'", model, optimizer):
        load(tmp_path, model, AdamW(list(model.parameters())[1:]))


@on_ranks(2)
def test_one_ranks_mistake_raises_on_all_and_keeps_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("hsdp_runtime.checkpoint.folder._VISIBLE_WITHIN_SECONDS", 0.05)
    path, (model, optimizer), is_odd = tmp_path / "checkpoint", job(), dist.get_rank() == 1
    save(path, model, optimizer, extra="kept")
    (tmp_path / "file").touch()
    good = {"path": path, "model": model, "optimizer": optimizer}
    for wrong, match in [
        ({"extra": {"hook": [print]}}, "on rank 1: 'extra.hook.0' is a builtin"),
        ({"extra": optimizer}, r"Pass its state_dict\(\)"),
        ({"extra": torch.empty(1, device="meta")}, "'extra' is on the meta device"),
        ({"path": tmp_path / "elsewhere"}, "same path on every rank"),
        ({"path": None}, "must name a folder"),
        ({"optimizer": {"step": 1}}, "must be an Optimizer"),
        ({"optimizer": SGD(small(0).parameters())}, "not in the model"),
        ({"optimizer": None}, "Only some ranks"),
        ({"keep": 0}, "keep must be"),
        ({"keep": "2"}, "keep must be"),
        ({"wait": "no"}, "wait must be"),
        ({"wait": False}, "Some ranks passed wait=False"),
    ]:
        with refused(match, model, optimizer):
            save(**good | (wrong if is_odd else {}))
    with refused("is a file", model, optimizer):
        save(tmp_path / "file", model)
    with refused("no checkpoint at", model, optimizer):
        load(tmp_path / "nothing", model)
    with refused("on rank 1.*manifest.json' is missing", model, optimizer):
        load(tmp_path / "elsewhere" if is_odd else path, model)
    with pytest.raises(HSDPError, match=r"needs an nn\.Module"):
        save(model, path)
    assert load(path, model, optimizer) == "kept"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint", "file"]


@on_ranks(2)
def test_state_that_is_not_ready_is_refused(tmp_path):
    with torch.device("meta"):
        blank = StatefulNet()
    with pytest.raises(HSDPError, match="'gain' was built on the meta device"):
        save(tmp_path, hsdp(blank))
    blank.to_empty(device="cpu")
    for param in blank.parameters():
        nn.init.zeros_(param)
    with pytest.raises(HSDPError, match="'seen' was built on the meta device"):
        save(tmp_path, blank)

    model, optimizer = job()
    with model.unsharded(), pytest.raises(HSDPError, match=r"outside `with model\.unsharded"):
        save(tmp_path, model)
    with model.no_sync():
        model(torch.arange(4)).backward()
    with pytest.raises(HSDPError, match="pending from no_sync"):
        save(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())


def test_a_model_that_refuses_its_extra_state_is_reported_as_loaded_in_part(tmp_path, monkeypatch):
    save(tmp_path, net())
    monkeypatch.setattr(StatefulNet, "set_extra_state", lambda self, state: state["version"])
    with pytest.raises(HSDPError, match=r"loaded in part: KeyError\('version'\)"):
        load(tmp_path, net())


def test_other_files_at_the_path_are_left_alone(tmp_path):
    path = tmp_path / "run"
    save(path, small(1), extra=1)
    old = subfolder(path)
    shutil.copytree(old, path / "best")
    (path / "hsdp-0123456789abcdef").symlink_to(path / "best")
    theirs = [path / "manifest.json", path / "latest", path / "__0_0.distcp", old / "notes.txt"]
    for file in theirs:
        file.write_text("theirs")
    save(path, small(2), extra=2)
    assert all(file.read_text() == "theirs" for file in theirs)
    assert list(old.iterdir()) == [old / "notes.txt"]
    assert (loaded_version(path), loaded_version(path / "best")) == (2, 1)


def test_a_failed_save_keeps_the_subfolder_of_a_damaged_pointer(tmp_path, monkeypatch):
    save(tmp_path, small(1), extra=1)
    old = subfolder(tmp_path)
    (tmp_path / "hsdp-latest").write_text("")
    monkeypatch.setattr(os, "replace", lambda *_: 1 / 0)
    with pytest.raises(HSDPError, match="ZeroDivisionError"):
        save(tmp_path, small(2), extra=2)
    assert loaded_version(old) == 1
