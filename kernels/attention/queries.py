"""Preparing a head's query: a warp takes it, RUN channels to a lane.

The norm is not applied to the query, which would have to be rounded again, but to its logits.
"""

from typing import NamedTuple

import cutlass
from cutlass import BFloat16, Float32, Int32, select_

from dsv4_cute.kernels.attention.geometry import HEAD_DIM
from dsv4_cute.kernels.attention.ptx import multiply_pairs
from dsv4_cute.kernels.common.norm_rope import Angles, inverse_root, lanes_sum, sum_of_squares, turn
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.softmax import LOG2_E
from dsv4_cute.kernels.common.vectors import widen

_BIAS = 127
_LEAST_EXPONENT = 32  # biased. It keeps the scale of a query of zeros, and the inverse, within fp32


class Query(NamedTuple):
    """`values` are turned, and scaled by a power of two that puts the largest near the top of fp16's range.

    Their product with an entry, times `factor`, is the logit in base 2.
    """

    values: list[Float32]
    factor: Float32


def _scale_and_inverse(largest: Float32) -> tuple[Float32, Float32]:
    """The power of two that brings `largest` to between 2^14 and 2^15."""
    exponent = cutlass.max(largest.bitcast(Int32) >> 23, _LEAST_EXPONENT)
    return ((2 * _BIAS + 14 - exponent) << 23).bitcast(Float32), ((exponent - 14) << 23).bitcast(Float32)


def prepare_query(words: list[Int32], angles: Angles, scale: Float32, eps: Float32) -> Query:
    up, down = _scale_and_inverse(lanes_max(abs_max_of_words(words, BFloat16)))
    values = [multiply(value, up) for value in widen(words, BFloat16)]
    normed = inverse_root(multiply_add(sum_of_squares(values), 1 / HEAD_DIM, multiply(multiply(eps, up), up)))
    return Query(turn(values, angles), Float32(select_(eps > 0, normed, down)) * (scale * LOG2_E))


def prepare_query_in_panels(
    panels: list[list[Int32]], angles: Angles, scale: Float32, eps: Float32
) -> tuple[list[list[Float32]], Float32]:
    """The same for eight lanes, each with eight channels of every 64."""
    largest = lanes_max(abs_max_of_words([word for words in panels for word in words], BFloat16), 8)
    up, down = _scale_and_inverse(largest)
    both = pack_pair(up, up, BFloat16)
    values = [widen([multiply_pairs(word, both, "bf16") for word in words], BFloat16) for words in panels]
    squares = [Float32(0)] * 4
    for i, value in enumerate(value for each in values for value in each):
        squares[i % 4] = multiply_add(value, value, squares[i % 4])
    total = lanes_sum((squares[0] + squares[1]) + (squares[2] + squares[3]), 8)
    normed = inverse_root(multiply_add(total, 1 / HEAD_DIM, multiply(multiply(eps, up), up)))
    return [*values[:-1], turn(values[-1], angles)], Float32(select_(eps > 0, normed, down)) * (scale * LOG2_E)


def in_two_parts(values: list[Float32]) -> tuple[list[Int32], list[Int32]]:
    """bf16 pairs, and bf16 pairs of what their rounding left. Only turned channels leave anything."""
    rounded = [pack_pair(a, b, BFloat16) for a, b in zip(values[::2], values[1::2], strict=True)]
    left = [value - near for value, near in zip(values, widen(rounded, BFloat16), strict=True)]
    return rounded, [pack_pair(a, b, BFloat16) for a, b in zip(left[::2], left[1::2], strict=True)]
