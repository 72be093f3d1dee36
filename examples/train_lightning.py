"""Train a small model with Lightning.

    python examples/train_lightning.py --ranks 2 --out run

Run it again with more --epochs to resume, on any number of ranks that divides 12.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.utils.data import DataLoader

from hsdp_runtime import HSDPModule, hsdp


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(*(nn.Sequential(nn.Linear(15, 15), nn.Tanh()) for _ in range(3)))

    def training_step(self, batch):
        loss = (self.model(batch) - batch.flip(1) / 3).square().mean()
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class ShardedRegression(Regression):
    def configure_model(self):
        if not isinstance(self.model, HSDPModule):  # Lightning calls this for each of fit, validate and test
            hsdp(self.model, self.device_mesh["data_parallel"])

    def on_train_batch_start(self, batch, index):
        # Lightning skips the synchronisation of accumulated gradients only for DDP.
        steps_next = (index + 1) % self.trainer.accumulate_grad_batches == 0 or self.trainer.is_last_batch
        self.model.set_requires_gradient_sync(steps_next)


def fit(module, strategy, ranks, epochs, out):
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=ranks,
        strategy=strategy,
        max_epochs=epochs,
        accumulate_grad_batches=3,
        gradient_clip_val=0.05,
        callbacks=[ModelCheckpoint(out, filename="last", enable_version_counter=False)],
        logger=False,
    )
    rows = torch.randn(96, 15, generator=torch.Generator().manual_seed(0))
    last = out / "last.ckpt"
    trainer.fit(module, DataLoader(rows, 12 // ranks), ckpt_path=last if last.exists() else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2, choices=[1, 2, 3, 4, 6, 12])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("trained"))
    args = parser.parse_args()
    torch.manual_seed(0)
    strategy = ModelParallelStrategy(data_parallel_size=args.ranks, tensor_parallel_size=1)
    fit(ShardedRegression(), strategy, args.ranks, args.epochs, args.out)
