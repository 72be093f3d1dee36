"""Optimizers from other packages, which know nothing of sharding, against the unsharded model."""

import importlib
from functools import partial

import pytest
import torch
from ranks import rank_device, run_ranks
from torch import nn
from training import compare, make_mesh, train, weights

from hsdp_runtime import build_optimizer, hsdp, load, save

pytestmark = pytest.mark.slow

EIGHT_BITS = {"lr": 0.01, "min_8bit_size": 100}
OPTIMIZERS = {
    "prodigyopt.Prodigy": {"d0": 0.01, "slice_p": 3},
    "pytorch_optimizer.Prodigy": {"d0": 0.01},
    "pytorch_optimizer.SOAP": {"lr": 0.01, "precondition_frequency": 2},
    "pytorch_optimizer.AdamP": {"lr": 0.01, "weight_decay": 0.1, "delta": 2.0},  # so that it projects
    "pytorch_optimizer.CAME": {"lr": 0.01},
    "bitsandbytes.optim.AdamW8bit": EIGHT_BITS,
    "bitsandbytes.optim.PagedAdamW8bit": EIGHT_BITS,
    "bitsandbytes.optim.Lion8bit": EIGHT_BITS,
    "bitsandbytes.optim.AdEMAMix8bit": EIGHT_BITS,
    "bitsandbytes.optim.LAMB": {"lr": 0.01},
}
#: Uneven shards that end inside a block of 256 elements, empty shards, a vector and a convolution.
SHAPES = [(25, 23), (1, 6), (6,), (4, 3, 2, 2)]


def optimizer_class(name):
    package, _, member = name.rpartition(".")
    pytest.importorskip(package)
    return getattr(importlib.import_module(package), member)


def build(name, mesh=None, dtype=torch.float32, **options):
    """`options` go to `build_optimizer`."""
    torch.manual_seed(0)
    # SOAP takes eigenvectors of what its first gradients span. The last bits would choose all the others.
    shapes = [(23, 23), (1, 2), *SHAPES[2:]] if name.endswith("SOAP") else SHAPES
    model = nn.ParameterList(torch.randn(shape) * (len(shape) > 1) for shape in shapes)
    model.bfloat16().to(rank_device(), dtype)
    if mesh is not None:
        hsdp(model, mesh, units=())
    kind = optimizer_class(name)
    make = partial(build_optimizer, optimizer_class=kind, **options) if options else kind
    return model, make(model.parameters(), **OPTIMIZERS[name])


def give_gradients(model, step):
    """They are not computed, since these optimizers would magnify their last bits."""
    generator = torch.Generator().manual_seed(step)
    for param in model.parameters():
        param.grad = (torch.randn(param.shape, generator=generator) + 0.5).to(param.device)


def weights_after(model, optimizer, steps):
    train(model, optimizer, steps, give_gradients)
    return weights(model)


def assert_resumes_to_the_unsharded_weights(name, first, second, folder, **options):
    expected = weights_after(*build(name), range(4))
    train(*(before := build(name, first, **options)), range(2), give_gradients)
    save(folder, *before)
    load(folder, *(after := build(name, second, **options)))
    torch.testing.assert_close(weights_after(*after, range(2, 4)), expected)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_steps_and_resumes_on_another_mesh(name, tmp_path):
    def check():
        meshes = make_mesh(4), make_mesh(2, 2)
        assert_resumes_to_the_unsharded_weights(name, *meshes, tmp_path)
        assert_resumes_to_the_unsharded_weights(name, *meshes[::-1], tmp_path, swap=False)

    optimizer_class(name)
    run_ranks(check, 4)


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if "bitsandbytes" not in name])
def test_on_a_device(name, tmp_path):
    optimizer_class(name)
    run_ranks(
        lambda: assert_resumes_to_the_unsharded_weights(name, make_mesh(), make_mesh(), tmp_path),
        device="npu",
    )


@pytest.mark.parametrize(
    "name", ["prodigyopt.Prodigy", "pytorch_optimizer.CAME", "bitsandbytes.optim.AdamW8bit"]
)
def test_with_main_parameters(name):
    def check():
        expected = weights_after(*build(name), range(3))
        model, optimizer = build(name, make_mesh(), torch.bfloat16, fp32_main_params=True)
        train(model, optimizer, range(3), give_gradients)
        found = {key: param.main_param.full_tensor() for key, param in model.named_parameters()}
        torch.testing.assert_close(found, expected)

    optimizer_class(name)
    run_ranks(check)


@pytest.mark.parametrize("name", ["prodigyopt.Prodigy", "bitsandbytes.optim.AdamW8bit"])
def test_training_at_every_level(name):
    def loop(t):
        model = t.net(depth=1)
        options = OPTIMIZERS[name] | ({"min_8bit_size": 40} if "8bit" in name else {})
        return t.fit(model, optimizer=kind(model.parameters(), **options))

    kind = optimizer_class(name)
    run_ranks(lambda: compare(loop, make_mesh()))


def test_8_bit_state_is_sharded():
    def check():
        model, optimizer = build("bitsandbytes.optim.AdamW8bit", make_mesh())
        train(model, optimizer, range(1), give_gradients)
        for key in ("state1", "state2"):
            state = optimizer.state[model[0]][key].to_local()
            assert (state.dtype, state.shape) == (torch.uint8, model[0].to_local().shape)

    pytest.importorskip("bitsandbytes")
    run_ranks(check)
