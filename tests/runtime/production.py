"""The path that a real job takes, at a test's size: matrices travel in place, and bf16 by all-to-all."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from weakref import WeakValueDictionary

import torch
import training
from training import ShardedTrainer, Trainer

from hsdp_runtime.comm.collectives import Communicator
from hsdp_runtime.comm.mesh import Topology
from hsdp_runtime.routes import layout


@contextmanager
def production_path():
    with ExitStack() as stack:
        for owner, name, value in [
            (layout, "_large_bytes", lambda *_: 32),
            (layout, "_ALIGNMENT_BYTES", 4),
            (layout, "_in_use", WeakValueDictionary()),
            (Topology, "_fastest_communicator", lambda _, group: Communicator(group, exchanges=True)),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        yield


def compare_in_production(loop, mesh, level, atol=2e-6, rounding=0.05):
    """In fp32, the loop gives the unsharded result. In bf16 it gives that up to `rounding`, and far more
    closely what it gives with packed weights and the backend's own reduce-scatter.
    """

    def run(trainer):
        torch.manual_seed(0)
        return loop(trainer)

    def require(actual, expected, atol, rtol, label):
        label = f"level {level}, {label}: "
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, check_dtype=False, msg=label.__add__
        )

    with patch.object(training, "HIDDEN", 12):  # so that each rank's part is whole words
        unsharded, narrow = run(Trainer()), ShardedTrainer(mesh, level, param_dtype=torch.bfloat16)
        with production_path():
            require(run(ShardedTrainer(mesh, level)), unsharded, atol, 1e-4, "fp32")
            actual = run(narrow)
        with patch.object(Topology, "_fastest_communicator", lambda _, group: Communicator(group)):
            require(actual, run(narrow), rounding / 10, rounding / 10, "bf16 on both paths")
        require(actual, unsharded, rounding, rounding, "bf16")
