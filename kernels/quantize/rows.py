"""Quantizers whose scales depend on a whole row, a whole tensor, or a group of any size."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp4 import nvfp4_block, nvfp4_global_scale
from dsv4_cute.kernels.common.fp8 import fp8_scale, fp8_words
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.ptx.floats import absolute, max_keeping_nan
from dsv4_cute.kernels.common.ptx.global_memory import load_words, store_byte, store_words
from dsv4_cute.kernels.common.reduce import abs_max_of_words, fold, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, blocks_for, keep_loads_together, load_run, store_run, widen
from dsv4_cute.kernels.quantize.geometry import PARTIAL_MAXIMA, RUN

MAX_THREADS = 1024


@cute.jit
def _block_max(amax: Float32) -> Float32:
    """The largest magnitude in the block, in every thread."""
    of_warps = SmemAllocator().allocate_tensor(Float32, cute.make_layout(32))
    lane = cute.arch.lane_idx()
    of_warps[cute.arch.thread_idx()[0] // 32] = lanes_max(amax)
    cute.arch.sync_threads()
    return lanes_max(of_warps[cutlass.min(lane, block_threads() // 32 - 1)])


class QuantizeRows:
    """NVFP4 with a global scale for each row, or FP8 with one scale for each row; rows are a multiple of 16.

    A block takes a row and keeps it in registers between finding its largest magnitude and encoding it.
    Only columns past 32,768 are read twice.
    """

    RESIDENT = 2  # runs in each thread's registers

    def __init__(self, dtype: str, to: str) -> None:
        self.dtype = FLOAT_TYPES[dtype]
        self.nvfp4 = to == "nvfp4"

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        x, row_scales = tensor(self.dtype, rows, size(RUN)), tensor(Float32, rows, align=4)
        if self.nvfp4:
            return x, tensor(Uint8, rows, size(), align=8), tensor(Uint8, rows, size(), align=1), row_scales, Float32(0)
        return x, tensor(Uint8, rows, size()), None, row_scales, Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        codes: cute.Tensor,
        block_scales: cute.Tensor | None,
        row_scales: cute.Tensor,
        option: Any,  # NVFP4's divisor, or whether FP8's scale is a power of two
        stream: Any,
    ) -> None:
        threads = cutlass.min(cute.ceil_div(x.shape[1] // RUN, 32 * self.RESIDENT) * 32, MAX_THREADS)
        self.kernel(x, codes, block_scales, row_scales, option).launch(
            grid=(x.shape[0], 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self, x: cute.Tensor, codes: cute.Tensor, block_scales: cute.Tensor | None, row_scales: cute.Tensor, option: Any
    ) -> None:
        thread, threads = cute.arch.thread_idx()[0], block_threads()
        row, runs = Int64(cute.arch.block_idx()[0]), x.shape[1] // RUN
        source = x.iterator + row * x.shape[1]
        mine = [thread + i * threads for i in range(self.RESIDENT)]
        overflow = thread + self.RESIDENT * threads
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        # Runs that do not stay go first, while the registers are still free.
        amax = Float32(0)
        for run in cutlass.range(overflow, runs, threads, unroll=1):
            amax = max_keeping_nan(amax, abs_max_of_words(load_run(source + run * RUN, RUN), self.dtype))
        resident = [load_run(source + run * RUN, RUN, run < runs) for run in mine]
        maxima = [abs_max_of_words(words, self.dtype) for words in resident]
        amax = _block_max(fold(max_keeping_nan, [amax, *maxima]))

        scale = nvfp4_global_scale(amax, option) if cutlass.const_expr(self.nvfp4) else fp8_scale(amax, option != 0)
        store_run(row_scales.iterator + row, [scale], thread == 0)
        for i in cutlass.range_constexpr(self.RESIDENT):
            self.encode(resident[i], maxima[i], scale, codes, block_scales, row * runs + mine[i], mine[i] < runs)
        for run in cutlass.range(overflow, runs, threads, unroll=1):
            words = load_run(source + run * RUN, RUN)
            self.encode(words, abs_max_of_words(words, self.dtype), scale, codes, block_scales, row * runs + run, True)

    def encode(
        self, words: list[Int32], amax: Float32, scale: Float32, codes: Any, block_scales: Any, run: Int64, valid: Any
    ) -> None:
        values = widen(words, self.dtype)
        if self.nvfp4:
            encoded, block_scale = nvfp4_block(values, amax, scale)
            store_byte(block_scales.iterator + run, block_scale, valid)
        else:
            encoded = fp8_words(values, scale)
        store_words(codes.iterator + run * (4 * len(encoded)), encoded, valid)


class PartialMaxima:
    """The first pass for a tensor's global scale. Each block writes its own result, so nothing needs zeroing."""

    LOADS_IN_FLIGHT = 8

    def __init__(self, dtype: str) -> None:
        self.dtype = FLOAT_TYPES[dtype]

    def arguments(self) -> tuple[Any, ...]:
        return tensor(self.dtype, size(), size(RUN)), tensor(Float32, PARTIAL_MAXIMA)

    @cute.jit
    def __call__(self, x: cute.Tensor, maxima: cute.Tensor, stream: Any) -> None:
        self.kernel(x, maxima).launch(
            grid=(PARTIAL_MAXIMA, 1, 1), block=(MAX_THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, maxima: cute.Tensor) -> None:
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        elements, per_load = Int64(x.shape[0]) * x.shape[1], 128 // self.dtype.width
        sweep = PARTIAL_MAXIMA * MAX_THREADS * per_load
        first = Int64(block * MAX_THREADS * per_load)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        amax = Float32(0)
        while first < elements:
            starts = [first + thread * per_load + i * sweep for i in range(self.LOADS_IN_FLIGHT)]
            words = [word for start in starts for word in load_words(x.iterator + start, 4, start < elements)]
            keep_loads_together()
            amax = max_keeping_nan(amax, abs_max_of_words(words, self.dtype))
            first += self.LOADS_IN_FLIGHT * sweep
        store_run(maxima.iterator + block, [_block_max(amax)], thread == 0)


class QuantizeFp8AnyGroup:
    """FP8 for the shapes that no vector load fits: a warp takes a group, an element a lane, and reads it twice."""

    WARPS = 8

    def __init__(self, dtype: str) -> None:
        self.dtype = FLOAT_TYPES[dtype]

    def arguments(self) -> tuple[Any, ...]:
        rows, columns = size(), size()
        scales = tensor(Float32, rows, size(), align=4)
        return tensor(self.dtype, rows, columns), tensor(Uint8, rows, columns), scales, Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self, x: cute.Tensor, values: cute.Tensor, scales: cute.Tensor, power_of_two: Int32, group: Int32, stream: Any
    ) -> None:
        self.kernel(x, values, scales, power_of_two, group).launch(
            grid=(blocks_for(scales.shape[0], scales.shape[1], self.WARPS), 1, 1),
            block=(32 * self.WARPS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self, x: cute.Tensor, values: cute.Tensor, scales: cute.Tensor, power_of_two: Int32, group: Int32
    ) -> None:
        lane = cute.arch.lane_idx()
        index = Int64(cute.arch.block_idx()[0]) * self.WARPS + cute.arch.thread_idx()[0] // 32
        row, first = index // scales.shape[1], Int32(index % scales.shape[1]) * group
        start, length = row * x.shape[1] + first, cutlass.min(group, x.shape[1] - first)
        source = cute.make_tensor(x.iterator + start, cute.make_layout(length))
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        if row < x.shape[0]:
            amax = Float32(0)
            for i in range(lane, length, 32):
                amax = max_keeping_nan(amax, absolute(Float32(source[i])))
            scale = fp8_scale(lanes_max(amax), power_of_two != 0)
            store_run(scales.iterator + index, [scale], lane == 0)
            for i in range(lane, length, 32):
                store_byte(values.iterator + start + i, fp8_words([Float32(source[i])] * 4, scale)[0])
