"""Converting FP8 and INT4 weights. Operands are 32-bit words, as they lie in memory."""

from collections.abc import Sequence

from cutlass import Float32, Int32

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
