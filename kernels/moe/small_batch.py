"""An expert layer for at most 8 tokens in two launches, on the pieces in small_batch_base.py.

Between them lie the activations in bf16, a row for each slot. Of a token's slots with one expert, the first has it.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, select_

from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.async_copy import wait_for_copies
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.common.swiglu import Activation, swiglu
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES
from dsv4_cute.kernels.moe.expert_ids import DROPPED, ExpertIds, prefetch_map
from dsv4_cute.kernels.moe.few_tokens import advance, down_arguments, gate_up_arguments
from dsv4_cute.kernels.moe.geometry import WEIGHT_TYPES
from dsv4_cute.kernels.moe.small_batch_base import MAX_SLOTS, TOKENS, WARPS, Choices, SmallBatchGemm, Weights


def _place(count: Int32, each: Int32) -> tuple[Int32, Int32]:
    """So many strips or k-tiles as whole experts and the rest, in uniform registers: the others are scarce."""
    experts, rest = split_index(count, each)
    return cute.arch.make_warp_uniform(experts), cute.arch.make_warp_uniform(rest)


class GateUp(SmallBatchGemm):
    """Persistent blocks take the strips of the chosen experts in turn."""

    def arguments(self) -> tuple[Any, ...]:
        return *gate_up_arguments(self.dtype, self.weights_arguments()), Int32(0)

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
        blocks: Int32,
        stream: Any,
    ) -> None:
        routing = ExpertIds(ids, id_words, expert_map, map_words, top_k)
        activation = Activation(limit, gate_limit, alpha, up_offset)
        kernel = self.kernel(x, Weights(data, factors), routing, out, activation)
        kernel.launch(**self.launch_options(blocks, stream), use_pdl=True)

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        weights: Weights,
        routing: ExpertIds,
        out: cute.Tensor,
        activation: Activation,
    ) -> None:
        experts, slabs, k_tiles, _ = weights.data.shape
        strips, warp = slabs * self.strips_in_a_slab, cute.arch.make_warp_uniform(cute.arch.warp_idx())
        shared = self.allocate(cutlass.memory.SmemAllocator())
        prefetch_map(routing)
        job = cute.arch.block_idx()[0]
        rank, strip = _place(job, strips)
        # In this order, since the launch states `Overlap.writes`.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        choices = self.survey(routing, x.shape[0], experts, shared)

        while rank < choices.count:
            expert = choices.chosen[rank]
            slot = self.slot_of(choices, expert, routing.top_k)
            token = Int32(select_(slot == DROPPED, slot, cute.arch.lane_idx() >> 2))
            if warp < self.tiles:
                self.fetch_factors(weights, expert, strip, shared)

            accumulators = cute.make_rmem_tensor((4, self.tiles), Float32)
            accumulators.fill(0.0)
            for k_tile in cutlass.range(warp, k_tiles, WARPS, unroll=1):
                earlier = [[accumulators[i, tile] for i in range(4)] for tile in range(self.tiles)]
                later = self.multiply(weights, expert, strip, k_tile, x, token, shared.panel, earlier)
                for i in cutlass.range_constexpr(4 * self.tiles):
                    accumulators[i] = later[i // 4][i % 4]

            wait_for_copies()  # in a warp that had no k-tile
            cute.arch.sync_threads()  # the accumulators of the strip before have been read
            cute.autovec_copy(accumulators, self.own_accumulators(shared))
            cute.arch.sync_threads()
            if warp < self.tiles:
                total, slots, column = (
                    self.total(shared, warp),
                    self.for_accumulators(slot),
                    self.column_of(strip, warp),
                )
                gate_factor, gate_bias, up_factor, up_bias = self.factors_of(shared, warp)
                cute.arch.sync_warp()  # frees the factors
                for i in cutlass.range_constexpr(2):
                    gate = total[i] * gate_factor + gate_bias
                    up = total[2 + i] * up_factor + up_bias
                    if (slots[i] != DROPPED) & (column < out.shape[1]):
                        out[slots[i], column] = BFloat16(swiglu(gate, up, activation))
            job += cute.arch.grid_dim()[0]
            rank, strip = _place(job, strips)


class Down(SmallBatchGemm):
    """A block takes one strip of every chosen expert, so the weighted sum over experts never leaves it."""

    def arguments(self) -> tuple[Any, ...]:
        return down_arguments(self.dtype, self.weights_arguments())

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
        stream: Any,
    ) -> None:
        routing = ExpertIds(ids, id_words, expert_map, map_words, top_k)
        kernel = self.kernel(rows, Weights(data, factors), routing, topk_weights, weight_type, out, add, has_add)
        kernel.launch(**self.launch_options(data.shape[1] * self.strips_in_a_slab, stream), use_pdl=True)

    @cute.kernel
    def kernel(
        self,
        rows: cute.Tensor,
        weights: Weights,
        routing: ExpertIds,
        topk_weights: cute.Tensor,
        weight_type: Int32,
        out: cute.Tensor,
        add: cute.Tensor,
        has_add: Int32,
    ) -> None:
        experts, _, k_tiles, _ = weights.data.shape
        strip, warp = cute.arch.block_idx()[0], cute.arch.make_warp_uniform(cute.arch.warp_idx())
        allocator, lane = cutlass.memory.SmemAllocator(), cute.arch.lane_idx()
        shared = self.allocate(allocator)
        # For each token and chosen expert: the row of its activations, and the bits of its weight.
        table = allocator.allocate_tensor(Int32, cute.make_layout((2, TOKENS, MAX_SLOTS)), 16)
        # The launch's `Overlap` allows reading the routing before the wait.
        own_weights = self.load_slot_weights(topk_weights, weight_type, routing.top_k, out.shape[0])
        choices = self.survey(routing, out.shape[0], experts, shared)
        stride = _place(Int32(WARPS), k_tiles)
        rank, k_tile = _place(warp, k_tiles)
        self.prefetch_k_tile(weights, choices, strip, rank, k_tile)
        for listed in cutlass.range(warp, choices.count, WARPS, unroll=1):
            slot = self.slot_of(choices, choices.chosen[listed], routing.top_k)
            weight = self.weight_of(choices, own_weights, choices.chosen[listed])
            if lane & 3 == 0:
                table[0, lane >> 2, listed], table[1, lane >> 2, listed] = slot, weight.bitcast(Int32)
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        accumulators = cute.make_rmem_tensor((4, self.tiles), Float32)
        accumulators.fill(0.0)
        parked = self.own_accumulators(shared)  # between k-tiles the accumulators wait there, for want of registers
        cute.autovec_copy(accumulators, parked)
        while rank < choices.count:
            next_rank, next_k_tile = advance(rank, k_tile, stride, k_tiles)
            self.prefetch_k_tile(weights, choices, strip, next_rank, next_k_tile)
            expert = choices.chosen[rank]
            self.fetch_factors(weights, expert, strip, shared)
            row = table[0, lane >> 2, rank]
            products = self.multiply(weights, expert, strip, k_tile, rows, row, shared.panel, self.zeros())
            factors = [self.factors_of(shared, tile) for tile in range(self.tiles)]
            cute.arch.sync_warp()  # frees them
            entries = load_shared(Int32(table.iterator.toint()) + rank * (TOKENS * 8) + (lane & 3) * 16, 4)
            cute.autovec_copy(parked, accumulators)
            for i in cutlass.range_constexpr(4 * self.tiles):
                factor, bias = factors[i // 4][i & 2], factors[i // 4][(i & 2) + 1]
                value = products[i // 4][i % 4] * factor + select_(k_tile == 0, bias, Float32(0))
                if entries[i % 2 * 2] != DROPPED:
                    accumulators[i] += entries[i % 2 * 2 + 1].bitcast(Float32) * value
            cute.autovec_copy(accumulators, parked)
            rank, k_tile = next_rank, next_k_tile

        if (has_add != 0) & (warp == WARPS - 1):  # the warp that had the fewest k-tiles
            self.add_rows(add, strip, parked)
        cute.arch.sync_threads()
        if warp < self.tiles:
            total, column, half = self.total(shared, warp), self.column_of(strip, warp), out.shape[1] >> 1
            for i in cutlass.range_constexpr(4):
                token = (cute.arch.lane_idx() & 3) * 2 + i % 2
                if (token < out.shape[0]) & (column < half):
                    out[token, i // 2 * half + column] = self.dtype(total[i])

    @cute.jit
    def add_rows(self, add: cute.Tensor, strip: Int32, accumulators: cute.Tensor) -> None:
        half = add.shape[1] >> 1
        for tile in cutlass.range_constexpr(self.tiles):
            column = self.column_of(strip, tile)
            for i in cutlass.range_constexpr(4):
                token = (cute.arch.lane_idx() & 3) * 2 + i % 2
                if (token < add.shape[0]) & (column < half):
                    accumulators[i, tile] += Float32(add[token, i // 2 * half + column])

    @cute.jit
    def prefetch_k_tile(self, weights: Weights, choices: Choices, strip: Int32, rank: Int32, k_tile: Int32) -> None:
        if rank < choices.count:
            self.prefetch(weights, choices.chosen[rank], strip, k_tile)

    @cute.jit
    def load_slot_weights(self, weights: cute.Tensor, weight_type: Int32, top_k: Int32, tokens: Int32) -> cute.Tensor:
        slots, exist = self.own_slots(top_k, tokens)
        own = cute.make_rmem_tensor(2, Float32)
        own.fill(0.0)
        for kind in cutlass.range_constexpr(len(WEIGHT_TYPES)):
            typed = cute.make_ptr(FLOAT_TYPES[WEIGHT_TYPES[kind]], weights.iterator.toint(), cutlass.AddressSpace.gmem)
            for i in cutlass.range_constexpr(2):
                if (weight_type == kind) & exist[i]:
                    own[i] = Float32(cute.make_tensor(typed, tokens * top_k)[slots[i]])
        return own

    def weight_of(self, choices: Choices, own_weights: cute.Tensor, expert: Int32) -> Float32:
        """The sum of the weights with which this lane's token chose `expert`. Any others may be NaN."""
        first, second = (Float32(select_(choices.experts[i] == expert, own_weights[i], Float32(0))) for i in range(2))
        total = first + second
        for distance in 1, 2:
            total += cute.arch.shuffle_sync_bfly(total, distance)
        return total
