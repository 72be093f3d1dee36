"""`llamafactory-cli train`, on its classic path and with `USE_V1=1`."""

import json
from functools import partial
from pathlib import Path

import pytest
import yaml
from jobs import run
from outcomes import BF16, FP32, Outcome, columns, compare, read_lines, read_trainer_log, read_weights

STAND_INS = Path(__file__).with_name("stand_ins")
LORA = {"name": "lora", "r": 2, "target_modules": "all"}
CLASSIC = {
    "full": ("model", {"finetuning_type": "full", "bf16": False}),
    "lora": ("tied-model", {"finetuning_type": "lora", "lora_rank": 2, "bf16": True}),
}
V1 = {
    "full": ("tied-model", {"init_config": {"name": "init_on_meta"}, "bf16": False}),
    "lora": ("model", {"peft_config": LORA, "bf16": False}),
}


def run_job(runtime, folder, settings, **variables):
    file = folder.with_suffix(".yaml")
    file.write_text(yaml.safe_dump(settings | {"output_dir": "out", "learning_rate": 1e-2, "max_steps": 4}))
    command = ["llamafactory-cli", "train", file]
    return run("llamafactory", runtime, folder, command, PYTHONPATH=STAND_INS, **variables) / "out"


def classic(inputs, job, runtime, folder):
    model, options = CLASSIC[job]
    names = {"prompt": "question", "response": "answer"}
    (inputs / "dataset_info.json").write_text(
        json.dumps({"counting": {"file_name": "questions.jsonl", "columns": names}})
    )
    settings = {
        "model_name_or_path": str(inputs / model), "stage": "sft", "do_train": True, "template": "default",
        "dataset_dir": str(inputs), "dataset": "counting", "val_size": 4, "eval_strategy": "steps",
        "eval_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2,
        "logging_steps": 1, "save_steps": 2, "report_to": "none", "fsdp": "full_shard auto_wrap",
        "fsdp_config": {"version": 2, "fsdp_version": 2, "reshard_after_forward": True},
    }  # fmt: skip
    out = run_job(runtime, folder, settings | options, FSDP_STATE_DICT_TYPE="FULL_STATE_DICT")
    return Outcome(read_trainer_log(out), read_weights(out))


def v1(inputs, job, runtime, folder):
    model, options = V1[job]
    names = {"question": "instruction", "answer": "output"}
    rows = [{names[key]: text for key, text in row.items()} for row in read_lines(inputs / "questions.jsonl")]
    (inputs / "alpaca.json").write_text(json.dumps(rows))
    data = {"path": str(inputs / "alpaca.json"), "source": "local", "converter": "alpaca"}
    (inputs / "alpaca.yaml").write_text(yaml.safe_dump({"counting": data}))
    settings = {
        "model": str(inputs / model), "train_dataset": str(inputs / "alpaca.yaml"),
        "dist_config": {"name": "fsdp2"}, "micro_batch_size": 2, "global_batch_size": 8,
        "batching_workers": 0, "save_steps": 2,
    }  # fmt: skip
    out = run_job(runtime, folder, settings | options, USE_V1="1")
    return Outcome(columns(read_lines(out / "trainer_log.jsonl"), "loss", "grad_norm"), read_weights(out))


@pytest.mark.parametrize("job", ["full", "lora"])
@pytest.mark.parametrize("path", [classic, v1])
def test_a_job_gives_the_figures_and_weights_of_fsdp2(tmp_path, inputs, path, job):
    compare(partial(path, inputs, job), tmp_path, BF16 if (path, job) == (classic, "lora") else FP32)
