"""Comparisons, row by row."""

import torch


def row_errors(actual, exact):
    """The norm of each row's error over the norm of its exact value. An exact row of zeros must be matched exactly."""
    actual, exact = actual.double(), exact.double().to(actual.device)
    error = (actual - exact).norm(dim=-1)
    return torch.where(error == 0, 0, error / exact.norm(dim=-1)).nan_to_num(nan=torch.inf, posinf=torch.inf)


def assert_rows_close(actual, exact, bound):
    assert actual.shape == exact.shape, f"shape {tuple(actual.shape)}, expected {tuple(exact.shape)}"
    errors = row_errors(actual, exact).flatten()
    assert (errors <= bound).all(), (
        f"{int((errors > bound).sum())} of {len(errors)} rows are over {bound}: "
        f"row {int(errors.argmax())} has error {float(errors.max()):.3g}"
    )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    have, want = (t.contiguous().flatten().view(torch.uint8) for t in (actual, expected.to(actual.device)))
    assert torch.equal(have, want), (
        f"{int((have != want).sum())} of {len(have)} bytes differ, first at {(have != want).nonzero()[:8, 0].tolist()}"
    )
