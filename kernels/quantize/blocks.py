"""Quantizers whose scales come from a few neighbouring lanes, so that the matrix streams through in any order."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp4 import (
    decode_e8m0,
    encode_e2m1,
    mxfp4_scale,
    nvfp4_block,
    nvfp4_global_scale,
    scale_of_row,
)
from dsv4_cute.kernels.common.fp8 import fp8_scale, fp8_words
from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.global_memory import load_words, store_byte, store_words
from dsv4_cute.kernels.common.reduce import abs_max, abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, blocks_for, deal_runs, load_run, store_run, widen
from dsv4_cute.kernels.quantize.geometry import PARTIAL_MAXIMA, RUN

THREADS = 256
RUNS_PER_THREAD = 2


class _BlockQuantizer:
    """Loads runs of 16 values, finds the largest magnitude of each scale block, and leaves the rest to `encode`.

    The matrix is one flat list of runs. If rows are `ragged`, each row's short last block is filled up with idle
    lanes, so that no block straddles rows or warps.
    """

    def __init__(self, dtype: str, block: int, ragged: bool = False, backwards: bool = False) -> None:
        self.dtype = FLOAT_TYPES[dtype]
        self.lanes = block // RUN
        self.ragged = ragged
        self.backwards = backwards

    def prepare(self, *outputs: Any) -> tuple[Any, ...]:
        """Once in each thread: turns what `launch` was given into what `encode` is given."""
        return outputs

    def encode(self, words: list[Int32], amax: Float32, run: Int64, block: Int64, valid: Any, *outputs: Any) -> None:
        """Write a run, and the scale of its block. Both are counted through the whole matrix."""
        raise NotImplementedError

    def is_first_lane(self) -> Any:
        return (cute.arch.thread_idx()[0] & (self.lanes - 1)) == 0

    def launch(self, x: cute.Tensor, outputs: tuple[Any, ...], stream: Any) -> None:
        slots_per_row = cute.ceil_div(x.shape[1] // RUN, self.lanes) * self.lanes
        grid = (blocks_for(x.shape[0], slots_per_row, THREADS * RUNS_PER_THREAD), 1, 1)
        self.kernel(x, slots_per_row, outputs).launch(grid=grid, block=(THREADS, 1, 1), stream=stream, use_pdl=True)

    def locate(self, x: cute.Tensor, slots_per_row: Int32, slot: Int64) -> tuple[Int64, Int64, Any]:
        """A slot's run, its block, and whether it exists."""
        block, valid = slot >> (self.lanes.bit_length() - 1), slot < Int64(x.shape[0]) * slots_per_row
        if not self.ragged:
            return slot, block, valid
        row, run = split_index(slot, slots_per_row)
        return row * (x.shape[1] // RUN) + run, block, valid & (run < x.shape[1] // RUN)

    @cute.kernel
    def kernel(self, x: cute.Tensor, slots_per_row: Int32, outputs: tuple[Any, ...]) -> None:
        block = cute.arch.block_idx()[0]
        if cutlass.const_expr(self.backwards):
            block = cute.arch.grid_dim()[0] - 1 - block
        places = [self.locate(x, slots_per_row, slot) for slot in deal_runs(block, THREADS, RUNS_PER_THREAD)]
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        runs = [load_run(x.iterator + run * RUN, RUN, valid) for run, _, valid in places]
        prepared = self.prepare(*outputs)
        for i in cutlass.range_constexpr(RUNS_PER_THREAD):
            amax = lanes_max(abs_max_of_words(runs[i], self.dtype), self.lanes)
            self.encode(runs[i], amax, *places[i], *prepared)


class QuantizeFp8(_BlockQuantizer):
    """FP8 in groups of 16, 32, ... or 512, for rows of a multiple of 16."""

    def __init__(self, dtype: str, group: int, ragged: bool) -> None:
        super().__init__(dtype, group, ragged)

    def arguments(self) -> tuple[Any, ...]:
        rows, columns = size(), size(RUN)
        scales = tensor(Float32, rows, size(), align=4)
        return tensor(self.dtype, rows, columns), tensor(Uint8, rows, columns), scales, Int32(0)

    @cute.jit
    def __call__(
        self, x: cute.Tensor, values: cute.Tensor, scales: cute.Tensor, power_of_two: Int32, stream: Any
    ) -> None:
        self.launch(x, (values, scales, power_of_two), stream)

    def encode(self, words: list[Int32], amax: Float32, run: Int64, block: Int64, valid: Any, *outputs: Any) -> None:
        values, scales, power_of_two = outputs
        scale = fp8_scale(amax, power_of_two != 0)
        store_words(values.iterator + run * RUN, fp8_words(widen(words, self.dtype), scale), valid)
        store_run(scales.iterator + block, [scale], valid & self.is_first_lane())


class QuantizeMxfp4(_BlockQuantizer):
    def __init__(self, dtype: str) -> None:
        super().__init__(dtype, 32)

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        return tensor(self.dtype, rows, size(32)), tensor(Uint8, rows, size()), tensor(Uint8, rows, size(), align=1)

    @cute.jit
    def __call__(self, x: cute.Tensor, codes: cute.Tensor, scales: cute.Tensor, stream: Any) -> None:
        self.launch(x, (codes, scales), stream)

    def encode(self, words: list[Int32], amax: Float32, run: Int64, block: Int64, valid: Any, *outputs: Any) -> None:
        codes, scales = outputs
        scale = mxfp4_scale(amax)
        encoded = encode_e2m1(widen(words, self.dtype), decode_e8m0(scale, inverse=True))
        store_words(codes.iterator + run * (RUN // 2), encoded, valid)
        store_byte(scales.iterator + block, scale, valid & self.is_first_lane())


class QuantizeNvfp4(_BlockQuantizer):
    """NVFP4 with a global scale that is known beforehand.

    `scale` says where it comes from:
      "given"   `source` holds one scale, or one for each row.
      "number"  it is `number`, and is also written to `written`.
      "tensor"  `source` holds `PartialMaxima`'s result and `number` is the divisor; it is written to `written`.
    """

    def __init__(self, dtype: str, scale: str) -> None:
        # For "tensor", start with what the first pass read last, which is still in L2.
        super().__init__(dtype, RUN, backwards=scale == "tensor")
        self.scale = scale

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        source = {"given": tensor(Float32, size(), align=4), "tensor": tensor(Float32, PARTIAL_MAXIMA)}.get(self.scale)
        written = None if self.scale == "given" else tensor(Float32, 1, align=4)
        codes, scales = tensor(Uint8, rows, size(), align=8), tensor(Uint8, rows, size(), align=1)
        return tensor(self.dtype, rows, size(RUN)), codes, scales, source, Float32(0), written

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        codes: cute.Tensor,
        scales: cute.Tensor,
        source: cute.Tensor | None,
        number: Float32,
        written: cute.Tensor | None,
        stream: Any,
    ) -> None:
        self.launch(x, (codes, scales, source, number, written), stream)

    def prepare(self, *outputs: Any) -> tuple[Any, ...]:
        codes, scales, source, number, written = outputs
        if self.scale == "given":
            return codes, scales, source
        global_scale = number
        if self.scale == "tensor":
            share = PARTIAL_MAXIMA // 32
            maxima = widen(load_words(source.iterator + cute.arch.lane_idx() * share, share), Float32)
            global_scale = nvfp4_global_scale(lanes_max(abs_max(maxima)), divisor=number)
        store_run(written.iterator, [global_scale], (cute.arch.block_idx()[0] | cute.arch.thread_idx()[0]) == 0)
        return codes, scales, global_scale

    def encode(self, words: list[Int32], amax: Float32, run: Int64, block: Int64, valid: Any, *outputs: Any) -> None:
        codes, scales, global_scale = outputs
        if self.scale == "given":
            global_scale = scale_of_row(global_scale, split_index(run, scales.shape[1])[0])
        encoded, scale = nvfp4_block(widen(words, self.dtype), amax, global_scale)
        store_words(codes.iterator + run * (RUN // 2), encoded, valid)
        store_byte(scales.iterator + block, scale, valid)
