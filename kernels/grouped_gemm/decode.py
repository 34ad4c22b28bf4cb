"""The grouped GEMM's arithmetic: packed FP4 weights to MMA operands, and fp32 accumulators to 16-bit results."""

from typing import Any

from cutlass import Int32

from dsv4_cute.kernels.common.ptx.inline import pure
from dsv4_cute.kernels.grouped_gemm.layout import BF16_FIELD, SPARE_BITS, SPREAD

_BOTH_HALVES = 0x10001


def _rotate_right(word: Any, bits: int) -> Any:
    return pure(f"shf.r.wrap.b32 $0, $1, $1, {bits};", Int32, word)


def bf16_scale_pair(levels: Any, odd: bool) -> Any:
    """Two of a word's four levels as bf16 scales, the gate row's in the low half."""
    return pure("lop3.b32 $0, $1, 0x0FF00FF0, 0x70007000, 0xEA;", Int32, _rotate_right(levels, 8) if odd else levels)


def decode_to_bf16(codes: Any, scales: Any) -> list[Any]:
    """Eight codes times their two rows' scales: the four A registers of a k16 MMA. Every product is exact."""
    moved = codes, _rotate_right(codes, 3), _rotate_right(codes, 6), (codes & SPARE_BITS * _BOTH_HALVES) * SPREAD
    return [
        pure(
            f"{{.reg .b16 s<2>; .reg .b32 v, s; and.b32 v, $1, {BF16_FIELD * _BOTH_HALVES}; mov.b32 {{s0, s1}}, $2; "
            f"mov.b32 s, {{s{i % 2}, s{i % 2}}}; mul.rn.bf16x2 $0, v, s;}}",
            Int32,
            bits,
            scales,
        )
        for i, bits in enumerate(moved)
    ]


def upper_half(word: Any) -> Any:
    """The unsigned `word >> 16` as a dot product, which spares the pipe of logic and shifts."""
    return pure("dp2a.lo.u32.u32 $0, $1, 0x0100, 0;", Int32, word)


def fp8_level(levels: Any, block: int, row: int, dot_products: bool = False) -> Any:
    """From a word with a byte for each block: the gate row's level is its low half, and the up row's its high half."""
    pick = f"dp4a.u32.u32 $0, $1, {1 << 8 * block}, 0;" if dot_products else f"prmt.b32 $0, $1, 0, {0x4440 + block};"
    return pure(pick, Int32, (levels >> 4 * row) & 0x0F0F0F0F)


def decode_to_fp8(codes: Any, level: Any, e5m2: bool = False, dot_products: bool = False) -> list[Any]:
    """Eight codes of one block as two registers of E4M3, or of E5M2, in which the code 0.5 is 2^(level - 6)."""
    # A table of the eight magnitudes, a byte each, counted in half binades: a factor of 2 adds 2, and of 1.5 adds 1.
    unit, lowest = (2, 18) if e5m2 else (4, 2)
    halves = (0x01010100, 0x03020000), (0x01010101, 0x07060504)
    table = [level * (2 * unit * ones) + (lowest * ones + k_tiles) * unit for ones, k_tiles in halves]
    selectors = codes & 0x77777777
    text = "{.reg .b32 m; prmt.b32 m, $1, $2, $3; lop3.b32 $0, $4, 0x80808080, m, 0xEA;}"
    first = pure(text, Int32, *table, selectors, codes)
    upper = upper_half(selectors) if dot_products else selectors >> 16
    return [first, pure(text, Int32, *table, upper, codes * 16)]
