"""Instructions for selecting: ordered keys, bins, predicated loads, and messages within a cluster."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure


def bits_of(value: Float32) -> Int32:
    return pure("mov.b32 $0, $1;", Int32, value)


def float_of(bits: Int32) -> Float32:
    return pure("mov.b32 $0, $1;", Float32, bits)


def larger(a: Float32, b: Float32) -> Float32:
    """The maximum, ignoring a NaN."""
    return pure("max.f32 $0, $1, $2;", Float32, a, b)


def sort_key(score: Float32, column: Int32) -> Int64:
    """A 63-bit number, higher for the better pick: by score, -0 as 0, then by lower column. 0 for NaN and -inf."""
    text = """{
        .reg .b32 bits, flip, low; .reg .b64 both; .reg .pred eligible;
        add.rn.f32 bits, $1, 0f00000000;
        shr.s32 flip, bits, 31; or.b32 flip, flip, 0x80000000; xor.b32 bits, bits, flip;
        mad.lo.s32 low, $2, -2, -2;
        mov.b64 both, {low, bits}; shr.u64 both, both, 1;
        setp.gt.f32 eligible, $1, 0fFF800000; selp.b64 $0, both, 0, eligible;
    }"""
    return pure(text, Int64, score, column)


def better_first(a: Int64, b: Int64) -> list[Int64]:
    """The higher sort key and the lower, from one comparison where a maximum and a minimum would take two."""
    text = """{
        .reg .pred keep; .reg .b64 high;
        setp.gt.s64 keep, $2, $3; selp.b64 high, $2, $3, keep; selp.b64 $1, $3, $2, keep; mov.b64 $0, high;
    }"""
    return pure(text, [Int64, Int64], a, b)


def column_of(value: Int64) -> Int32:
    """The column that a sort key was made from."""
    return (Int32(value) & 0x7FFFFFFF) ^ 0x7FFFFFFF


def linear_step(score: Float32, scale: Float32, bias: Float32, first: int, steps: int) -> Int32:
    """first + floor(steps * clamp(score * scale + bias, 0, 1)), or `first` for NaN, as a subnormal's bits."""
    text = f"{{.reg .f32 unit; fma.rn.sat.f32 unit, $1, $2, $3; fma.rz.f32 $0, unit, 0f{steps:08X}, 0f{first:08X};}}"
    return pure(text, Int32, score, scale, bias)


def fma_halves(a: Int32, b: Int32 | int, c: Int32 | int, saturate: bool = False) -> Int32:
    """a * b + c on two fp16 values a word, clamped to [0, 1] on request."""
    return pure(f"fma.rn{'.sat' * saturate}.f16x2 $0, $1, $2, $3;", Int32, a, b, c)


def saturate_to_int32(value: Int64) -> Int32:
    return pure("cvt.sat.s32.s64 $0, $1;", Int32, value)


def highest_bit(value: Any) -> Int32:
    """The position of the highest set bit, or -1."""
    return pure(f"bfind.u{value.width} $0, $1;", Int32, value)


def high_product(a: Int32, b: Int32) -> Int32:
    """The upper half of the unsigned product."""
    return pure("mul.hi.u32 $0, $1, $2;", Int32, a, b)


def load_global(kind: Any, address: Int64) -> Any:
    return effect(f"ld.global.b{kind.width} $0, [$1];", address, results=[kind])


def load_quad(address: Int64) -> list[Float32]:
    return effect("ld.global.v4.f32 {$0, $1, $2, $3}, [$4];", address, results=[Float32] * 4)


def load_if_below(address: Int64, position: Int32, count: Int32) -> Float32:
    """The float at `address` if 0 <= position < count, and otherwise -inf."""
    text = """{
        .reg .pred inside; .reg .f32 value;
        setp.lt.u32 inside, $2, $3; mov.f32 value, 0fFF800000; @inside ld.global.f32 value, [$1]; mov.f32 $0, value;
    }"""
    return effect(text, address, position, count, results=[Float32])


def load_word_if(pointer: cute.Pointer, wanted: Boolean, otherwise: int) -> Int32:
    """A global load without a branch, so that several can be in flight."""
    text = f"""{{
        .reg .pred wanted; .reg .b32 word;
        setp.ne.s32 wanted, $2, 0; mov.b32 word, {otherwise}; @wanted ld.global.b32 word, [$1]; mov.b32 $0, word;
    }}"""
    return effect(text, Int64(pointer.toint()), Int32(wanted), results=[Int32])


def take_ticket(counter: cute.Pointer) -> Int32:
    """Add one to a counter in shared memory, and return what it held."""
    return effect("atom.shared.inc.u32 $0, [$1], 0x7FFFFFFF;", Int32(counter.toint()), results=[Int32])
