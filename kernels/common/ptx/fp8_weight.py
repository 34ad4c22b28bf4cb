"""The roundings of the FP8 weight quantizer, spelled out so that the compiler fuses none of them."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.inline import pure


def encode_e4m3(values: Sequence[Float32]) -> Int32:
    """Four values to a word: to nearest, saturating, the first in the low byte."""
    convert = "cvt.rn.satfinite.e4m3x2.f32"
    return pure(f"{{.reg .b16 a, b; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 $0, {{a, b}};}}", Int32, *values)


def encoding_error(exact: Float32, word: Int32, byte: int, scale: Float32) -> Float32:
    """exact - value x scale, where the value is one E4M3 byte of `word`. The product is rounded first."""
    text = (
        "{.reg .b16 b, low, high; .reg .b32 halves, v; cvt.u16.u32 b, $2; cvt.rn.f16x2.e4m3x2 halves, b; "
        "mov.b32 {low, high}, halves; cvt.f32.f16 v, low; mul.rn.f32 v, v, $3; sub.rn.f32 $0, $1, v;}"
    )
    return pure(text, Float32, exact, word >> 8 * byte, scale)


def nearest_integer(value: Float32) -> Int32:
    """Ties go to even, and NaN to 0."""
    return pure("cvt.rni.s32.f32 $0, $1;", Int32, value)
