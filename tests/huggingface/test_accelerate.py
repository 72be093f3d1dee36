"""HSDPAccelerator against Accelerator with DDP, on the same batches."""

import copy

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, load_checkpoint_in_model
from accelerate.utils import ProjectConfiguration
from architectures import LLAMA, with_lora
from launched import as_if_launched
from ranks import run_ranks
from torch.utils.data import DataLoader
from training import WIDTH, Net, data, gradients, loss_of, sgd, weights
from training import Trainer as ByHand

from hsdp_runtime import HSDPError, HSDPModule, build_optimizer, hsdp, stats
from hsdp_runtime.integrations.accelerate import HSDPAccelerator

ROWS = torch.randn(72, WIDTH, generator=torch.Generator().manual_seed(0))


def make(kind=HSDPAccelerator, **options):
    as_if_launched()
    torch.manual_seed(0)
    return kind(cpu=True, **options)


class Job:
    """The loop of Accelerate's own documentation. A step takes 24 rows on any number of ranks."""

    def __init__(self, kind=HSDPAccelerator, algorithm=torch.optim.AdamW, **options):
        self.accelerator = make(kind, gradient_accumulation_steps=2, **options)
        model, world = Net(), dist.get_world_size()
        groups = [{"params": model.layers.parameters()}, {"params": model.last.parameters(), "lr": 0.03}]
        optimizer = algorithm([*groups, {"params": model.first.parameters()}], lr=0.01)
        # Accelerate steps a schedule once for each rank.
        schedule = torch.optim.lr_scheduler.MultiplicativeLR(optimizer, lambda _: 0.7 ** (1 / world))
        self.model, self.optimizer, self.loader, self.schedule = self.accelerator.prepare(
            model, optimizer, DataLoader(ROWS, 12 // world), schedule
        )

    def epoch(self):
        accelerator, norms = self.accelerator, []
        for batch in self.loader:
            with accelerator.accumulate(self.model):
                accelerator.backward(loss_of(self.model(batch)))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(self.model.parameters(), 0.1))
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        assert len(norms) == 3 and min(norms) > 0.1
        return norms, weights(accelerator.unwrap_model(self.model))


# Adagrad has state from its constructor on.
@pytest.mark.parametrize(("level", "algorithm"), [(3, torch.optim.AdamW), (1, torch.optim.Adagrad)])
def test_matches_ddp(level, algorithm):
    def on_rank():
        plain, ours = (
            Job(Accelerator, algorithm),
            Job(algorithm=algorithm, hsdp_options={"shard_level": level}),
        )
        assert isinstance(plain.model, torch.nn.parallel.DistributedDataParallel)
        assert isinstance(ours.model, HSDPModule)
        torch.testing.assert_close(ours.epoch(), plain.epoch())
        assert stats(ours.model).units["layers.0"].reductions == (3 if level == 1 else 6)

    run_ranks(on_rank)


@pytest.mark.slow
def test_fp16_skips_a_step_that_overflows_on_one_rank():
    """Accelerate scales losses only on a device."""

    def on_rank():
        as_if_launched()
        accelerator, model = HSDPAccelerator(mixed_precision="fp16"), Net()
        plain = ByHand().shard(copy.deepcopy(model))
        model, optimizer = accelerator.prepare(model, sgd(model))
        for step in range(3):
            overflows = step == 1 and dist.get_rank() == 1
            accelerator.backward(loss_of(model(data(step))) * (1e9 if overflows else 1))
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            assert accelerator.optimizer_step_was_skipped == (step == 1)
        optimizer = sgd(plain)
        for step in (0, 2):
            loss_of(plain(data(step))).backward()
            ByHand().average(plain)
            ByHand().clip(plain, 0.1)
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(weights(model), weights(plain), rtol=0, atol=2e-5)

    run_ranks(on_rank, device="npu")


def test_an_optimizer_that_has_stepped_and_is_prepared_first():
    def run(kind):
        accelerator, model = make(kind), Net()
        optimizer = torch.optim.Adam(model.parameters())
        loss_of(model(ROWS)).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer, model = accelerator.prepare(optimizer), accelerator.prepare(model)
        accelerator.backward(loss_of(model(data(0))))
        optimizer.step()
        return weights(accelerator.unwrap_model(model))

    run_ranks(lambda: torch.testing.assert_close(run(HSDPAccelerator), run(Accelerator)))


def test_a_backward_that_is_told_to_synchronise_inside_no_sync():
    def run(kind):
        accelerator = make(kind)
        model = accelerator.prepare(Net())
        with accelerator.no_sync(model):
            first, second = loss_of(model(data(0))), loss_of(model(data(1)))
            accelerator.backward(first)
            with accelerator.trigger_sync_in_backward(model):
                accelerator.backward(second)
        return gradients(accelerator.unwrap_model(model))

    run_ranks(lambda: torch.testing.assert_close(run(HSDPAccelerator), run(Accelerator)))


def test_resumes_exactly_and_on_more_ranks(tmp_path):
    def job():
        return Job(project_config=ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True))

    def first():
        ours, seen = job(), []
        ours.accelerator.register_save_state_pre_hook(lambda models, *_: seen.extend(models))
        ours.epoch()
        assert ours.accelerator.save_state() == tmp_path / "checkpoints/checkpoint_0"
        assert seen == [ours.model]
        return ours.epoch()

    def resumed():
        ours = job()
        ours.accelerator.load_state()
        return ours.epoch()

    expected = run_ranks(first)[0]
    torch.testing.assert_close(run_ranks(resumed)[0], expected, rtol=0, atol=0)
    torch.testing.assert_close(run_ranks(resumed, 3)[0], expected)


def test_two_models_with_options_of_their_own(tmp_path):
    def build():
        models = Net(), Net(depth=2)
        accelerator = make(hsdp_options=lambda model: {"units": list(model.layers)[:1]})
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        return accelerator, *accelerator.prepare(*models, *optimizers)

    def step(accelerator, first, second, *optimizers):
        accelerator.backward(loss_of(second(first(data(0)))))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return weights(first), weights(second)

    def on_rank():
        job, other = build(), build()
        assert len(stats(job[2]).units) == 2
        step(*job)
        job[0].save_state(tmp_path)
        other[0].load_state(tmp_path)
        torch.testing.assert_close(step(*other), step(*job), rtol=0, atol=0)

    run_ranks(on_rank)


def test_exports_whole_weights(tmp_path):
    reference = LLAMA.write(tmp_path / "base")

    def on_rank():
        accelerator = make(mixed_precision="bf16")
        model = accelerator.prepare(LLAMA.kind.from_pretrained(tmp_path / "base"))
        model.model.norm.register_forward_hook(lambda norm, *_: seen.append(norm.weight.dtype))
        seen = []
        assert model(**LLAMA.batch(0)).logits.dtype == torch.float32 and seen == [torch.bfloat16]
        accelerator.save_model(model, tmp_path / "accelerate", max_shard_size="4KB")
        adapted = accelerator.prepare(with_lora(LLAMA.build()))
        for each, name in ((model, "transformers"), (adapted, "peft")):
            accelerator.unwrap_model(each, keep_fp32_wrapper=False).save_pretrained(
                tmp_path / name,
                is_main_process=accelerator.is_main_process,
                state_dict=accelerator.get_state_dict(each),
            )

    run_ranks(on_rank)
    loaded = LLAMA.build()
    load_checkpoint_in_model(loaded, str(tmp_path / "accelerate"))
    for model in (loaded, LLAMA.kind.from_pretrained(tmp_path / "transformers")):
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)
    assert (tmp_path / "peft/adapter_model.safetensors").stat().st_size > 1000


def test_gathering_metrics_inside_join_when_ranks_ran_different_amounts():
    def on_rank():
        accelerator = make()
        model = accelerator.prepare(Net())
        with model.join():
            losses = [loss_of(model(data(step))) for step in range(1 + dist.get_rank())]
            assert accelerator.gather(torch.tensor([len(losses)])).tolist() == [1, 2]
            accelerator.backward(sum(losses))
        torch.manual_seed(0)
        plain = Net()
        sum(loss_of(plain(data(step))) for step in range(len(losses))).backward()
        expected = accelerator.reduce(gradients(plain), "mean")
        torch.testing.assert_close(gradients(model), expected)

    run_ranks(on_rank)


def test_a_plain_accelerator_names_the_remedy(tmp_path):
    def on_rank():
        accelerator, model = make(Accelerator), hsdp(Net())
        with pytest.raises(HSDPError, match="HSDPAccelerator"):
            accelerator.prepare(model)
        optimizer = accelerator.prepare(torch.optim.Adam(model.parameters()))
        loss_of(model(data(0))).backward()
        optimizer.step()
        if accelerator.is_main_process:
            with pytest.raises(HSDPError, match="HSDPAccelerator"):
                accelerator.save_state(tmp_path)
        accelerator.prepare_model(model, evaluation_mode=True)
        for safe in (True, False) if accelerator.is_main_process else ():
            with pytest.raises(HSDPError, match="HSDPAccelerator"):
                accelerator.save_state(tmp_path, safe_serialization=safe)

    run_ranks(on_rank)


def test_refuses_what_it_cannot_do(tmp_path):
    def on_rank():
        with pytest.raises(HSDPError, match="no option 'level'"):
            make(hsdp_options={"level": 2})
        accelerator, model = make(), Net()
        with pytest.raises(HSDPError, match="Prepare the model first"):
            accelerator.prepare(model, build_optimizer(model, torch.optim.AdamW))
        with pytest.raises(HSDPError, match="did not write it"):
            accelerator.load_state(tmp_path)
        with pytest.raises(HSDPError, match=r"model\.join"):
            accelerator.join_uneven_inputs([model])

    run_ranks(on_rank)
