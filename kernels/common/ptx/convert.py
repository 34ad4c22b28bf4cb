"""Converting FP8 and INT4 weights. Operands are 32-bit words, as they lie in memory."""

from collections.abc import Sequence
from typing import Any

from cutlass import BFloat16, Float16, Float32, Int32

from dsv4_cute.kernels.common.ptx.floats import PAIR_TYPES
from dsv4_cute.kernels.common.ptx.inline import pure


def e4m3_to_bf16(word: Int32) -> list[Int32]:
    """Four E4M3 values to two bf16 pairs. Going through fp16 and fp32 is exact, and keeps a NaN."""
    pair = (
        "cvt.rn.f16x2.e4m3x2 halves, bytes{0}; mov.b32 {{h0, h1}}, halves; "
        "cvt.f32.f16 f0, h0; cvt.f32.f16 f1, h1; prmt.b32 ${0}, f0, f1, 0x7632;"
    )
    start = ".reg .b16 bytes<2>, h<2>; .reg .b32 halves, f<2>; mov.b32 {bytes0, bytes1}, $2;"
    return pure(f"{{{start} {pair.format(0)} {pair.format(1)}}}", [Int32, Int32], word)


def int4_to_bf16(word: Int32) -> list[Int32]:
    """Eight two's-complement nibbles to four bf16 pairs: each becomes the mantissa of 136 + q, and 136 is taken off."""
    text = (
        "{{.reg .b32 v, bias; prmt.b32 v, $1, $2, {0}; lop3.b32 v, v, 0x000F000F, 0x43084308, 0x6A; "
        "mov.b32 bias, 0x43084308; sub.rn.bf16x2 $0, v, bias;}}"
    )
    return [pure(text.format(0x0400 + 0x0101 * byte), Int32, word, word >> 4) for byte in range(4)]


def encode_int4(values: Sequence[Float32]) -> Int32:
    """Two's-complement nibbles, the first lowest: to nearest, ties to even, within 7 either way, and 0 for NaN."""
    text = "{.reg .s32 q; cvt.rni.s32.f32 q, $1; max.s32 q, q, -7; min.s32 q, q, 7; and.b32 $0, q, 15;}"
    return sum(pure(text, Int32, value) << 4 * i for i, value in enumerate(values))


def unpack_pair(word: Int32, dtype: Any) -> list[Float32]:
    """The low and the high half of a word of two 16-bit floats."""
    if dtype is BFloat16:
        return pure("{ shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000; }", [Float32, Float32], word)
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return pure(text, [Float32, Float32], word)


def pack_pair(low: Float32, high: Float32, dtype: Any) -> Int32:
    return pure(f"cvt.rn.{PAIR_TYPES[dtype]}.f32 $0, $2, $1;", Int32, low, high)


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


def pack_16_bit(low: Any, high: Any, fp16: Any) -> Any:
    """Two fp32 values rounded to bf16, or to fp16 where the run-time flag is not 0."""
    text = (
        "{.reg .pred p; .reg .b32 r; setp.ne.s32 p, $3, 0; cvt.rn.bf16x2.f32 r, $2, $1; @p cvt.rn.f16x2.f32 r, $2, $1;"
    )
    return pure(text + " mov.b32 $0, r;}", Int32, low, high, fp16)


def e4m3_to_fp16(word: Int32) -> list[Int32]:
    """Four E4M3 values as two fp16 pairs, exactly."""
    convert = "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;"
    return pure(f"{{.reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert}}}", [Int32, Int32], word)


def e5m2_to_fp16(word: Int32) -> list[Int32]:
    """Four E5M2 values as two fp16 pairs, exactly."""
    return [pure(f"prmt.b32 $0, $1, 0, {selectors};", Int32, word) for selectors in (0x1404, 0x3424)]
