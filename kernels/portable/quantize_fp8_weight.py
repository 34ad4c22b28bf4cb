"""Weights to E4M3 with a scale a row, and what that leaves over to INT4. It runs once, at load time.

A warp takes a row and reads it twice: for its largest magnitude, then to encode it, 128 columns a step.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float16, Float32, Int16, Int32, Uint8, const_expr, range_constexpr

from dsv4_cute.kernels.common.arguments import size, strided_rows
from dsv4_cute.kernels.common.ptx.fp8_weight import encode_e4m3, encoding_error, nearest_integer

GROUP = 128
WARPS = 4
E4M3_MAX, INT4_MAX = 448.0, 7


def largest_bits(values: list[Float32], so_far: Int32) -> Int32:
    """Magnitudes order as their bits do, and a NaN above them all, so an integer maximum does not lose it."""
    for value in values:
        so_far = cutlass.max(so_far, value.bitcast(Int32) & 0x7FFFFFFF)
    return so_far


def warp_amax(bits: Int32) -> Float32:
    return cute.arch.warp_redux_sync(bits, "max").bitcast(Float32)


def lane_values(row: cute.Tensor, group: Int32) -> list[Float32]:
    four = cute.local_tile(row, (4,), (group * 32 + cute.arch.lane_idx(),)).load().to(Float32)
    return [four[i] for i in range(4)]


class QuantizeFp8Weight:
    def __init__(self, dtype: str, residual: bool) -> None:
        self.dtype = {"bfloat16": BFloat16, "float16": Float16, "float32": Float32}[dtype]
        self.residual = residual

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        return (
            strided_rows(self.dtype, rows, size(GROUP)),
            strided_rows(Uint8, rows, size(GROUP)),
            strided_rows(Float32, rows, 1, align=4),
            strided_rows(Uint8, rows, size(GROUP // 2)) if self.residual else None,
            strided_rows(Float32, rows, size(), align=4) if self.residual else None,
        )

    @cute.jit
    def __call__(
        self, w: cute.Tensor, values: cute.Tensor, row_scales: cute.Tensor, residual: Any, steps: Any, stream: Any
    ) -> None:
        self.kernel(w, values, row_scales, residual, steps).launch(
            grid=(cute.ceil_div(w.shape[0], WARPS), 1, 1), block=(32 * WARPS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, w: cute.Tensor, values: cute.Tensor, row_scales: cute.Tensor, residual: Any, steps: Any) -> None:
        lane, groups = cute.arch.lane_idx(), w.shape[1] // GROUP
        row = cute.arch.block_idx()[0] * WARPS + cute.arch.make_warp_uniform(cute.arch.warp_idx())
        cute.arch.griddepcontrol_wait()
        if row < w.shape[0]:
            bits = Int32(0)
            for group in cutlass.range(groups, unroll=4):
                bits = largest_bits(lane_values(w[row, None], group), bits)
            scale = warp_amax(bits) / E4M3_MAX
            if scale == 0:
                scale = Float32(1)
            if lane == 0:
                row_scales[row, 0] = scale

            for group in cutlass.range(groups, unroll=1):
                exact = lane_values(w[row, None], group)
                word = encode_e4m3([value / scale for value in exact])
                cute.recast_tensor(values[row, None], Int32)[group * 32 + lane] = word
                if const_expr(self.residual):
                    errors = [encoding_error(exact[i], word, i, scale) for i in range(4)]
                    step = warp_amax(largest_bits(errors, Int32(0))) / Float32(INT4_MAX)
                    nibbles = Int32(0)
                    for i in range_constexpr(4):
                        code = cutlass.min(cutlass.max(nearest_integer(errors[i] / step), -INT4_MAX), INT4_MAX)
                        nibbles |= (code & 15) << 4 * i
                    cute.recast_tensor(residual[row, None], Int16)[group * 32 + lane] = Int16(nibbles)
                    if lane == 0:
                        steps[row, group] = step
