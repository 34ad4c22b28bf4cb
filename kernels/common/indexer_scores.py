"""The indexer's score kernel, all but its matrix instruction: score[t, s] = Σ_h w[t, h] relu(q[t, h] · key[s]).

A tile of 64 keys is the M side of a product, and queries x heads the N side, so a thread adds up most heads by itself.
One warp streams tiles into a ring in shared memory, and the warpgroups multiply them by queries that stay there.
Whole tiles are stored: columns outside a query's own range may hold anything afterwards.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32, Int32, Int64, Uint8
from cutlass.cute.nvgpu import cpasync
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common import indexer_schedule as schedule
from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.indexer_geometry import HEAD_DIM, MAX_GROUPS, PAGE_BYTES, PAGE_KEYS, PAGE_VALUE_BYTES
from dsv4_cute.kernels.common.indexer_schedule import Groups, Ranges, Spans
from dsv4_cute.kernels.common.ptx.relu import add_weighted_relu

EVICT_FIRST = 0x12F0000000000000  # the L2 policy for data that is read once
EVICT_NORMAL = 0x1000000000000000


class Source(NamedTuple):
    """A tensor that the copy engine reads."""

    atom: cute.CopyAtom
    tiles: cute.Tensor


class Inputs(NamedTuple):
    q: Source  # (T x heads, 128)
    keys: Source  # (S, 128), or paged (64, 128, pages)
    key_scales: Source  # (S,), or paged (64, pages)
    block_table: cute.Tensor | None
    weights: cute.Tensor  # (T, heads)
    q_scales: Int64  # the address of (T, heads) floats, or 0


class Ring(NamedTuple):
    """The barriers of a ring of stages: the producer fills a stage, and each warp that reads it hands it back."""

    full: cute.Pointer
    empty: cute.Pointer


class Shared(NamedTuple):
    q: cute.Tensor  # (columns, 128, query stage x query sets)
    keys: cute.Tensor  # (64, 128, stage)
    key_scales: cute.Tensor  # (64, stage)
    page_exists: cute.Tensor  # (stage,)
    spans: Spans
    q_ring: Ring
    key_ring: Ring


class OutputRow(NamedTuple):
    scores: cute.Tensor
    columns: Int32  # 0 where there is no such query


def thread_in_warpgroup() -> Int32:
    return cute.arch.thread_idx()[0] & 127


def swizzled_rows(*shape: int) -> cute.ComposedLayout:
    """Rows of 128 bytes in the 128-byte swizzle, which the copy engine, wgmma and ldmatrix all take."""
    atom = cute.make_composed_layout(
        cute.make_swizzle(3, 4, 3), 0, cute.make_layout((8, HEAD_DIM), stride=(HEAD_DIM, 1))
    )
    return cute.tile_to_shape(atom, shape, order=tuple(range(len(shape))))


def load_fragment(copy: cute.TiledCopy, source: cute.Tensor, fragment: cute.Tensor) -> None:
    """Read one operand of a matrix instruction from shared memory."""
    own = copy.get_slice(thread_in_warpgroup())
    cute.copy(copy, own.partition_S(source), own.retile(fragment))


def ldmatrix() -> cute.CopyAtom:
    return cute.make_copy_atom(cute.nvgpu.warp.LdMatrix8x8x16bOp(False, 4), Float8E4M3FN)


class ScoreKernel:
    """A warpgroup multiplies `columns` of queries x heads at a time.

    With `share_keys`, all warpgroups read every tile, each for its own queries: the form for many queries. Otherwise
    they have the same queries and take tiles in turn. Subclasses supply `score_tile`.
    """

    registers: tuple[int, int] | None = None  # for a producer and a consumer thread, where an even split is too few

    def __init__(
        self, heads: int, paged: bool, columns: int, share_keys: bool, warpgroups: int, stages: int, q_stages: int
    ) -> None:
        self.heads, self.paged, self.columns, self.share_keys = heads, paged, columns, share_keys
        self.warpgroups, self.stages, self.q_stages = warpgroups, stages, q_stages
        self.queries = columns // heads  # of one warpgroup
        self.query_sets = warpgroups if share_keys else 1
        self.turns = warpgroups // self.query_sets
        self.group_rows = self.queries * self.query_sets
        # A stage then always goes to the same warpgroup, which so sees every phase of its barrier.
        assert stages % self.turns == 0

    def score_tile(self, keys: cute.Tensor, q: cute.Tensor, weights: cute.Tensor, empty: cute.Pointer) -> list[Float32]:
        """`weigh_heads` of keys (64, 128) times q (columns, 128). Hands the keys' stage back at `empty`."""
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
        q_rows = cute.make_layout((q.shape[0] * self.heads, HEAD_DIM), stride=(HEAD_DIM, 1))
        q = cute.make_tensor(cute.recast_ptr(q.iterator, dtype=Float8E4M3FN), q_rows)
        key_rows = keys.layout
        if cutlass.const_expr(self.paged):
            pages, page_stride = keys.shape[0], keys.stride[0]
            key_rows = cute.make_layout((PAGE_KEYS, HEAD_DIM, pages), stride=(HEAD_DIM, 1, page_stride))
            scales_at = cute.recast_ptr(keys.iterator + PAGE_VALUE_BYTES, dtype=Float32)
            key_scales = cute.make_tensor(scales_at, cute.make_layout((PAGE_KEYS, pages), stride=(1, page_stride // 4)))
        keys = cute.make_tensor(cute.recast_ptr(keys.iterator, dtype=Float8E4M3FN), key_rows)

        sources = (
            _source(q, swizzled_rows(self.columns, HEAD_DIM), (self.columns, HEAD_DIM)),
            _source(keys, swizzled_rows(PAGE_KEYS, HEAD_DIM), (PAGE_KEYS, HEAD_DIM)),
            _source(key_scales, cute.make_layout((PAGE_KEYS,)), (PAGE_KEYS,)),
        )
        inputs = Inputs(*sources, block_table, weights, q_scales)
        ranges = Ranges(starts, ends, first_key, Int32(scores.shape[1]))
        threads = 128 * self.warpgroups + (128 if self.registers else 32)  # registers move between whole warpgroups
        self.kernel(inputs, scores, ranges, Groups(first_group, group_count, sequence_rows)).launch(
            grid=(blocks, 1, 1), block=(threads, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, inputs: Inputs, scores: cute.Tensor, ranges: Ranges, groups: Groups) -> None:
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread // 32)
        shared = self.allocate()
        if thread < self.stages:
            cute.arch.mbarrier_init(shared.key_ring.full + thread, 1)
            cute.arch.mbarrier_init(shared.key_ring.empty + thread, 4 * self.query_sets)
        if thread < self.q_stages:
            cute.arch.mbarrier_init(shared.q_ring.full + thread, 1)
            cute.arch.mbarrier_init(shared.q_ring.empty + thread, 4 * self.warpgroups)
        cute.arch.mbarrier_init_fence()
        if warp == 4 * self.warpgroups:
            cpasync.prefetch_descriptor(inputs.q.atom)
            cpasync.prefetch_descriptor(inputs.keys.atom)
            cpasync.prefetch_descriptor(inputs.key_scales.atom)

        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()  # after the wait, so selection may read the bounds early
        schedule.find_spans(shared.spans, ranges, groups, self.group_rows)
        cute.arch.sync_threads()

        if warp >= 4 * self.warpgroups:
            if cutlass.const_expr(self.registers is not None):
                cute.arch.setmaxregister_decrease(self.registers[0])
            if warp == 4 * self.warpgroups:
                self.produce(inputs, shared, groups)
        else:
            if cutlass.const_expr(self.registers is not None):
                cute.arch.setmaxregister_increase(self.registers[1])
            self.consume(inputs, shared, groups, scores, warp // 4)

    def allocate(self) -> Shared:
        smem = SmemAllocator()

        def rows(*shape: int) -> cute.Tensor:
            layout = swizzled_rows(*shape)
            return smem.allocate_tensor(Float8E4M3FN, layout.outer, 1024, swizzle=layout.inner)

        def array(dtype: Any, *shape: int) -> cute.Tensor:
            return smem.allocate_tensor(dtype, cute.make_layout(shape), 128)

        return Shared(
            q=rows(self.columns, HEAD_DIM, self.q_stages * self.query_sets),
            keys=rows(PAGE_KEYS, HEAD_DIM, self.stages),
            key_scales=array(Float32, PAGE_KEYS, self.stages),
            page_exists=array(Int32, self.stages),
            spans=Spans(array(Int32, MAX_GROUPS), array(Int32, MAX_GROUPS)),
            q_ring=Ring(*(smem.allocate_array(Int64, self.q_stages) for _ in range(2))),
            key_ring=Ring(*(smem.allocate_array(Int64, self.stages) for _ in range(2))),
        )

    @cute.jit
    def produce(self, inputs: Inputs, shared: Shared, groups: Groups) -> None:
        group, skip, left = schedule.find_share(shared.spans, groups)
        step, segment = Int32(0), Int32(0)
        while left > 0:
            first_tile, tiles, skip = schedule.next_segment(shared.spans, group, skip, left)
            if tiles > 0:
                sequence, first_row, _ = schedule.locate(groups, group, self.group_rows)
                self.load_queries(inputs, shared, first_row, segment)
                if cutlass.const_expr(self.paged):
                    self.load_pages(inputs, shared, inputs.block_table[sequence, None], first_tile, tiles, step)
                else:
                    for i in cutlass.range(tiles, unroll=1):
                        self.load_keys(inputs, shared, first_tile + i, step + i)
                step, segment = step + tiles, segment + 1
            group, left = group + 1, left - tiles

    @cute.jit
    def load_queries(self, inputs: Inputs, shared: Shared, first_row: Int32, segment: Int32) -> None:
        """A short group's spare columns get the next sequence's queries, or zeros. Their scores are not stored."""
        stage, phase = _place(segment, self.q_stages)
        cute.arch.mbarrier_wait(shared.q_ring.empty + stage, phase ^ 1)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(shared.q_ring.full + stage, self.group_rows * self.heads * HEAD_DIM)
        q = cute.domain_offset((first_row * self.heads, 0), inputs.q.tiles)
        for i in cutlass.range_constexpr(self.query_sets):
            source = cute.local_tile(q, (self.columns, HEAD_DIM), (i, 0))
            slot = shared.q[None, None, stage * self.query_sets + i]
            _copy_tile(inputs.q.atom, source, slot, shared.q_ring.full + stage, EVICT_NORMAL)

    @cute.jit
    def load_pages(
        self, inputs: Inputs, shared: Shared, table: cute.Tensor, first_tile: Int32, tiles: Int32, step: Int32
    ) -> None:
        for done in cutlass.range(0, tiles, 32, unroll=1):
            pages = table[first_tile + cutlass.min(done + cute.arch.lane_idx(), tiles - 1)]
            for i in cutlass.range(cutlass.min(tiles - done, 32), unroll=1):
                self.load_keys(inputs, shared, cute.arch.shuffle_sync(pages, i), step + done + i)

    @cute.jit
    def load_keys(self, inputs: Inputs, shared: Shared, tile: Int32, step: Int32) -> None:
        stage, phase = _place(step, self.stages)
        full = shared.key_ring.full + stage
        cute.arch.mbarrier_wait(shared.key_ring.empty + stage, phase ^ 1)
        if cutlass.const_expr(self.paged):
            exists = Int32(cutlass.Uint32(tile) < cutlass.Uint32(inputs.keys.tiles.shape[2]))
            keys, scales = inputs.keys.tiles[None, None, tile * exists], inputs.key_scales.tiles[None, tile * exists]
        else:
            keys = cute.local_tile(inputs.keys.tiles, (PAGE_KEYS, HEAD_DIM), (tile, 0))
            scales = cute.local_tile(inputs.key_scales.tiles, (PAGE_KEYS,), (tile,))
        with cute.arch.elect_one():
            if cutlass.const_expr(self.paged):
                shared.page_exists[stage] = exists  # the arrival publishes it
            cute.arch.mbarrier_arrive_and_expect_tx(full, PAGE_BYTES)
        # Pages stream past once, and should not push the scores out of L2. Dense keys serve every group.
        policy = EVICT_FIRST if self.paged else EVICT_NORMAL
        _copy_tile(inputs.keys.atom, keys, shared.keys[None, None, stage], full, policy)
        _copy_tile(inputs.key_scales.atom, scales, shared.key_scales[None, stage], full, policy)

    @cute.jit
    def consume(self, inputs: Inputs, shared: Shared, groups: Groups, scores: cute.Tensor, warpgroup: Int32) -> None:
        query_set, turn = (warpgroup, 0) if self.share_keys else (0, warpgroup)
        group, skip, left = schedule.find_share(shared.spans, groups)
        step, segment = Int32(0), Int32(0)
        while left > 0:
            first_tile, tiles, skip = schedule.next_segment(shared.spans, group, skip, left)
            if tiles > 0:
                _, first_row, end_row = schedule.locate(groups, group, self.group_rows)
                first_row += query_set * self.queries
                weights = self.load_weights(inputs, first_row, end_row)
                rows = self.own_rows(scores, first_row, end_row)
                stage, phase = _place(segment, self.q_stages)
                cute.arch.mbarrier_wait(shared.q_ring.full + stage, phase)
                q = shared.q[None, None, stage * self.query_sets + query_set]
                own_first, _ = _place(turn + step * (self.turns - 1), self.turns)  # (turn - step) mod turns
                for i in cutlass.range(own_first, tiles, self.turns, unroll=1):
                    self.consume_tile(shared, q, weights, rows, first_tile + i, step + i)
                hand_back(shared.q_ring.empty + stage)
                step, segment = step + tiles, segment + 1
            group, left = group + 1, left - tiles

    @cute.jit
    def load_weights(self, inputs: Inputs, first_row: Int32, end_row: Int32) -> cute.Tensor:
        """The weights of this thread's columns, (2, heads / 8, queries): two neighbours in every eight."""
        weights = cute.make_rmem_tensor((2, self.heads // 8, self.queries), Float32)
        own = cute.make_layout((2, self.heads // 8), stride=(1, 8))
        rows = [cutlass.min(first_row + query, end_row - 1) for query in range(self.queries)]
        offsets = [cute.assume(row * self.heads + (cute.arch.lane_idx() & 3) * 2, divby=2) for row in rows]
        for query in cutlass.range_constexpr(self.queries):
            cute.autovec_copy(
                cute.make_tensor(inputs.weights.iterator + offsets[query], own), weights[None, None, query]
            )
        if inputs.q_scales != 0:  # a scale is positive, so it passes through the ReLU
            scales_at = schedule.optional_array(Float32, inputs.q_scales).iterator
            for query in cutlass.range_constexpr(self.queries):
                scales = cute.make_tensor(scales_at + offsets[query], own).load()
                weights[None, None, query] = weights[None, None, query].load() * scales
        return weights

    def own_rows(self, scores: cute.Tensor, first_row: Int32, end_row: Int32) -> list[OutputRow]:
        """Of each pair of queries, lanes 0 and 1 of four store the first one's scores, lanes 2 and 3 the other's."""
        queries = [pair + (cute.arch.lane_idx() >> 1 & 1) for pair in range(0, self.queries, 2)]
        live = [(query < self.queries) & (first_row + query < end_row) for query in queries]
        return [
            OutputRow(scores[first_row + query, None], Int32(is_live) * scores.shape[1])
            for query, is_live in zip(queries, live, strict=True)
        ]

    @cute.jit
    def consume_tile(
        self, shared: Shared, q: cute.Tensor, weights: cute.Tensor, rows: list[OutputRow], tile: Int32, step: Int32
    ) -> None:
        thread = thread_in_warpgroup()
        key = (thread >> 5) * 16 + (thread >> 2 & 7) + 8 * (thread & 1)  # of the thread's two, the one it finishes
        stage, phase = _place(step, self.stages)
        cute.arch.mbarrier_wait(shared.key_ring.full + stage, phase)
        scale = shared.key_scales[key, stage]
        exists = shared.page_exists[stage] != 0 if self.paged else cutlass.Boolean(True)
        sums = self.score_tile(shared.keys[None, None, stage], q, weights, shared.key_ring.empty + stage)

        # Four lanes hold parts of the same sums. They trade so that each finishes one key of every second query.
        halves = [_add_across(sums[2 * query], sums[2 * query + 1], 1) for query in range(self.queries)]
        halves.append(halves[-1])  # an odd query out is paired with itself
        totals = [_add_across(halves[2 * pair], halves[2 * pair + 1], 2) * scale for pair in range(len(rows))]
        column = tile * PAGE_KEYS + key
        for pair in cutlass.range_constexpr(len(rows)):
            row, columns = rows[pair]
            if column < columns:
                row[column] = Float32(cutlass.select_(exists, totals[pair], Float32(-math.inf)))

    def weigh_heads(self, products: cute.Tensor, weights: cute.Tensor, first_query: int) -> list[Float32]:
        """From an accumulator fragment, this thread's part of two keys' sums for each query in it.

        The order of additions is the same in every form of the kernel, so dense and paged scores have the same bits.
        """
        eights, sums = self.heads // 8, []
        for query in range(cute.size(products) // (4 * eights)):
            for key in range(2):
                total = Float32(0)
                for i in range(2 * eights):
                    product = products[4 * (query * eights + i // 2) + 2 * key + i % 2]
                    total = add_weighted_relu(total, weights[i % 2, i // 2, first_query + query], product)
                sums.append(total)
        return sums


def _source(whole: cute.Tensor, layout: Any, box: tuple[int, ...]) -> Source:
    atom, tiles = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), whole, layout, box)
    return Source(atom, tiles)


def _copy_tile(atom: cute.CopyAtom, source: cute.Tensor, slot: cute.Tensor, full: cute.Pointer, policy: int) -> None:
    as_one_mode = (cute.group_modes(tile, 0, cute.rank(tile)) for tile in (slot, source))
    to, origin = cpasync.tma_partition(atom, 0, cute.make_layout(1), *as_one_mode)
    cute.copy(atom, origin, to, tma_bar_ptr=full, cache_policy=Int64(policy))


def _place(step: Int32, stages: int) -> tuple[Int32, Int32]:
    """The stage of a ring that a step uses, and the phase of its barriers."""
    count = cutlass.Uint32(step)
    return Int32(count % stages), Int32(count // stages % 2)


@cute.jit
def hand_back(empty: cute.Pointer) -> None:
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(empty)


def _add_across(first: Float32, second: Float32, distance: int) -> Float32:
    """Of two lanes `distance` apart, the lower gets the sum of their `first`, and the higher that of their `second`."""
    higher = cute.arch.thread_idx()[0] & distance != 0
    kept, sent = (Float32(cutlass.select_(higher, *pair)) for pair in ((second, first), (first, second)))
    return kept + cute.arch.shuffle_sync_bfly(sent, distance)
