"""Division of values that are not negative. The DSL's signed `//` pays for rounding towards minus infinity."""

from typing import Any

import cutlass
from cutlass import Int32

from dsv4_cute.kernels.common.ptx.inline import pure


def split_index(index: Any, length: Int32) -> tuple[Any, Int32]:
    """Quotient and remainder of an Int32 or Int64 that is not negative: half the instructions of `//`."""
    kind = type(index)
    quotient = pure(f"div.u{kind.width} $0, $1, $2;", kind, index, kind(length))
    return quotient, Int32(index) - Int32(quotient) * length


def divide(a: Any, b: Any) -> Int32:
    """For values that are not negative: the signed `//` pays for rounding towards minus infinity."""
    if isinstance(b, int):
        return Int32(cutlass.Uint32(a) // cutlass.Uint32(b))
    return split_index(Int32(a), b)[0]


def divide_up(a: Any, b: Any) -> Int32:
    return divide(a + b - 1, b)
