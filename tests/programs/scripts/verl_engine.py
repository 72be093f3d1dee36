"""verl's FSDP2 engine beside a rollout: it updates, leaves the device, exports its weights and comes back.

Each rank saves, for each set-up, the losses, the exported weights and where the parameters were meanwhile.
"""

import sys
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from verl.trainer.sft_trainer import SFTTrainer
from verl.utils import tensordict_utils
from verl.utils.distributed import initialize_global_process_group

MOVES = ["engine.param_offload=true", "engine.optimizer_offload=true"]
LORA = [*MOVES, "model.lora_rank=2"]
SET_UPS = {
    "full": [*MOVES, "engine.use_no_sync_for_gradient_accumulation=true"],
    "policy": ["engine.offload_policy=true"],
    "adapters": LORA,
    "merged": [*LORA, "model.lora.merge=true"],
}


def run(options):
    torch.manual_seed(0)
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        trainer = SFTTrainer(hydra.compose("sft_trainer_engine", [*options, "trainer.device=npu"]))
    worker, engine, rounds = trainer.training_client, trainer.engine, []
    settings = {
        "use_remove_padding": False, "use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2,
        "temperature": 1.0, "global_batch_size": trainer.global_batch_size, "pad_mode": "no_padding",
        "pad_token_id": 1,
    }  # fmt: skip
    for step, rows in zip(range(2), trainer.train_dataloader, strict=False):
        batch = tensordict_utils.get_tensordict(rows, settings | {"global_token_num": None})
        before = tensordict_utils.get(worker.infer_batch(batch), "metrics")
        during = tensordict_utils.get(worker.train_batch(batch), "metrics")
        weights, _ = engine.get_per_tensor_param(base_sync_done=step > 0)
        rounds.append(
            {
                "figures": {"loss": [before["loss"], during["loss"]], "grad_norm": [during["grad_norm"]]},
                "weights": {name: tensor.cpu().clone() for name, tensor in weights},
                "on the host": [each.to_local().is_cpu for each in engine.module.parameters()],
            }
        )
    return rounds


if __name__ == "__main__":
    initialize_global_process_group()
    for name, options in SET_UPS.items():
        torch.save(run([*sys.argv[1:], *options]), Path(f"{name}-{dist.get_rank()}.pt"))
    dist.destroy_process_group()
