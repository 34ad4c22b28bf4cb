"""Writes -inf to the scores outside each query's range."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4_cute.kernels.common.arguments import size, strided_rows
from dsv4_cute.kernels.indexer.schedule import Ranges, visible_columns

THREADS, BLOCK_COLUMNS = 256, 8192


class MaskScores:
    def arguments(self) -> tuple[Any, ...]:
        return strided_rows(Float32, size(), size(), align=4), Int64(0), Int64(0), Int32(0)

    @cute.jit
    def __call__(self, scores: cute.Tensor, starts: Int64, ends: Int64, first_key: Int32, stream: Any) -> None:
        grid = scores.shape[0], cute.ceil_div(scores.shape[1], BLOCK_COLUMNS), 1
        self.kernel(scores, Ranges(starts, ends, first_key, Int32(scores.shape[1]))).launch(
            grid=grid, block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, scores: cute.Tensor, ranges: Ranges) -> None:
        cute.arch.griddepcontrol_wait()
        row, part, _ = cute.arch.block_idx()
        low, high = visible_columns(ranges, row)
        begin = part * BLOCK_COLUMNS
        end = cutlass.min(begin + BLOCK_COLUMNS, ranges.columns)
        for column in cutlass.range(begin + cute.arch.thread_idx()[0], end, THREADS):
            if (column < low) | (column >= high):
                scores[row, column] = Float32(-math.inf)
