"""Instructions of the indexer's score kernel."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure


def add_weighted_relu(total: Float32, weight: Float32, x: Float32) -> Float32:
    """total + weight * max(x, 0), rounded once. A NaN in x stays a NaN."""
    text = "{.reg .f32 r; max.NaN.f32 r, $3, 0f00000000; fma.rn.f32 $0, r, $2, $1;}"
    return pure(text, Float32, total, weight, x)


def zero_after(x: Float32) -> Float32:
    """Zero for any x, NaN included, but not known until x is."""
    return pure("{.reg .f32 a; abs.f32 a, $1; min.f32 $0, a, 0f00000000;}", Float32, x)


def hold_address(pointer: cute.Pointer) -> Int64:
    """The pointer's address, kept in registers: the compiler would work it out again at each use."""
    return effect("mov.b64 $0, $1;", pointer.toint(), results=[Int64])


def store_score(address: Int64, offset: int, score: Float32, valid: Boolean) -> None:
    """Store at `offset` bytes past an address, without a branch."""
    text = f"{{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.global.f32 [$0+{offset}], $1;}}"
    effect(text, address, score, Int32(valid))
