"""Mixing the residual streams into one normalized row: quantized to NVFP4, or as the second launch of `mhc_pre`.

A block takes a token, and each thread keeps 16 columns of the mix in registers until the norm is known.
Only columns beyond 16 for each of a full block's threads are read twice.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp4 import nvfp4_block, nvfp4_global_scale
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.ptx.floats import max_keeping_nan, multiply, multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import load_words, prefetch, store_byte, store_words
from dsv4_cute.kernels.common.reduce import abs_max, fold, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, keep_loads_together, load_run, store_run, widen
from dsv4_cute.kernels.mhc.geometry import PROJECTIONS, RECORD, STREAMS, VECTOR

MAX_THREADS = 1024
RUN = 16
_BYPASS_L1 = ".cg"


def _load_streams(x: cute.Tensor, token: Int64, column: Int32, count: int, hint: str = "") -> list[list[Int32]]:
    """The words of `count` columns in each stream; zeros past the row's end."""
    _, streams, hidden = x.shape
    first = x.iterator + token * streams * hidden + column
    return [load_words(first + Int64(hidden) * j, count // 2, column < hidden, hint) for j in range(streams)]


def _mix(
    streams: Sequence[list[Int32]], gates: Sequence[Float32], weight: cute.Tensor, column: Int32
) -> tuple[list[Float32], Float32]:
    """u x weight for each column of the mix u, and the sum of u's squares."""
    count = 2 * len(streams[0])
    weights = load_run(weight.iterator + column, count, column < weight.shape[0])
    mixed = [gates[0] * value for value in widen(streams[0], BFloat16)]
    for gate, words in zip(gates[1:], streams[1:], strict=True):
        mixed = [multiply_add(gate, value, u) for value, u in zip(widen(words, BFloat16), mixed, strict=True)]
    weighted = [u * w for u, w in zip(mixed, widen(weights, weight.element_type), strict=True)]
    return weighted, fold(operator.add, [u * u for u in mixed])


def _warp_sum(value: Float32) -> Float32:
    return cute.arch.warp_reduction(value, operator.add)


def _of_lane(of_warps: cute.Tensor, warps: Int32) -> Float32:
    """Lane i gets warp i's entry, or zero if there is no such warp."""
    lane = cute.arch.lane_idx()
    return Float32(cutlass.select_(lane < warps, of_warps[lane], Float32(0)))


def _inverse_rms(squares: Float32, count: Any, eps: Float32) -> Float32:
    return cute.math.rsqrt(multiply_add(squares, cute.arch.rcp_approx(Float32(count)), eps))


def _exp(x: Float32) -> Float32:
    return cute.math.exp2(x * math.log2(math.e), fastmath=True)


class MhcQuantize:
    """u = sum of gate x stream; z = u x rsqrt(mean(u^2) + eps) x weight; NVFP4 of z, with a scale for each row."""

    def __init__(self, streams: int, gate_type: str, weight_type: str) -> None:
        self.streams = streams
        self.gate_type = FLOAT_TYPES[gate_type]
        self.weight_type = FLOAT_TYPES[weight_type]

    def arguments(self) -> tuple[Any, ...]:
        tokens, hidden = size(), size(RUN)
        return (
            tensor(BFloat16, tokens, self.streams, hidden),
            tensor(self.gate_type, tokens, self.streams, align=self.gate_type.width // 8),
            tensor(self.weight_type, hidden),
            tensor(Uint8, tokens, size()),
            tensor(Uint8, tokens, size()),
            tensor(Float32, tokens, 1),
            Float32(0),
            Float32(0),
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        gates: cute.Tensor,
        weight: cute.Tensor,
        codes: cute.Tensor,
        scales: cute.Tensor,
        row_scales: cute.Tensor,
        eps: Float32,
        divisor: Float32,
        stream: Any,
    ) -> None:
        threads = cutlass.min(cute.ceil_div(x.shape[2], 32 * RUN) * 32, MAX_THREADS)
        self.kernel(x, gates, weight, (codes, scales, row_scales), eps, divisor).launch(
            grid=(x.shape[0], 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            min_blocks_per_mp=1,  # or the assembler saves registers by issuing the loads a few at a time
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self, x: cute.Tensor, gates: cute.Tensor, weight: cute.Tensor, outputs: Any, eps: Float32, divisor: Float32
    ) -> None:
        thread, threads = cute.arch.thread_idx()[0], block_threads()
        token, hidden = Int64(cute.arch.block_idx()[0]), x.shape[2]
        mine, sweep = thread * RUN, threads * RUN
        smem = SmemAllocator()
        warp_squares, warp_maxima = (smem.allocate_tensor(Float32, cute.make_layout(32)) for _ in range(2))
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        my_gates = [Float32(gates[token, stream]) for stream in range(self.streams)]
        # Columns that do not stay go first, while the registers are still free.
        squares, amax = Float32(0), Float32(0)
        for column in cutlass.range(mine + sweep, hidden, sweep, unroll=1):
            for half in cutlass.range(column, column + RUN, VECTOR, unroll=1):
                passing, more = _mix(_load_streams(x, token, half, VECTOR), my_gates, weight, half)
                squares, amax = squares + more, max_keeping_nan(amax, abs_max(passing))
        loaded = _load_streams(x, token, mine, RUN)
        keep_loads_together()
        resident, resident_squares = _mix(loaded, my_gates, weight, mine)
        resident_amax = abs_max(resident)
        squares, amax = squares + resident_squares, max_keeping_nan(amax, resident_amax)

        # The norm is the last factor of z and rounding keeps order, so it also scales the largest magnitude exactly:
        # one barrier serves both reductions.
        warp_squares[thread >> 5], warp_maxima[thread >> 5] = _warp_sum(squares), lanes_max(amax)
        cute.arch.sync_threads()
        norm = _inverse_rms(_warp_sum(_of_lane(warp_squares, threads >> 5)), hidden, eps)
        row_scale = nvfp4_global_scale(lanes_max(_of_lane(warp_maxima, threads >> 5)) * norm, divisor)

        store_run(outputs[2].iterator + token, [row_scale], thread == 0)
        self.encode(resident, resident_amax, norm, row_scale, outputs, token, mine)
        for column in cutlass.range(mine + sweep, hidden, sweep, unroll=1):
            again = _mix(_load_streams(x, token, column, RUN), my_gates, weight, column)[0]
            self.encode(again, abs_max(again), norm, row_scale, outputs, token, column)

    def encode(
        self,
        run: list[Float32],
        amax: Float32,
        norm: Float32,
        row_scale: Float32,
        outputs: Any,
        token: Any,
        column: Any,
    ) -> None:
        codes, scales, _ = outputs
        words, scale = nvfp4_block([multiply(value, norm) for value in run], multiply(amax, norm), row_scale)
        block, valid = token * scales.shape[1] + (column >> 4), column >> 4 < scales.shape[1]
        store_words(codes.iterator + block * (RUN // 2), words, valid)
        store_byte(scales.iterator + block, scale, valid)


class MhcFinish:
    """Sums `MhcProject`'s records into the gates. Then warp 0 runs Sinkhorn's iteration while the others mix.

    For `mhc_head`, scale and base end after A's entries, and post and comb have no rows.
    """

    RECORD_LOADS = 2  # in flight in each thread

    def __init__(self, weight_type: str) -> None:
        self.weight_type = FLOAT_TYPES[weight_type]

    def arguments(self) -> tuple[Any, ...]:
        tokens, gate_rows, hidden = size(), size(), size(VECTOR)
        return (
            tensor(BFloat16, tokens, STREAMS, hidden),
            tensor(Float32, tokens, size(), RECORD),
            tensor(Float32, size(), align=4),
            tensor(Float32, size(), align=4),
            tensor(self.weight_type, hidden),
            tensor(BFloat16, tokens, hidden),
            tensor(Float32, gate_rows, STREAMS),
            tensor(Float32, gate_rows, STREAMS, STREAMS),
            Int32(0),
            Int32(0),
            Float32(0),
            Float32(0),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        partials: cute.Tensor,
        scale: cute.Tensor,
        base: cute.Tensor,
        weight: cute.Tensor,
        z: cute.Tensor,
        post: cute.Tensor,
        comb: cute.Tensor,
        streams_are_new: Int32,  # 1 if the launch before this one writes x
        unpadded_hidden: Int32,
        eps: Float32,
        hc_eps: Float32,
        iterations: Int32,
        stream: Any,
    ) -> None:
        threads = cutlass.min((1 + cute.ceil_div(x.shape[2], 32 * RUN)) * 32, MAX_THREADS)
        numbers = (streams_are_new, unpadded_hidden, eps, hc_eps, iterations)
        self.kernel(x, partials, (scale, base, weight), (z, post, comb), numbers).launch(
            grid=(x.shape[0], 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, partials: cute.Tensor, parameters: Any, outputs: Any, numbers: Any) -> None:
        scale, base, weight = parameters
        z, post, comb = outputs
        streams_are_new, unpadded_hidden, eps, hc_eps, iterations = numbers
        thread, lane, mixers = cute.arch.thread_idx()[0], cute.arch.lane_idx(), block_threads() - 32
        # New streams are taken from the last token back, since the last ones written are still in L2.
        block, hidden = cute.arch.block_idx()[0], x.shape[2]
        token = Int64(Int32(cutlass.select_(streams_are_new != 0, x.shape[0] - 1 - block, block)))
        smem = SmemAllocator()
        warp_records = smem.allocate_tensor(Float32, cute.make_layout((RECORD, 32)), byte_alignment=16)
        warp_squares = smem.allocate_tensor(Float32, cute.make_layout(32))

        # The projection lets this kernel start only when all earlier ones are done: just what it writes needs the wait.
        # Until then L1 may hold lines from before those kernels' writes.
        first, sweep = Int32(cutlass.select_(thread < 32, hidden, (thread - 32) * VECTOR)), mixers * VECTOR
        mine = [first, first + sweep]
        my_scale, my_base = (
            load_words(pointer, 1, lane < base.shape[0], _BYPASS_L1)[0].bitcast(Float32)
            for pointer in (scale.iterator + cutlass.min(lane >> 2, 2), base.iterator + lane)
        )
        for column in mine:
            prefetch(weight.iterator + column, column < hidden)
        if streams_are_new != 0:
            cute.arch.griddepcontrol_wait()
        loaded = [_load_streams(x, token, column, VECTOR, _BYPASS_L1) for column in mine]
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        # Lane i of every warp has projection i.
        total = self.sum_records(partials, token, warp_records)
        input_norm = _inverse_rms(cute.arch.shuffle_sync(total, PROJECTIONS), STREAMS * unpadded_hidden, eps)
        logit = total * input_norm * my_scale + my_base
        sigmoid = cute.arch.rcp_approx(1.0 + _exp(-logit))

        if cute.arch.make_warp_uniform(cute.arch.warp_idx()) == 0:
            if post.shape[0] > 0:
                store_run(post.iterator + token * STREAMS + (lane & 3), [2.0 * sigmoid], lane >> 2 == 1)
                entry = self.sinkhorn(cute.arch.shuffle_sync(logit, 2 * STREAMS + (lane & 15)), hc_eps, iterations)
                store_run(comb.iterator + token * STREAMS**2 + lane, [entry], lane < STREAMS**2)
        else:
            gates = [cute.arch.shuffle_sync(sigmoid, stream) + hc_eps for stream in range(STREAMS)]
            resident = [_mix(loaded[i], gates, weight, mine[i]) for i in range(2)]
            squares = resident[0][1] + resident[1][1]
            for column in cutlass.range(first + 2 * sweep, hidden, sweep, unroll=1):
                squares += _mix(_load_streams(x, token, column, VECTOR), gates, weight, column)[1]

            warp_squares[(thread >> 5) - 1] = _warp_sum(squares)
            cute.arch.barrier(barrier_id=1, number_of_threads=mixers)
            norm = _inverse_rms(_warp_sum(_of_lane(warp_squares, mixers >> 5)), unpadded_hidden, eps)

            z_row = z.iterator + token * hidden
            for i in cutlass.range_constexpr(2):
                store_run(z_row + mine[i], [value * norm for value in resident[i][0]], mine[i] < hidden)
            for column in cutlass.range(first + 2 * sweep, hidden, sweep, unroll=1):
                again = _mix(_load_streams(x, token, column, VECTOR), gates, weight, column)[0]
                store_run(z_row + column, [value * norm for value in again])

    @cute.jit
    def sum_records(self, partials: cute.Tensor, token: Int64, warp_records: cute.Tensor) -> Float32:
        """Entry `lane` of the sum of the token's records, added in a fixed order. Eight lanes load a record."""
        thread, threads, lane = cute.arch.thread_idx()[0], block_threads(), cute.arch.lane_idx()
        floats = partials.shape[1] * RECORD
        records = partials.iterator + token * floats
        sums = cute.make_rmem_tensor(4, Float32)
        sums.fill(0.0)
        for first in cutlass.range(4 * thread, floats, 4 * threads * self.RECORD_LOADS, unroll=1):
            starts = [first + 4 * threads * i for i in range(self.RECORD_LOADS)]
            quads = [widen(load_words(records + start, 4, start < floats), Float32) for start in starts]
            for i in cutlass.range_constexpr(4):
                sums[i] += fold(operator.add, [quad[i] for quad in quads])
        for i in cutlass.range_constexpr(4):
            sums[i] += cute.arch.shuffle_sync_bfly(sums[i], 8)
            sums[i] += cute.arch.shuffle_sync_bfly(sums[i], 16)
        if lane < 8:
            target = (warp_records.iterator + (thread >> 5) * RECORD + 4 * lane).align(16)
            cute.autovec_copy(sums, cute.make_tensor(target, cute.make_layout(4)))
        cute.arch.sync_threads()
        total = Float32(0)
        for warp in cutlass.range(cutlass.min(threads >> 5, (partials.shape[1] + 3) >> 2), unroll=4):
            total += warp_records[lane, warp]
        return total

    @cute.jit
    def sinkhorn(self, logit: Float32, hc_eps: Float32, iterations: Int32) -> Float32:
        """Lane 4 r + c holds entry (r, c)."""
        weight = _exp(logit - fold(max_keeping_nan, _line(logit, 1)))
        entry = _normalize(_normalize(weight, 1, Float32(0)) + hc_eps, STREAMS, hc_eps)
        for _ in cutlass.range(iterations - 1, unroll=1):
            entry = _normalize(_normalize(entry, 1, hc_eps), STREAMS, hc_eps)
        return entry


def _line(entry: Float32, stride: int) -> list[Float32]:
    """The entry's row (stride 1) or column (stride 4). Three independent shuffles are quicker than two in a chain."""
    return [entry] + [cute.arch.shuffle_sync_bfly(entry, stride * i) for i in range(1, STREAMS)]


def _normalize(entry: Float32, stride: int, hc_eps: Float32) -> Float32:
    own, *others = _line(entry, stride)
    return entry * cute.arch.rcp_approx(fold(operator.add, [own + hc_eps, *others]))
