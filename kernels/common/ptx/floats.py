"""Floating-point steps whose rounding is fixed: the compiler may neither fuse them nor make them approximate."""

from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32

from dsv4_cute.kernels.common.ptx.inline import pure

PAIR_TYPES = {BFloat16: "bf16x2", Float16: "f16x2"}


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
    return pure(f"max.NaN.xorsign.abs.{PAIR_TYPES[dtype]} $0, $1, $2;", Int32, a, b)


def push_sign(word: Int32, value: Float32) -> Int32:
    """Shift `word` left by one, and put the sign of `value` in bit 0."""
    return pure("shf.l.clamp.b32 $0, $1, $2, 1;", Int32, value.bitcast(Int32), word)


def min_keeping_nan(a: Any, b: Any) -> Any:
    return pure("min.NaN.f32 $0, $1, $2;", Float32, a, b)


def logistic_base2(x: Any) -> Any:
    """1 / (1 + 2^x)."""
    text = "{.reg .f32 e; ex2.approx.ftz.f32 e, $1; add.f32 e, e, 1.0; rcp.approx.ftz.f32 $0, e;}"
    return pure(text, Float32, x)
