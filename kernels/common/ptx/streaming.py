"""Operands for a warp that multiplies straight from global memory."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from dsv4_cute.kernels.common.ptx.inline import effect, pure
from dsv4_cute.kernels.common.ptx.words import vector_operands


def stream_words(pointer: cute.Pointer, count: int) -> list[Int32]:
    """1, 2 or 4 words that are read only once: they stay out of L1, and are the first to leave L2."""
    suffix, registers = vector_operands(0, count)
    load = f"ld.global.L1::no_allocate.L2::cache_hint{suffix} {registers}, [${count}], first;"
    text = f"{{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first; {load}}}"
    words = effect(text, pointer.toint(), results=[Int32] * count)
    return words if count > 1 else [words]


def copy_or_clear(to: Int32, source: cute.Pointer, valid: Any) -> None:
    """Start copying 16 bytes to shared memory, through L1; zeros if not `valid`, and then nothing is read."""
    text = "{.reg .pred p; setp.eq.b32 p, $2, 0; cp.async.ca.shared.global [$0], [$1], 16, p;}"
    effect(text, to, source.toint(), Int32(valid))


def wait_for_copies() -> None:
    effect("cp.async.wait_all;")


def e4m3_to_fp16(word: Int32) -> list[Int32]:
    """Four E4M3 values as two fp16 pairs, exactly."""
    convert = "cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;"
    return pure(f"{{.reg .b16 low, high; mov.b32 {{low, high}}, $2; {convert}}}", [Int32, Int32], word)


def e5m2_to_fp16(word: Int32) -> list[Int32]:
    """Four E5M2 values as two fp16 pairs, exactly."""
    return [pure(f"prmt.b32 $0, $1, 0, {selectors};", Int32, word) for selectors in (0x1404, 0x3424)]
