"""The bytes of `fp8.py` for power-of-two scales, without its divisions: a third of the instructions, and no calls."""

from collections.abc import Sequence

from cutlass import Float32, Int32, select_

from dsv4_cute.kernels.common.ptx.convert import pack_e4m3
from dsv4_cute.kernels.common.ptx.floats import max_keeping_nan, multiply

_EXPONENT = 0x7F800000
_ONE = 0x3F800000
_NAN = 0x7FFFFFFF


def quantize_to_fp8(values: Sequence[Float32], amax: Float32) -> tuple[list[Int32], Float32]:
    """The E4M3 bytes of values from a group whose largest magnitude is `amax`, four a word, and the group's scale."""
    bits = max_keeping_nan(amax, 1e-4).bitcast(Int32)
    finite = bits < _EXPONENT
    # 448 is 1.75 x 2^8: the scale is 8 below amax's exponent, or 7 below if amax's mantissa is over 1.75.
    scale = (bits + (0x1FFFFF - (8 << 23))) & _EXPONENT
    inverse = Int32(select_(finite, 2 * _ONE - scale, Int32(_NAN))).bitcast(Float32)
    scaled = [multiply(value, inverse) for value in values]
    words = [pack_e4m3(*scaled[i : i + 4]) for i in range(0, len(scaled), 4)]
    return words, Int32(select_(finite, scale, bits)).bitcast(Float32)
