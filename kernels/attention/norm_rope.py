"""`norm_rope`: RMSNorm and RoPE of rows of any width."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.attention.geometry import MAX_NORM_WIDTH
from dsv4_cute.kernels.common.addresses import issue_loads
from dsv4_cute.kernels.common.arguments import size, strided_rows
from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.norm_rope import (
    RUN,
    TURNED,
    Norm,
    Rope,
    lanes_sum,
    load_angles,
    norm_argument,
    normalize,
    request_position,
    request_weights,
    rope_argument,
    settle_position,
    sum_of_squares,
    turn,
)
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.vectors import load_run, store_run, widen

NARROW_ROWS = 4  # in a block, where a row needs one warp. A wider row has a block to itself


class NormRope:
    """A thread takes RUN channels. Rows may start with zeros that pad them to whole runs: `width` leaves those out."""

    def arguments(self) -> tuple[Any, ...]:
        rows, columns = size(), size(RUN)
        x, out = (strided_rows(BFloat16, rows, columns) for _ in range(2))
        return x, out, norm_argument(), rope_argument(), Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self, x: cute.Tensor, out: cute.Tensor, norm: Any, rope: Any, heads: Int32, width: Int32, stream: Any
    ) -> None:
        warps = cute.ceil_div(x.shape[1], 32 * RUN)
        rows = Int32(cutlass.select_(warps == 1, Int32(NARROW_ROWS), Int32(1)))
        self.kernel(x, out, Norm(*norm), Rope(*rope), heads, width).launch(
            grid=(cute.ceil_div(x.shape[0], rows), 1, 1),
            block=(32 * warps, rows, 1),
            max_number_threads=(MAX_NORM_WIDTH // RUN, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, out: cute.Tensor, norm: Norm, rope: Rope, heads: Int32, width: Int32) -> None:
        warp_sums = SmemAllocator().allocate_tensor(Float32, cute.make_layout(32))
        thread, row_in_block, _ = cute.arch.thread_idx()
        threads, rows = block_threads(), block_threads("y")
        row, first = cute.arch.block_idx()[0] * rows + row_in_block, thread * RUN
        valid = (row < x.shape[0]) & (first < x.shape[1])
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

        words = load_run(x.iterator + Int64(row) * x.stride[0] + first, RUN, valid)
        position = request_position(rope, divide(row, heads), valid)
        weights = request_weights(norm, first, valid)
        issue_loads(0)
        angles = load_angles(rope, settle_position(rope, position), first - (x.shape[1] - TURNED), valid=valid)
        values = widen(words, BFloat16)
        squares = sum_of_squares(values)
        if threads > 32:
            warp_sums[thread >> 5] = squares
            cute.arch.sync_threads()
            squares = Float32(0)
            if (thread & 31) * 32 < threads:
                squares = warp_sums[thread & 31]
            squares = lanes_sum(squares)
        values = turn(normalize(values, squares / Float32(width), norm, weights), angles)
        store_run(out.iterator + Int64(row) * out.stride[0] + first, values, valid)
