"""Floating-point steps whose rounding is fixed: the compiler may neither fuse them nor make them approximate."""

from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32

from dsv4_cute.kernels.common.ptx.inline import pure

_PAIR = {BFloat16: "bf16x2", Float16: "f16x2"}


def multiply(a: Any, b: Any) -> Float32:
    return pure("mul.rn.f32 $0, $1, $2;", Float32, Float32(a), Float32(b))


def multiply_add(a: Any, b: Any, c: Any) -> Float32:
    return pure("fma.rn.f32 $0, $1, $2, $3;", Float32, Float32(a), Float32(b), Float32(c))


def divide(a: Any, b: Any) -> Float32:
    return pure("div.rn.f32 $0, $1, $2;", Float32, Float32(a), Float32(b))


def reciprocal(a: Float32) -> Float32:
    return pure("rcp.rn.f32 $0, $1;", Float32, a)


def absolute(a: Float32) -> Float32:
    return pure("abs.f32 $0, $1;", Float32, a)


def max_keeping_nan(a: Any, b: Any) -> Float32:
    return pure("max.NaN.f32 $0, $1, $2;", Float32, Float32(a), Float32(b))


def larger_magnitudes(a: Int32, b: Int32, dtype: Any) -> Int32:
    """Of two pairs of 16-bit floats, the larger magnitude in each half, with any sign. NaN wins."""
    return pure(f"max.NaN.xorsign.abs.{_PAIR[dtype]} $0, $1, $2;", Int32, a, b)


def push_sign(word: Int32, value: Float32) -> Int32:
    """Shift `word` left by one, and put the sign of `value` in bit 0."""
    return pure("shf.l.clamp.b32 $0, $1, $2, 1;", Int32, value.bitcast(Int32), word)


def unpack_pair(word: Int32, dtype: Any) -> list[Float32]:
    """The low and the high half of a word of two 16-bit floats."""
    if dtype is BFloat16:
        return pure("{ shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000; }", [Float32, Float32], word)
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return pure(text, [Float32, Float32], word)


def pack_pair(low: Float32, high: Float32, dtype: Any) -> Int32:
    return pure(f"cvt.rn.{_PAIR[dtype]}.f32 $0, $2, $1;", Int32, low, high)


def to_bf16_pair(word: Int32, dtype: Any) -> Int32:
    low, high = unpack_pair(word, dtype)
    return pack_pair(low, high, BFloat16)


def pack_e4m3(a: Any, b: Any, c: Any, d: Any) -> Int32:
    """Four E4M3 bytes, `a` lowest: to nearest, saturating, and 0x7F for NaN."""
    text = """{ .reg .b16 low, high;
        cvt.rn.satfinite.e4m3x2.f32 low, $2, $1; cvt.rn.satfinite.e4m3x2.f32 high, $4, $3; mov.b32 $0, {low, high}; }"""
    return pure(text, Int32, *map(Float32, (a, b, c, d)))


def unpack_e4m3(word: Int32) -> list[Float32]:
    """The values of four E4M3 bytes, lowest first."""
    text = """{ .reg .b16 low, high;
        mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }"""
    return [value for pair in pure(text, [Int32, Int32], word) for value in unpack_pair(pair, Float16)]
