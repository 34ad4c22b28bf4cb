"""An expert layer for one token in two launches, on the pieces in one_token_base.py.

A block takes a few tiles, and its warps share out each tile's k-tiles. Between the launches lie the activations in
bf16, a row for each slot that has a local expert.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from dsv4_cute.kernels.common.addresses import issue_loads, load_floats
from dsv4_cute.kernels.common.integers import divide, divide_up, split_index
from dsv4_cute.kernels.common.ptx.async_copy import copy_16_bytes, wait_for_copies
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.common.swiglu import Activation, swiglu
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES
from dsv4_cute.kernels.moe.expert_ids import ExpertIds, prefetch_map
from dsv4_cute.kernels.moe.few_tokens import advance, down_arguments, gate_up_arguments
from dsv4_cute.kernels.moe.geometry import ONE_TOKEN_CHOICES, WEIGHT_TYPES
from dsv4_cute.kernels.moe.one_token_base import TILE_COLUMNS, WARPS, Choices, OneTokenGemm, survey


def factors_address(factors: cute.Tensor, expert: Int32, tile: Int32) -> Int64:
    """Of the gate's factor and bias, and up's, for this lane's rows."""
    column = tile * TILE_COLUMNS + (cute.arch.lane_idx() >> 2)
    return (factors.iterator + (expert * factors.shape[1] + column * 4)).toint()


class GateUp(OneTokenGemm):
    """The chosen experts' tiles are dealt evenly to `sms` blocks, or to more where each would get over 16."""

    def arguments(self) -> tuple[Any, ...]:
        return *gate_up_arguments(self.dtype, self.weights_arguments()), Int32(0), Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        data: cute.Tensor,
        factors: cute.Tensor,
        ids: cute.Tensor,
        id_words: Int32,
        expert_map: cute.Tensor,
        map_words: Int32,
        top_k: Int32,
        out: cute.Tensor,
        limit: Float32,
        gate_limit: Float32,
        alpha: Float32,
        up_offset: Float32,
        sms: Int32,
        blocks: Int32,
        shared_bytes: Int32,
        stream: Any,
    ) -> None:
        routing = ExpertIds(ids, id_words, expert_map, map_words, top_k)
        activation = Activation(limit, gate_limit, alpha, up_offset)
        kernel = self.kernel(x, data, factors, routing, out, activation, sms)
        kernel.launch(**self.launch_options(blocks, shared_bytes, stream), use_pdl=True)

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        data: cute.Tensor,
        factors: cute.Tensor,
        routing: ExpertIds,
        out: cute.Tensor,
        activation: Activation,
        sms: Int32,
    ) -> None:
        experts, slabs, k_tiles, _ = data.shape
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        prefetch_map(routing)
        # Lane c deals the work for a token with c local experts, so that no division follows the wait.
        if lane <= ONE_TOKEN_CHOICES:
            self.keep_share(warp, lane, self.deal(warp, lane, 4 * slabs, sms))
        cute.arch.sync_warp()
        # In this order, since the launch states `Overlap.writes`.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for first in cutlass.range(warp, k_tiles, 2 * WARPS, unroll=1):
            index = first + (lane >> 4) * WARPS
            self.request_row_k_tile(index, x.iterator.toint(), index, x.shape[1], index < k_tiles)
        cute.arch.cp_async_commit_group()
        choices = survey(routing, experts)
        tiles, splits, split, rank, tile = self.share_of(warp, choices.count)

        if cute.arch.block_idx()[0] * tiles < choices.count * 4 * slabs:
            is_busy, expert = (rank < choices.count) & (split < splits), choices.expert_of(rank)
            # For after the loop, which needs the registers. An idle warp's split is not 0.
            self.keep_share(warp, ONE_TOKEN_CHOICES + 1, [tiles, splits, split | Int32(~is_busy), rank, tile])
            end = cute.arch.make_warp_uniform(k_tiles if is_busy else Int32(0))
            splits, split, tile = map(cute.arch.make_warp_uniform, (splits, split, tile))
            if is_busy & (split == 0) & (lane & 3 == 0):
                copy_16_bytes(self.own_factors(warp), factors_address(factors, expert, tile))
            unit = data.iterator.toint() + Int64((expert * slabs + (tile >> 2)) * k_tiles + split) * self.unit_bytes
            offsets = self.lane_offsets(tile)
            for first_stage in cutlass.range_constexpr(self.stages):
                self.request_piece(warp, first_stage, unit, offsets, split + first_stage * splits < end)
                unit += splits * self.unit_bytes
            cute.arch.cp_async_wait_group(self.stages)
            self.convert_rows(warp, k_tiles, self.dtype)
            cute.arch.sync_threads()

            gate, up, stage = Float32(0), Float32(0), Int32(0)
            for k_tile in cutlass.range(split, end, splits, unroll=1):
                piece = self.take_piece(warp, stage)
                self.request_piece(warp, stage, unit, offsets, k_tile + self.stages * splits < end)
                gate, up = self.multiply(piece, k_tile, [Float32(1), Float32(1)], [gate, up])
                unit, stage = unit + splits * self.unit_bytes, self.next_stage(stage)

            store_shared(self.sums_at(warp), [gate, up])
            cute.arch.sync_threads()
            tiles, splits, split, rank, tile = self.share_of(warp, ONE_TOKEN_CHOICES + 1)
            if split == 0:
                gate, up = self.total(warp, tiles, splits)
                gate_factor, gate_bias, up_factor, up_bias = load_shared(self.own_factors(warp), 4, Float32)
                gate, up = self.scaled(gate, gate_factor, gate_bias), self.scaled(up, up_factor, up_bias)
                column = tile * TILE_COLUMNS + (lane >> 2)
                if (lane & 3 == 0) & (column < out.shape[1]):
                    out[rank, column] = BFloat16(swiglu(gate, up, activation))
        wait_for_copies()

    def own_factors(self, warp: Int32) -> Int32:
        return self.factors_at((warp * TILE_COLUMNS + (cute.arch.lane_idx() >> 2)) * 2)

    def keep_share(self, warp: Int32, count: Int32, share: list[Int32]) -> None:
        store_shared(self.share_at(warp, count), share[:4])
        store_shared(self.share_at(warp, count) + 16, share[4:])

    def share_of(self, warp: Int32, count: Int32) -> list[Int32]:
        return load_shared(self.share_at(warp, count), 4) + load_shared(self.share_at(warp, count) + 16, 1)

    def deal(self, warp: Int32, count: Int32, expert_tiles: Int32, sms: Int32) -> list[Int32]:
        """For `count` experts: a block's tiles, the warps for each, and this warp's split of K, rank and tile."""
        tiles = cutlass.min(cutlass.max(divide_up(count * expert_tiles, sms), 1), WARPS)
        split, place = split_index(warp, tiles)
        return [
            tiles,
            divide(WARPS, tiles),
            split,
            *split_index(cute.arch.block_idx()[0] * tiles + place, expert_tiles),
        ]


class Down(OneTokenGemm):
    """A block takes the same 2^`tile_bits` tiles of every chosen expert, so the weighted sum never leaves it."""

    def arguments(self) -> tuple[Any, ...]:
        return *down_arguments(self.dtype, self.weights_arguments()), Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        rows: cute.Tensor,
        data: cute.Tensor,
        factors: cute.Tensor,
        ids: cute.Tensor,
        id_words: Int32,
        expert_map: cute.Tensor,
        map_words: Int32,
        top_k: Int32,
        topk_weights: cute.Tensor,
        weight_type: Int32,
        out: cute.Tensor,
        add: cute.Tensor,
        has_add: Int32,
        tile_bits: Int32,
        shared_bytes: Int32,
        stream: Any,
    ) -> None:
        routing = ExpertIds(ids, id_words, expert_map, map_words, top_k)
        kernel = self.kernel(rows, data, factors, routing, topk_weights, weight_type, out, add, has_add, tile_bits)
        kernel.launch(**self.launch_options(4 * data.shape[1] >> tile_bits, shared_bytes, stream), use_pdl=True)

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
        tiles, splits, split = Int32(1) << tile_bits, Int32(WARPS) >> tile_bits, warp >> tile_bits
        place = warp & tiles - 1
        tile, column = cute.arch.block_idx()[0] * tiles + place, lane >> 2
        # The launch's `Overlap` allows reading the routing and the weights before the wait.
        weight = self.load_slot_weight(topk_weights, weight_type, routing.top_k)
        choices = survey(routing, experts)
        pieces = choices.count * k_tiles
        # Lane r gets the expert and the weight of rank r.
        slot = Int32(0)
        for each in cutlass.range_constexpr(ONE_TOKEN_CHOICES):
            slot = Int32(cutlass.select_(lane == each, choices.lane_of(Int32(each)), slot))
        expert, weight = cute.arch.shuffle_sync(choices.expert, slot), cute.arch.shuffle_sync(weight, slot)
        first_unit = (expert * slabs + (tile >> 2)) * k_tiles

        gate, up = Float32(0), Float32(0)
        if split == 0:
            gate, up = self.weigh_factors(factors, choices, expert, weight, tile, place)
        stride = tuple(map(cute.arch.make_warp_uniform, split_index(splits, k_tiles)))
        rank, k_tile = map(cute.arch.make_warp_uniform, split_index(split, k_tiles))
        next_rank, next_k_tile, offsets = rank, k_tile, self.lane_offsets(tile)
        row_walk = self.plan_row_walk(warp, k_tiles)
        for first_stage in cutlass.range_constexpr(self.stages):
            unit = self.unit_address(data, first_unit, next_rank, next_k_tile)
            self.request_piece(warp, first_stage, unit, offsets, next_rank < choices.count)
            next_rank, next_k_tile = advance(next_rank, next_k_tile, stride, k_tiles)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        self.request_rows(rows, row_walk, warp, pieces, k_tiles)
        half, column = out.shape[1] >> 1, tile * TILE_COLUMNS + column
        writes = (split == 0) & (lane & 3 == 0) & (column < half)
        if (has_add != 0) & writes:
            gate, up = gate + Float32(add[0, column]), up + Float32(add[0, half + column])
        issue_loads(0)
        wait_for_copies()
        self.convert_rows(warp, pieces, BFloat16)
        cute.arch.sync_threads()

        stage = Int32(0)
        for index in cutlass.range(split, pieces, splits, unroll=1):
            piece = self.take_piece(warp, stage)
            unit = self.unit_address(data, first_unit, next_rank, next_k_tile)
            self.request_piece(warp, stage, unit, offsets, next_rank < choices.count)
            gate, up = self.multiply(piece, index, load_shared(self.own_factors(place, rank), 2, Float32), [gate, up])
            next_rank, next_k_tile = advance(next_rank, next_k_tile, stride, k_tiles)
            rank, k_tile = advance(rank, k_tile, stride, k_tiles)
            stage = self.next_stage(stage)

        store_shared(self.sums_at(warp), [gate, up])
        cute.arch.sync_threads()
        if split == 0:
            gate, up = self.total(warp, tiles, splits)
            if writes:
                out[0, column], out[0, half + column] = self.dtype(gate), self.dtype(up)

    def plan_row_walk(self, warp: Int32, k_tiles: Int32) -> tuple[Int32, ...]:
        """This half-warp's first rank and k-tile of the rows, and its stride."""
        first = split_index(warp + (cute.arch.lane_idx() >> 4) * WARPS, k_tiles)
        return *first, *split_index(Int32(2 * WARPS), k_tiles)

    @cute.jit
    def request_rows(self, rows: cute.Tensor, walk: Any, warp: Int32, pieces: Int32, k_tiles: Int32) -> None:
        rank, k_tile = walk[:2]
        for first in cutlass.range(warp, pieces, 2 * WARPS, unroll=1):
            index = first + (cute.arch.lane_idx() >> 4) * WARPS
            self.request_row_k_tile(index, rows[rank, None].iterator.toint(), k_tile, rows.shape[1], index < pieces)
            rank, k_tile = advance(rank, k_tile, walk[2:], k_tiles)

    def unit_address(self, data: cute.Tensor, first_unit: Int32, rank: Int32, k_tile: Int32) -> Int64:
        return data.iterator.toint() + Int64(cute.arch.shuffle_sync(first_unit, rank) + k_tile) * self.unit_bytes

    def own_factors(self, place: Int32, rank: Int32) -> Int32:
        return self.factors_at((place * ONE_TOKEN_CHOICES + rank) * TILE_COLUMNS + (cute.arch.lane_idx() >> 2))

    def weigh_factors(
        self, factors: cute.Tensor, choices: Choices, expert: Int32, weight: Float32, tile: Int32, place: Int32
    ) -> list[Float32]:
        """Keep each rank's factors times its weight in shared memory, and return this lane's share of the biases."""
        ranks = [(cute.arch.lane_idx() & 3) + first for first in range(0, ONE_TOKEN_CHOICES, 4)]
        loaded = [
            load_floats(factors_address(factors, cute.arch.shuffle_sync(expert, rank), tile), 4, rank < choices.count)
            for rank in ranks
        ]
        gate, up = Float32(0), Float32(0)
        for rank, (gate_factor, gate_bias, up_factor, up_bias) in zip(ranks, loaded, strict=True):
            # A dropped slot's weight may be NaN.
            share = Float32(cutlass.select_(rank < choices.count, cute.arch.shuffle_sync(weight, rank), Float32(0)))
            store_shared(self.own_factors(place, rank), [each * self.gain * share for each in (gate_factor, up_factor)])
            gate, up = gate + gate_bias * share, up + up_bias * share
        return [gate, up]

    @cute.jit
    def load_slot_weight(self, weights: cute.Tensor, weight_type: Int32, top_k: Int32) -> Float32:
        weight, lane = Float32(0), cute.arch.lane_idx()
        for kind in cutlass.range_constexpr(len(WEIGHT_TYPES)):
            typed = cute.make_ptr(FLOAT_TYPES[WEIGHT_TYPES[kind]], weights.iterator.toint(), cutlass.AddressSpace.gmem)
            if (weight_type == kind) & (lane < top_k):
                weight = Float32(cute.make_tensor(typed, top_k)[lane])
        return weight
