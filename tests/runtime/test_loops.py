import pytest
from loops import LOOPS
from ranks import on_ranks
from strict_device import strict_device
from training import compare, make_mesh

every_loop = pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)


@every_loop
@on_ranks(2, backend_timeout=20)
def test_on_two_ranks(loop, collectives):
    compare(loop, make_mesh())


@every_loop
@on_ranks(4, backend_timeout=30)
def test_on_an_asynchronous_device_with_replicas(loop):
    compare(loop, make_mesh(2, 2), levels=(1, 3), context=lambda: strict_device(watch_compute=False))
