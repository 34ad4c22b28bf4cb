"""Instructions of the indexer's score kernel."""

from typing import Any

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


def load_entry(array: Int64, index: Int32, default: Any = 0) -> Int32:
    """An entry of the int32 array at an address, or `default` if the address is 0.

    It bypasses L1: a value read while an earlier kernel still runs must not be served again after that has ended.
    """
    text = "{.reg .pred p; setp.ne.b64 p, $1, 0; mov.b32 $0, $3; @p ld.relaxed.gpu.global.b32 $0, [$2];}"
    return effect(text, array, array + Int64(index) * 4, Int32(default), results=[Int32])


def hold_address(pointer: cute.Pointer) -> Int64:
    """The pointer's address, kept in registers: the compiler would work it out again at each use."""
    return effect("mov.b64 $0, $1;", pointer.toint(), results=[Int64])


def store_score(address: Int64, offset: int, score: Float32, valid: Boolean) -> None:
    """Store at `offset` bytes past an address, without a branch."""
    text = f"{{.reg .pred p; setp.ne.b32 p, $2, 0; @p st.global.f32 [$0+{offset}], $1;}}"
    effect(text, address, score, Int32(valid))


def prefetch_bytes(pointer: cute.Pointer, count: int, policy: Int64) -> None:
    """Each lane has the copy engine fetch its own `count` bytes into L2. Address and count are multiples of 16."""
    effect(f"cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], {count}, $1;", pointer.toint(), policy)
