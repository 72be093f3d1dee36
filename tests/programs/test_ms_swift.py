"""`swift sft --fsdp fsdp2`, which loads on the meta device and uses FSDP's own checkpoint wrappers."""

from functools import partial

from jobs import run
from outcomes import FP32, Outcome, compare, read_trainer_log

OPTIONS = """
    --tuner_type full --torch_dtype float32 --bf16 false --fp16 false
    --model_type llama --template chatml --check_model false --use_hf true --report_to none
    --add_version false --output_dir out --split_dataset_ratio 0.1 --dataloader_num_workers 0 --max_steps 4
    --save_steps 2 --eval_steps 4 --logging_steps 1 --learning_rate 1e-2 --per_device_train_batch_size 2
    --gradient_accumulation_steps 2 --gradient_checkpointing false
"""


def run_job(inputs, runtime, folder):
    files = ["--model", inputs / "model", "--dataset", inputs / "chats.jsonl"]
    run("ms-swift", runtime, folder, ["swift", "sft", "--fsdp", "fsdp2", *files, *OPTIONS.split()])
    return Outcome(read_trainer_log(folder / "out" / "checkpoint-4"))


def test_full_tuning_gives_the_figures_of_fsdp2(tmp_path, inputs):
    compare(partial(run_job, inputs), tmp_path, FP32)
