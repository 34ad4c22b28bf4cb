"""From accumulators to rows of the result: add the K splits, scale, apply SwiGLU, and transpose through shared memory.

A thread's accumulators for one slab are, for each 8 tokens: gate row of tokens 2q and 2q + 1, then up row of the
same two, where q is its place in its quad.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.ptx.barriers import send_word
from dsv4_cute.kernels.common.ptx.convert import pack_16_bit, unpack_pair
from dsv4_cute.kernels.common.ptx.floats import absolute, max_keeping_nan
from dsv4_cute.kernels.common.ptx.global_memory import store_global
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_matrices_transposed, store_shared
from dsv4_cute.kernels.common.swiglu import Activation, swiglu
from dsv4_cute.kernels.grouped_gemm.layout import FACTOR_BYTES, GAIN, SLAB_COLUMNS
from dsv4_cute.kernels.grouped_gemm.stages import CONSUMERS_BARRIER, SHARED_TILE, WARPGROUP_BARRIERS, Stages, Tile
from dsv4_cute.kernels.grouped_gemm.tiling import GROUP_SLABS, MAXIMA_BYTES, ROUND, SHEET_BYTES


class Output(NamedTuple):
    values: cute.Tensor  # (T, N), or (T, N / 2) with SwiGLU
    scales: cute.Tensor  # for each row and 128 columns, where the plan quantizes
    has_row_factors: Int32
    fp16: Int32
    has_swiglu: Int32
    activation: Activation


def _sheet_offset(token: Any, chunk: Any) -> Any:
    """Where 8 columns of a token lie in a sheet. The swizzle keeps both sides free of bank conflicts."""
    return token * 64 + (chunk ^ (token >> 1 & 3)) * 16


class Epilogue:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.tiling = stages.tiling

    @cute.jit
    def run(
        self, accumulators: cute.Tensor, out: Output, stage: Int32, slab: Int32, split: Int32, serial: Int32
    ) -> None:
        """`accumulators` is (values, this warpgroup's slabs), from the tile's `slab` on.

        `serial` counts the rounds of the earlier tiles.
        """
        t = self.tiling
        tile, data = self.stages.read_header(stage), self.stages.data(stage)
        if cutlass.const_expr(t.splits > 1):
            self._add_splits(accumulators, data, slab, split)
        has_totals = split == 0
        if cutlass.const_expr(t.paired):
            if has_totals & (tile.slabs == SHARED_TILE):
                has_totals = cute.arch.block_idx()[0] & 1 == 0
                self._add_partner(accumulators, has_totals)
        if has_totals:
            if cutlass.const_expr(not t.group_scales):
                if out.has_row_factors != 0:
                    self._scale_tokens(accumulators, data + t.row_factors_at)
            if cutlass.const_expr(t.quantize_out):
                self._write(accumulators, out, tile, data, slab, serial, True)
            elif slab < tile.slabs:
                if out.has_swiglu != 0:
                    self._write(accumulators, out, tile, data, slab, serial, True)
                else:
                    self._write(accumulators, out, tile, data, slab, serial, False)

    @cute.jit
    def _add_splits(self, accumulators: cute.Tensor, data: Int32, slab: Int32, split: Int32) -> None:
        """Split 0 adds the others' accumulators to its own, always in the same order."""
        t = self.tiling
        eights = t.width // 8
        mine = data + t.partials_at + slab * (eights * 2048) + (cute.arch.thread_idx()[0] & 127) * 16
        split_bytes = t.slabs * eights * 2048
        if split > 0:
            for i in cutlass.range_constexpr(t.slabs_per_warpgroup * eights):
                store_shared(mine + (split - 1) * split_bytes + i * 2048, [accumulators[4 * i + j] for j in range(4)])
        cute.arch.barrier(barrier_id=CONSUMERS_BARRIER, number_of_threads=128 * t.warpgroups)
        if split == 0:
            for other in cutlass.range_constexpr(t.splits - 1):
                for i in cutlass.range_constexpr(t.slabs_per_warpgroup * eights):
                    values = load_shared(mine + other * split_bytes + i * 2048, 4, Float32)
                    for j in cutlass.range_constexpr(4):
                        accumulators[4 * i + j] += values[j]

    @cute.jit
    def _add_partner(self, accumulators: cute.Tensor, is_first: Boolean) -> None:
        """The second block of a pair sends its sums to the first. That happens at most once in a launch."""
        thread, barrier = cute.arch.thread_idx()[0] & 127, self.stages.partner_full()
        places = [self.stages.partner_sums() + 4 * (128 * i + thread) for i in range(self.tiling.width // 2)]
        if is_first:
            if thread == 0:
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, self.tiling.partner_sums_bytes)
            cute.arch.mbarrier_wait(barrier, 0)
            for i in cutlass.range_constexpr(len(places)):
                accumulators[i] += load_shared(places[i], 1, Float32)[0]
        else:
            for i in cutlass.range_constexpr(len(places)):
                send_word(places[i], accumulators[i], barrier.toint(), 0)

    def _scale_tokens(self, accumulators: cute.Tensor, row_factors: Int32) -> None:
        """Factors past the tile's last row are stale, and reach only tokens that are not stored."""
        for eight in range(self.tiling.width // 8):
            pair = load_shared(row_factors + (cute.arch.lane_idx() & 3) * 8 + eight * 32, 2, Float32)
            for s in range(self.tiling.slabs_per_warpgroup):
                for i in range(4):
                    accumulators[4 * eight + i, s] *= pair[i % 2]

    @cute.jit
    def _write(
        self,
        accumulators: cute.Tensor,
        out: Output,
        tile: Tile,
        data: Int32,
        slab: Int32,
        serial: Int32,
        gated: cutlass.Constexpr,
    ) -> None:
        """Each round, the warps write 32 tokens as columns of sheets, and then read them back as rows.

        Rounds take turns with two sets of sheets, so the barrier of one round also frees the sheets of the one before.
        """
        t = self.tiling
        thread = cute.arch.thread_idx()[0] & 127
        slab_bytes = t.sheets_per_slab * SHEET_BYTES
        factors = [
            load_shared(data + (slab + s) * FACTOR_BYTES + (thread >> 2) * 16, 4, Float32)
            for s in range(t.slabs_per_warpgroup)
        ]
        for number in cutlass.range_constexpr(math.ceil(t.width / ROUND)):
            if number * ROUND < tile.rows:
                sheets = data + t.sheets_at + slab * slab_bytes + number % 2 * (slab_bytes // 2)
                for s in cutlass.range_constexpr(t.slabs_per_warpgroup):
                    halves = self._finish(accumulators[None, s], number, factors[s], out, gated)
                    for half in cutlass.range_constexpr(len(halves)):
                        to = sheets + s * slab_bytes + half * SHEET_BYTES + _sheet_offset(thread & 31, thread >> 5)
                        store_matrices_transposed(to, halves[half])
                cute.arch.barrier(barrier_id=WARPGROUP_BARRIERS + slab // t.slabs_per_warpgroup, number_of_threads=128)

                mine = sheets + _sheet_offset(thread >> 2, thread & 3)
                chunks = [
                    [load_shared(mine + s * slab_bytes + half * SHEET_BYTES, 4) for half in range(1 if gated else 2)]
                    for s in range(t.slabs_per_warpgroup)
                ]
                token = number * ROUND + (thread >> 2)
                if cutlass.const_expr(t.quantize_out):
                    self._store_quantized(chunks, out, tile, data, slab, token, number, serial)
                else:
                    self._store(chunks, out, tile, slab, token)

    def _finish(
        self, accumulators: cute.Tensor, number: int, factors: list[Any], out: Output, gated: bool
    ) -> list[list[Any]]:
        """One round of one slab, as four packed 8 x 8 matrices for each half of the result."""
        gate_factor, gate_bias, up_factor, up_bias = factors
        gain = GAIN[self.tiling.layout]
        gate_factor, up_factor = gate_factor * gain, up_factor * gain
        halves: list[list[Any]] = [[] for _ in range(1 if gated else 2)]
        for eight in range(number * 4, min(number * 4 + 4, self.tiling.width // 8)):
            gates = [accumulators[4 * eight + i] * gate_factor + gate_bias for i in (0, 1)]
            ups = [accumulators[4 * eight + i] * up_factor + up_bias for i in (2, 3)]
            results = [gates, ups]
            if gated:
                results = [[swiglu(gate, up, out.activation) for gate, up in zip(gates, ups, strict=True)]]
            for half, (first, second) in zip(halves, results, strict=True):
                half.append(pack_16_bit(first, second, out.fp16))
        return [half + [Int32(0)] * (4 - len(half)) for half in halves]

    @cute.jit
    def _store(self, chunks: list[Any], out: Output, tile: Tile, slab: Int32, token: Int32) -> None:
        """`chunks[s][half]` is 8 columns of one token."""
        halves = len(chunks[0])
        half_columns = out.values.shape[1] >> (halves - 1)
        column = (tile.first_slab + slab) * SLAB_COLUMNS + (cute.arch.lane_idx() & 3) * 8
        to = out.values.iterator.toint() + (Int64(tile.first_row + token) * out.values.shape[1] + column) * 2
        for s in cutlass.range_constexpr(len(chunks)):
            if (token < tile.rows) & (column + s * SLAB_COLUMNS < half_columns):
                for half in cutlass.range_constexpr(halves):
                    store_global(to + (half * half_columns + s * SLAB_COLUMNS) * 2, chunks[s][half])

    @cute.jit
    def _store_quantized(
        self,
        chunks: list[Any],
        out: Output,
        tile: Tile,
        data: Int32,
        slab: Int32,
        token: Int32,
        number: cutlass.Constexpr,
        serial: Int32,
    ) -> None:
        """Store the bf16 results as E4M3, with a power-of-two scale for the 128 columns of four slabs."""
        values = [[value for word in chunk[0] for value in unpack_pair(word, cutlass.BFloat16)] for chunk in chunks]
        column = (tile.first_slab + slab) * SLAB_COLUMNS + (cute.arch.lane_idx() & 3) * 8
        maxima = []
        for s in cutlass.range_constexpr(len(chunks)):
            largest = Float32(0)
            if column + s * SLAB_COLUMNS < out.values.shape[1]:  # past N, the accumulators are of stale shared memory
                for i in cutlass.range_constexpr(8):
                    largest = max_keeping_nan(largest, absolute(values[s][i]))
            for bit in cutlass.range_constexpr(2):
                largest = max_keeping_nan(largest, cute.arch.shuffle_sync_bfly(largest, 1 << bit))
            maxima.append(largest)
        largest = self._group_maximum(maxima, tile, data, slab, number, serial)
        quantized = [quantize_to_fp8(eight, largest) for eight in values]

        row = Int64(tile.first_row + token)
        if token < tile.rows:
            for s in cutlass.range_constexpr(len(chunks)):
                if column + s * SLAB_COLUMNS < out.values.shape[1]:
                    to = out.values.iterator.toint() + row * out.values.shape[1] + column + s * SLAB_COLUMNS
                    store_global(to, quantized[s][0])
            if column & 127 == 0:
                store_global(
                    out.scales.iterator.toint() + (row * out.scales.shape[1] + (column >> 7)) * 4, [quantized[0][1]]
                )

    @cute.jit
    def _group_maximum(
        self, maxima: list[Any], tile: Tile, data: Int32, slab: Int32, number: cutlass.Constexpr, serial: Int32
    ) -> Float32:
        """The largest of a token's maxima over the four slabs, which other warpgroups or other blocks hold."""
        t = self.tiling
        thread = cute.arch.thread_idx()[0] & 127
        # Two buffers take turns. In a cluster they lie outside the pipeline, whose stages other blocks cannot claim,
        # and nobody sends for the round after next before all have sent for the next.
        buffer = (serial + number) & 1
        buffers = self.stages.maxima() if cutlass.const_expr(t.cluster > 1) else data + t.partials_at
        token_at = buffers + buffer * MAXIMA_BYTES + (thread >> 2) * 16
        mine = token_at + ((tile.first_slab + slab) & (GROUP_SLABS - 1)) * 4
        if cutlass.const_expr(t.cluster > 1):
            barrier = self.stages.maxima_full(buffer)
            if (thread == 0) & (slab == 0):
                cute.arch.mbarrier_arrive_and_expect_tx(barrier, MAXIMA_BYTES)
            if thread & 3 < t.cluster:
                for s in cutlass.range_constexpr(len(maxima)):
                    send_word(mine + 4 * s, maxima[s], barrier.toint(), thread & 3)
            cute.arch.mbarrier_wait(barrier, (serial + number) >> 1 & 1)
        else:
            if thread & 3 == 0:
                store_shared(mine, maxima)
            cute.arch.barrier(barrier_id=CONSUMERS_BARRIER, number_of_threads=128 * t.warpgroups)
        a, b, c, d = load_shared(token_at, GROUP_SLABS, Float32)
        return max_keeping_nan(max_keeping_nan(a, b), max_keeping_nan(c, d))
