"""Checkpoints as a cluster meets them: several kept, copied to each host, on NFS, and from many ranks."""

import itertools
import json
import os
import shutil
import struct
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks, vanish
from resume_models import assert_same, net
from torch import nn
from training import weights

from hsdp_runtime import HSDPError, hsdp, load, save
from hsdp_runtime.checkpoint import files, locks, manifest
from hsdp_runtime.host.channel import HostChannel


def kept(path):
    return sorted(each for each in path.iterdir() if each.is_dir())


def constant(value):
    model = nn.Linear(16, 16, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def test_keep_holds_the_latest(tmp_path):
    for step, keep, expected in [
        (1, 3, [1]),
        (2, 3, [1, 2]),
        (3, 3, [1, 2, 3]),
        (4, 3, [2, 3, 4]),
        (5, 2, [4, 5]),
    ]:
        save(tmp_path, constant(step), extra=step, keep=keep)
        assert [load(folder, constant(0)) for folder in kept(tmp_path)] == expected
    # A save that was killed just before it moved the pointer does not count, and a failed one costs nothing.
    shutil.copytree(kept(tmp_path)[0], tmp_path / "hsdp-000006-0123456789abcdef")
    with pytest.raises(HSDPError):
        save(tmp_path, constant(0), extra=print, keep=2)
    save(tmp_path, constant(7), extra=7, keep=2)
    assert [load(folder, constant(0)) for folder in kept(tmp_path)] == [5, 7]
    assert load(tmp_path, constant(0)) == 7


def steps_at(path):
    return [load(folder, constant(0)) for folder in kept(path)]


def test_keep_defaults_to_what_the_path_kept_before(tmp_path):
    for step, keep, expected in [
        (1, None, [1]),
        (2, None, [2]),
        (3, 3, [2, 3]),
        (4, None, [2, 3, 4]),
        (5, None, [3, 4, 5]),
        (6, 1, [6]),
        (7, None, [7]),
    ]:
        save(tmp_path, constant(step), extra=step, keep=keep)
        assert steps_at(tmp_path) == expected


def test_a_path_with_no_record_of_keep_holds_as_many_as_it_has(tmp_path):
    for name in ("format_1", "format_2"):
        shutil.copytree(Path(__file__).parent / name, tmp_path, dirs_exist_ok=True)
    for step in (1, 2, 3):
        save(tmp_path, constant(step), extra=step)
    assert steps_at(tmp_path) == [2, 3]


@pytest.mark.parametrize("failing", ["_write_pieces", "write_manifest"])
def test_a_save_that_fails_removes_no_checkpoint(tmp_path, monkeypatch, failing):
    for step in (1, 2, 3):
        save(tmp_path, constant(step), extra=step, keep=3)
    monkeypatch.setattr(files, failing, lambda *_: 1 / 0)
    with pytest.raises(HSDPError, match="ZeroDivisionError"):
        save(tmp_path, constant(4), keep=1)
    assert steps_at(tmp_path) == [1, 2, 3]


def test_what_a_killed_first_save_left_goes_before_the_next_writes(tmp_path, monkeypatch):
    def killed():
        files._merge_receipts = lambda *_: vanish()
        save(tmp_path, constant(1))

    run_ranks(killed, 1)
    (left,) = kept(tmp_path)
    monkeypatch.setattr(files, "_write_pieces", lambda *_: 1 / 0)
    with pytest.raises(HSDPError, match="ZeroDivisionError"):
        save(tmp_path, constant(2))
    assert not left.exists() and not kept(tmp_path)


@pytest.mark.parametrize("call", [save, load])
def test_waiting_for_another_jobs_lock_ends_at_the_timeout(tmp_path, monkeypatch, call):
    save(tmp_path, constant(1), extra=1)
    monkeypatch.setattr(locks, "job_timeout", lambda *_: timedelta(seconds=0.05))

    def on_rank():
        with pytest.raises(HSDPError, match="Another process has held the lock"):
            call(tmp_path, hsdp(constant(2)))

    with locks.locked(tmp_path, 0, exclusive=True):
        run_ranks(on_rank)
    assert steps_at(tmp_path) == [1]


def test_a_checkpoint_of_format_1_counts_as_the_oldest(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
    (old,) = kept(tmp_path)
    for survives in (True, False):
        save(tmp_path, constant(1), keep=2)
        assert (old.exists(), len(kept(tmp_path))) == (survives, 2)


def change_a_weight(file, value):
    data = file.read_bytes()
    assert struct.pack("f", value) * 8 in data
    file.write_bytes(data.replace(struct.pack("f", value) * 8, struct.pack("f", -1) * 8, 1))


@on_ranks(2)
def test_damage_names_the_latest_checkpoint_that_is_whole(tmp_path):
    def damaged(damage, match):
        dist.barrier()
        if dist.get_rank() == 0:
            damage()
        dist.barrier()
        with pytest.raises(HSDPError, match=match) as raised:
            load(tmp_path, model)
        return str(raised.value)

    for step in (1, 2, 3):
        save(tmp_path, hsdp(constant(step)), extra=step, keep=3)
    model, (first, second, third) = hsdp(constant(0)), kept(tmp_path)
    damaged(lambda: change_a_weight(third / "__1_0_0.distcp", 3), f"__1_0_0.* '{second}' is whole")
    damaged(lambda: change_a_weight(second / "__1_0_0.distcp", 2), f"'{first}' is whole")
    damaged((third / "manifest.json").unlink, f"manifest.json' is missing. '{first}' is whole")
    damaged((tmp_path / "hsdp-latest").unlink, f"hsdp-latest' is missing. '{first}' is whole")
    assert load(first, model) == 1
    assert "whole" not in damaged((first / ".metadata").unlink, "is missing").replace(str(tmp_path), "")


@pytest.mark.parametrize("block_bytes", [100, 2**24])
@on_ranks(2)
def test_a_rank_verifies_its_hosts_own_copy(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(manifest, "_BLOCK_BYTES", block_bytes)
    save(tmp_path / "old", hsdp(constant(2)))
    save(tmp_path / "new", hsdp(constant(1)))
    (old,), (new,), rank = kept(tmp_path / "old"), kept(tmp_path / "new"), dist.get_rank()
    model, own = hsdp(constant(0)), tmp_path / f"host{rank}"
    for victim in (0, 1):
        for damage, match in [
            (lambda file: change_a_weight(file, 1), "distcp' is corrupted"),
            (lambda file: shutil.copy(old / file.name, file), "distcp' is corrupted"),  # a copy cut short
            (lambda file: shutil.copytree(old, own, dirs_exist_ok=True), "of another checkpoint"),
            (lambda file: (own / ".metadata").write_bytes(b"."), "metadata' is truncated"),
        ]:
            shutil.copytree(new, own, dirs_exist_ok=True)
            if rank == victim:
                damage(own / f"__{rank}_0_0.distcp")
            with pytest.raises(HSDPError, match=match):
                load(own, model)
    assert_same(weights(model), weights(constant(0)))
    load(shutil.copytree(new, own, dirs_exist_ok=True), model)
    assert_same(weights(model), weights(constant(1)))


@on_ranks(4)
def test_a_rank_checks_little_more_than_its_own_share(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "_BLOCK_BYTES", 2**12)
    model, hashed, sha256_of = hsdp(nn.Linear(1024, 1024)), [], manifest.sha256_of
    save(tmp_path, model)
    monkeypatch.setattr(manifest, "sha256_of", lambda *args: hashed.append(args[2]) or sha256_of(*args))
    load(tmp_path, model)
    assert 2**20 < sum(hashed) < 1.1 * 2**20


@on_ranks(2)
def test_files_that_show_late_on_nfs_are_waited_for(tmp_path, monkeypatch):
    model, exists, first_asked = hsdp(net()), Path.exists, {}

    def remembers_a_miss(path):
        is_anothers = path.name == "__1.json" if dist.get_rank() == 0 else tmp_path in path.parents
        if is_anothers and next(first_asked.setdefault(path, itertools.count())) < 3:
            return False
        return exists(path)

    monkeypatch.setattr(Path, "exists", remembers_a_miss)
    save(tmp_path, model, extra="saved")
    assert load(tmp_path, model) == "saved"
    assert len(first_asked) >= 1 + dist.get_rank()


def test_messages_do_not_grow_with_the_ranks(tmp_path):
    def received():
        model, sizes, distinct = hsdp(net()), [], HostChannel.distinct
        model.seen += dist.get_rank()
        torch.manual_seed(dist.get_rank())

        def count(*args):
            found = distinct(*args)
            sizes.append(len(json.dumps([value for value, _ in found])))
            return found

        HostChannel.distinct, HostChannel.share = count, None
        descriptors = len(os.listdir("/proc/self/fd"))
        save(tmp_path, model, extra=dist.get_rank())
        assert load(tmp_path, model) == dist.get_rank()
        assert len(os.listdir("/proc/self/fd")) == descriptors
        return sum(sizes)

    assert run_ranks(received, 6)[0] == run_ranks(received, 2)[0] > 0
