"""Quantizing to FP8, with the same bytes as the quantizers' reference."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, select_

from dsv4_cute.kernels.common.ptx.convert import pack_e4m3
from dsv4_cute.kernels.common.ptx.floats import divide, max_keeping_nan, multiply, multiply_add, reciprocal

_EXPONENT = 0x7F800000


def fp8_scale(amax: Float32, power_of_two: Any) -> Float32:
    """A group's scale from its largest magnitude. `power_of_two` is a bool, or a run-time Boolean."""
    bits = divide(max_keeping_nan(amax, 1e-4), 448.0).bitcast(Int32)
    round_up = Boolean(power_of_two) & (bits < _EXPONENT)
    return Int32(select_(round_up, (bits + 0x7FFFFF) & _EXPONENT, bits)).bitcast(Float32)


def fp8_words(values: Sequence[Float32], scale: Float32) -> list[Int32]:
    """The E4M3 bytes of value / scale, four a word."""
    inverse = reciprocal(scale)
    quotients = []
    for value in values:
        # One correction makes the product a true quotient. That matters: quotients of bf16 values often fall on ties.
        # The signs are arranged so that -0 stays -0.
        estimate = multiply(value, inverse)
        excess = multiply_add(estimate, scale, -value)
        quotients.append(multiply_add(-excess, inverse, estimate))
    return [pack_e4m3(*quotients[i : i + 4]) for i in range(0, len(quotients), 4)]
