"""Largest magnitudes within a thread and across lanes. A NaN anywhere gives NaN."""

from collections.abc import Callable, Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.floats import absolute, larger_magnitudes, max_keeping_nan
from dsv4_cute.kernels.common.vectors import widen


def fold(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Combine values as a balanced tree, whose chain of dependent instructions is short."""
    half = len(values) // 2
    return combine(fold(combine, values[:half]), fold(combine, values[half:])) if half else values[0]


def abs_max(values: Sequence[Float32]) -> Float32:
    return fold(max_keeping_nan, [absolute(value) for value in values])


def abs_max_of_words(words: Sequence[Int32], dtype: Any) -> Float32:
    """`abs_max` of values still packed in words, two at a time if they have 16 bits."""
    if dtype is not Float32:
        words = [fold(lambda a, b: larger_magnitudes(a, b, dtype), words)]
    return abs_max(widen(words, dtype))


def lanes_max(amax: Float32, lanes: int = 32) -> Float32:
    """The largest magnitude in each aligned group of `lanes` lanes, a power of two. The whole warp must call it."""
    if lanes == 32:
        # Magnitudes order as their bits do, with NaN on top.
        return Int32(cute.arch.warp_redux_sync(amax.bitcast(Int32), "max")).bitcast(Float32)
    for bit in range(lanes.bit_length() - 1):
        amax = max_keeping_nan(amax, cute.arch.shuffle_sync_bfly(amax, 1 << bit))
    return amax
