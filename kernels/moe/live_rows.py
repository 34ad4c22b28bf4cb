"""Converts only the rows that belong to an expert, for buffers that are mostly empty. How many is known on the GPU.

The rows lie as (experts, capacity, columns), and expert e's first `counts[e]` are live. A sorted buffer is the case of
one expert, whose count is the last end.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, const_expr

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.ptx.convert import unpack_e4m3
from dsv4_cute.kernels.common.ptx.floats import max_keeping_nan, multiply
from dsv4_cute.kernels.common.ptx.global_memory import load_words, store_words
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.vectors import keep_loads_together, load_run, store_run, widen
from dsv4_cute.kernels.moe.geometry import LIVE_ROW_WARPS

VECTOR = 8  # values that a lane takes at a time
SPAN = 32 * VECTOR
IN_FLIGHT = 8  # vectors
GROUP = 128


class ConvertLiveRows:
    """A warp takes a row at a time. `conversion` is one of:

    "quantize_groups", "quantize_rows": bf16 to E4M3, with a power-of-two scale for each 128 or for the row;
    "dequantize": E4M3 to bf16;
    "gather_scales": the scales alone, from any strides to contiguous rows.
    """

    def __init__(self, conversion: str) -> None:
        self.conversion = conversion
        self.from_fp8 = conversion in ("dequantize", "gather_scales")

    def arguments(self) -> tuple[Any, ...]:
        experts, capacity, columns = size(), size(), size(VECTOR)
        source, result = (Uint8, BFloat16) if self.from_fp8 else (BFloat16, Uint8)
        return (
            tensor(source, experts, capacity, columns),
            tensor(Int32, size(), align=4),
            None if self.conversion == "gather_scales" else tensor(result, experts, capacity, columns),
            None if self.conversion == "dequantize" else tensor(Float32, experts, capacity, size(), align=4),
            *(Int64(0) for _ in range(4)),
            *(Int32(0) for _ in range(2)),
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        counts: cute.Tensor,  # as 32-bit words
        out: cute.Tensor | None,
        out_scales: cute.Tensor | None,
        scales: Int64,  # the address of an FP8 x's scales, and their strides in bytes
        expert_stride: Int64,
        row_stride: Int64,
        group_stride: Int64,
        count_words: Int32,  # 1 for int32, 2 for int64
        blocks: Int32,  # for each expert
        stream: Any,
    ) -> None:
        self.kernel(x, counts, out, out_scales, (scales, expert_stride, row_stride, group_stride), count_words).launch(
            grid=(blocks, x.shape[0], 1), block=(32 * LIVE_ROW_WARPS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, counts: cute.Tensor, out: Any, out_scales: Any, scales: Any, words: Int32) -> None:
        block, expert, _ = cute.arch.block_idx()
        _, capacity, columns = x.shape
        scales_at, expert_stride, row_stride, group_stride = scales
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        count = Int64(counts[expert * words])
        if words == 2:
            count = count & 0xFFFFFFFF | Int64(counts[expert * 2 + 1]) << 32
        live = Int32(cutlass.min(cutlass.max(count, Int64(0)), Int64(capacity)))
        first, stride = block * LIVE_ROW_WARPS + cute.arch.warp_idx(), cute.arch.grid_dim()[0] * LIVE_ROW_WARPS
        for place in cutlass.range(first, live, stride, unroll=1):
            row = Int64(expert) * capacity + place
            source, own_scales = x.iterator + row * columns, scales_at + expert_stride * expert + row_stride * place
            if const_expr(self.conversion == "dequantize"):
                self.dequantize(source, own_scales, group_stride, out.iterator + row * columns, columns)
            else:
                to_scales = out_scales.iterator + row * out_scales.shape[2]
                if const_expr(self.from_fp8):
                    for group in cutlass.range(cute.arch.lane_idx(), out_scales.shape[2], 32, unroll=1):
                        store_run(to_scales + group, [_load_scale(own_scales + group_stride * group)])
                else:
                    self.quantize(source, out.iterator + row * columns, to_scales, columns)

    @cute.jit
    def quantize(self, source: cute.Pointer, to: cute.Pointer, to_scales: cute.Pointer, columns: Int32) -> None:
        """A scale for the whole row takes a pass of its own, after which the row is in L1."""
        whole_row, row_amax = self.conversion == "quantize_rows", Float32(0)
        if const_expr(whole_row):
            for start in cutlass.range(0, columns, IN_FLIGHT * SPAN, unroll=1):
                every_word = [word for vector in _load_vectors(source, start, columns) for word in vector]
                row_amax = max_keeping_nan(row_amax, abs_max_of_words(every_word, BFloat16))
            row_amax = lanes_max(row_amax)
        for start in cutlass.range(0, columns, IN_FLIGHT * SPAN, unroll=1):
            vectors, own = _load_vectors(source, start, columns), _own_columns(start)
            for i in cutlass.range_constexpr(IN_FLIGHT):
                amax = row_amax
                if const_expr(not whole_row):
                    amax = lanes_max(abs_max_of_words(vectors[i], BFloat16), GROUP // VECTOR)
                codes, scale = quantize_to_fp8(widen(vectors[i], BFloat16), amax)
                store_words(to + own[i], codes, own[i] < columns)
                if const_expr(not whole_row):
                    store_run(to_scales + (own[i] >> 7), [scale], (own[i] < columns) & (own[i] & (GROUP - 1) == 0))
                elif const_expr(i == 0):
                    store_run(to_scales, [scale], own[i] == 0)

    @cute.jit
    def dequantize(self, source: cute.Pointer, scales: Int64, stride: Int64, to: cute.Pointer, columns: Int32) -> None:
        for start in cutlass.range(0, columns, IN_FLIGHT * SPAN, unroll=1):
            own = _own_columns(start)
            factors = [_load_scale(scales + stride * (column >> 7), column < columns) for column in own]
            vectors = _load_vectors(source, start, columns)
            for i in cutlass.range_constexpr(IN_FLIGHT):
                values = [multiply(value, factors[i]) for word in vectors[i] for value in unpack_e4m3(word)]
                store_run(to + own[i], values, own[i] < columns)


def _own_columns(start: Int32) -> list[Int32]:
    return [start + cute.arch.lane_idx() * VECTOR + i * SPAN for i in range(IN_FLIGHT)]


def _load_vectors(row: cute.Pointer, start: Int32, columns: Int32) -> list[list[Int32]]:
    """Zeros past the row's end, which leave its largest magnitude as it is."""
    vectors = [load_run(row + column, VECTOR, column < columns) for column in _own_columns(start)]
    keep_loads_together()
    return vectors


def _load_scale(address: Int64, valid: Any = True) -> Float32:
    return load_words(cute.make_ptr(Float32, address, cutlass.AddressSpace.gmem), 1, valid)[0].bitcast(Float32)
