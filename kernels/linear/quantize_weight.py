"""Weights to E4M3 with a scale a row, and what that leaves over to INT4. It runs once, at load time.

A warp takes a row and reads it twice: for its largest magnitude, then to encode it, 128 columns a step.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int16, Int32, Uint8, const_expr

from dsv4_cute.kernels.common.arguments import size, strided_rows
from dsv4_cute.kernels.common.ptx.convert import encode_int4, pack_e4m3, unpack_e4m3
from dsv4_cute.kernels.common.ptx.floats import max_keeping_nan, multiply
from dsv4_cute.kernels.common.reduce import abs_max, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES

GROUP = 128
WARPS = 4
E4M3_MAX, INT4_MAX = 448.0, 7.0


def lane_values(row: cute.Tensor, group: Int32) -> list[Float32]:
    four = cute.local_tile(row, (4,), (group * 32 + cute.arch.lane_idx(),)).load().to(Float32)
    return [four[i] for i in range(4)]


class QuantizeFp8Weight:
    def __init__(self, dtype: str, residual: bool) -> None:
        self.dtype = FLOAT_TYPES[dtype]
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
            amax = Float32(0)
            for group in cutlass.range(groups, unroll=4):
                amax = max_keeping_nan(amax, abs_max(lane_values(w[row, None], group)))
            scale = lanes_max(amax) / E4M3_MAX
            if scale == 0:
                scale = Float32(1)
            if lane == 0:
                row_scales[row, 0] = scale

            for group in cutlass.range(groups, unroll=1):
                exact = lane_values(w[row, None], group)
                word = pack_e4m3(*[value / scale for value in exact])
                cute.recast_tensor(values[row, None], Int32)[group * 32 + lane] = word
                if const_expr(self.residual):
                    rounded = [multiply(value, scale) for value in unpack_e4m3(word)]  # not fused, as in the reference
                    errors = [exact[i] - rounded[i] for i in range(4)]
                    step = lanes_max(abs_max(errors)) / INT4_MAX
                    nibbles = encode_int4([error / step for error in errors])
                    cute.recast_tensor(residual[row, None], Int16)[group * 32 + lane] = Int16(nibbles)
                    if lane == 0:
                        steps[row, group] = step
