"""Sparse attention on wgmma for many queries, from paged caches. A block stays on its SM, and takes queries in turn.

As in sparse.py the entries are the instruction's rows and the heads its columns. So the entries are the operand that
comes from registers: they stay FP8 in shared memory, whose bandwidth a widened copy would use up. Each warpgroup has
one job, and passes tiles of 64 entries on to the next through mbarriers, from one query straight into another:

    gather   copies a tile to a stage, and works out its ratios
    weigh    the entries (64 x 512) times the queries (512 x heads), and the softmax
    add (2)  256 channels of the entries, transposed, times the weights (64 x heads); at a query's end, the result

An entry is widened to fp16 as a multiple of its *unit*, which is its largest scale over 2^UNIT_SHIFT: a group's codes
are multiplied by its *ratio*, the scale over the unit. The unit then goes to the logits and to the weights. To keep the
latter within fp16, a head's reference follows logit + log2(unit). It is raised only when a weight would overflow, so
most tiles need no maximum across threads and no correction of the sums.

Queries and weights lie in shared memory as panels: a row of 64 16-bit values for each head, with the 128-byte swizzle.
In the comments, lane (g, t) is lane 4 g + t. Its accumulators 4 j to 4 j + 3 are heads 8 j + 2 t and the next, of its
warp's row g and then of row g + 8.
"""

import math
import operator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Constexpr, Float16, Float32, Int32, Int64, select_
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.attention import gather
from dsv4_cute.kernels.attention.base import AttentionKernel, Call, Work, allocate_shared, in_panel, meet
from dsv4_cute.kernels.attention.gather import WARP_ENTRIES, Source
from dsv4_cute.kernels.attention.geometry import FP8_DIM, FP8_GROUPS, GROUP, HEAD_DIM, TILE, VALUE_BYTES
from dsv4_cute.kernels.attention.merge import normalizer
from dsv4_cute.kernels.attention.ptx import (
    any_in_warpgroup,
    arrive_if,
    copy_bulk_if,
    load_matrices_transposed,
    multiply_by_half,
    multiply_pairs,
    permute_bytes,
    store_halves,
    store_shared_if,
)
from dsv4_cute.kernels.attention.queries import in_two_parts, prepare_query_in_panels
from dsv4_cute.kernels.common.addresses import load_floats, words_at
from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.norm_rope import TURNED, Rope, load_angles, request_position, settle_position, turn
from dsv4_cute.kernels.common.pipeline import Pipeline, barrier_at
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy, prefetch_bulk
from dsv4_cute.kernels.common.ptx.barriers import arrive_once_expecting
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_fp16, pack_pair
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import prefetch
from dsv4_cute.kernels.common.ptx.shared_memory import (
    load_matrices,
    load_shared,
    store_matrices_transposed,
    store_shared,
)
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.softmax import LOWEST, exp2, larger
from dsv4_cute.kernels.common.vectors import store_run

WARPS = 4  # of a warpgroup
GROUPS = HEAD_DIM // GROUP
ROW_BYTES = VALUE_BYTES + 16  # an entry, its seven ratios as fp16, and one over its unit as bf16, or 0 if it is absent
STAGE_BYTES = TILE * ROW_BYTES
OCTET_BYTES = 8 * (GROUPS + 1) * 2 * GROUP  # the queries of eight heads
UNIT_SHIFT = 4
SMALLEST_SCALE = 127 - 22  # that `store_kv` writes, as E8M0. Smaller ones count as this in the unit
# Logarithms of a weight times its unit: the largest just after a reference is raised, and the largest that is let be.
HEADROOM, CEILING = 4, 15
_HANDOVER_GROUP = 5  # see `logits`


class Shared(NamedTuple):
    """Addresses in shared memory. From `stages` to `positions` there is one for each stage."""

    queries: Any  # a ninth panel holds the low parts of the turned channels
    weights: Any  # for even and for odd tiles: a panel of fp16, times the units, and one of bf16
    stages: Any
    ratios: Any  # again, for the adding warps: (group, 32 entries, t, 8 entries, 2), of entries 2 t and 2 t + 1
    corrections: Any  # what each head's sums are multiplied by, if `raised`
    normalizers: Any  # at a query's last tile, as is its position
    tiles: Any  # how many the query has
    raised: Any
    positions: Any
    factors: Any  # for each head, from a product to a logit in base 2
    references: Any
    by_warp: Any  # (warp, head): maxima or totals
    barriers: Any
    queries_arrived: Any  # an mbarrier


def _start_products(
    sums: cute.Tensor, a: list[Int32], panel: Int32, width: int, steps: Any, dtype: Any, add: bool = True
) -> None:
    """Rows in registers, four words for each 16 of K, times those `steps` of 16 of the panels at `panel`."""
    heads, major = 2 * cute.size(sums), OperandMajorMode.K
    operation = warpgroup.MmaF16BF16Op(dtype, Float32, (64, heads, 16), warpgroup.OperandSource.RMEM, major, major)
    mma = cute.make_tiled_mma(operation)
    rows = cute.make_rmem_tensor(mma.partition_shape_A((64, 4 * len(a))), dtype)
    for i, word in enumerate(a):
        cute.recast_tensor(rows, Int32)[i] = word
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
    layout = cute.tile_to_shape(atom, (heads, width), order=(1, 0))
    pointer = cute.recast_ptr(cute.make_ptr(dtype, panel, cutlass.AddressSpace.smem, assumed_align=1024), layout.inner)
    b = mma.make_fragment_B(mma.get_slice(0).partition_B(cute.make_tensor(pointer, layout.outer)))
    c = cute.make_tensor(sums.iterator, cute.make_layout(mma.partition_shape_C((64, heads))))
    warpgroup.fence()
    for i, step in enumerate(steps):
        mma.set(warpgroup.Field.ACCUMULATE, add or i > 0)
        cute.gemm(mma, c, rows[None, None, i % (len(a) // 4)], b[None, None, step], c)
    warpgroup.commit_group()


def _own_head(accumulator: int) -> int:
    """Which of a lane's heads an accumulator belongs to."""
    return accumulator // 4 * 2 + accumulator % 2


class SparseAttention(AttentionKernel):
    warps, blocks_per_sm = 4 * WARPS, 1

    def __init__(self, heads: int) -> None:
        self.heads = heads
        self.stages = {16: 5, 32: 4, 64: 3}[heads]
        self.panel_bytes = heads * 2 * GROUP
        self.registers = (32, 128, 176) if heads == 64 else (80, 144, 144)  # to gather, to weigh and to add
        self.adding_steps = 1 if heads == 64 else 2  # wgmmas in a group, as far as registers hold their operands

    @cute.jit
    def __call__(
        self,
        first: Any,
        extra: Any,
        rope: Any,
        q: cute.Tensor,
        out: cute.Tensor,
        sink: Int64,
        scale: Float32,
        eps: Float32,
        blocks: Int32,
        stream: Any,
    ) -> None:
        self.kernel(Call(Source(*first), Source(*extra), Rope(*rope), q, out, sink, scale, eps)).launch(
            grid=(blocks, 1, 1), block=(32 * self.warps, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, call: Call) -> None:
        shared, thread = self.shared_memory(), cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread >> 5)
        if thread < self.stages:
            self.pipeline(shared).initialize(thread, WARPS, 2 * WARPS)
            cute.arch.mbarrier_init(barrier_at(self.weighed(shared, thread)), WARPS)
        if thread == 32:
            cute.arch.mbarrier_init(barrier_at(shared.queries_arrived), 1)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        if warp < WARPS:
            cute.arch.setmaxregister_decrease(self.registers[0])
            self.gather_tiles(call, shared, warp)
        elif warp < 2 * WARPS:
            cute.arch.setmaxregister_increase(self.registers[2])
            self.add_tiles(call, shared, warp & 3, 0)
        elif warp < 3 * WARPS:
            cute.arch.setmaxregister_increase(self.registers[2])
            self.add_tiles(call, shared, warp & 3, GROUPS // 2)
        else:
            cute.arch.setmaxregister_increase(self.registers[1])
            self.weigh_tiles(call, shared, warp & 3)

    def shared_memory(self) -> Shared:
        stages, floats = self.stages, 4 * self.heads
        sizes = Shared(
            queries=(GROUPS + 1) * self.panel_bytes,
            weights=4 * self.panel_bytes,
            stages=stages * STAGE_BYTES,
            ratios=stages * GROUPS * 2 * TILE,
            corrections=stages * floats,
            normalizers=stages * floats,
            tiles=32,
            raised=32,
            positions=32,
            factors=floats,
            references=floats,
            by_warp=WARPS * floats,
            barriers=24 * stages,
            queries_arrived=8,
        )
        return allocate_shared(sizes, 1024)

    def pipeline(self, shared: Shared) -> Pipeline:
        """Only the adding warps release a stage: they are the last to read it."""
        return Pipeline(self.stages, lambda i: barrier_at(shared.barriers + 8 * i))

    def weighed(self, shared: Shared, stage: Int32) -> Int32:
        """The mbarrier that says that a stage's weights are written."""
        return shared.barriers + 8 * (2 * self.stages + stage)

    def halvings(self, call: Call) -> Int32:
        """An *item* is the heads of a query that a block takes at a time. A query makes 2^this of them: 1 or 2."""
        return Int32(call.q.shape[1] > self.heads * HEAD_DIM)

    def own_items(self, call: Call) -> tuple[Int32, Int32, Int32]:
        return cute.arch.block_idx()[0], call.q.shape[0] << self.halvings(call), cute.arch.grid_dim()[0]

    def work_of(self, call: Call, item: Int32) -> Work:
        """Past the last item it is the last query's again."""
        token, part = item >> self.halvings(call), item & self.halvings(call)
        heads = cutlass.min(divide(call.q.shape[1], HEAD_DIM) - part * self.heads, self.heads)
        return Work(cutlass.min(token, call.q.shape[0] - 1), part * self.heads, heads, Int32(1), Int32(0))

    def load_by_head(self, floats: Int32) -> list[Float32]:
        """Of a float for each head, this lane's."""
        own = floats + (cute.arch.lane_idx() & 3) * 8
        return [value for j in range(self.heads // 8) for value in load_shared(own + 32 * j, 2, Float32)]

    # The warpgroup that gathers

    @cute.jit
    def gather_tiles(self, call: Call, shared: Shared, warp: Int32) -> None:
        count = Int32(0)
        first, items, step = self.own_items(call)
        for item in cutlass.range(first, items, step, unroll=1):
            lists = gather.lists_of(call.first, call.extra, self.work_of(call, item).token)
            slot, lengths = gather.request_slot(lists, Int32(0), warp), gather.request_lengths(lists)
            if item + step < items:
                self.prefetch_item(call, self.work_of(call, item + step), warp)
            lists = gather.with_lengths(lists, lengths)
            tiles = cutlass.max(gather.count_tiles(lists), 1)
            for tile in cutlass.range(tiles, unroll=1):
                rows = gather.locate(lists, tile, warp, slot)
                slot = gather.request_slot(lists, tile + 1, warp)
                self.fill_stage(shared, rows, tiles, count, warp)
                count += 1

    def prefetch_item(self, call: Call, work: Work, warp: Int32) -> None:
        share = work.heads * (2 * HEAD_DIM // WARPS)
        prefetch_bulk(work.start_of(call.q).toint() + Int64(warp * share), share)
        for source in call.first, call.extra:
            offset = (32 * warp + cute.arch.lane_idx()) * 128
            row = source.slots + Int64(work.token) * source.slots_stride
            prefetch(words_at(row + Int64(offset)), offset < source.width * source.slot_bytes)

    def fill_stage(self, shared: Shared, rows: gather.Rows, tiles: Int32, count: Int32, warp: Int32) -> None:
        pipeline, lane = self.pipeline(shared), cute.arch.lane_idx()
        stage, phase = pipeline.place(count)
        to, words = shared.stages + stage * STAGE_BYTES + warp * (WARP_ENTRIES * ROW_BYTES), gather.load_scales(rows)
        pipeline.wait_empty(stage, phase)
        tma_bytes = gather.copy_values_by_tma(rows, to, ROW_BYTES, Int32(pipeline.full(stage).toint()))

        # Two lanes share an entry, and each has four of its groups.
        scales = [words[group // 4] >> 8 * (group % 4) & 0xFF for group in range(FP8_GROUPS)]
        inverse = (254 + UNIT_SHIFT - fold(cutlass.max, [*scales, SMALLEST_SCALE])) << 23
        inverse = Int32(select_(rows.present >> lane & 1 != 0, inverse, Int32(0)))
        own, is_upper = Int32(select_(lane < WARP_ENTRIES, *words)), lane >= WARP_ENTRIES
        ratios = [multiply(((own >> 8 * i & 0xFF) << 23).bitcast(Float32), inverse.bitcast(Float32)) for i in range(4)]
        pairs = [pack_pair(ratios[i], ratios[i + 1], Float16) for i in (0, 2)]
        last = Int32(select_(is_upper, pairs[1] & 0xFFFF | inverse, pairs[1]))
        store_shared(to + (lane & 15) * ROW_BYTES + VALUE_BYTES + (lane >> 4) * 8, [pairs[0], last])
        place = (warp >> 1) * 64 + (lane & 6) * 8 + (warp & 1) * 8 + (lane >> 1 & 4) + (lane & 1) * 2
        at = shared.ratios + (stage * GROUPS + (lane >> 4) * 4) * (2 * TILE) + place
        for i, pair in enumerate(pairs):
            store_halves(at + 4 * TILE * i, 2 * TILE, pair)
        store_shared_if(shared.tiles + 4 * stage, [tiles], (lane == 0) & (warp == 0))
        pipeline.publish(stage, tma_bytes)

    # The warpgroup that weighs

    @cute.jit
    def weigh_tiles(self, call: Call, shared: Shared, warp: Int32) -> None:
        thread = 32 * warp + cute.arch.lane_idx()
        totals, count, parity = cute.make_rmem_tensor(self.heads // 4, Float32), Int32(0), Int32(0)
        first, items, step = self.own_items(call)
        if warp == 0:
            self.request_queries(call, shared, first)
        position = settle_position(call.rope, request_position(call.rope, self.work_of(call, first).token))
        for item in cutlass.range(first, items, step, unroll=1):
            work = self.work_of(call, item)
            requested = request_position(call.rope, self.work_of(call, item + step).token)
            has_sink = (call.sink != 0) & (thread < work.heads)
            sink = load_floats(call.sink + Int64(4 * (work.first_head + thread)), 1, has_sink)[0]
            self.stage_queries(call, shared, position, parity, warp)
            parity ^= 1
            next_position = settle_position(call.rope, requested)
            self.prefetch_angles(call.rope, next_position, thread)
            store_shared_if(shared.references + 4 * thread, [Float32(LOWEST)], thread < self.heads)
            totals.fill(0.0)
            fence_before_async_copy()
            meet(WARPS)

            stage, phase = self.pipeline(shared).place(count)
            self.pipeline(shared).wait_full(stage, phase)
            tiles = cute.arch.make_warp_uniform(load_shared(shared.tiles + 4 * stage, 1)[0])
            for tile in cutlass.range(tiles, unroll=1):
                before = stage
                stage, phase = self.pipeline(shared).place(count)
                self.pipeline(shared).wait_full(stage, phase)
                logits, units = self.logits(shared, stage, warp, self.weighed(shared, before), tile > 0)
                exponents = self.exponents(shared, logits, units, totals, stage, warp)
                if (tile + 1 == tiles) & (warp == 0) & (item + step < items):  # every warp is done with the queries
                    self.request_queries(call, shared, item + step)
                self.write_weights(shared, exponents, units, totals, count, warp)
                count += 1

            self.share_by_warp(shared, [totals[i] for i in range(self.heads // 4)], operator.add, warp)
            head = cutlass.min(thread, self.heads - 1)
            total = fold(operator.add, self.load_by_warp(shared, head))
            reference = load_shared(shared.references + 4 * head, 1, Float32)[0]
            factor = normalizer(total, reference, Float32(select_(has_sink, sink, Float32(-math.inf))))
            store_shared_if(shared.normalizers + 4 * (stage * self.heads + head), [factor], thread < self.heads)
            store_shared_if(shared.positions + 4 * stage, [position], thread == 0)
            arrive_if(self.weighed(shared, stage), Boolean(True))
            position = next_position

    @staticmethod
    def prefetch_angles(rope: Rope, position: Int32, thread: Int32) -> None:
        row = rope.table + Int64(cutlass.max(cutlass.min(position, rope.length - 1), 0)) * (4 * TURNED)
        prefetch(words_at(row + Int64(32 * thread)), (rope.length > 0) & (thread < TURNED // 8))

    def request_queries(self, call: Call, shared: Shared, item: Int32) -> None:
        """Each eight heads land, as they are, where their panels will be. The last eight stand in for any past them."""
        work = self.work_of(call, item)
        for octet in range(self.heads // 8):
            source = (work.start_of(call.q) + cutlass.min(8 * octet, work.heads - 8) * HEAD_DIM).toint()
            copy_bulk_if(shared.queries + octet * OCTET_BYTES, source, 16 * HEAD_DIM, shared.queries_arrived, True)
        arrive_once_expecting(shared.queries_arrived, self.heads * 2 * HEAD_DIM)

    @cute.jit
    def stage_queries(self, call: Call, shared: Shared, position: Int32, parity: Int32, warp: Int32) -> None:
        """In place, 16 heads at a time. Eight lanes share a head, and each has eight channels of every panel."""
        angles = load_angles(call.rope, position, 8 * (cute.arch.lane_idx() & 7), 8)
        cute.arch.mbarrier_wait(barrier_at(shared.queries_arrived), parity)
        for first in cutlass.range(0, self.heads, 4 * WARPS, unroll=1):
            self.stage_head(call, shared, first + 4 * warp + (cute.arch.lane_idx() >> 3), angles)

    def stage_head(self, call: Call, shared: Shared, head: Int32, angles: Any) -> None:
        part, octet = cute.arch.lane_idx() & 7, shared.queries + (head >> 3) * OCTET_BYTES
        words = [load_shared(octet + (head & 7) * (2 * HEAD_DIM) + 16 * part + 2 * GROUP * i, 4) for i in range(GROUPS)]
        meet(WARPS)
        panels, factor = prepare_query_in_panels(words, angles, call.scale, call.eps)
        # Of 16 FP8 channels lane (g, t) gets 4 t to 4 t + 3, where the instruction expects 2 t, 2 t + 1, 2 t + 8
        # and 2 t + 9. A sum does not care, if the query's channels are in the same order.
        for panel, values in enumerate(panels[:-1]):
            for half in range(2):
                at = octet + in_panel(head & 7, part & 6 | half) + (part & 1) * 8 + panel * (16 * GROUP)
                store_shared(at, [pack_pair(values[i], values[i + 1], Float16) for i in (2 * half, 2 * half + 4)])
        for panel, pairs in enumerate(in_two_parts(panels[-1]), FP8_GROUPS):
            store_shared(octet + in_panel(head & 7, part) + panel * (16 * GROUP), pairs)
        # Never 0, so that an absent entry's logit stays -inf.
        factor = Float32(select_(factor < 2.0**-126, Float32(2.0**-126), factor))
        store_shared_if(shared.factors + 4 * head, [factor], part == 0)

    def logits(self, shared: Shared, stage: Int32, warp: Int32, before: Int32, is_due: Boolean) -> tuple[Any, Any]:
        """Also the units of this lane's two entries.

        If `is_due`, the tile `before` goes to the adding warps part way through. Any sooner their wgmmas would hold
        these up, and would then be done before the softmax, which is when the tensor cores are free.
        """
        lane = cute.arch.lane_idx()
        rows = shared.stages + stage * STAGE_BYTES + warp * (WARP_ENTRIES * ROW_BYTES)
        ratios = [load_shared(rows + ((lane >> 2) + 8 * half) * ROW_BYTES + VALUE_BYTES, 4) for half in range(2)]
        own = rows + (lane & 15) * ROW_BYTES + (lane >> 4) * 16

        def load(group: int) -> list[Int32]:
            offsets = range(GROUP * group, VALUE_BYTES if group == FP8_GROUPS else GROUP * (group + 1), 32)
            return [word for offset in offsets for word in load_matrices(own + offset)]

        products, words = cute.make_rmem_tensor(self.heads // 2, Float32), load(0)
        for group in range(FP8_GROUPS):
            halves = [e4m3_to_fp16(word) for word in words]
            a = [halves[k + row][i] for k in range(0, 8, 2) for i in range(2) for row in range(2)]
            a = [multiply_by_half(pair, ratios[i % 2][group // 2], group % 2, "f16") for i, pair in enumerate(a)]
            if group != _HANDOVER_GROUP:
                words = load(group + 1)
            steps = range(4 * group, 4 * group + 4)
            _start_products(products, a, shared.queries, HEAD_DIM + GROUP, steps, Float16, add=group > 0)
            if group == _HANDOVER_GROUP:
                arrive_if(before, is_due)
                words = load(group + 1)
            warpgroup.wait_group(1)
        a = [multiply_by_half(pair, ratios[i % 2][3], 1, "bf16") for i, pair in enumerate(words)]
        _start_products(products, a, shared.queries, HEAD_DIM + GROUP, range(4 * FP8_GROUPS, 4 * GROUPS + 4), BFloat16)

        inverses, factors = [each[3] & -0x10000 for each in ratios], self.load_by_head(shared.factors)
        units = [Int32(select_(each != 0, (254 << 23) - each, Int32(127 << 23))).bitcast(Float32) for each in inverses]
        masks = [Float32(select_(each != 0, Float32(0), Float32(-math.inf))) for each in inverses]
        warpgroup.wait_group(0)
        scaled = [multiply_add(products[i], units[i // 2 % 2], masks[i // 2 % 2]) for i in range(self.heads // 2)]
        return [multiply(value, factors[_own_head(i)]) for i, value in enumerate(scaled)], units

    @cute.jit
    def exponents(
        self, shared: Shared, logits: Any, units: Any, totals: cute.Tensor, stage: Int32, warp: Int32
    ) -> cute.Tensor:
        """The logits less their references, which are first raised if need be."""
        lifts = [Float32((unit.bitcast(Int32) >> 23) - 127) for unit in units]
        exponents = cute.make_rmem_tensor(self.heads // 2, Float32)
        self.subtract_references(shared, logits, exponents)
        # With a margin, so that this finds every head that `raise_references` would raise, however they round.
        raised = any_in_warpgroup(self.highest(exponents, lifts) > CEILING - 0.5)
        if raised:
            self.raise_references(shared, logits, lifts, totals, stage, warp)
            self.subtract_references(shared, logits, exponents)
        store_shared_if(shared.raised + 4 * stage, [Int32(raised)], (cute.arch.lane_idx() == 0) & (warp == 0))
        return exponents

    def subtract_references(self, shared: Shared, logits: list[Float32], exponents: cute.Tensor) -> None:
        references = self.load_by_head(shared.references)
        for i, logit in enumerate(logits):
            exponents[i] = logit - references[_own_head(i)]

    def highest(self, exponents: cute.Tensor, lifts: list[Float32]) -> Float32:
        rows = [[exponents[i] for i in range(self.heads // 2) if i // 2 % 2 == half] for half in range(2)]
        return larger(*(fold(larger, row) + lift for row, lift in zip(rows, lifts, strict=True)))

    def share_by_warp(self, shared: Shared, values: list[Float32], combine: Any, warp: Int32) -> None:
        """Combine a value for each of a lane's heads over the warp. At each step a lane keeps half of its heads."""
        lane = cute.arch.lane_idx()
        first = (lane >> 2) * len(values) >> 3
        for bit in 16, 8, 4:
            half, is_lower = len(values) // 2, lane & bit == 0
            pairs = list(zip(values[: max(half, 1)], values[half:], strict=True))
            kept = [Float32(select_(is_lower, low, high)) for low, high in pairs]
            sent = [Float32(select_(is_lower, high, low)) for low, high in pairs]
            values = [combine(a, cute.arch.shuffle_sync_bfly(b, bit)) for a, b in zip(kept, sent, strict=True)]
        store_shared(shared.by_warp + 4 * (warp * self.heads + (first >> 1) * 8 + 2 * (lane & 3) + (first & 1)), values)
        meet(WARPS)

    def load_by_warp(self, shared: Shared, head: Int32) -> list[Float32]:
        return [load_shared(shared.by_warp + 4 * (warp * self.heads + head), 1, Float32)[0] for warp in range(WARPS)]

    def raise_references(
        self, shared: Shared, logits: list[Float32], lifts: Any, totals: cute.Tensor, stage: Int32, warp: Int32
    ) -> None:
        """Only of the heads that need it, so that no head's bits depend on another's values."""
        thread, corrections = 32 * warp + cute.arch.lane_idx(), shared.corrections + stage * (4 * self.heads)
        lifted = [larger(logits[i] + lifts[0], logits[i + 2] + lifts[1]) for i in range(len(logits)) if i % 4 < 2]
        self.share_by_warp(shared, lifted, larger, warp)
        head = cutlass.min(thread, self.heads - 1)
        highest = fold(larger, self.load_by_warp(shared, head))
        old = load_shared(shared.references + 4 * head, 1, Float32)[0]
        new = Float32(select_(highest - old > CEILING, highest - HEADROOM, old))
        meet(WARPS)
        store_shared_if(shared.references + 4 * head, [new], thread < self.heads)
        store_shared_if(corrections + 4 * head, [exp2(old - new)], thread < self.heads)
        meet(WARPS)
        for i, correction in enumerate(self.load_by_head(corrections)):
            totals[i] = multiply(totals[i], correction)

    def write_weights(
        self, shared: Shared, exponents: cute.Tensor, units: Any, totals: cute.Tensor, count: Int32, warp: Int32
    ) -> None:
        pipeline, lane = self.pipeline(shared), cute.arch.lane_idx()
        pipeline.wait_empty(*pipeline.place(count + (self.stages - 2)))  # the tile before last had these panels
        place = in_panel((lane & 7) + (lane >> 4) * 8, 2 * warp + (lane >> 3 & 1))
        for first in range(0, self.heads // 2, 8):
            at = shared.weights + (count & 1) * (2 * self.panel_bytes) + place + first * (4 * GROUP)
            weights = [exp2(exponents[first + i]) for i in range(8)]
            scaled = [multiply(weight, units[i // 2 % 2]) for i, weight in enumerate(weights)]
            for offset, values, dtype in (0, scaled, Float16), (self.panel_bytes, weights, BFloat16):
                store_matrices_transposed(
                    at + offset, [pack_pair(values[i], values[i + 1], dtype) for i in (0, 2, 4, 6)]
                )
            for i in 0, 1, 4, 5:
                totals[_own_head(first + i)] += weights[i] + weights[i + 2]

    # The warpgroups that add

    @cute.jit
    def add_tiles(self, call: Call, shared: Shared, warp: Int32, first_group: Constexpr) -> None:
        count = Int32(0)
        sums = cute.make_rmem_tensor((self.heads // 2, GROUPS // 2), Float32)
        first, items, step = self.own_items(call)
        for item in cutlass.range(first, items, step, unroll=1):
            sums.fill(0.0)
            stage, phase = self.pipeline(shared).place(count)
            self.pipeline(shared).wait_full(stage, phase)
            start = count
            end = count + cute.arch.make_warp_uniform(load_shared(shared.tiles + 4 * stage, 1)[0])
            for number in cutlass.range(start, end, unroll=1):
                stage, phase = self.pipeline(shared).place(number)
                self.pipeline(shared).wait_full(stage, phase)
                cute.arch.mbarrier_wait(barrier_at(self.weighed(shared, stage)), phase)
                fence_before_async_copy()  # for the weights. These warps have more time for it than their writers
                if (load_shared(shared.raised + 4 * stage, 1)[0] != 0) & (number > start):
                    self.correct(sums, shared.corrections + stage * (4 * self.heads))
                self.add_entries(shared, sums, stage, number, warp, first_group)
                self.pipeline(shared).release(stage)
            count = end
            self.store_result(call, shared, sums, self.work_of(call, item), stage, warp, first_group)

    def correct(self, sums: cute.Tensor, corrections: Int32) -> None:
        for i, correction in enumerate(self.load_by_head(corrections)):
            for group in range(GROUPS // 2):
                for half in range(2):
                    sums[i // 2 * 4 + i % 2 + 2 * half, group] *= correction

    def add_entries(
        self, shared: Shared, sums: cute.Tensor, stage: Int32, count: Int32, warp: Int32, first_group: int
    ) -> None:
        """A warp has 16 channels of each group. Its rows g and g + 8 are those channels if they are bf16, but 2 g and
        2 g + 1 if FP8, since `ldmatrix` moves pairs of bytes.
        """
        lane, rows = cute.arch.lane_idx(), shared.stages + stage * STAGE_BYTES
        weights = shared.weights + (count & 1) * (2 * self.panel_bytes)
        codes, ratios = (
            rows + lane * ROW_BYTES + 16 * warp,
            shared.ratios + stage * (GROUPS * 2 * TILE) + (lane & 3) * 16,
        )
        turned = rows + ((lane & 7) + (lane >> 4) * 8) * ROW_BYTES + FP8_DIM + 32 * warp + (lane & 8) * 2

        def load(group: int, steps: range) -> list[Any]:
            if group == FP8_GROUPS:
                return [word for k in steps for word in load_matrices_transposed(turned + 16 * k * ROW_BYTES)]
            loaded: list[Any] = []
            for k in steps[::2]:
                words = load_matrices_transposed(codes + 16 * k * ROW_BYTES + GROUP * group)
                loaded += zip(words, load_shared(ratios + 2 * TILE * group + 32 * k, 4), strict=True)
            return loaded

        chunks = [(first_group + i, range(k, k + 2)) for i in range(4) for k in (0, 2)]
        loaded = load(*chunks[0])
        for number, (group, steps) in enumerate(chunks, 1):
            a, panel, dtype = loaded, weights + self.panel_bytes, BFloat16
            if group < FP8_GROUPS:
                pairs = [(pair, ratio) for word, ratio in loaded for pair in e4m3_to_fp16(permute_bytes(word, 0x3120))]
                a, panel, dtype = [multiply_pairs(*each, "f16") for each in pairs], weights, Float16
            if number < len(chunks):
                loaded = load(*chunks[number])
            for i in range(0, len(steps), self.adding_steps):
                words, some = a[4 * i : 4 * (i + self.adding_steps)], steps[i : i + self.adding_steps]
                _start_products(sums[None, group - first_group], words, panel, TILE, some, dtype)
                warpgroup.wait_group(1)
        warpgroup.wait_group(0)

    def store_result(
        self, call: Call, shared: Shared, sums: cute.Tensor, work: Work, stage: Int32, warp: Int32, first_group: int
    ) -> None:
        lane = cute.arch.lane_idx()
        out = work.start_of(call.out) + ((lane & 3) * (2 * HEAD_DIM) + 16 * warp)
        # Of the turned channels, lanes g and g + 1 swap so that one has the pair from g, and the other that from g + 8.
        is_even, turned = lane & 4 == 0, (lane >> 2 & 6) + (lane & 4) * 2
        if first_group:
            angles = load_angles(call.rope, load_shared(shared.positions + 4 * stage, 1)[0], 16 * warp + turned, 2)
        for j in range(self.heads // 8):
            factors = load_shared(shared.normalizers + 4 * (stage * self.heads + 8 * j + 2 * (lane & 3)), 2, Float32)
            for group in range(first_group, first_group + GROUPS // 2):
                for i, factor in enumerate(factors):
                    pair = [multiply(sums[4 * j + i + 2 * half, group - first_group], factor) for half in range(2)]
                    channel = (lane >> 2) * 2
                    if group == FP8_GROUPS:
                        other = cute.arch.shuffle_sync_bfly(Float32(select_(is_even, pair[1], pair[0])), 4)
                        pair = [Float32(select_(is_even, pair[0], other)), Float32(select_(is_even, other, pair[1]))]
                        pair, channel = turn(pair, angles, back=True), turned
                    valid = 8 * j < work.heads
                    store_run(out + channel + ((8 * j + i) * HEAD_DIM + GROUP * group), pair, valid)
