"""E2M1 codes and their block scales, with the same bytes as the quantizers' reference."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, select_
from cutlass import max as larger
from cutlass import min as smaller

from dsv4_cute.kernels.common.ptx.convert import pack_e4m3, unpack_e4m3
from dsv4_cute.kernels.common.ptx.floats import (
    absolute,
    divide,
    max_keeping_nan,
    multiply,
    multiply_add,
    push_sign,
    reciprocal,
)

# Adding 2^23 rounds a small number to an integer, ties to even, and leaves it in the low bits.
_ROUNDER = 2.0**23
_ROUNDER_BITS = 0x4B000000
_ROUNDERS_IN_A_WORD = _ROUNDER_BITS * 0x11111111 % 2**32
_INFINITY_BITS = 0x7F800000
_NAN_BITS = 0x7FFFFFFF
_SMALLEST_E8M0_BITS = 0x00400000  # 2^-127 is subnormal in fp32


def encode_e2m1(values: Sequence[Float32], multiplier: Float32) -> list[Int32]:
    """The codes of value x multiplier, eight a word. Hopper has no instruction for this.

    The code of a magnitude v is min(2v, v + 2, v/2 + 4, 7), rounded: one line for each binade of E2M1.
    """
    words = []
    for first in range(0, len(values), 8):
        word = Int32(0)
        for value in reversed(values[first : first + 8]):
            scaled = multiply(value, multiplier)
            code = Int32(_ROUNDER_BITS + 7)
            for slope, offset in (2.0, 0.0), (1.0, 2.0), (0.5, 4.0):
                code = smaller(code, multiply_add(absolute(scaled), slope, _ROUNDER + offset).bitcast(Int32))
            word = push_sign(word, scaled) * 8 + code
        words.append(word - Int32(_ROUNDERS_IN_A_WORD - 2**32))
    return words


def decode_e2m1(word: Int32) -> list[Float32]:
    """The values of eight codes."""
    # A code's three low bits at the bottom of fp32's exponent and the top of its mantissa are its value x 2^-126.
    placed = [(word << (28 - 4 * i) >> 6) & Int32(0x81C00000 - 2**32) for i in range(8)]
    return [multiply(bits.bitcast(Float32), 2.0**126) for bits in placed]


def nvfp4_global_scale(amax: Float32, divisor: Float32) -> Float32:
    return divide(max_keeping_nan(amax, 1e-8), divisor)


def scale_of_row(global_scales: cute.Tensor, row: Int64) -> Float32:
    """From one scale for all rows, or one for each. A row past the end gets the last."""
    return global_scales[smaller(row, Int64(global_scales.shape[0] - 1))]


def nvfp4_block(values: Sequence[Float32], amax: Float32, global_scale: Float32) -> tuple[list[Int32], Int32]:
    """The two words of codes and the scale byte of 16 values, whose largest magnitude is `amax`."""
    scale = pack_e4m3(max_keeping_nan(divide(divide(amax, 6.0), global_scale), 2.0**-6), 0.0, 0.0, 0.0)
    return encode_e2m1(values, divide(reciprocal(global_scale), unpack_e4m3(scale)[0])), scale


def mxfp4_scale(amax: Float32) -> Int32:
    """The E8M0 byte of the smallest power of two that is at least amax / 6."""
    bits = amax.bitcast(Int32)
    # 6 is 1.5 x 2^2: the scale is 2 below amax's exponent, or 1 below if amax's mantissa is over 1.5.
    finite = larger(((bits + 0x3FFFFF) >> 23) - 2, Int32(0))
    return _choose(bits < _INFINITY_BITS, finite, _choose(bits == _INFINITY_BITS, 254, 255))


def decode_e8m0(byte: Int32, inverse: bool = False) -> Float32:
    """2^(byte - 127) or its inverse; NaN for 255."""
    exponent = 254 - byte if inverse else byte
    return _choose(byte == 255, _NAN_BITS, larger(exponent << 23, Int32(_SMALLEST_E8M0_BITS))).bitcast(Float32)


def _choose(condition: Any, yes: Any, no: Any) -> Int32:
    return Int32(select_(condition, Int32(yes), Int32(no)))
