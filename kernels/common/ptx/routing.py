"""Reading and counting expert ids."""

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect


def load_index(words: cute.Pointer, position: Int32, width: Int32, wanted: Boolean) -> Int32:
    """An entry of an int32 (`width` 1) or int64 (`width` 2) array; negative if not `wanted`, or if it is over 31 bits.

    There is no branch, so that several loads can be in flight. The width is a run-time value to keep the kernels few.
    """
    address = Int64(words.toint()) + Int64(position) * Int64(width * 4)
    low, high = effect(
        """{
        .reg .pred wanted, wide;
        setp.ne.s32 wanted, $4, 0;
        setp.eq.and.s32 wide, $3, 2, wanted;
        mov.b32 $0, -1;
        mov.b32 $1, 0;
        @wanted ld.global.b32 $0, [$2];
        @wide ld.global.b32 $1, [$2 + 4];
        }""",
        address,
        width,
        Int32(wanted),
        results=[Int32, Int32],
    )
    return low | -Int32(high != 0)


def count_in_shared(counter: cute.Pointer) -> None:
    """Add one. With this constant, the hardware serves all the lanes that name one counter in a single step."""
    effect("red.shared.add.u32 [$0], 1;", Int32(counter.toint()))
