"""verl's SFT trainer by its own command line, and its FSDP2 engine as a colocated rollout uses it."""

from functools import partial

import pytest
import torch
from jobs import RUNTIMES, SCRIPTS, run, torchrun
from outcomes import BF16, Outcome, assert_alike, columns, compare, read_lines, read_weights

OPTIONS = """
    engine.strategy=fsdp2 engine.use_torch_compile=false model.use_remove_padding=false
    +model.override_config.attn_implementation=sdpa optim.lr=1e-2 data.train_batch_size=8 data.num_workers=0
    data.use_dynamic_bsz=false data.micro_batch_size_per_gpu=2 trainer.total_training_steps=4
    trainer.save_freq=2 trainer.default_local_dir=out trainer.logger=[file]
    checkpoint.save_contents=[model,optimizer,extra,hf_model]
"""


def run_job(inputs, runtime, folder, earlier=None):
    options = [f"model.path={inputs / 'model'}", f"data.train_files={inputs / 'chats.parquet'}"]
    options += [f"data.val_files={inputs / 'chats.parquet'}", "data.val_max_samples=8", "trainer.test_freq=4"]
    if earlier:
        options += [
            "trainer.resume_mode=resume_path",
            f"trainer.resume_from_path={earlier}/out/global_step_2",
        ]
    command = torchrun("-m", "verl.trainer.sft_trainer", *OPTIONS.split(), *options)
    log = read_lines(run("verl", runtime, folder, command, VERL_FILE_LOGGER_PATH="log.jsonl") / "log.jsonl")
    rows = [{name.removeprefix("train/"): value for name, value in row["data"].items()} for row in log]
    weights = read_weights(folder / "out" / "global_step_4" / "huggingface")
    return Outcome(columns(rows, "loss", "grad_norm", "val/loss"), weights)


def test_the_sft_trainer_gives_the_figures_of_fsdp2_and_each_resumes_the_other(tmp_path, inputs):
    outcomes = compare(partial(run_job, inputs), tmp_path, BF16)
    for runtime, other in RUNTIMES, RUNTIMES[::-1]:
        resumed = run_job(inputs, runtime, tmp_path / f"{runtime}-resumed", tmp_path / other)
        rest = {name: values[-2:] for name, values in outcomes[other].figures.items()}
        assert_alike(resumed, Outcome(rest, outcomes[other].weights), BF16)


@pytest.fixture(scope="module")
def engine_folders(inputs, tmp_path_factory):
    # FSDP2 pads an uneven shard on the host before verl's non-blocking copy has arrived, and so loses it.
    files = [f"model.path={inputs / 'even-model'}", f"data.train_files={inputs / 'chats.parquet'}"]
    command = torchrun(SCRIPTS / "verl_engine.py", *OPTIONS.split(), *files)
    folder = tmp_path_factory.mktemp("verl-engine")
    return [run("verl", runtime, folder / runtime, command) for runtime in RUNTIMES]


@pytest.mark.parametrize("set_up", ["full", "policy", "adapters", "merged"])
def test_the_engine_updates_offloads_and_exports_as_on_fsdp2(engine_folders, set_up):
    for rank in range(2):
        rounds = (torch.load(folder / f"{set_up}-{rank}.pt") for folder in engine_folders)
        for theirs, ours in zip(*rounds, strict=True):
            assert ours.pop("on the host") == theirs.pop("on the host")
            assert ours["weights"]
            assert_alike(Outcome(**ours), Outcome(**theirs), BF16)
