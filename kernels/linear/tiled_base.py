"""The tiled product, all but its matrix instruction: `fp8_linear` for many tokens, and the router's logits.

    producer warp    TMA: x (tokens, 128 B), two halves of weights (rows / 2, 128 B); cp.async: their scales
          |          a pipeline of stages
    consumer warps   16 tokens x all rows, for each slab of 64 tokens; then the epilogue

Hopper's FP8 accumulator is short, and each k-tile has scales of its own. So in FP8 a k-tile is summed apart, and then
scaled and added in fp32. In bf16 the tensor cores keep the sums.

A cluster is used in one of two ways. With few tiles, its blocks split a tile's K. With `multicast`, two blocks take
neighbouring tiles of the same tokens, or of the same weight rows, and each loads half of those for both.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr, range_constexpr, select_
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.integers import divide, divide_up, split_index
from dsv4_cute.kernels.common.pipeline import Pipeline
from dsv4_cute.kernels.common.ptx.async_copy import cache_policy, hold_until_copies_arrive
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block, uniform
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.linear import epilogue, tma
from dsv4_cute.kernels.linear import problem as problems
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES, SCALE_BLOCK, multicast_sharers
from dsv4_cute.kernels.linear.problem import DenseKernel, Problem, Tile, scale_at
from dsv4_cute.kernels.linear.ptx import arrive_in_cluster, copy_word_if

SLAB = 64  # tokens that a warpgroup multiplies at a time
BAND = 16  # token tiles that pass all the weights before the next ones start, so that a wave's operands stay in L2


class Maps(NamedTuple):
    x: Any  # a `tma.Map`, or None where x does not come by TMA
    weights: tma.Map
    out: tma.Map | None


class Shared(NamedTuple):
    """Addresses. A stage of `operands` is x and then the weights; one of `scales` is the tokens' and the halves'."""

    operands: Int32
    scales: Int32
    results: Int32
    arrived: cute.Pointer  # for each consumer warp, the mbarrier of a split tile's sums


class TiledKernel(DenseKernel):
    """A tile is `tokens` x `rows` weight rows. Subclasses supply `multiply`.

    With `tma_store` a block takes tile after tile, and each one's results leave while it is at the next. They must be
    bf16. Only without `tma_store` and `multicast` can K be split. `depth` k-tiles are multiplied at a time, which hides
    a narrow tile's latency. With `parts`, one block sums K in the order of a cluster that splits it so many ways.
    """

    out_align = 16

    def __init__(
        self,
        fp8: bool,
        tokens: int,
        rows: int,
        stages: int,
        blocks_per_sm: int,
        tma_store: bool,
        multicast: bool,
        depth: int = 1,
        parts: int = 1,
    ) -> None:
        self.fp8, self.tokens, self.rows, self.stages, self.depth = fp8, tokens, rows, stages, depth
        self.blocks_per_sm, self.tma_store, self.parts = blocks_per_sm, tma_store, parts
        self.x_sharers, self.weight_sharers = multicast_sharers(multicast, tokens, rows)
        self.sharers = self.x_sharers * self.weight_sharers
        self.warps = 4 * min(2, tokens // SLAB)  # consumers
        self.slabs = tokens // (16 * self.warps)  # for each of them
        self.x_bytes, self.stage_bytes = tokens * K_TILE_BYTES, (tokens + rows) * K_TILE_BYTES
        self.scale_bytes = 4 * (tokens + 4)
        # For a producer and a consumer thread, where an even split is too few. They move between whole warpgroups.
        self.registers: tuple[int, ...] = (40, 232) if self.slabs > 1 or parts > 1 else ()
        self.may_split = not (tma_store or multicast)
        # TMA takes longer over a row past the end of x than over a real one. So the smallest tile, which may be nearly
        # empty, loads only the boxes that hold tokens.
        self.x_box = 16 if tokens == SLAB and not multicast else tokens
        assert tma_store or self.slabs == 1

    def all_warps(self) -> int:
        """With the producer's, which are a warpgroup where registers move."""
        return self.warps + (4 if self.registers else 1)

    def multiply(self, sums: cute.Tensor, x: Int32, weights: Int32, fresh: bool) -> None:
        """Add a slab's k-tile to `sums`, or if `fresh` replace them. The operands are addresses of swizzled rows."""
        raise NotImplementedError

    def wait_for_products(self, but_last: int) -> None:
        """Where `multiply` is asynchronous: until all its calls are done, except the last few."""

    def launch(self, problem: Problem, blocks: Int32, split: Int32, warps: Int32, stream: Any) -> None:
        maps = Maps(
            tma.load_map(problem.x, self.x_box, self.x_sharers),
            tma.load_map(problem.weights, self.rows // 2, self.weight_sharers),
            tma.store_map(problem.out) if self.tma_store else None,
        )
        self.kernel(problem, maps).launch(
            grid=(blocks, 1, 1),
            block=(32 * self.all_warps(), 1, 1),
            cluster=(split if self.may_split else self.sharers, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, problem: Problem, maps: Maps) -> None:
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0]) >> 5
        shared = self.allocate()
        self.initialize_barriers(shared)
        first, end = self.k_range(problem)
        if warp == self.warps:
            cpasync.prefetch_descriptor(maps.x.atom)
            cpasync.prefetch_descriptor(maps.weights.atom)
        tile = self.locate(problem, cute.arch.cluster_idx()[0])
        problems.prefetch_weights(problem, tile, self.rows, first, end, warp, self.all_warps())
        cute.arch.sync_threads()
        if const_expr(self.sharers > 1):
            epilogue.sync_cluster()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        if warp >= self.warps:
            if const_expr(len(self.registers) > 0):
                cute.arch.setmaxregister_decrease(self.registers[0])
            if warp == self.warps:
                self.produce(problem, maps, shared, tile, first, end)
        else:
            if const_expr(len(self.registers) > 0):
                cute.arch.setmaxregister_increase(self.registers[1])
            self.consume(problem, maps, shared, tile, end - first, warp)

    def allocate(self) -> Shared:
        smem = SmemAllocator()
        operands = smem.allocate(self.stages * self.stage_bytes, 1024).toint()
        results = smem.allocate(2 * self.tokens * self.rows, 1024).toint() if self.tma_store else Int32(0)
        scales = smem.allocate(self.stages * self.scale_bytes, 16).toint()
        barriers = smem.allocate_array(Int64, 2 * self.stages + self.warps)
        self.pipeline = Pipeline(self.stages, lambda index: barriers + index)
        return Shared(operands, scales, results, barriers + 2 * self.stages)

    @cute.jit
    def initialize_barriers(self, shared: Shared) -> None:
        thread = cute.arch.thread_idx()[0]
        if thread < self.stages:
            self.pipeline.initialize(thread, producers=1, consumers=self.warps * self.sharers)
        if thread < self.warps:
            cute.arch.mbarrier_init(shared.arrived + thread, 1)
        cute.arch.mbarrier_init_fence()

    def split(self) -> Int32:
        return cute.arch.block_in_cluster_dim()[0] if self.may_split else Int32(1)

    def k_range(self, problem: Problem) -> tuple[Int32, Int32]:
        if not self.may_split:
            return Int32(0), problem.k_tiles
        return problems.share_of_k(problem, cute.arch.block_idx_in_cluster(), self.split())

    def tile_counts(self, problem: Problem) -> tuple[Int32, Int32]:
        """Down the tokens, and across one group. Tiles that share an operand by multicast count as one."""
        across = divide_up(problems.tiles_in_group(problem, self.rows), self.x_sharers)
        return divide_up(problem.x.shape[0], self.tokens * self.weight_sharers), across

    def tile_range(self, problem: Problem) -> tuple[Int32, Int32, Int32]:
        """The start, end and step of this cluster's tiles. Without `tma_store` it has only one."""
        if not self.tma_store:
            return Int32(0), Int32(1), Int32(1)
        down, across = self.tile_counts(problem)
        return cute.arch.cluster_idx()[0], down * across * problem.out.shape[1], cute.arch.cluster_dim()[0]

    def locate(self, problem: Problem, index: Int32) -> Tile:
        down, across = self.tile_counts(problem)
        group, index = split_index(index, down * across)
        band, index = split_index(index, BAND * across)
        column, row = split_index(index, cutlass.min(BAND, down - band * BAND))
        if self.x_sharers > 1:
            column = column * self.x_sharers + cute.arch.block_idx_in_cluster()
        row = band * BAND + row
        if self.weight_sharers > 1:  # the last pair's second tile may have no tokens, and only load its share
            row = row * self.weight_sharers + cute.arch.block_idx_in_cluster()
        return problems.locate(problem, row * self.tokens, group, column, self.rows)

    @cute.jit
    def produce(self, problem: Problem, maps: Maps, shared: Shared, first_tile: Tile, first: Int32, end: Int32) -> None:
        stage, phase, lane = Int32(0), Int32(0), cute.arch.lane_idx()
        # Weights that one tile alone reads should not push the next kernel's out of L2.
        policy = cache_policy(keep=Int32(problem.x.shape[0] > self.tokens))
        start, stop, step = self.tile_range(problem)
        for index in cutlass.range(start, stop, step, unroll=1):
            tile = self.locate(problem, index) if const_expr(self.tma_store) else first_tile
            x_scale = scale_at(problem.x_scales, tile.first_token + lane, tile.group * problem.k_tiles + first)
            block = divide(Int32(select_(lane == 0, tile.half_rows[0], tile.half_rows[1])), SCALE_BLOCK)
            block_scale = scale_at(problem.block_scales, block, first)
            tokens_left = problem.x.shape[0] - tile.first_token
            boxes = divide_up(cutlass.min(tokens_left, self.tokens), self.x_box)
            for k_tile in cutlass.range(first, end, unroll=1):
                self.pipeline.wait_empty(stage, phase)
                self.load_weights(problem, maps, shared, tile, k_tile, stage, policy)
                self.load_tokens(problem, maps, shared, tile, k_tile, boxes, stage)
                if const_expr(self.fp8):
                    self.copy_scales(problem, shared, x_scale, block_scale, tokens_left - lane, stage)
                    x_scale += problem.x_scales.stride[1]
                    block_scale += problem.block_scales.stride[1]
                self.pipeline.publish(stage, (boxes * self.x_box + self.rows) * K_TILE_BYTES)
                stage, phase = self.pipeline.advance(stage, phase)
        if self.split() * self.sharers > 1:
            epilogue.sync_cluster()  # the consumers' one, which counts every thread

    def load_weights(
        self, problem: Problem, maps: Maps, shared: Shared, tile: Tile, k_tile: Int32, stage: Int32, policy: Int64
    ) -> None:
        """Past the edge of a tensor, TMA gives zeros."""
        full, slot = self.pipeline.full(stage), self.weights_at(shared, stage)
        k_tile, half_rows = tile.group * problem.group_k_tiles + k_tile, self.rows // 2
        for half, top in enumerate(tile.half_rows):
            to = slot + half * half_rows * K_TILE_BYTES
            tma.load(maps.weights, half_rows, top, k_tile, to, full, policy, self.weight_sharers)

    @cute.jit
    def load_tokens(
        self, problem: Problem, maps: Maps, shared: Shared, tile: Tile, k_tile: Int32, boxes: Int32, stage: Int32
    ) -> None:
        full, slot = self.pipeline.full(stage), shared.operands + stage * self.stage_bytes
        x_k_tile = tile.group * problem.k_tiles + k_tile
        for first in range_constexpr(0, self.tokens, self.x_box):
            if first < boxes * self.x_box:
                top, to = tile.first_token + first, slot + first * K_TILE_BYTES
                tma.load(maps.x, self.x_box, top, x_k_tile, to, full, cache_policy(keep=1), self.x_sharers)

    def copy_scales(
        self, problem: Problem, shared: Shared, x_scale: Any, block_scale: Any, tokens_left: Int32, stage: Int32
    ) -> None:
        """A lane copies the scale of every 32nd token, and lanes 0 and 1 those of the halves."""
        lane = cute.arch.lane_idx()
        to = shared.scales + stage * self.scale_bytes + 4 * lane
        for token in range(0, self.tokens, 32):
            copy_word_if(to + 4 * token, x_scale, token < tokens_left)
            x_scale += 32 * problem.x_scales.stride[0]
        copy_word_if(to + 4 * self.tokens, block_scale, (lane < 2) & (problem.block_scales.shape[0] > 0))
        hold_until_copies_arrive(self.pipeline.full(stage).toint())

    @cute.jit
    def consume(
        self, problem: Problem, maps: Maps, shared: Shared, first_tile: Tile, k_tiles: Int32, warp: Int32
    ) -> None:
        accumulators = cute.make_rmem_tensor((self.rows // 2, self.slabs), Float32)
        first_slab = uniform((warp >> 2) * self.slabs)
        top = first_slab * SLAB + (warp & 3) * 16  # the warp's first token in the tile
        mine = first_slab, top
        stage, phase = Int32(0), Int32(0)
        start, stop, step = self.tile_range(problem)
        for index in cutlass.range(start, stop, step, unroll=1):
            if const_expr(self.parts == 1):
                stage, phase = self.sum_k_tiles(problem, shared, accumulators, mine, k_tiles, stage, phase)
            else:
                accumulators.fill(0.0)
                sums = cute.make_rmem_tensor((self.rows // 2, self.slabs), Float32)
                for part in cutlass.range(self.parts, unroll=1):
                    first, end = problems.share_of_k(problem, part, self.parts)
                    stage, phase = self.sum_k_tiles(problem, shared, sums, mine, end - first, stage, phase)
                    accumulators.store(accumulators.load() + sums.load())
            tile = self.locate(problem, index) if const_expr(self.tma_store) else first_tile
            self.finish(problem, maps, shared, tile, accumulators, warp, top)
        if const_expr(self.tma_store):
            epilogue.wait_until_stores_are_read()
        if const_expr(self.sharers > 1):
            epilogue.sync_cluster()  # the other block's consumers still arrive on this one's barriers

    @cute.jit
    def sum_k_tiles(
        self, problem: Problem, shared: Shared, sums: cute.Tensor, mine: Any, k_tiles: Int32, stage: Int32, phase: Int32
    ) -> tuple[Int32, Int32]:
        """Set `sums` to those of the pipeline's next `k_tiles`. Returns its place after them."""
        sums.fill(0.0)
        whole = k_tiles & -self.depth
        for done in cutlass.range(0, whole, self.depth, unroll=1):
            stage, phase = self.add_k_tiles(problem, shared, sums, mine, done, self.depth, stage, phase)
        if const_expr(self.depth > 1):
            for done in cutlass.range(whole, k_tiles, unroll=1):
                stage, phase = self.add_k_tiles(problem, shared, sums, mine, done, 1, stage, phase)
        return stage, phase

    def add_k_tiles(
        self,
        problem: Problem,
        shared: Shared,
        accumulators: cute.Tensor,
        mine: tuple[Int32, Int32],
        done: Int32,
        count: int,
        stage: Int32,
        phase: Int32,
    ) -> tuple[Int32, Int32]:
        """The `count` k-tiles after the block's first `done`. Returns the pipeline's next place."""
        (first_slab, top), stages = mine, []
        for _ in range(count):  # all waits come first: a branch between two wgmmas would serialize them
            self.pipeline.wait_full(stage, phase)
            stages.append(stage)
            stage, phase = self.pipeline.advance(stage, phase)
        for slab in range(self.slabs):
            if slab:
                end_basic_block(stages[0], slab)
            sums, products = accumulators[None, slab], []
            scales = [
                self.load_scales(problem, shared, each, done + i, top + slab * SLAB) if self.fp8 else []
                for i, each in enumerate(stages)
            ]
            for i, each in enumerate(stages):
                products.append(cute.make_rmem_tensor(self.rows // 2, Float32) if self.fp8 else sums)
                x = self.x_at(problem, shared, each, done + i) + (first_slab + slab) * SLAB * K_TILE_BYTES
                self.multiply(products[i], x, self.weights_at(shared, each), fresh=self.fp8)
            for i, each in enumerate(stages):
                self.wait_for_products(but_last=count - 1 - i)
                if slab == self.slabs - 1:
                    self.release(each)
                for j in range(self.rows // 2 if self.fp8 else 0):
                    sums[j] += products[i][j] * scales[i][j // (self.rows // 4)][j // 2 % 2]
        return stage, phase

    def x_at(self, problem: Problem, shared: Shared, stage: Int32, k_tile: Int32) -> Int32:
        return shared.operands + stage * self.stage_bytes

    def weights_at(self, shared: Shared, stage: Int32) -> Int32:
        return shared.operands + stage * self.stage_bytes + self.x_bytes

    def load_scales(
        self, problem: Problem, shared: Shared, stage: Int32, k_tile: Int32, top: Int32
    ) -> list[list[Float32]]:
        """For each half of the rows, the factors of the lane's two tokens."""
        scales = shared.scales + stage * self.scale_bytes
        mine = scales + 4 * (top + (cute.arch.lane_idx() >> 2))
        of_tokens = [load_shared(mine + 4 * down, 1, Float32)[0] for down in (0, 8)]
        present = problem.block_scales.shape[0] > 0
        of_halves = [select_(present, each, Float32(1)) for each in load_shared(scales + 4 * self.tokens, 2, Float32)]
        return [[token * Float32(half) for token in of_tokens] for half in of_halves]

    def release(self, stage: Int32) -> None:
        if self.sharers == 1:
            self.pipeline.release(stage)
        else:  # both producers write to this stage
            cute.arch.sync_warp()
            arrive_in_cluster(self.pipeline.empty(stage).toint(), self.sharers)

    @cute.jit
    def finish(
        self, problem: Problem, maps: Maps, shared: Shared, tile: Tile, sums: cute.Tensor, warp: Int32, top: Int32
    ) -> None:
        if const_expr(self.tma_store):
            epilogue.wait_until_stores_are_read()
            for slab in range_constexpr(self.slabs):
                buffer = shared.results + (top + slab * SLAB) * 2 * self.rows
                epilogue.activate(problem, tile, sums[None, slab])
                epilogue.store_by_tma(problem, maps.out, tile, top + slab * SLAB, sums[None, slab], buffer)
        else:
            live_tokens = problem.x.shape[0] - tile.first_token - top
            is_mine = live_tokens > 0
            if const_expr(self.may_split):
                if self.split() > 1:
                    is_mine = epilogue.sum_cluster(sums[None, 0], self.inbox(shared), shared.arrived, warp, live_tokens)
            if is_mine:
                if const_expr(self.fp8):
                    epilogue.activate(problem, tile, sums[None, 0])
                epilogue.store_directly(problem, tile, top, sums[None, 0], may_be_bf16=self.fp8)

    def inbox(self, shared: Shared) -> Int32:
        """Where a split tile's sums go: to the memory of the stages, once no block reads its own."""
        epilogue.sync_cluster()
        return shared.operands
