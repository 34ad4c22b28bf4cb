"""Comparing quantized tensors."""

import torch

from testkit.compare import assert_same_bits


def fields(quantized):
    return [value for _, value in sorted(vars(quantized).items()) if isinstance(value, torch.Tensor)]


def assert_same_fields(actual, expected):
    assert type(actual) is type(expected)
    for have, want in zip(fields(actual), fields(expected), strict=True):
        assert_same_bits(have, want)
