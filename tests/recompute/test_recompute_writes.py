"""A replay starts from the values that forward saw, however and whenever the layer overwrites them."""

import copy
import ctypes
import pickle

import numpy
import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from recompute_models import Config, Watcher, assert_same_gradients, pair, swap_products
from torch import nn
from torch.utils.checkpoint import checkpoint
from virtual_npu.timeline import state, watch

from hsdp_runtime import HSDPError
from hsdp_runtime.recompute import checkpoint_wrapper, make_selective_checkpoint_context_fn

WIDTH = 16
SMALL, LARGE = 4, 2048  # rows; a small tensor is copied without asking whether it has to be
CONFIGS = {
    "full": "full",
    "selective": "selective",
    "swap": Config("selective", op_policy=swap_products, swap_inputs=True),
    "auto": Config("auto", memory_budget="1GiB"),
}
every_size = pytest.mark.parametrize("rows", [SMALL, LARGE])


def halve_unseen(tensor):
    """Write as a C++ extension does: no operator runs, and no Python call on the tensor shows."""
    with torch._C.DisableTorchFunction():
        memory = (ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr())
    numpy.ctypeslib.as_array(memory)[...] *= 0.5


class Halve(torch.autograd.Function):
    """It overwrites its argument and returns it, as Liger's rotary embedding does."""

    @staticmethod
    def forward(ctx, x):
        halve_unseen(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2


class Scratch(torch.autograd.Function):
    """It returns a new tensor, and may use its argument as working memory."""

    @staticmethod
    def forward(ctx, x, overwrite):
        if not overwrite:
            return x / 2
        halve_unseen(x)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 2, None


@torch.library.custom_op("recompute_tests::halve", mutates_args=())
def halve_op(x: torch.Tensor) -> torch.Tensor:
    halve_unseen(x)
    return x.clone()


halve_op.register_autograd(lambda ctx, gradient: gradient / 2)


def assign_data(x):
    x.data = x.data / 2


def assign_rows(x):
    x[:2] = x[:2] / 2


def through_numpy(x):
    x.detach().numpy()[...] *= 0.5


def through_pointer(x):
    ctypes.memset(x.data_ptr(), 0, 2 * WIDTH * x.element_size())


def returning_the_tensor(write):
    def run(x):
        write(x)
        return x

    return run


WRITES = {
    "in place": lambda x: x.mul_(0.5),
    "rows": returning_the_tensor(assign_rows),
    "inplace=True": lambda x: F.leaky_relu(x, 0.5, inplace=True),
    "operator": lambda x: torch.ops.aten.mul_(x, 0.5),
    "data": returning_the_tensor(lambda x: x.data.mul_(0.5)),
    "data, out=": returning_the_tensor(lambda x: torch.mul(x.data, 0.5, out=x.data)),
    "data, in bulk": returning_the_tensor(lambda x: torch._foreach_mul_([x.data], 0.5)),
    "data assigned": returning_the_tensor(assign_data),
    "numpy": returning_the_tensor(through_numpy),
    "pointer": returning_the_tensor(through_pointer),
    "function": Halve.apply,
    "function's scratch": lambda x: Scratch.apply(x, True),
    "custom operator": halve_op,
}


class Editing(nn.Module):
    """Once `write` is set, it overwrites its buffer, its input or its first matrix product."""

    def __init__(self, target, rows):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.table = nn.Buffer(torch.randn(rows, WIDTH))
        self.target, self.write = target, None

    def edited(self, name, tensor):
        return self.write(tensor) if self.write and name == self.target else tensor

    def forward(self, x):
        x = self.edited("input", x) + self.edited("buffer", self.table)
        return self.down(self.edited("product", self.up(x)).tanh()).sin()


def stack(target, rows):
    return nn.Sequential(Editing(target, rows), Editing(target, rows))


def loss_of(model, seed=0):
    torch.manual_seed(seed)
    x = torch.randn(model[0].table.shape, device=model[0].table.device, requires_grad=True)
    return model(x * 1).square().mean()


def train_both(model, plain, writes):
    for step, write in enumerate(writes):
        for each in (model, plain):
            for layer in each:
                layer.write = write
            each.zero_grad()
            loss = loss_of(each, step)
            loss.backward(retain_graph=True)
            loss.backward()
        assert_same_gradients(model, plain)
        torch.testing.assert_close(model.state_dict(), plain.state_dict())


@every_size
@pytest.mark.parametrize("target", ["buffer", "input", "product"])
@pytest.mark.parametrize("write", WRITES)
def test_a_tensor_that_is_first_overwritten_in_a_later_step(write, target, rows):
    for config in CONFIGS.values():
        train_both(*pair(stack(target, rows), config), [None, WRITES[write], WRITES[write], None])


@pytest.mark.parametrize("target", ["buffer", "input", "product"])
def test_a_kernel_that_a_flag_turns_from_reading_to_writing(target):
    writes = [lambda x, flag=flag: Scratch.apply(x, flag) for flag in (False, False, True, False)]
    train_both(*pair(stack(target, LARGE), "selective"), writes)


def test_a_product_that_is_zero_at_first_does_not_clear_a_kernel():
    model, plain = pair(stack("product", LARGE), "selective")
    for value in (0, 0.1):
        for layer in (*model, *plain):
            for weight in layer.up.parameters():
                nn.init.constant_(weight, value)
        train_both(model, plain, [WRITES["function's scratch"]])


@every_size
def test_a_function_that_overwrites_a_product_of_its_own(rows):
    class HalfGram(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            product = x @ (x[:4].t() @ x[:4])
            halve_unseen(product)
            return product

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    config = Config("selective", op_policy=[torch.ops.aten.mm])
    train_both(*pair(stack("input", rows), config), [HalfGram.apply] * 2)


@every_size
def test_an_overwritten_product_is_still_not_computed_again(rows):
    counts = []
    for write in (None, Halve.apply):
        model, plain = pair(stack("product", rows), "selective")
        train_both(model, plain, [write])
        loss = loss_of(model)
        with Watcher() as backward:
            loss.backward()
        counts.append(backward.products)
    assert counts[0] == counts[1]


@every_size
@pytest.mark.parametrize("write", ["data", "numpy", "function", "custom operator"])
def test_context_fn_keeps_its_products_too(write, rows):
    layer, x = Editing("product", rows), torch.randn(rows, WIDTH)
    layer.write = WRITES[write]
    output = checkpoint(layer, x, use_reentrant=False, context_fn=make_selective_checkpoint_context_fn())
    gradients = [torch.autograd.grad(each.mean(), list(layer.parameters())) for each in (output, layer(x))]
    torch.testing.assert_close(*gradients)


def test_a_small_buffer_may_change_between_forward_and_backward():
    model, plain = pair(stack("buffer", SMALL), "full")
    for each in (model, plain):
        loss = loss_of(each)
        each[0].table.data.mul_(3)
        loss.backward()
    assert_same_gradients(model, plain)


def test_a_large_buffer_that_changes_between_forward_and_backward_is_refused():
    model, _ = pair(stack("buffer", LARGE), "full")
    loss = loss_of(model)
    model[0].table.mul_(3)
    with pytest.raises(HSDPError, match="backward of 0 needs has been modified"):
        loss.backward()


def test_a_later_edit_that_only_the_version_shows_is_refused_once():
    def hidden(x):
        with torch._C.DisableTorchFunction():
            return x.mul_(0.5)

    model, plain = pair(stack("buffer", LARGE), "full")
    train_both(model, plain, [None])
    with pytest.raises(HSDPError, match="has been modified"):
        train_both(model, plain, [hidden])
    plain.load_state_dict(model.state_dict())
    train_both(model, plain, [hidden])


@pytest.mark.parametrize("config", ["full", "selective"])
def test_batch_norm_updates_once_in_a_layer_that_runs_a_backward_of_its_own(config):
    class Descending(Editing):
        def __init__(self):
            super().__init__("input", SMALL)
            self.norm = nn.BatchNorm1d(WIDTH)

        def forward(self, x):
            (slope,) = torch.autograd.grad(super().forward(self.norm(x)).sum(), x, create_graph=True)
            return super().forward(x - slope)

    train_both(*pair(nn.Sequential(Descending(), Descending()), config), [None] * 2)


def test_a_buffer_keeps_its_attributes_and_its_aliases_in_the_replay():
    class Tied(nn.Linear):
        def forward(self, x):
            self.count.add_(self.count.increment)
            return (super().forward(x) * self.alias.clone()).sin()

    plain = Tied(4, 4)
    plain.count = plain.alias = nn.Buffer(torch.ones(()))
    plain.count.increment = 2
    layer, x = checkpoint_wrapper(copy.deepcopy(plain)), torch.randn(4)
    for each in (layer, plain, layer, plain):
        each(x).sum().backward()
    assert_same_gradients(layer, plain)
    assert layer.alias == 5


def test_custom_functions_are_left_as_they_were_and_the_model_can_be_pickled():
    class Failing(Scratch):
        @staticmethod
        def forward(ctx, x, overwrite):
            return x / 2 if overwrite else 1 / 0

    def attributes():
        return [set(vars(kind)) for kind in torch.autograd.Function.__mro__]

    before, (model, plain) = attributes(), pair(stack("input", LARGE), "full")
    with pytest.raises(ZeroDivisionError):
        train_both(model, plain, [lambda x: Failing.apply(x, False)])
    train_both(model, plain, [lambda x: Failing.apply(x, True), None])
    assert attributes() == before
    train_both(pickle.loads(pickle.dumps(model)), plain, [None])


@pytest.mark.parametrize("config", ["full", "selective"])
@on_ranks(1, device="npu")
def test_tensors_that_are_only_read_cost_no_copy_and_no_host_wait(config):
    def second_step(target, write):
        model, plain = pair(stack(target, LARGE).to("npu"), config)
        train_both(model, plain, [write])
        before = state.counts["kernels"]
        with watch() as watched:
            loss_of(model).backward()
        assert not watched.host_waits
        return state.counts["kernels"] - before

    for target in ("buffer", "input", "product"):
        assert second_step(target, lambda x: Scratch.apply(x, False)) == second_step(target, lambda x: x / 2)


@every_size
@on_ranks(1, device="npu")
def test_a_kernel_that_writes_device_memory(rows):
    class HalveOnDevice(Scratch):
        @staticmethod
        def forward(ctx, x, overwrite):
            with torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
                x.data.mul_(0.5)
            return x.clone()

    for target in ("buffer", "input", "product"):
        model, plain = pair(stack(target, rows).to("npu"), "selective")
        train_both(model, plain, [None, *[lambda x: HalveOnDevice.apply(x, True)] * 2])
        with watch() as watched:
            loss_of(model).backward()
        assert not watched.host_waits
