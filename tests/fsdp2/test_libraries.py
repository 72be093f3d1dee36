"""Other libraries' models under our `fully_shard`, against the unsharded model."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks, run_ranks
from test_quantisation import batch, float8, four_bit, nf4, stack
from torch.distributed.fsdp import MixedPrecisionPolicy
from training import Trainer, full, loss_of, make_mesh, sgd

from hsdp_runtime import Config
from hsdp_runtime.integrations.fsdp2 import fully_shard, install
from hsdp_runtime.model import ShardedTensor

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("base", [four_bit, nf4, float8])
def test_quantised_weights(base):
    pytest.importorskip("bitsandbytes" if base is four_bit else "torchao")

    def ranks():
        plain, model, mesh = stack(base), stack(base), make_mesh()
        for module in (*model, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float32))
        for each, finish in ((plain, Trainer().step), (model, lambda _, optimizer: optimizer.step())):
            loss_of(each(batch(0))).backward()
            finish(each, sgd(each))
        torch.testing.assert_close(model(batch(5)), plain(batch(5)), rtol=1e-3, atol=1e-3)

    run_ranks(ranks)


@pytest.mark.parametrize("variant", ["tied", "lora", "chunked"])
def test_transformers_shards_as_it_loads(variant, tmp_path):
    """It assigns and ties the parameters after `fully_shard`, and PEFT then adds some."""
    distributed = pytest.importorskip("transformers.distributed.fsdp")
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.distributed import DistributedConfig

    sizes = {"vocab_size": 31, "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "start")

    def fit_and_generate(**options):
        model = LlamaForCausalLM.from_pretrained(tmp_path / "start", **options)
        if variant == "lora":
            torch.manual_seed(0)
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        optimizer = sgd(model.train(), foreach=False)
        for step in range(2):
            tokens = torch.arange(8).view(2, 4) * (1 + dist.get_rank()) + step
            model(input_ids=tokens, labels=tokens).loss.backward()
            for param in model.parameters():
                if param.grad is not None and not isinstance(param, ShardedTensor):
                    dist.all_reduce(param.grad.div_(2))
            optimizer.step()
            optimizer.zero_grad()
        return model, model.eval().generate(
            input_ids=tokens, max_new_tokens=2 + dist.get_rank(), do_sample=False
        )

    @on_ranks()
    def check():
        plain, expected = fit_and_generate()
        fast = {"hsdp": {"chunk_loss": True}, "activation_checkpoint": "selective"}
        install(Config.from_dict(fast if variant == "chunked" else {}))
        assert hasattr(distributed.fully_shard, "hsdp_stand_in")
        model, generated = fit_and_generate(distributed_config=DistributedConfig(fsdp_size=2))
        assert isinstance(model.get_input_embeddings().weight, ShardedTensor)
        torch.testing.assert_close([*map(full, model.parameters())], [*map(full, plain.parameters())])
        assert torch.equal(generated, expected)

    check()
