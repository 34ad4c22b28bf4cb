"""Addressing global memory in whole 32-bit words, with predicates. Pointers must be aligned to the access."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsv4_cute.kernels.common.ptx.inline import effect, pure

_WIDEST = 4


def vector_operands(first: int, count: int) -> tuple[str, str]:
    """The type suffix and the register list of an access."""
    return f".v{count}.b32" if count > 1 else ".b32", "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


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


def split_index(index: Any, length: Int32) -> tuple[Any, Int32]:
    """Quotient and remainder of an Int32 or Int64 that is not negative: half the instructions of `//`."""
    kind = type(index)
    quotient = pure(f"div.u{kind.width} $0, $1, $2;", kind, index, kind(length))
    return quotient, Int32(index) - Int32(quotient) * length
