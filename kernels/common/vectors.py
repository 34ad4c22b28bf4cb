"""Runs of consecutive elements in one thread: as words, the way memory holds them, and as fp32 values."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Float64, Int32, Int64

from dsv4_cute.kernels.common.ptx.convert import pack_pair, unpack_pair
from dsv4_cute.kernels.common.ptx.global_memory import load_words, store_words

FLOAT_TYPES = {"bf16": BFloat16, "fp16": Float16, "fp32": Float32, "fp64": Float64}


def load_run(pointer: cute.Pointer, elements: int, valid: Any = True) -> list[Int32]:
    """The words of `elements` values; zeros if not `valid`."""
    return load_words(pointer, elements * pointer.dtype.width // 32, valid)


def keep_loads_together() -> None:
    """Call after a batch of loads, in the whole warp.

    Otherwise the assembler saves registers by holding some loads back until others have arrived and been used.
    """
    cute.arch.sync_warp()


def widen(words: Sequence[Int32], dtype: Any) -> list[Float32]:
    if dtype is Float32:
        return [word.bitcast(Float32) for word in words]
    return [value for word in words for value in unpack_pair(word, dtype)]


def store_run(pointer: cute.Pointer, values: Sequence[Any], valid: Any = True) -> None:
    """Store fp32 values rounded to the pointer's type, or float64 values as they are."""
    dtype = pointer.dtype
    if dtype is Float64:
        words = [Int32(value.bitcast(Int64) >> shift) for value in values for shift in (0, 32)]
    elif dtype is Float32:
        words = [value.bitcast(Int32) for value in values]
    else:
        words = [pack_pair(values[i], values[i + 1], dtype) for i in range(0, len(values), 2)]
    store_words(pointer, words, valid)


def deal_runs(block: Int32, threads: int, runs_per_thread: int) -> list[Int64]:
    """This thread's runs, when they are dealt to blocks in order, and within a block to threads in turn."""
    first = Int64(block) * (threads * runs_per_thread) + cute.arch.thread_idx()[0]
    return [first + i * threads for i in range(runs_per_thread)]


def blocks_for(rows: Int32, runs_per_row: Int32, runs_per_block: int) -> Int32:
    return Int32((Int64(rows) * Int64(runs_per_row) + (runs_per_block - 1)) // runs_per_block)
