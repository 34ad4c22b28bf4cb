"""`fp8_linear` for a few tokens, where a product is so short that its latency counts as much as its bytes.

A tile is 64 weight rows. Its K is dealt to the blocks of a cluster, and within a block to the warps, a k-tile at a
time. A warp needs nothing from the others until its sums are done: it loads weights and tokens straight into the
fragments of `mma.sync`, and rounds bf16 tokens to FP8 there. As in gemv.py, weights are the instruction's 16 rows, and
a lane takes neighbouring columns of both operands, which only reorders the sum.

The sums then meet in a fixed order, the warps' in shared memory, and the blocks' in the block that owns the token.
That order depends on the numbers of warps and blocks alone, not on the other tokens.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, range_constexpr
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.integers import divide, divide_up, split_index
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_fp16
from dsv4_cute.kernels.common.ptx.global_memory import load_words, store_words
from dsv4_cute.kernels.common.ptx.inline import effect
from dsv4_cute.kernels.common.ptx.mma import mma_sync_fp16
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.swiglu import swiglu
from dsv4_cute.kernels.common.vectors import widen
from dsv4_cute.kernels.linear import problem as problems
from dsv4_cute.kernels.linear.geometry import (
    K_TILE_BYTES,
    MAX_SPLIT,
    SCALE_BLOCK,
    SKINNY_ROWS,
    SKINNY_WARPS,
)
from dsv4_cute.kernels.linear.problem import DenseKernel, Problem, Tile, global_words, load_scale, scale_at
from dsv4_cute.kernels.linear.ptx import pin, row_address, send_words, store_bf16

HALF = SKINNY_ROWS // 2  # a row for each lane
SLOT_BYTES = 4 * SKINNY_ROWS  # one block's sums for one token


class SkinnyLinear(DenseKernel):
    """`tokens` is 8 or 16. Without `fp8_rows`, x is bf16."""

    def __init__(self, fp8_rows: bool, tokens: int, blocks_per_sm: int) -> None:
        self.fp8_rows, self.tokens, self.max_warps = fp8_rows, tokens, SKINNY_WARPS[tokens]
        self.blocks_per_sm = blocks_per_sm  # caps the registers

    def launch(self, problem: Problem, blocks: Int32, split: Int32, warps: Int32, stream: Any) -> None:
        self.kernel(problem).launch(
            grid=(blocks, 1, 1),
            block=(32 * warps, 1, 1),
            cluster=(split, 1, 1),
            max_number_threads=(32 * self.max_warps, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm,
            preferred_smem_carveout=40,  # percent; the rest is L1, where loads in flight land
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, problem: Problem) -> None:
        warp, warps = cute.arch.make_warp_uniform(cute.arch.warp_idx()), block_threads() >> 5
        rank, split = cute.arch.block_idx_in_cluster(), cute.arch.block_in_cluster_dim()[0]
        # Clusters that read the same weights are neighbours, so that all but the first find them in L2.
        index, token_tile = split_index(cute.arch.cluster_idx()[0], divide_up(problem.x.shape[0], self.tokens))
        group, index = split_index(index, problems.tiles_in_group(problem, SKINNY_ROWS))
        tile = problems.locate(problem, token_tile * self.tokens, group, index, SKINNY_ROWS)
        first, end = problems.share_of_k(problem, rank, split)
        live_tokens = cutlass.min(self.tokens, problem.x.shape[0] - tile.first_token)

        smem = SmemAllocator()
        # (row, token, warp), with rows padded for the banks
        parts = smem.allocate_tensor(Float32, cute.make_layout((SKINNY_ROWS + 4, self.tokens, self.max_warps)))
        inbox = smem.allocate((self.tokens + MAX_SPLIT) * SLOT_BYTES, 16).toint()
        arrived = smem.allocate_array(Int64, 1)
        problems.prefetch_weights(problem, tile, SKINNY_ROWS, first, end, warp, warps)
        if split > 1:
            if cute.arch.thread_idx()[0] == 0:
                cute.arch.mbarrier_init(arrived, 1)
                owned = divide(live_tokens - rank + split - 1, split)
                cute.arch.mbarrier_arrive_and_expect_tx(arrived, owned * split * SLOT_BYTES)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()  # no block sends before all barriers are set up
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        accumulators = cute.make_rmem_tensor((4, self.tokens // 8, SKINNY_ROWS // 16), Float32)
        accumulators.fill(0.0)
        for k_tile in cutlass.range(first + warp, end, warps, unroll=1):
            self.multiply(problem, tile, k_tile, accumulators)

        lane = cute.arch.lane_idx()
        row_scales = [problems.row_scale(problem, top + lane) for top in tile.half_rows]
        self.spread(accumulators, parts[None, None, warp])
        cute.arch.sync_threads()

        # From here a warp has a token, and a lane one row of each half. Block t mod split owns token t.
        for token in cutlass.range(warp, live_tokens, warps, unroll=1):
            sums = self.sum_warps(parts[None, token, None], warps)
            if split > 1:
                turn, owner = split_index(token, split)
                send_words(inbox + (turn * split + rank) * SLOT_BYTES + 8 * lane, sums, arrived.toint(), owner)
            else:
                self.store(problem, tile, token, sums, row_scales)
        if split > 1:
            for token in cutlass.range(rank + warp * split, live_tokens, warps * split, unroll=1):
                cute.arch.mbarrier_wait(arrived, 0)
                sums = self.sum_blocks(inbox + (token - rank) * SLOT_BYTES + 8 * lane, split)
                self.store(problem, tile, token, sums, row_scales)

    def multiply(self, problem: Problem, tile: Tile, k_tile: Int32, accumulators: cute.Tensor) -> None:
        """Add one k-tile. Lane (g, t) has columns 16 t to 16 t + 15 of each 64, in weight rows and tokens g."""
        lane = cute.arch.lane_idx()
        loaded = [self.load_tokens(problem, tile, first, k_tile) for first in range(0, self.tokens, 8)]
        has_scales = problem.block_scales.shape[0] > 0
        blocks = [divide(top + lane, SCALE_BLOCK) for top in tile.half_rows]
        block_scales = [load_scale(scale_at(problem.block_scales, block, k_tile), has_scales) for block in blocks]
        # All loads go out before any arithmetic, but 16 tokens leave registers for only one half of the weights.
        at_once = 2 if self.tokens == 8 else 1
        weights = [self.load_half(problem, top, k_tile) for top in tile.half_rows[:at_once]]
        end_basic_block(k_tile, 0)
        tokens, scales = zip(*(each if self.fp8_rows else _quantize(each[0]) for each in loaded), strict=True)
        if at_once == 1:
            pin([word for words in tokens for word in words])  # the next loads need their sources' registers
            weights.append(self.load_half(problem, tile.half_rows[1], k_tile))
            end_basic_block(k_tile, 1)

        # A lane's accumulators are of tokens 2 t and 2 t + 1, whose scales lie in lanes (2 t, 0) and (2 t + 1, 0).
        x_scales = [[cute.arch.shuffle_sync(scale, (lane & 3) * 8 + 4 * i) for i in range(2)] for scale in scales]
        for slab in range(SKINNY_ROWS // 16):
            half, top = divmod(16 * slab, HALF)
            w_scales = [cute.arch.shuffle_sync(block_scales[half], top + down + (lane >> 2)) for down in (0, 8)]
            upper, lower = weights[half][top // 8 : top // 8 + 2]
            for column, products in enumerate(_products(upper, lower, tokens)):
                for i, product in enumerate(products):
                    accumulators[i, column, slab] += product * (w_scales[i // 2] * x_scales[column][i % 2])

    def load_tokens(self, problem: Problem, tile: Tile, first: int, k_tile: Int32) -> tuple[list[Int32], Any]:
        """The lane's words of 8 tokens, with its token's scale if they are FP8. Tokens past the end are zeros."""
        lane, width = cute.arch.lane_idx(), 1 if self.fp8_rows else 2
        token, k_tile = tile.first_token + first + (lane >> 2), tile.group * problem.k_tiles + k_tile
        live = token < problem.x.shape[0]
        at = problem.x[token, None].iterator + (k_tile * K_TILE_BYTES + (lane & 3) * 16) * width
        words = [word for column in (0, 64) for word in load_words(at + column * width, 4 * width, live)]
        return words, load_scale(scale_at(problem.x_scales, token, k_tile), live) if self.fp8_rows else None

    def load_half(self, problem: Problem, top: Int32, k_tile: Int32) -> list[list[Int32]]:
        """The lane's words of rows g, g + 8, g + 16 and g + 24."""
        lane, weights = cute.arch.lane_idx(), problem.weights
        first = Int64(weights.iterator.toint()) + (k_tile * K_TILE_BYTES + (lane & 3) * 16)
        last, stride = Int32(weights.shape[0] - 1), Int32(weights.stride[0])
        rows = [row_address(first, top + (lane >> 2) + down, last, stride) for down in range(0, HALF, 8)]
        return [[word for column in (0, 64) for word in _stream_now(at + column)] for at in rows]

    def spread(self, accumulators: cute.Tensor, part: cute.Tensor) -> None:
        lane = cute.arch.lane_idx()
        for slab in range(SKINNY_ROWS // 16):
            for column in range(self.tokens // 8):
                for i in range(4):
                    row, token = 16 * slab + 8 * (i // 2) + (lane >> 2), 8 * column + 2 * (lane & 3) + i % 2
                    part[row, token] = accumulators[i, column, slab]

    def sum_warps(self, parts: cute.Tensor, warps: Int32) -> list[Float32]:
        lane = cute.arch.lane_idx()
        return _ordered_sums([[parts[lane, i], parts[HALF + lane, i]] for i in range(self.max_warps)], warps)

    def sum_blocks(self, first_slot: Int32, split: Int32) -> list[Float32]:
        return _ordered_sums([load_shared(first_slot + i * SLOT_BYTES, 2, Float32) for i in range(MAX_SPLIT)], split)

    @cute.jit
    def store(self, problem: Problem, tile: Tile, token: Int32, sums: Any, row_scales: Any) -> None:
        first, second = sums[0] * row_scales[0], sums[1] * row_scales[1]
        if problem.gated != 0:
            first = swiglu(first, second, problem.activation)
        for half in range_constexpr(2):
            output, value = tile.first_output + half * HALF + cute.arch.lane_idx(), (first, second)[half]
            address = problems.out_address(problem, tile.first_token + token, tile.group, output)
            valid = (output < problem.outputs) & (problem.gated * half == 0)
            store_words(global_words(address), [value.bitcast(Int32)], valid & (problem.out_fp32 != 0))
            store_bf16(address, value, valid & (problem.out_fp32 == 0))


def _stream_now(address: Int64) -> list[Int32]:
    """`stream_words` as a relaxed load, which unlike a plain one ptxas does not move down to its first use."""
    load = "ld.relaxed.cta.global.L1::no_allocate.L2::cache_hint.v4.b32 {$0, $1, $2, $3}, [$4], first;"
    text = f"{{.reg .b64 first; createpolicy.fractional.L2::evict_first.b64 first; {load}}}"
    return effect(text, address, results=[Int32] * 4)


def _quantize(words: list[Int32]) -> tuple[list[Int32], Float32]:
    """A lane's bf16 values as FP8, with the scale of the k-tile that it shares with three other lanes."""
    return quantize_to_fp8(widen(words, BFloat16), lanes_max(abs_max_of_words(words, BFloat16), 4))


def _products(upper: list[Int32], lower: list[Int32], tokens: Any) -> list[list[Float32]]:
    """For each 8 tokens, the sums over a k-tile. Hopper widens E4M3 to fp16 anyway, in more instructions than these."""
    sums = [[Float32(0)] * 4 for _ in tokens]
    for i in range(len(upper)):
        (a0, a2), (a1, a3) = e4m3_to_fp16(upper[i]), e4m3_to_fp16(lower[i])
        sums = [mma_sync_fp16(sums[j], [a0, a1, a2, a3], e4m3_to_fp16(words[i])) for j, words in enumerate(tokens)]
    return sums


def _ordered_sums(pairs: list[list[Float32]], count: Int32) -> list[Float32]:
    """The sums of the first `count` pairs. The others may hold anything."""
    sums = pairs[0]
    for i, pair in enumerate(pairs[1:], 1):
        sums = [
            Float32(cutlass.select_(i < count, so_far + value, so_far))
            for so_far, value in zip(sums, pair, strict=True)
        ]
    return sums
