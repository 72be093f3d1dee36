"""A replay starts from the values that forward saw, however and whenever the layer overwrites them."""

import copy
import ctypes

import numpy
import pytest
import torch
import torch.nn.functional as F
from ranks import on_ranks
from recompute_models import Config, Watcher, assert_same_gradients, held, pair, swap_products
from torch import nn
from torch.utils.checkpoint import checkpoint
from virtual_npu.timeline import watch

from hsdp_runtime import HSDPError, hsdp
from hsdp_runtime.recompute import checkpoint_wrapper, make_selective_checkpoint_context_fn

WIDTH = 16
SMALL, LARGE = 4, 2048  # rows; layers share the copy of a large tensor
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
def test_a_kernel_that_is_idle_at_first(target):
    writes = [lambda x, times=times: Scratch.apply(x, times) for times in (0, 0, 1, 0)]
    train_both(*pair(stack(target, LARGE), "selective"), writes)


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


@every_size
def test_a_buffer_may_change_between_forward_and_backward(rows):
    model, plain = pair(stack("buffer", rows), "full")
    for each in (model, plain):
        loss = loss_of(each)
        each[0].table.data.mul_(3)
        loss.backward()
    assert_same_gradients(model, plain)


def with_plain_tables(model):
    for layer in model:
        table = layer.table
        del layer.table
        layer.table = table.clone()
    return model


@every_size
@pytest.mark.parametrize("write", ["in place", "data", "data assigned", "numpy", "pointer"])
def test_a_plain_tensor_attribute_that_is_first_overwritten_in_a_later_step(write, rows):
    model, plain = pair(with_plain_tables(stack("buffer", rows)), "full")
    train_both(model, plain, [None, WRITES[write], WRITES[write]])
    torch.testing.assert_close(model[0].table, plain[0].table)


def test_a_large_attribute_that_is_edited_outside_is_refused_only_if_the_replay_reads_it():
    model, plain = pair(with_plain_tables(stack("buffer", LARGE)), "full")
    for each in (model, plain):
        each[0].unread = torch.zeros(LARGE, WIDTH)
        loss = loss_of(each)
        each[0].unread += 1
        each[0].table = each[0].table * 3  # what the error below advises
        loss.backward()
    assert_same_gradients(model, plain)
    loss = loss_of(model)
    model[0].table *= 3
    with pytest.raises(HSDPError, match=r"replay of 0 needs .* Assign a new tensor"):
        loss.backward()


def test_large_packed_buffers_are_copied_only_when_they_are_written():
    class Quantised(nn.Linear):
        def forward(self, x):
            self.packed.data_ptr()
            if self.writes:
                self.packed.data.add_(1)
            return (super().forward(x) * (self.packed[0] + 1)).sin()

    plain = Quantised(WIDTH, WIDTH)
    plain.packed, x = nn.Buffer(torch.ones(LARGE, WIDTH, dtype=torch.int32)), torch.randn(WIDTH)
    layer = checkpoint_wrapper(copy.deepcopy(plain))
    for writes in (False, True):
        for each in (layer, plain):
            each.writes = writes
            each(x).sum().backward()
        assert held(layer) == x.nbytes + writes * plain.packed.nbytes
    assert_same_gradients(layer, plain)
    assert torch.equal(layer.packed, plain.packed)


class Masked(nn.Linear):
    """It is given a table, which it first passes to `write`."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.write = None

    def forward(self, x, table):
        if self.write:
            self.write(table)
        return super().forward(x + table[:SMALL, :WIDTH]).sin()


def masked_pair(device, **options):
    plain = nn.ModuleList(Masked() for _ in range(4)).to(device)
    model = copy.deepcopy(plain)
    for layer in model:
        checkpoint_wrapper(layer, **options)
    return model, plain


def masked_loss(layers, table):
    x = torch.ones(SMALL, WIDTH, device=table.device)
    for layer in layers:
        x = layer(x, table[:, :])
    return x.sum()


@pytest.mark.parametrize("swap_inputs", [False, True])
@on_ranks(1, device="npu")
def test_layers_share_one_copy_of_a_large_input(swap_inputs):
    model, plain = masked_pair("npu", swap_inputs=swap_inputs)
    table = torch.randn(LARGE, WIDTH, device="npu")
    before = torch.npu.memory_allocated()
    with watch() as watched:
        loss = masked_loss(model, table)
        assert table.nbytes <= torch.npu.memory_allocated() - before < 1.1 * table.nbytes
        loss.backward()
    assert not watched.host_waits
    masked_loss(plain, table).backward()
    assert_same_gradients(model, plain)


@on_ranks(1, device="npu")
def test_a_shared_copy_is_not_used_after_a_write():
    def raw(table):
        table.data_ptr()
        with torch._C.DisableTorchFunction():
            table.data.mul_(0.5)

    for write in (raw, WRITES["data"], WRITES["in place"]):
        model, plain = masked_pair("npu")
        for layers in (model, plain):
            layers[1].write = write
            table = torch.ones(LARGE, WIDTH, device="npu")
            first = masked_loss(layers, table)
            table.data.add_(1)  # the graph of the first forward is still alive
            (first + masked_loss(layers, table)).backward()
        assert_same_gradients(model, plain)


def test_on_the_host_a_shared_input_may_be_written_unseen():
    model, plain = masked_pair("cpu")
    for layers in (model, plain):
        layers[1].write = halve_unseen
        masked_loss(layers, torch.ones(LARGE, WIDTH)).backward()
    assert_same_gradients(model, plain)


def test_inputs_that_share_memory_share_it_in_the_replay():
    class Aliased(nn.Linear):
        def forward(self, x, row, repeated):
            x.mul_(2)
            assert repeated.stride() == (0, 1)
            return super().forward(x + row * repeated).sin()

    plain = Aliased(4, 4)
    layer = checkpoint_wrapper(copy.deepcopy(plain))
    for each in (layer, plain):
        x = torch.arange(12.0).view(3, 4)
        each(x, x[1], x[2].expand(3, 4)).sum().backward()
    assert_same_gradients(layer, plain)


@on_ranks(2, device="npu")
def test_an_input_that_the_layer_waits_for_is_not_copied_early():
    class Waiting(nn.Linear):
        def forward(self, x, work):
            work.wait()
            return super().forward(x).sin()

    class Once:
        def __init__(self, work):
            self.works = (each for each in [work])

        def wait(self):
            for work in self.works:
                work.wait()

    plain = Waiting(4, 4).npu()
    layer = checkpoint_wrapper(copy.deepcopy(plain))
    for each in (layer, plain):
        x = torch.ones(4, device="npu")
        each(x, Once(torch.distributed.all_reduce(x, async_op=True))).sum().backward()
    assert_same_gradients(layer, plain)


class Averaging(nn.Module):
    """It moves one weight towards another in each forward."""

    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH).requires_grad_(False)

    def forward(self, x):
        self.teacher.weight.data.lerp_(self.student.weight.data, 0.25)
        with torch.no_grad():
            self.teacher.bias.add_(1)
        return (self.student(x) * self.teacher(x)).sin()


@on_ranks(2)
def test_a_weight_that_forward_edits_is_edited_once():
    for level, inner in ((None, False), (1, False), (3, False), (3, True)):
        torch.manual_seed(0)
        plain = nn.Sequential(Averaging(), Averaging())
        model = copy.deepcopy(plain)
        if level is None:
            model, _ = pair(model, "full")
        else:
            units = [part for layer in model for part in layer.children()] if inner else list(model)
            hsdp(model, units=units, shard_level=level, activation_checkpoint="full")
        for each in (model, plain, model, plain):
            each(torch.ones(2, WIDTH)).sum().backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            found = [each.full_tensor() if level and each is not None else each for each in (ours, ours.grad)]
            torch.testing.assert_close(found, [theirs, theirs.grad])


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


class Compiled(nn.Linear):
    def __init__(self, edit):
        super().__init__(4, 4)
        self.edit, self.table, self.plain = edit, nn.Buffer(torch.ones(4)), torch.ones(4)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return super().forward(self.edit(self, x)).sin()


def train_compiled(edit, mode, **options):
    torch.compiler.reset()
    model, plain = pair(nn.Sequential(Compiled(edit)), Config(mode, layers=["0"]))
    model[0].compile(backend="aot_eager", **options)
    for each in (model, plain, model, plain):
        each(torch.arange(12.0).view(3, 4) / 12).sum().backward()
    torch.compiler.reset()
    assert_same_gradients(model, plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


COMPILED_EDITS = {
    "buffer": lambda layer, x: x * layer.table.mul_(0.5).clone(),
    "buffer, afterwards": lambda layer, x: (x + layer.table, layer.table.add_(1))[0],
    "data": lambda layer, x: (x + layer.table, layer.table.data.add_(1))[0],
    "attribute": lambda layer, x: x + layer.plain[:].add_(1),
    "input": lambda layer, x: x.mul_(2),
}


@pytest.mark.parametrize("edit", COMPILED_EDITS)
def test_a_compiled_layer_overwrites_what_its_gradients_depend_on(edit):
    train_compiled(COMPILED_EDITS[edit], "selective" if edit == "buffer" else "full")


def test_one_graph_may_update_statistics_but_nothing_that_gradients_depend_on():
    def count(layer, x):
        layer.table.mul_(0.9).add_(x.detach().mean(0))
        return layer.norm(x)

    train_compiled(count, "full", fullgraph=True)
    with pytest.raises(Exception, match="overwrites an input, a buffer"):
        train_compiled(COMPILED_EDITS["buffer"], "full", fullgraph=True)
