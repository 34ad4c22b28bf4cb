"""Addressing global memory in whole 32-bit words, with predicates. Pointers must be aligned to the access."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, vector_operands

_WIDEST = 4


def load_words(pointer: cute.Pointer, count: int, valid: Any = True, hint: str = "") -> list[Int32]:
    """1, 2 or a multiple of 4 words; zeros if not `valid`. `hint` holds cache qualifiers, such as ".L2::256B"."""
    width = min(count, _WIDEST)
    suffix, registers = vector_operands(0, width)
    zeros = "".join(f"mov.b32 ${i}, 0; " for i in range(width))
    words: list[Int32] = []
    for first in range(0, count, width):
        load = f"ld.global{hint}{suffix} {registers}, [${width}+{4 * first}];"
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${width + 1}, 0; {zeros} @p {load} }}"
        loaded = effect(text, pointer.toint(), Int32(Boolean(valid)), results=[Int32] * width)
        words += loaded if width > 1 else [loaded]
    return words


def store_words(pointer: cute.Pointer, words: Sequence[Int32], valid: Any = True) -> None:
    """1, 2 or a multiple of 4 words; nothing if not `valid`."""
    width = min(len(words), _WIDEST)
    suffix, registers = vector_operands(2, width)
    for first in range(0, len(words), width):
        text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global{suffix} [$0+{4 * first}], {registers}; }}"
        effect(text, pointer.toint(), Int32(Boolean(valid)), *words[first : first + width])


def load_byte(pointer: cute.Pointer, valid: Any = True) -> Int32:
    text = "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b32 $0, 0; @p ld.global.u8 $0, [$1]; }"
    return effect(text, pointer.toint(), Int32(Boolean(valid)), results=[Int32])


def store_byte(pointer: cute.Pointer, word: Int32, valid: Any = True) -> None:
    """The low byte of `word`."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global.u8 [$0], $2; }"
    effect(text, pointer.toint(), Int32(Boolean(valid)), word)


def prefetch(pointer: cute.Pointer, valid: Any = True) -> None:
    """Start a line on its way to L2, for a load that cannot be issued yet."""
    text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p prefetch.global.L2 [$0]; }"
    effect(text, pointer.toint(), Int32(Boolean(valid)))


def stream_words(pointer: cute.Pointer, count: int) -> list[Int32]:
    """1, 2 or 4 words that are read only once: they stay out of L1, and are the first to leave L2."""
    suffix, registers = vector_operands(0, count)
    load = f"ld.global.L1::no_allocate.L2::cache_hint{suffix} {registers}, [${count}], first;"
    text = f"{{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first; {load}}}"
    words = effect(text, pointer.toint(), results=[Int32] * count)
    return words if count > 1 else [words]


def store_global(address: Any, values: Sequence[Any]) -> None:
    suffix, words = vector_operands(1, len(values))
    effect(f"st.global{suffix} [$0], {words};", address, *values)


def load_past_l1(address: Any) -> Any:
    """A word of global memory. L1 neither serves nor keeps it, so an early read cannot make a later one stale."""
    return effect("ld.relaxed.gpu.global.b32 $0, [$1];", address, results=[Int32])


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


def load_entry(array: Int64, index: Int32, default: Any = 0) -> Int32:
    """An entry of the int32 array at an address, or `default` if the address is 0.

    It bypasses L1: a value read while an earlier kernel still runs must not be served again after that has ended.
    """
    text = "{.reg .pred p; setp.ne.b64 p, $1, 0; mov.b32 $0, $3; @p ld.relaxed.gpu.global.b32 $0, [$2];}"
    return effect(text, array, array + Int64(index) * 4, Int32(default), results=[Int32])
