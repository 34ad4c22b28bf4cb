"""The tiled product of up to 16 bf16 tokens, whose whole share of K stays in the block's shared memory.

    seven warps      load x, and for FP8 weights round it, which spares the launch before the tiled kernel
    producer warp    meanwhile, TMA: the weights, through a pipeline of stages
    consumer warps   four of the seven go on as in tiled_base.py, and so give the same bits

wgmma takes 64 tokens, but a k-tile of x has rows only for the live ones. The rest then come from the next k-tiles, or
from the weights, and give sums that nobody stores.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, range_constexpr, select_
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.integers import divide, split_index
from dsv4_cute.kernels.common.pipeline import Pipeline
from dsv4_cute.kernels.common.ptx.async_copy import cache_policy, fence_before_async_copy
from dsv4_cute.kernels.common.ptx.global_memory import load_words, prefetch
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.vectors import keep_loads_together, widen
from dsv4_cute.kernels.linear import epilogue, tma
from dsv4_cute.kernels.linear import problem as problems
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES, RESIDENT_ROWS, RESIDENT_SPLIT, SCALE_BLOCK
from dsv4_cute.kernels.linear.problem import Problem, Tile, global_words, load_scale, scale_at
from dsv4_cute.kernels.linear.ptx import pin
from dsv4_cute.kernels.linear.tiled_base import SLAB, Maps, Shared
from dsv4_cute.kernels.linear.tiled_sm90 import TiledLinear

X_WARPS = 7  # with an eighth, two blocks in an SM would have too few registers
LANES = 8  # that take a row, which is one token's k-tile
PASSES = tuple(range(0, RESIDENT_ROWS, 32 * X_WARPS // LANES))  # the first row of each


class Source(NamedTuple):
    """The addresses of a lane's share of a row, and of a block scale for it. 0 where there is none."""

    x: Int64
    block_scale: Int64


class ResidentLinear(TiledLinear):
    """Two blocks fit an SM, so that a launch can start, and prefetch, while the one before it runs."""

    def __init__(self, fp8: bool, rows: int, stages: int, depth: int) -> None:
        super().__init__(fp8, SLAB, rows, stages, blocks_per_sm=2, tma_store=False, multicast=False, depth=depth)
        self.x_bytes, self.stage_bytes = RESIDENT_ROWS * K_TILE_BYTES, rows * K_TILE_BYTES
        self.words = 8 if fp8 else 4  # of bf16 values, for a lane's 16 bytes of a row

    def launch(self, problem: Problem, blocks: Int32, split: Int32, warps: Int32, stream: Any) -> None:
        self.kernel(problem, Maps(None, tma.load_map(problem.weights, self.rows // 2), None)).launch(
            grid=(blocks, 1, 1),
            block=(32 * (X_WARPS + 1), 1, 1),
            cluster=(split, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, problem: Problem, maps: Maps) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread) >> 5
        shared = self.allocate()
        self.initialize_barriers(shared)
        first, end = self.k_range(problem)
        if warp == X_WARPS:
            cpasync.prefetch_descriptor(maps.weights.atom)
        tile = self.locate(problem, cute.arch.cluster_idx()[0])
        problems.prefetch_weights(problem, tile, self.rows, first, end, warp, X_WARPS + 1)
        # Their arithmetic is done while the kernel before still runs.
        sources = [self.find_row(problem, tile, first, end, top + (thread >> 3)) for top in PASSES]
        cute.arch.sync_threads()
        if self.split() > 1:
            epilogue.sync_cluster()  # no block sends its sums before all barriers are set up
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        if warp == X_WARPS:
            self.produce(problem, maps, shared, tile, first, end)
        else:
            self.keep_tokens(shared, sources, problem.x.shape[0] * (end - first))
            fence_before_async_copy()
            cute.arch.barrier(barrier_id=1, number_of_threads=32 * X_WARPS)
            if warp < self.warps:
                self.consume(problem, maps, shared, tile, end - first, warp)

    def allocate(self) -> Shared:
        """`operands` is x and then the stages, `scales` has two for each row of x, and `results` is the inbox."""
        smem = SmemAllocator()
        operands = smem.allocate(self.x_bytes + self.stages * self.stage_bytes, 1024).toint()
        inbox = smem.allocate(RESIDENT_SPLIT * 16 * 4 * self.rows, 16).toint()
        scales = smem.allocate(8 * (RESIDENT_ROWS + SLAB), 16).toint()
        barriers = smem.allocate_array(Int64, 2 * self.stages + self.warps)
        self.pipeline = Pipeline(self.stages, lambda index: barriers + index)
        return Shared(operands, scales, inbox, barriers + 2 * self.stages)

    @cute.jit
    def produce(self, problem: Problem, maps: Maps, shared: Shared, tile: Tile, first: Int32, end: Int32) -> None:
        stage, phase = Int32(0), Int32(0)
        for k_tile in cutlass.range(first, end, unroll=1):
            self.pipeline.wait_empty(stage, phase)
            self.load_weights(problem, maps, shared, tile, k_tile, stage, cache_policy(keep=0))
            self.pipeline.publish(stage, self.stage_bytes)
            stage, phase = self.pipeline.advance(stage, phase)

    def find_row(self, problem: Problem, tile: Tile, first: Int32, end: Int32, row: Int32) -> Source:
        """Row k x T + t is token t's k-tile k. Lanes 0 and 1 of its eight also take the scales of the tile's halves."""
        k_tile, token = split_index(row, problem.x.shape[0])
        k_tile, chunk = first + k_tile, cute.arch.lane_idx() & LANES - 1
        column = ((tile.group * problem.k_tiles + k_tile) * LANES + chunk) * 4 * self.words
        x = _address_if(problem.x[token, None].iterator + column, (k_tile < end) & (column < problem.x.shape[1]))
        block_scale = Int64(0)
        if self.fp8:
            block = divide(Int32(select_(chunk == 0, *tile.half_rows)), SCALE_BLOCK)
            present = (k_tile < end) & (chunk < 2) & (problem.block_scales.shape[0] > 0)
            block_scale = _address_if(scale_at(problem.block_scales, block, k_tile), present)
            prefetch(global_words(block_scale), present)
        pin([x, block_scale])
        return Source(x, block_scale)

    @cute.jit
    def keep_tokens(self, shared: Shared, sources: Any, rows: Int32) -> None:
        """Past the end of x a row has zeros, as the weights do."""
        thread = cute.arch.thread_idx()[0]
        loaded = [load_words(global_words(each.x), self.words, each.x != 0) for each in sources]
        scaled = sources if const_expr(self.fp8) else []
        scales = [load_scale(global_words(each.block_scale), each.block_scale != 0) for each in scaled]
        keep_loads_together()
        for i in range_constexpr(len(PASSES)):
            if PASSES[i] < rows:
                row, chunk, words = PASSES[i] + (thread >> 3), thread & LANES - 1, loaded[i]
                if const_expr(self.fp8):
                    amax = lanes_max(abs_max_of_words(words, BFloat16), LANES)
                    words, scale = quantize_to_fp8(widen(words, BFloat16), amax)
                    if chunk < 2:
                        store_shared(shared.scales + 8 * row + 4 * chunk, [scale * scales[i]])
                # wgmma swizzles by the address, so a k-tile may start at any row.
                store_shared(shared.operands + row * K_TILE_BYTES + (chunk ^ row & 7) * 16, words)

    def x_at(self, problem: Problem, shared: Shared, stage: Int32, k_tile: Int32) -> Int32:
        return shared.operands + k_tile * problem.x.shape[0] * K_TILE_BYTES

    def load_scales(
        self, problem: Problem, shared: Shared, stage: Int32, k_tile: Int32, top: Int32
    ) -> list[list[Float32]]:
        mine = shared.scales + 8 * (k_tile * problem.x.shape[0] + top + (cute.arch.lane_idx() >> 2))
        by_token = [load_shared(mine + 8 * down, 2, Float32) for down in (0, 8)]
        return [[each[half] for each in by_token] for half in range(2)]

    def inbox(self, shared: Shared) -> Int32:
        return shared.results


def _address_if(pointer: cute.Pointer, present: Any) -> Int64:
    return Int64(select_(present, Int64(pointer.toint()), Int64(0)))
