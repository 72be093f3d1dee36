"""Files other than checkpoints that released commits wrote: pickled optimizers, shards and configurations.

Each folder in released/ is named after the commit that wrote it, with torch 2.13, and must stay as it is:

    PYTHONPATH=THAT_COMMIT torchrun --nproc-per-node 2 test_released_files.py released/COMMIT
"""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from torch import nn
from torch.distributed.tensor import DTensor

from hsdp_runtime import Config, OptimizerSwapConfig, build_optimizer, hsdp, stats

on_each_release = pytest.mark.parametrize(
    "folder",
    [Path(__file__).parent / "released" / name for name in ("aeac31a", "2edd268")],
    ids=lambda p: p.name,
)
SWAP = OptimizerSwapConfig(enabled=True, swap_times=2, min_numel=0)
SETTINGS = {
    "hsdp": {"shard_level": "level2", "units": ["*.0"], "prefetch": 2, "grad_scale": 0.5},
    "mixed_precision": {"param_dtype": "bf16", "reduce_dtype": "fp32"},
    "activation_checkpoint": {"mode": "selective", "layers": ["0"], "op_policy": ["aten.addmm"]},
    "optimizer": {"target": "AdamW", "lr": 0.25, "betas": [0.5, 0.75], "swap": {"swap_times": 2}},
}


def job(shard=False):
    model = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 1)).bfloat16()
    for param in model.parameters():
        param.detach().copy_(torch.arange(param.numel()).view_as(param) / 4 + 1)
    model = hsdp(model) if shard else model
    return model, build_optimizer(model, torch.optim.AdamW, lr=0.01, fp32_main_params=True, swap=SWAP)


def mains_after_steps(model, optimizer, steps):
    """It returns the main parameters, which show differences that bf16 would hide."""
    for step in steps:
        model(torch.tensor([1.0, step]).bfloat16()).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [state["main_param"] for state in optimizer.state_dict()["state"].values()]


def write_fixtures(folder):
    model, optimizer = job(shard=True)
    mains_after_steps(model, optimizer, range(2))
    folder.mkdir(parents=True, exist_ok=True)
    torch.save([model.state_dict(), optimizer.state_dict()], folder / f"shards_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        model, optimizer = job()
        mains_after_steps(model, optimizer, range(2))
        torch.save([model, optimizer], folder / "optimizer.pt")
        (folder / "config.yaml").write_text(yaml.safe_dump(Config.from_dict(SETTINGS).to_dict()))
    dist.barrier()
    dist.destroy_process_group()


def on_two_ranks(function):
    from ranks import run_ranks  # the commits that write the fixtures do without it

    run_ranks(function, 2)


@on_each_release
def test_a_pickled_optimizer_trains_on(folder):
    assert b"hsdp_runtime.optim.recipe\nRecipe" in (folder / "optimizer.pt").read_bytes()
    model, optimizer = torch.load(folder / "optimizer.pt", weights_only=False)
    torch.testing.assert_close(
        mains_after_steps(model, optimizer, range(2, 4)), mains_after_steps(*job(), range(4))
    )


@on_each_release
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="they hold torch's private classes")
def test_files_of_shards_train_on_and_only_on_their_own_rank(folder):
    def resume(rank):
        model, optimizer = job(shard=True)
        states = torch.load(folder / f"shards_{rank}.pt", weights_only=False)
        assert type(states[0]["0.weight"]) is DTensor
        model.load_state_dict(states[0])
        optimizer.load_state_dict(states[1])
        return model, optimizer

    def check():
        resumed, expected = (
            mains_after_steps(*resume(dist.get_rank()), range(2, 4)),
            mains_after_steps(*job(shard=True), range(4)),
        )
        torch.testing.assert_close(*([each.full_tensor() for each in mains] for mains in (resumed, expected)))
        with pytest.raises(RuntimeError, match="rank"):
            resume(1 - dist.get_rank())

    on_two_ranks(check)


@on_each_release
def test_a_configuration_keeps_every_value_and_its_patterns_their_meaning(folder):
    config = Config.from_yaml(folder / "config.yaml")
    read = config.to_dict()
    for name, section in yaml.safe_load((folder / "config.yaml").read_text()).items():
        assert read[name] | section == read[name]

    def check():
        inner = nn.ModuleDict({"deep": nn.Sequential(nn.Linear(2, 2))})
        model = config.shard(nn.Sequential(nn.Sequential(nn.Linear(2, 2)), inner))
        assert set(stats(model).units) == {"Sequential", "0.0"}  # `*.0` does not reach 1.deep.0
        assert config.build_optimizer(model).param_groups[0]["lr"] == 0.25

    on_two_ranks(check)


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
