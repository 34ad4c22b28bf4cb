"""The indexer's score kernel, all but its matrix instruction: score[t, s] = Σ_h w[t, h] relu(q[t, h] · key[s]).

A tile of 64 keys is the M side of a product, and queries x heads the N side, so a thread adds up most heads by itself.
One warp streams tiles into a pipeline of stages, and the warpgroups multiply them by queries that stay there.
Whole tiles are stored: columns outside a query's own range may hold anything afterwards.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32, Int32, Int64, Uint8, Uint32
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.pipeline import Pipeline
from dsv4_cute.kernels.common.ptx.async_copy import cache_policy, prefetch_bytes
from dsv4_cute.kernels.common.ptx.global_memory import load_entry, prefetch
from dsv4_cute.kernels.indexer import heads as summing
from dsv4_cute.kernels.indexer import schedule
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, MAX_GROUPS, PAGE_BYTES, PAGE_KEYS, PAGE_VALUE_BYTES
from dsv4_cute.kernels.indexer.heads import Columns, OutputRow
from dsv4_cute.kernels.indexer.schedule import Grouping, Groups, Ranges, Share, Spans

EARLY_PAGES = 16  # that a block prefetches while the kernel before it still runs


class Source(NamedTuple):
    """A tensor that TMA reads."""

    atom: cute.CopyAtom
    tiles: cute.Tensor


class Inputs(NamedTuple):
    q: Source  # (head of a pair, run, pair, 128)
    keys: Source  # (S, 128), or paged (64, 128, pages)
    key_scales: Source  # (S,), or paged (64, pages)
    pages: Any  # (pages, bytes), or None
    block_table: Any  # (sequences, columns), or None
    weights: cute.Tensor  # (T, heads)
    q_scales: Int64  # the address of (T, heads) floats, or 0


class Shared(NamedTuple):
    q: cute.Tensor  # (columns, 128, query stage x query sets)
    keys: cute.Tensor  # (64, 128, stage)
    key_scales: cute.Tensor  # (64, stage)
    page_exists: cute.Tensor  # (stage,)
    spans: Spans


def _swizzle() -> cute.Swizzle:
    """The 128-byte swizzle, which TMA, wgmma and ldmatrix all take."""
    return cute.make_swizzle(3, 4, 3)


def swizzled_rows(*shape: int) -> cute.ComposedLayout:
    atom = cute.make_composed_layout(_swizzle(), 0, cute.make_layout((8, HEAD_DIM), stride=(HEAD_DIM, 1)))
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


class ScoreKernel:
    """A warpgroup multiplies `columns` of queries x heads at a time.

    With `share_keys`, all warpgroups read every tile, each for its own queries: the form for many queries. Otherwise
    they have the same queries and take tiles in turn. Subclasses supply `multiply`.
    """

    registers: tuple[int, ...] = ()  # for a producer and a consumer thread, where an even split is too few
    least_shared_bytes: int | None = None

    def __init__(
        self, heads: int, paged: bool, columns: int, share_keys: bool, warpgroups: int, stages: int, q_stages: int
    ) -> None:
        self.heads, self.paged, self.share_keys = heads, paged, share_keys
        self.warpgroups, self.stages, self.q_stages = warpgroups, stages, q_stages
        self.width, self.columns = columns, Columns(columns // heads, heads)
        self.query_sets = warpgroups if share_keys else 1
        self.teams = warpgroups // self.query_sets
        self.group_rows = self.columns.queries * self.query_sets
        self.grouping = Grouping(self.group_rows, paged, paged and not share_keys, setup=2 if share_keys else 1)
        # A stage then always goes to the same warpgroup, which so sees every phase of its barrier.
        assert stages % self.teams == 0

    def multiply(self, keys: cute.Tensor, q: cute.Tensor) -> Iterator[cute.Tensor]:
        """The thread's part of keys (64, 128) times q (columns, 128), as fragments of whole multiples of 64 columns."""
        raise NotImplementedError

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        if self.paged:
            keys = strided_rows(Uint8, size(), PAGE_BYTES), None, strided_rows(Int32, size(), size(), align=4)
        else:
            keys = strided_rows(Uint8, size(), HEAD_DIM), tensor(Float32, size()), None
        q, weights = tensor(Uint8, rows, self.heads, HEAD_DIM), tensor(Float32, rows, self.heads)
        scores = strided_rows(Float32, rows, size(), align=4)
        return q, Int64(0), weights, *keys, scores, Int64(0), Int64(0), *(Int32(0) for _ in range(5))

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        q_scales: Int64,
        weights: cute.Tensor,
        keys: cute.Tensor,
        key_scales: cute.Tensor | None,
        block_table: cute.Tensor | None,
        scores: cute.Tensor,
        starts: Int64,
        ends: Int64,
        first_key: Int32,
        first_group: Int32,
        group_count: Int32,
        sequence_rows: Int32,
        blocks: Int32,
        stream: Any,
    ) -> None:
        run = self.columns.run
        q_strides = HEAD_DIM, run * HEAD_DIM, 2 * HEAD_DIM, 1
        q_rows = cute.make_layout((2, q.shape[0] * (self.heads // run), run // 2, HEAD_DIM), stride=q_strides)
        q = cute.make_tensor(cute.recast_ptr(q.iterator, dtype=Float8E4M3FN), q_rows)
        key_rows, pages = keys.layout, keys if self.paged else None
        if cutlass.const_expr(self.paged):
            page_count, page_stride = keys.shape[0], keys.stride[0]
            key_rows = cute.make_layout((PAGE_KEYS, HEAD_DIM, page_count), stride=(HEAD_DIM, 1, page_stride))
            scales_at = cute.recast_ptr(keys.iterator + PAGE_VALUE_BYTES, dtype=Float32)
            key_scales = cute.make_tensor(
                scales_at, cute.make_layout((PAGE_KEYS, page_count), stride=(1, page_stride // 4))
            )
        keys = cute.make_tensor(cute.recast_ptr(keys.iterator, dtype=Float8E4M3FN), key_rows)

        sources = (
            _source(q, cute.make_composed_layout(_swizzle(), 0, self.bundle_layout()), self.bundle_layout().shape),
            _source(keys, swizzled_rows(PAGE_KEYS, HEAD_DIM), (PAGE_KEYS, HEAD_DIM)),
            _source(key_scales, cute.make_layout((PAGE_KEYS,)), (PAGE_KEYS,)),
        )
        inputs = Inputs(*sources, pages, block_table, weights, q_scales)
        ranges = Ranges(starts, ends, first_key, Int32(scores.shape[1]))
        threads = 128 * self.warpgroups + (128 if self.registers else 32)  # registers move between whole warpgroups
        self.kernel(inputs, scores, ranges, Groups(first_group, group_count, sequence_rows)).launch(
            grid=(blocks, 1, 1),
            block=(threads, 1, 1),
            min_blocks_per_mp=1,
            smem=self.least_shared_bytes,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, inputs: Inputs, scores: cute.Tensor, ranges: Ranges, groups: Groups) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread) >> 5
        shared = self.allocate()
        if thread < self.stages:
            self.key_pipeline.initialize(thread, producers=1, consumers=4 * self.query_sets)
        if thread < self.q_stages:
            self.q_pipeline.initialize(thread, producers=1, consumers=4 * self.warpgroups)
        cute.arch.mbarrier_init_fence()
        if warp == 4 * self.warpgroups:
            cpasync.prefetch_descriptor(inputs.q.atom)
            cpasync.prefetch_descriptor(inputs.keys.atom)
            cpasync.prefetch_descriptor(inputs.key_scales.atom)

        if cutlass.const_expr(self.paged):
            # A guess, since the kernel before may still write the lengths and the table. It is checked after the
            # wait, and until then only starts pages on their way to L2, which cannot make them stale.
            share = schedule.plan(shared.spans, ranges, groups, self.grouping)
            if warp == 4 * self.warpgroups:
                self.prefetch_pages(inputs, shared, groups, share)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()  # after the wait, since the launch states `Overlap.writes`
        if cutlass.const_expr(self.paged):
            if schedule.is_stale(shared.spans, ranges, groups, self.grouping):
                share = schedule.plan(shared.spans, ranges, groups, self.grouping)
        else:
            share = schedule.plan(shared.spans, ranges, groups, self.grouping)

        if warp >= 4 * self.warpgroups:
            if cutlass.const_expr(len(self.registers) > 0):
                cute.arch.setmaxregister_decrease(self.registers[0])
            if warp == 4 * self.warpgroups:
                self.produce(inputs, shared, groups, share)
        else:
            if cutlass.const_expr(len(self.registers) > 0):
                cute.arch.setmaxregister_increase(self.registers[1])
            self.consume(inputs, shared, groups, share, scores, warp >> 2)

    def bundle_layout(self) -> cute.Layout:
        """Where TMA puts a bundle of four runs of heads: (head of a pair, run, pair, element)."""
        return cute.make_ordered_layout((2, 4, self.columns.run // 2, HEAD_DIM), order=(1, 2, 3, 0))

    def allocate(self) -> Shared:
        smem = SmemAllocator()

        def rows(*shape: int) -> cute.Tensor:
            layout = swizzled_rows(*shape)
            return smem.allocate_tensor(Float8E4M3FN, layout.outer, 1024, swizzle=layout.inner)

        def array(dtype: Any, *shape: int) -> cute.Tensor:
            return smem.allocate_tensor(dtype, cute.make_layout(shape), 128)

        def pipeline(stages: int) -> Pipeline:
            barriers = smem.allocate_array(Int64, 2 * stages)
            return Pipeline(stages, lambda index: barriers + index)

        shared = Shared(
            q=rows(self.width, HEAD_DIM, self.q_stages * self.query_sets),
            keys=rows(PAGE_KEYS, HEAD_DIM, self.stages),
            key_scales=array(Float32, PAGE_KEYS, self.stages),
            page_exists=array(Int32, self.stages),
            spans=Spans(array(Int32, MAX_GROUPS), array(Int32, MAX_GROUPS)),
        )
        self.q_pipeline, self.key_pipeline = pipeline(self.q_stages), pipeline(self.stages)
        return shared

    @cute.jit
    def prefetch_pages(self, inputs: Inputs, shared: Shared, groups: Groups, share: Share) -> None:
        lane = cute.arch.lane_idx()
        share = Share(share.group, share.skip, cutlass.min(share.left, EARLY_PAGES))
        while share.left > 0:
            sequence, _, _ = schedule.locate(groups, share.group, self.grouping)
            first_tile, tiles, share = schedule.next_segment(shared.spans, share, self.grouping)
            if lane < tiles:
                page = load_entry(inputs.block_table[sequence, None].iterator.toint(), first_tile + lane)
                if (page >= 0) & (page < inputs.pages.shape[0]):
                    prefetch_bytes(inputs.pages[page, None].iterator, PAGE_BYTES, cache_policy(keep=0))

    @cute.jit
    def produce(self, inputs: Inputs, shared: Shared, groups: Groups, share: Share) -> None:
        count, segment = Int32(0), Int32(0)
        while share.left > 0:
            sequence, first_row, _ = schedule.locate(groups, share.group, self.grouping)
            first_tile, tiles, share = schedule.next_segment(shared.spans, share, self.grouping)
            if tiles > 0:
                if cutlass.const_expr(self.paged):
                    self.load_pages(inputs, shared, sequence, first_row, first_tile, tiles, count, segment)
                else:
                    self.load_queries(inputs, shared, first_row, segment)
                    for i in cutlass.range(tiles, unroll=1):
                        self.load_keys(inputs, shared, first_tile + i, count + i)
                count, segment = count + tiles, segment + 1

    @cute.jit
    def load_queries(self, inputs: Inputs, shared: Shared, first_row: Int32, segment: Int32) -> None:
        """A short group's spare columns get the next sequence's queries, or zeros. Their scores are not stored."""
        weight = first_row * self.heads + 32 * cute.arch.lane_idx()  # a cache line for each lane
        end = cutlass.min(first_row + self.group_rows, inputs.weights.shape[0]) * self.heads
        prefetch(inputs.weights.iterator + weight, weight < end)
        stage, phase = self.q_pipeline.place(segment)
        self.q_pipeline.wait_empty(stage, phase)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(
                self.q_pipeline.full(stage), self.group_rows * self.heads * HEAD_DIM
            )
        layout, bundles = self.bundle_layout(), self.query_sets * self.columns.bundles
        q = cute.domain_offset((0, first_row * (self.heads // self.columns.run), 0, 0), inputs.q.tiles)
        for i in cutlass.range_constexpr(bundles):
            source = cute.local_tile(q, layout.shape, (0, i, 0, 0))
            slot = cute.make_tensor(shared.q.iterator + (stage * bundles + i) * cute.size(layout), layout)
            _copy_tile(inputs.q.atom, source, slot, self.q_pipeline.full(stage), cache_policy(keep=1))

    @cute.jit
    def load_pages(
        self,
        inputs: Inputs,
        shared: Shared,
        sequence: Int32,
        first_row: Int32,
        first_tile: Int32,
        tiles: Int32,
        count: Int32,
        segment: Int32,
    ) -> None:
        table, lane = inputs.block_table[sequence, None].iterator.toint(), cute.arch.lane_idx()
        coming = load_entry(table, first_tile + cutlass.min(lane, tiles - 1))
        self.load_queries(inputs, shared, first_row, segment)
        for done in cutlass.range(0, tiles, 32, unroll=1):
            pages, coming = coming, load_entry(table, first_tile + cutlass.min(done + 32 + lane, tiles - 1))
            for i in cutlass.range(cutlass.min(tiles - done, 32), unroll=1):
                self.load_keys(inputs, shared, cute.arch.shuffle_sync(pages, i), count + done + i)

    @cute.jit
    def load_keys(self, inputs: Inputs, shared: Shared, tile: Int32, count: Int32) -> None:
        stage, phase = self.key_pipeline.place(count)
        full = self.key_pipeline.full(stage)
        self.key_pipeline.wait_empty(stage, phase)
        if cutlass.const_expr(self.paged):
            exists = Int32((tile >= 0) & (tile < inputs.pages.shape[0]))
            keys, scales = inputs.keys.tiles[None, None, tile * exists], inputs.key_scales.tiles[None, tile * exists]
        else:
            keys = cute.local_tile(inputs.keys.tiles, (PAGE_KEYS, HEAD_DIM), (tile, 0))
            scales = cute.local_tile(inputs.key_scales.tiles, (PAGE_KEYS,), (tile,))
        with cute.arch.elect_one():
            if cutlass.const_expr(self.paged):
                shared.page_exists[stage] = exists  # the arrival publishes it
            cute.arch.mbarrier_arrive_and_expect_tx(full, PAGE_BYTES)
        # Pages stream past once, and should not push the scores out of L2. Dense keys serve every group.
        policy = cache_policy(keep=int(not self.paged))
        _copy_tile(inputs.keys.atom, keys, shared.keys[None, None, stage], full, policy)
        _copy_tile(inputs.key_scales.atom, scales, shared.key_scales[None, stage], full, policy)

    @cute.jit
    def consume(
        self, inputs: Inputs, shared: Shared, groups: Groups, share: Share, scores: cute.Tensor, warpgroup: Int32
    ) -> None:
        query_set, team = (warpgroup, 0) if self.share_keys else (0, warpgroup)
        count, segment = Int32(0), Int32(0)
        while share.left > 0:
            _, first_row, end_row = schedule.locate(groups, share.group, self.grouping)
            first_tile, tiles, share = schedule.next_segment(shared.spans, share, self.grouping)
            if tiles > 0:
                first_row += query_set * self.columns.queries
                weights = self.load_weights(inputs, first_row, end_row)
                rows = summing.own_rows(self.columns, scores, first_row, end_row)
                stage, phase = self.q_pipeline.place(segment)
                self.q_pipeline.wait_full(stage, phase)
                q = shared.q[None, None, stage * self.query_sets + query_set]
                own_first = Int32(Uint32(team + count * (self.teams - 1)) % self.teams)  # (team - count) mod teams
                for i in cutlass.range(own_first, tiles, self.teams, unroll=1):
                    self.consume_tile(shared, q, weights, rows, first_tile + i, count + i)
                self.q_pipeline.release(stage)
                count, segment = count + tiles, segment + 1

    @cute.jit
    def load_weights(self, inputs: Inputs, first_row: Int32, end_row: Int32) -> cute.Tensor:
        weights = summing.load_own_runs(self.columns, inputs.weights.iterator, first_row, end_row)
        if inputs.q_scales != 0:  # a scale is positive, so it passes through the ReLU
            table = cute.make_ptr(Float32, inputs.q_scales, cutlass.AddressSpace.gmem, assumed_align=16)
            weights.store(weights.load() * summing.load_own_runs(self.columns, table, first_row, end_row).load())
        return weights

    def consume_tile(
        self, shared: Shared, q: cute.Tensor, weights: cute.Tensor, rows: list[OutputRow], tile: Int32, count: Int32
    ) -> None:
        stage, phase = self.key_pipeline.place(count)
        self.key_pipeline.wait_full(stage, phase)
        scales = [shared.key_scales[key, stage] for key in summing.own_keys(self.columns)]
        exists = shared.page_exists[stage] != 0 if self.paged else cutlass.Boolean(True)
        sums = summing.sum_heads(self.columns, self.multiply(shared.keys[None, None, stage], q), weights)
        self.key_pipeline.release(stage)
        summing.store_scores(rows, tile * PAGE_KEYS, sums, scales, exists)


def _source(whole: cute.Tensor, layout: Any, box: tuple[int, ...]) -> Source:
    atom, tiles = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), whole, layout, box)
    return Source(atom, tiles)


def _copy_tile(atom: cute.CopyAtom, source: cute.Tensor, slot: cute.Tensor, full: cute.Pointer, policy: Int64) -> None:
    as_one_mode = (cute.group_modes(tile, 0, cute.rank(tile)) for tile in (slot, source))
    to, origin = cpasync.tma_partition(atom, 0, cute.make_layout(1), *as_one_mode)
    cute.copy(atom, origin, to, tma_bar_ptr=full, cache_policy=policy)
