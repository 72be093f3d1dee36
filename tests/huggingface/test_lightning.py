"""The recipe in examples/train_lightning.py, against Lightning with DDP."""

import runpy

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from launch import ROOT
from launched import as_if_launched
from ranks import run_ranks
from torch.utils.data import DataLoader
from training import weights

from hsdp_runtime import HSDPError, HSDPModule, clip_grad_norm_, load_pretrained


@pytest.mark.slow
@pytest.mark.parametrize("distributed_checkpoint", [True, False])
def test_accumulates_clips_and_resumes_on_more_ranks(tmp_path, distributed_checkpoint):
    example = runpy.run_path(str(ROOT / "examples/train_lightning.py"))

    def under_ddp():
        as_if_launched()
        module = example["Regression"]()
        example["fit"](module, "ddp", 2, 2, tmp_path / "ddp")
        return weights(module)

    def sharded(epochs):
        as_if_launched()
        module, ranks = example["ShardedRegression"](), dist.get_world_size()
        strategy = example["ModelParallelStrategy"](ranks, 1, distributed_checkpoint)
        module.on_after_backward = lambda: norms.append(final_norm(module))
        norms = []
        example["fit"](module, strategy, ranks, epochs, tmp_path / "ours")
        # Eight batches make three steps, of which the last is short.
        assert [index for index, norm in enumerate(norms) if norm is not None] == [2, 5, 7]
        assert norms[2] > 0.05
        return weights(module)

    expected = run_ranks(under_ddp)[0]
    run_ranks(lambda: sharded(1))
    torch.testing.assert_close(run_ranks(lambda: sharded(2), 3)[0], expected)


@pytest.mark.slow
def test_starts_on_the_meta_device_and_validates(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/train_lightning.py"))
    start = example["Regression"]().model
    safetensors.torch.save_file(start.state_dict(), tmp_path / "start.safetensors")

    class Loading(example["ShardedRegression"]):
        def configure_model(self):
            if not isinstance(self.model, HSDPModule):
                super().configure_model()
                load_pretrained(self.model, tmp_path / "start.safetensors")

    def run(module, strategy):
        as_if_launched()
        module.validation_step = module.training_step
        trainer = example["lightning"].Trainer(
            accelerator="cpu",
            devices=2,
            strategy=strategy,
            max_epochs=2,
            limit_train_batches=4,  # the second step of an epoch is short
            accumulate_grad_batches=3,
            enable_checkpointing=False,
            logger=False,
        )
        loader = DataLoader(torch.randn(48, 15, generator=torch.Generator().manual_seed(0)), 4)
        trainer.fit(module, loader, loader)
        return trainer.validate(module, loader), weights(module)

    def on_rank():
        plain = example["Regression"]()
        plain.model = start
        with torch.device("meta"):
            ours = Loading()
        torch.testing.assert_close(run(ours, example["ModelParallelStrategy"](2, 1)), run(plain, "ddp"))

    run_ranks(on_rank)


def final_norm(module):
    """None while the gradients are pending."""
    try:
        return clip_grad_norm_(module.parameters(), torch.inf)
    except HSDPError:
        return None
