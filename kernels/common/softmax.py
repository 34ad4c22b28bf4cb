"""Pieces of a softmax whose terms are spread over lanes."""

from collections.abc import Iterable

import cutlass.cute as cute
from cutlass import Float32

from dsv4_cute.kernels.common.ptx.inline import pure

LOG2_E = 1.4426950408889634
LOWEST = -3e38  # the maximum of no terms. It is finite, since -inf less -inf would be NaN


def exp2(x: Float32) -> Float32:
    return pure("ex2.approx.ftz.f32 $0, $1;", Float32, x)


def larger(a: Float32, b: Float32) -> Float32:
    """It passes over a NaN, which then reaches the result through its own term."""
    return pure("max.f32 $0, $1, $2;", Float32, Float32(a), Float32(b))


def max_across(value: Float32, lane_bits: Iterable[int]) -> Float32:
    """The maximum over the lanes whose numbers differ only in these bits."""
    for bit in lane_bits:
        value = larger(value, cute.arch.shuffle_sync_bfly(value, bit))
    return value


def sum_across(value: Float32, lane_bits: Iterable[int]) -> Float32:
    """The sum over the lanes whose numbers differ only in these bits, with the same bits in all of them."""
    for bit in lane_bits:
        value += cute.arch.shuffle_sync_bfly(value, bit)
    return value
