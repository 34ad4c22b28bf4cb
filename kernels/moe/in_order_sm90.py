"""The kernels of one_token_sm90.py for the batch-invariant mode: they give the bits of the sorted path, for bf16 rows.

That path's GEMM adds K to one accumulator, 16 columns at a time, and on Hopper mma.sync rounds each such step as wgmma
does. So here one warp takes all of a tile's K, in that order. Each slot's result is rounded to bf16, as the second GEMM
stores it, and the slots are added as combine.py adds them.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from dsv4_cute.kernels.common.addresses import issue_loads, load_floats
from dsv4_cute.kernels.common.ptx.async_copy import wait_for_copies
from dsv4_cute.kernels.common.ptx.floats import multiply_add
from dsv4_cute.kernels.common.ptx.mma import mma_sync
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices, load_shared, store_shared
from dsv4_cute.kernels.moe.expert_ids import ExpertIds
from dsv4_cute.kernels.moe.one_token_base import TILE_COLUMNS, Piece, survey, swizzled
from dsv4_cute.kernels.moe.one_token_sm90 import Down, GateUp, factors_address


def _add_in_order(piece: Piece, row_k_tile: Int32, sums: list[Float32]) -> list[Float32]:
    """Every column of the B operand is the token, so every lane of a quad gets its rows' sums."""
    gate, up = sums
    accumulators = [gate, gate, up, up]
    for step in range(0, len(piece.codes), 2):
        b = load_matrices(row_k_tile + swizzled(2 * step + (cute.arch.lane_idx() >> 3)))
        for i in range(2):
            accumulators = mma_sync(accumulators, piece.as_bf16(step + i), b[2 * i : 2 * i + 2])
    return accumulators[::2]


class GateUpInOrder(GateUp):
    def deal(self, warp: Int32, count: Int32, expert_tiles: Int32, sms: Int32) -> list[Int32]:
        tiles, _, *place = super().deal(warp, count, expert_tiles, sms)
        return [tiles, Int32(1), *place]

    def multiply(self, piece: Piece, index: Int32, factors: list[Any], sums: list[Float32]) -> list[Float32]:
        return _add_in_order(piece, self.rows_at(index), sums)

    def total(self, warp: Int32, tiles: Int32, splits: Int32) -> list[Float32]:
        return load_shared(self.sums_at(warp), 2, Float32)


class DownInOrder(Down):
    """A warp takes one tile of one slot's expert, so a block has at most two tiles."""

    @cute.kernel
    def kernel(
        self,
        rows: cute.Tensor,
        data: cute.Tensor,
        factors: cute.Tensor,
        routing: ExpertIds,
        topk_weights: cute.Tensor,
        weight_type: Int32,
        out: cute.Tensor,
        add: cute.Tensor,
        has_add: Int32,
        tile_bits: Int32,
    ) -> None:
        experts, slabs, k_tiles, _ = data.shape
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        rank, tile = warp >> tile_bits, (cute.arch.block_idx()[0] << tile_bits) + (warp & (Int32(1) << tile_bits) - 1)
        # The launch's `Overlap` allows reading the routing and the weights before the wait.
        weight = self.load_slot_weight(topk_weights, weight_type, routing.top_k)
        choices = survey(routing, experts)
        expert, is_busy = choices.expert_of(rank), rank < choices.count
        end = cute.arch.make_warp_uniform(k_tiles if is_busy else Int32(0))
        own_factors = load_floats(factors_address(factors, expert, tile), 4, is_busy)
        unit = data.iterator.toint() + Int64((expert * slabs + (tile >> 2)) * k_tiles) * self.unit_bytes
        offsets, row_walk = self.lane_offsets(tile), self.plan_row_walk(warp, k_tiles)
        for first_stage in cutlass.range_constexpr(self.stages):
            self.request_piece(warp, first_stage, unit, offsets, first_stage < end)
            unit += self.unit_bytes
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        self.request_rows(rows, row_walk, warp, choices.count * k_tiles, k_tiles)
        half, column = out.shape[1] >> 1, tile * TILE_COLUMNS + (lane >> 2)
        writes = (rank == 0) & (lane & 3 == 0) & (column < half)
        first, second = Float32(0), Float32(0)  # the totals in each half of N
        if (has_add != 0) & writes:
            first, second = Float32(add[0, column]), Float32(add[0, half + column])
        issue_loads(0)
        wait_for_copies()
        cute.arch.sync_threads()

        gate, up, stage = Float32(0), Float32(0), Int32(0)
        for k_tile in cutlass.range(end, unroll=1):
            piece = self.take_piece(warp, stage)
            self.request_piece(warp, stage, unit, offsets, k_tile + self.stages < end)
            gate, up = _add_in_order(piece, self.rows_at(rank * k_tiles + k_tile), [gate, up])
            unit, stage = unit + self.unit_bytes, self.next_stage(stage)
        results = self.scaled(gate, *own_factors[:2]), self.scaled(up, *own_factors[2:])
        store_shared(self.sums_at(warp), [Float32(BFloat16(each)) for each in results])
        cute.arch.sync_threads()

        if rank == 0:
            for each in cutlass.range(choices.count, unroll=1):
                share = cute.arch.shuffle_sync(weight, choices.lane_of(each))
                values = load_shared(self.sums_at(warp + (each << tile_bits)), 2, Float32)
                first, second = multiply_add(values[0], share, first), multiply_add(values[1], share, second)
            if writes:
                out[0, column], out[0, half + column] = self.dtype(first), self.dtype(second)
