"""The private torch APIs behind checkpointing still behave as it needs."""

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from hsdp_runtime.compat import checkpointing as compat

aten = torch.ops.aten


class Spy(compat.OperatorMode):
    is_checkpoint = True

    def __init__(self):
        super().__init__()
        self.seen = []

    def run(self, op, args, kwargs):
        output = op(*args, **kwargs)
        self.seen.append((op, compat.alias(output)))
        return output


def test_a_mode_sees_plain_tensors_and_its_aliases_follow_edits():
    x = torch.ones(2)
    with Spy() as spy:
        y = x.sin()
        with compat.hidden_from_checkpoints():
            x.clone()
    before = compat.version(spy.seen[0][1])
    y.add_(1)
    assert len(spy.seen) == 1 and compat.version(spy.seen[0][1]) == before + 1
    twins = TwoTensor(x, y)
    with Spy() as spy:
        twins.cos()
        with FakeTensorMode():
            assert compat.is_tracing()
            torch.ones(2).tan()
    assert [op for op, _ in spy.seen] == [aten.cos.default] * 2 and not compat.is_tracing()
    assert list(compat.storages(twins)) == [x.untyped_storage(), y.untyped_storage()]


def test_backward_tells_whether_it_retains_the_graph():
    x, seen = torch.ones((), requires_grad=True), []
    x.register_hook(lambda _: seen.append(compat.backward_retains_graph()))
    x.backward(retain_graph=True)
    x.backward()
    assert seen == [True, False]


def test_schemas_name_what_an_operator_writes():
    x, out = torch.ones(1), torch.ones(1)
    assert compat.family_name(aten.add.out) == "aten::add" and not compat.is_mutating(aten.add.Tensor)
    assert compat.is_mutating(aten.add.out)
    assert [id(t) for t in compat.written_tensors(aten.add.out, (x, x), {"out": out})] == [id(out)]


def test_weights_and_trees():
    norm = nn.BatchNorm1d(2)
    assert compat.is_weight(norm.weight[:1]) and not compat.is_weight(norm.weight * 2)
    tree = ([norm.weight], {"flag": True})
    assert compat.unflatten(*compat.flatten(tree)) == tree and len(compat.tensors_in(tree)) == 1


def test_a_finished_work_can_be_waited_for():
    work = compat.finished_work()
    compat.wait_for_work(work)
    assert dist.Work.unbox(work).wait()
