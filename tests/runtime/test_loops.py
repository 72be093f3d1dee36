import pytest
from loops import LOOPS
from production import compare_in_production
from ranks import on_ranks
from training import compare, make_mesh

every_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


@every_loop
@on_ranks(2, backend_timeout=20)
def test_on_two_ranks(loop):
    compare(loop, make_mesh())


@pytest.mark.slow
@every_loop
@on_ranks(2, backend_timeout=20)
def test_on_the_production_path(loop):
    compare_in_production(loop, make_mesh(), 3)


@pytest.mark.slow
@every_loop
@on_ranks(4, backend_timeout=30)
def test_sharded_over_replicas(loop):
    level = 1 + list(LOOPS.values()).index(loop) % 3  # the random programs try each with more kinds of code
    compare(loop, make_mesh(2, 2), [level], shard_over_replicas=True)


@pytest.mark.slow
@every_loop
@on_ranks(4, backend_timeout=30, device="npu")
def test_on_the_virtual_npu_with_replicas(loop):
    compare(loop, make_mesh(2, 2), levels=[3])  # the random programs try the other levels there
