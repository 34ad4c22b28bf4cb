import pytest

from dsv4_cute.ops.common.invariance import batch_invariance


@pytest.fixture(autouse=True)
def _batch_invariant():
    with batch_invariance():
        yield
