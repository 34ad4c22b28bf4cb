"""Expands NVFP4, MXFP4, FP8 or fp16 rows to a floating-point type."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float16, Float32, Float64, Int32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp4 import decode_e2m1, decode_e8m0, scale_of_row
from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.convert import unpack_e4m3
from dsv4_cute.kernels.common.ptx.global_memory import load_byte, load_words
from dsv4_cute.kernels.common.vectors import (
    FLOAT_TYPES,
    blocks_for,
    deal_runs,
    keep_loads_together,
    load_run,
    store_run,
    widen,
)

THREADS = 256
RUNS_PER_THREAD = 4


class Dequantize:
    """A thread takes runs of 8 values, so that a warp's stores of a 16-bit type are contiguous.

    `run` is 1 for FP8 whose rows or groups are no multiple of 8. With `global_scale`, NVFP4 is multiplied by
    `row_scales`, which holds one scale or one for each row.
    """

    def __init__(self, source: str, dtype: str, global_scale: bool = False, run: int = 8) -> None:
        self.source = source
        self.dtype = FLOAT_TYPES[dtype]
        self.product_type = Float64 if dtype == "fp64" else Float32
        self.global_scale = global_scale
        self.run = run

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        data = tensor(Float16 if self.source == "fp16" else Uint8, rows, size())
        scales = {"fp16": None, "fp8": tensor(Float32, rows, size(), align=4)}
        block_scales = scales.get(self.source, tensor(Uint8, rows, size(), align=1))
        row_scales = tensor(Float32, size(), align=4) if self.global_scale else None
        return tensor(self.dtype, rows, size(self.run)), data, block_scales, row_scales, Int32(0)

    @cute.jit
    def __call__(
        self,
        out: cute.Tensor,
        data: cute.Tensor,
        scales: cute.Tensor | None,
        row_scales: cute.Tensor | None,
        group: Int32,
        stream: Any,
    ) -> None:
        blocks = blocks_for(out.shape[0], out.shape[1] // self.run, THREADS * RUNS_PER_THREAD)
        self.kernel(out, data, scales, row_scales, group).launch(
            grid=(blocks, 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self,
        out: cute.Tensor,
        data: cute.Tensor,
        scales: cute.Tensor | None,
        row_scales: cute.Tensor | None,
        group: Int32,
    ) -> None:
        runs = deal_runs(cute.arch.block_idx()[0], THREADS, RUNS_PER_THREAD)
        runs_per_row = out.shape[1] // self.run
        valid = [run < Int64(out.shape[0]) * runs_per_row for run in runs]
        scale_of = [self.find_scale(run, runs_per_row, scales, group) for run in runs]
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        loaded = [self.load(runs[i], scale_of[i], valid[i], data, scales, row_scales) for i in range(RUNS_PER_THREAD)]
        keep_loads_together()
        for i in cutlass.range_constexpr(RUNS_PER_THREAD):
            values = self.decode(*loaded[i])
            target = out.iterator + runs[i] * self.run
            if cutlass.const_expr(self.run > 1):
                store_run(target, values, valid[i])
            elif valid[i]:
                cute.make_tensor(target, cute.make_layout(1))[0] = self.dtype(values[0])

    def find_scale(self, run: Int64, runs_per_row: Int32, scales: Any, group: Int32) -> Int64:
        """The index of the run's fp32 scale: its group for FP8, and else its row."""
        row, run_in_row = split_index(run, runs_per_row)
        return row * scales.shape[1] + split_index(run_in_row * self.run, group)[0] if self.source == "fp8" else row

    def load(self, run: Int64, index: Int64, valid: Any, data: Any, scales: Any, row_scales: Any) -> tuple[Any, ...]:
        """A run's words, its scale byte and its fp32 scale; None for what the format lacks."""
        if self.source == "fp16":
            return load_run(data.iterator + run * self.run, self.run, valid), None, None
        if self.source == "fp8":
            first = data.iterator + run * self.run
            words = load_words(first, 2, valid) if self.run > 1 else [load_byte(first, valid)]
            return words, None, load_words(scales.iterator + index, 1, valid)[0].bitcast(Float32)
        words = load_words(data.iterator + run * 4, 1, valid)
        byte = load_byte(scales.iterator + (run >> (1 if self.source == "nvfp4" else 2)), valid)
        return words, byte, scale_of_row(row_scales, index) if self.global_scale else None

    def decode(self, words: list[Int32], byte: Int32 | None, scale: Float32 | None) -> list[Any]:
        if self.source == "fp16":
            return widen(words, Float16)
        if self.source == "fp8":
            return self.times([value for word in words for value in unpack_e4m3(word)], scale)
        block_scale = unpack_e4m3(byte)[0] if self.source == "nvfp4" else decode_e8m0(byte)
        values = self.times(decode_e2m1(words[0]), block_scale)
        return self.times(values, scale) if self.global_scale else values

    def times(self, values: list[Any], factor: Float32) -> list[Any]:
        return [self.product_type(value) * self.product_type(factor) for value in values]
