"""The helpers that judge other tests must themselves be able to fail."""

import pytest
import torch

from testkit.compare import assert_rows_close, assert_same_bits
from tests.support.guards import Guards


@pytest.mark.parametrize(("element", "place"), [(-1, "before"), (5, "between the rows"), (21, "after")])
def test_guards_see_a_stray_write(element, place):
    guards = Guards("cpu")
    x = guards.copy(torch.ones(3, 5, dtype=torch.bfloat16), offset=1, row_padding=2)
    assert (x.stride(), x.data_ptr() % 16, x.sum()) == ((7, 1), 2, 15)
    guards.check()
    stray = x.as_strided((), (), x.storage_offset() + element)
    assert stray.isnan()
    stray.zero_()
    with pytest.raises(AssertionError, match=f"2 guard bytes changed {place}"):
        guards.check()


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (3,), (2, 3, 4)])
def test_guarded_tensors_of_any_shape(shape):
    guards = Guards("cpu")
    x = guards.empty(shape, torch.int32).zero_()
    assert x.shape == shape
    assert x.is_contiguous()
    guards.check()


@pytest.mark.parametrize(("row", "value"), [(0, 1.1), (0, torch.nan), (0, torch.inf), (1, 1e-30)])
def test_one_wrong_row_fails_among_large_ones(row, value):
    exact = torch.tensor([[1.0, 1.0], [0.0, 0.0], [1e9, 1e9]])
    actual = exact.clone()
    assert_rows_close(actual, exact, 0)
    actual[row, 0] = value
    with pytest.raises(AssertionError, match=f"row {row}"):
        assert_rows_close(actual, exact, 1e-2)


def test_same_bits_tells_the_zeros_apart_and_accepts_nan():
    assert_same_bits(torch.tensor([torch.nan]), torch.tensor([torch.nan]))
    with pytest.raises(AssertionError, match="1 of 4 bytes differ"):
        assert_same_bits(torch.tensor([0.0]), torch.tensor([-0.0]))
