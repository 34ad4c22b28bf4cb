"""Sparse attention on `mma.sync`. Entries are the instruction's 16 rows and heads its 8 columns: none is padded.

A cluster takes 8 or 16 heads of one query, and its blocks take that query's tiles of 64 entries in turn. For a tile:

    gather   warp 4 + w copies entries [16 w, 16 w + 16) to a stage, a tile ahead of the others
    logits   warp w: those entries (16 x 512) times the queries (512 x heads)
    softmax  the warps agree on a reference for each head, and pass their weights through shared memory
    sums     warp w: channels [128 w, 128 w + 128) of all 64 entries, transposed, times the weights (64 x heads)

Then merge.py joins the blocks. A result's bits depend on the size of the cluster, and on nothing else in the batch.

FP8 entries stay FP8 in the stage, and become fp16 in registers, which takes one instruction a pair. Their scales go
to the other side of each product: to a group's partial logits, and to the weights. To keep the latter within fp16,
the reference is not the largest logit, but the largest of logit + log2(the entry's largest scale), less HEADROOM.

With `widened` the stage holds bf16, which serves bf16 matrices, and there is room for one stage only.
In the comments, lane (g, t) is lane 4 g + t.
"""

import itertools
import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float16, Float32, Int32, const_expr, select_

from dsv4_cute.kernels.attention import gather
from dsv4_cute.kernels.attention.base import (
    AttentionKernel,
    Call,
    Work,
    allocate_shared,
    meet,
    request_sinks,
    wait_for_inputs,
)
from dsv4_cute.kernels.attention.gather import WARP_ENTRIES, Rows
from dsv4_cute.kernels.attention.geometry import FP8_DIM, FP8_GROUPS, GROUP, HEAD_DIM, TILE, VALUE_BYTES
from dsv4_cute.kernels.attention.merge import PARTIAL_ROW_BYTES, Partials, merge_and_store, stand_by
from dsv4_cute.kernels.attention.ptx import (
    load_matrices_transposed,
    multiply_pairs,
    permute_bytes,
    store_shared_if,
    store_two_matrices_transposed,
)
from dsv4_cute.kernels.attention.queries import in_two_parts, prepare_query
from dsv4_cute.kernels.common.addresses import issue_loads
from dsv4_cute.kernels.common.norm_rope import RUN, Angles, load_angles, request_position, settle_position
from dsv4_cute.kernels.common.pipeline import Pipeline, barrier_at
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy, hold_until_copies_arrive, wait_for_copies
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_fp16, pack_pair
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.mma import mma_sync, mma_sync_fp16
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices, load_shared, store_shared
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.softmax import LOWEST, exp2, larger, max_across, sum_across
from dsv4_cute.kernels.common.vectors import load_run

WARPS = TILE // WARP_ENTRIES
GROUPS = HEAD_DIM // GROUP
HEADROOM = 14  # a weight times a scale is at most 2^14
SMALLEST_SCALE = 2.0**-22  # that `store_kv` writes. Smaller ones count as this in the reference, so no weight overflows
# Rows in shared memory are an odd number of 16 bytes long, so that the eight of an `ldmatrix` meet in no bank.
QUERY_ROW_BYTES = 2 * (HEAD_DIM + GROUP) + 16  # a ninth group holds the low parts of the turned channels
WEIGHT_ROW_BYTES = 2 * TILE + 16
REGISTERS = 128  # for each thread at launch, with two blocks on an SM
# For each number of heads, the groups whose products run side by side. The queries' ninth meets the entries' last.
SIDE_BY_SIDE = {8: [[0, 1, 2], [3, 4, 5], [6, 7, 8]], 16: [[0, 1], [2, 3], [4, 5], [6, 7, 8]]}
ENTRY_LANE_BITS = 4, 8, 16  # lanes that differ in these have other entries of the same heads


class Shared(NamedTuple):
    """Addresses in shared memory."""

    stages: Any
    queries: Any
    weights: Any  # bf16, a row for each head
    scaled_weights: Any  # fp16: the weights times each entry's largest scale
    ratios: Any  # fp16, a row for each group: its scale over the entry's largest
    factors: Any  # see `Query`
    maxima: Any  # (head, warp)
    references: Any
    totals: Any  # (head, warp)
    present: Any  # (stage, warp): a bit for each entry
    barriers: Any


class Running(NamedTuple):
    """A thread's part of the softmax so far. Lane (g, t) has heads 2 t and 2 t + 1 of each eight."""

    sums: cute.Tensor  # (accumulator, 16 channels, group of this warp, 8 heads)
    references: cute.Tensor  # (head, 8 heads)
    totals: cute.Tensor  # the same: the sum of the weights of this lane's entries


def _scale(word: Int32, byte: int) -> Float32:
    """An E8M0 byte."""
    return ((word << 23 - 8 * byte if byte < 3 else word >> 1) & 0x7F800000).bitcast(Float32)


def _fragments(row: Int32) -> list[Int32]:
    """Four B operands in a row, from the 64 16-bit values at `row`, which lane i gives for column i % 8."""
    return [word for half in (0, 64) for word in load_matrices(row + (cute.arch.lane_idx() >> 3) * 16 + half)]


def _pack_accumulators(values: list[Float32], dtype: Any) -> list[Int32]:
    return [pack_pair(values[0], values[1], dtype), pack_pair(values[2], values[3], dtype)]


class SparseAttention(AttentionKernel):
    warps, blocks_per_sm = 2 * WARPS, 2

    def __init__(self, heads: int, widened: bool) -> None:
        self.heads, self.widened = heads, widened
        self.stages = 1 if widened else 2
        self.octets = heads // 8
        self.fp8_groups = 0 if widened else FP8_GROUPS
        self.group_bytes = 2 * GROUP if widened else GROUP  # from one group of a row to the next
        self.row_bytes = (2 * HEAD_DIM if widened else VALUE_BYTES) + 16  # an FP8 row's scales lie in its padding
        self.stage_bytes = TILE * self.row_bytes
        # Shared memory's bandwidth is the limit, so the queries stay in registers as far as there is room.
        self.held_groups = 6 if heads == 8 else 0 if widened else 1
        self.gathering_registers = 72 if widened else 56

    @cute.kernel
    def kernel(self, call: Call) -> None:
        shared, work = self.shared_memory(), self.find_work(call)
        thread = cute.arch.thread_idx()[0]
        warp = cute.arch.make_warp_uniform(thread >> 5)
        if thread < self.stages:
            self.pipeline(shared).initialize(thread, WARPS, WARPS)
        cute.arch.mbarrier_init_fence()
        cute.arch.sync_threads()
        if warp >= WARPS:
            cute.arch.setmaxregister_decrease(self.gathering_registers)
            self.gather_tiles(call, shared, work, warp - WARPS)
        else:
            cute.arch.setmaxregister_increase(2 * REGISTERS - self.gathering_registers)
            self.compute(call, shared, work, warp)

    def pipeline(self, shared: Shared) -> Pipeline:
        return Pipeline(self.stages, lambda i: barrier_at(shared.barriers + 8 * i))

    @cute.jit
    def gather_tiles(self, call: Call, shared: Shared, work: Work, warp: Int32) -> None:
        """These warps do nothing else, because a warp stalls while its copies are issued."""
        wait_for_inputs(work)
        lists = gather.lists_of(call.first, call.extra, work.token)
        slot, lengths = gather.request_slot(lists, work.rank, warp), gather.request_lengths(lists)
        issue_loads(0)
        lists = gather.with_lengths(lists, lengths)
        count = Int32(0)
        for tile in cutlass.range(work.rank, gather.count_tiles(lists), work.splits, unroll=1):
            rows = gather.locate(lists, tile, warp, slot)
            slot = gather.request_slot(lists, tile + work.splits, warp)
            self.fill_stage(shared, rows, count, warp)
            count += 1
        wait_for_copies()
        stand_by(work)

    def fill_stage(self, shared: Shared, rows: Rows, count: Int32, warp: Int32) -> None:
        pipeline = self.pipeline(shared)
        stage, phase = pipeline.place(count)
        to = shared.stages + stage * self.stage_bytes + warp * (WARP_ENTRIES * self.row_bytes)
        full, tma_bytes = Int32(pipeline.full(stage).toint()), Int32(0)
        pipeline.wait_empty(stage, phase)
        if self.widened:
            self.fill_as_bf16(rows, to)
        else:
            tma_bytes = gather.copy_packed_by_tma(rows, to, self.row_bytes, full)
        store_shared(shared.present + (stage * WARPS + warp) * 4, [rows.present])
        hold_until_copies_arrive(full)
        pipeline.publish(stage, tma_bytes)

    @cute.jit
    def fill_as_bf16(self, rows: Rows, to: Int32) -> None:
        place = self.place_in(to)
        if rows.paged:
            scales = gather.load_scales(rows)
            for i in cutlass.range_constexpr(gather.ROW_PASSES):  # one at a time: these warps have few registers
                gather.store_widened(gather.load_pass(rows, i), scales, i, place)
                issue_loads(10 + i)
        else:
            gather.copy_bf16(rows, place)

    def place_in(self, rows: Int32) -> gather.Place:
        return lambda row, group: rows + row * self.row_bytes + (cute.arch.lane_idx() & 7) * 16 + group * 2 * GROUP

    def compute(self, call: Call, shared: Shared, work: Work, warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        wait_for_inputs(work)
        position, own_q = (
            request_position(call.rope, work.token),
            work.start_of(call.q) + (warp * HEAD_DIM + lane * RUN),
        )
        words = [load_run(own_q + i * HEAD_DIM, RUN, warp + i < work.heads) for i in range(0, self.heads, WARPS)]
        lists = gather.lists_of(call.first, call.extra, work.token)
        lengths, sinks = gather.request_lengths(lists), request_sinks(call, work, WARPS)
        issue_loads(1)
        position = settle_position(call.rope, position)
        angles = load_angles(call.rope, position, lane * RUN - FP8_DIM)
        issue_loads(2)
        self.stage_queries(call, shared, words, angles, warp)
        meet(WARPS)

        running = self.start_softmax()
        self.attend_to_tiles(shared, running, work, gather.count_tiles(gather.with_lengths(lists, lengths)), warp)

        meet(WARPS)  # the stages are spent, and take the partial sums
        partials = Partials(shared.stages, shared.references, shared.totals)
        self.write_partials(partials, running, warp)
        merge_and_store(partials, call, work, sinks, position, WARPS)

    def shared_memory(self) -> Shared:
        sizes = Shared(
            stages=self.stage_bytes * self.stages,
            queries=self.heads * QUERY_ROW_BYTES,
            weights=self.heads * WEIGHT_ROW_BYTES,
            scaled_weights=self.heads * WEIGHT_ROW_BYTES,
            ratios=GROUPS * WEIGHT_ROW_BYTES,
            factors=4 * self.heads,
            maxima=4 * self.heads * WARPS,
            references=4 * self.heads,
            totals=4 * self.heads * WARPS,
            present=4 * WARPS * self.stages,
            barriers=16 * self.stages,
        )
        return allocate_shared(sizes, 128)

    def start_softmax(self) -> Running:
        shapes = (4, GROUP // 16, GROUPS // WARPS, self.octets), (2, self.octets), (2, self.octets)
        running = Running(*(cute.make_rmem_tensor(shape, Float32) for shape in shapes))
        for tensor, value in zip(running, (0.0, LOWEST, 0.0), strict=True):
            tensor.fill(value)
        return running

    def stage_queries(self, call: Call, shared: Shared, heads: list[list[Int32]], angles: Angles, warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        for i, words in enumerate(heads):
            query, head = prepare_query(words, angles, call.scale, call.eps), warp + i * WARPS
            pairs, low_pairs = in_two_parts(query.values)
            if not self.widened:
                # Of 16 FP8 channels lane (g, t) gets 4 t to 4 t + 3, where the instruction expects 2 t, 2 t + 1,
                # 2 t + 8 and 2 t + 9. A sum does not care, if the query's channels are in the same order.
                halves = [pack_pair(query.values[j], query.values[j + 1], Float16) for j in (0, 4, 8, 12, 2, 6, 10, 14)]
                pairs = [Int32(select_(lane * RUN < FP8_DIM, a, b)) for a, b in zip(halves, pairs, strict=True)]
            at = shared.queries + head * QUERY_ROW_BYTES + lane * (2 * RUN)
            for half in range(2):
                store_shared(at + 16 * half, pairs[4 * half : 4 * half + 4])
                store_shared_if(at + 2 * GROUP + 16 * half, low_pairs[4 * half : 4 * half + 4], lane * RUN >= FP8_DIM)
            store_shared_if(shared.factors + 4 * head, [query.factor], lane == 0)

    @cute.jit
    def attend_to_tiles(self, shared: Shared, running: Running, work: Work, tiles: Int32, warp: Int32) -> None:
        held = [self.load_queries(shared, group) for group in range(self.held_groups)]
        factors = [load_shared(shared.factors + 4 * head, 2, Float32) for head in self.own_heads()]
        count = Int32(0)
        for _ in cutlass.range(work.rank, tiles, work.splits, unroll=1):
            stage, phase = self.pipeline(shared).place(count)
            self.pipeline(shared).wait_full(stage, phase)
            rows, masks = shared.stages + stage * self.stage_bytes, shared.present + stage * (4 * WARPS)
            present, every = load_shared(masks + 4 * warp, 1)[0], load_shared(masks, WARPS)
            if every[0] | every[1] | every[2] | every[3] != 0:  # a tile of nothing but padding is passed over
                self.weigh_entries(shared, running, rows, present, held, factors, warp)
                meet(WARPS)
                self.add_entries(shared, running, rows, warp)
            if const_expr(not self.widened):  # only then does TMA fill the stage
                fence_before_async_copy()
            self.pipeline(shared).release(stage)
            count += 1

    def own_heads(self) -> list[Int32]:
        """The first of this lane's two heads, in each eight."""
        return [8 * octet + (cute.arch.lane_idx() & 3) * 2 for octet in range(self.octets)]

    def load_queries(self, shared: Shared, group: int) -> list[list[Int32]]:
        row = shared.queries + (cute.arch.lane_idx() & 7) * QUERY_ROW_BYTES + 2 * GROUP * group
        return [_fragments(row + 8 * octet * QUERY_ROW_BYTES) for octet in range(self.octets)]

    def matrix_rows(self, stage: Int32, upper_first: bool = False) -> Int32:
        """This lane's address for an `ldmatrix` of 16 entries x 32 bytes: the two left matrices first, or the upper."""
        lane = cute.arch.lane_idx()
        if upper_first:
            return stage + ((lane & 7) + (lane >> 4) * 8) * self.row_bytes + (lane & 8) * 2
        return stage + (lane & 15) * self.row_bytes + (lane >> 4) * 16

    def load_entries(self, rows: Int32, group: int) -> list[Any]:
        """A group's four A operands."""
        start = rows + group * self.group_bytes
        if group >= self.fp8_groups:
            return [load_matrices(start + offset) for offset in range(0, 2 * GROUP, 32)]
        halves = [e4m3_to_fp16(word) for offset in (0, 32) for word in load_matrices(start + offset)]
        return [(up[0], low[0], up[1], low[1]) for up, low in zip(halves[::2], halves[1::2], strict=True)]

    def products(self, shared: Shared, rows: Int32, held: list[Any], scales: list[Any]) -> list[list[Float32]]:
        """For each eight heads, the accumulators of this warp's entries times the queries.

        An MMA takes four times as long to finish as to issue, so several groups' chains of them go side by side.
        """
        totals = [[Float32(0)] * 4 for _ in range(self.octets)]
        for groups in SIDE_BY_SIDE[self.heads]:
            entries = {group: self.load_entries(rows, group) for group in groups if group < GROUPS}
            queries = {
                group: held[group] if group < len(held) else self.load_queries(shared, group) for group in groups
            }
            parts = {(group, octet): [Float32(0)] * 4 for group in groups for octet in range(self.octets)}
            for k, (group, octet) in itertools.product(range(GROUP // 16), list(parts)):
                mma, a = mma_sync_fp16 if group < self.fp8_groups else mma_sync, entries[min(group, GROUPS - 1)][k]
                parts[group, octet] = mma(parts[group, octet], a, queries[group][octet][2 * k : 2 * k + 2])
            for (group, octet), four in parts.items():
                for i, part in enumerate(four):
                    scale = scales[i // 2][group] if group < self.fp8_groups else 1.0
                    totals[octet][i] = multiply_add(part, scale, totals[octet][i])
        return totals

    def weigh_entries(
        self,
        shared: Shared,
        running: Running,
        stage: Int32,
        present: Int32,
        held: list[Any],
        factors: list[list[Float32]],
        warp: Int32,
    ) -> None:
        """Write the weights of this warp's entries. Lane (g, t) has entry g in accumulators 0, 1, and g + 8 in 2, 3."""
        lane = cute.arch.lane_idx()
        own_rows, entries = stage + warp * (WARP_ENTRIES * self.row_bytes), [(lane >> 2) + 8 * half for half in (0, 1)]
        column = (lane & 7) * WEIGHT_ROW_BYTES + (warp * WARP_ENTRIES + (lane & 8)) * 2  # for `stmatrix`
        scales, largest, lifts = [], [], [0.0, 0.0]
        if not self.widened:
            words = [load_shared(own_rows + entry * self.row_bytes + VALUE_BYTES, 2) for entry in entries]
            scales = [[_scale(pair[group // 4], group % 4) for group in range(FP8_GROUPS)] for pair in words]
            largest = [fold(larger, [*each, SMALLEST_SCALE]) for each in scales]
            lifts = [Float32((scale.bitcast(Int32) >> 23) - (127 + HEADROOM)) for scale in largest]
            ratios = list(map(self.ratios, words, largest))

        logits = []
        products = self.products(shared, self.matrix_rows(own_rows), held, scales)
        for four, factor, head in zip(products, factors, self.own_heads(), strict=True):
            exists = [present >> entry & 1 != 0 for entry in entries]
            scaled = [multiply(four[i], factor[i % 2]) for i in range(4)]
            logits.append([Float32(select_(exists[i // 2], scaled[i], Float32(-math.inf))) for i in range(4)])
            for i in range(2):
                highest = max_across(larger(logits[-1][i] + lifts[0], logits[-1][2 + i] + lifts[1]), ENTRY_LANE_BITS)
                store_shared_if(shared.maxima + ((head + i) * WARPS + warp) * 4, [highest], lane < 4)
        meet(WARPS)  # after which, too, no warp still reads the weights of the tile before
        if not self.widened:
            store_two_matrices_transposed(shared.ratios + column, ratios)

        for octet, head in enumerate(self.own_heads()):
            for i in range(2):
                self.raise_reference(running, i, octet, load_shared(shared.maxima + (head + i) * 16, WARPS, Float32))
            weights = [exp2(logits[octet][i] - running.references[i % 2, octet]) for i in range(4)]
            for i in range(2):
                running.totals[i, octet] += weights[i] + weights[2 + i]
            place = column + 8 * octet * WEIGHT_ROW_BYTES
            store_two_matrices_transposed(shared.weights + place, _pack_accumulators(weights, BFloat16))
            if not self.widened:
                scaled = [multiply(weights[i], largest[i // 2]) for i in range(4)]
                store_two_matrices_transposed(shared.scaled_weights + place, _pack_accumulators(scaled, Float16))

    @staticmethod
    def ratios(scale_words: list[Int32], largest: Float32) -> Int32:
        """In lane (g, t), an entry's scales 2 t and 2 t + 1 over its largest, as fp16."""
        lane = cute.arch.lane_idx()
        word = Int32(select_(lane & 2 == 0, *scale_words)) >> (lane & 1) * 16
        inverse = ((254 << 23) - largest.bitcast(Int32)).bitcast(Float32)
        return pack_pair(multiply(_scale(word, 0), inverse), multiply(_scale(word, 1), inverse), Float16)

    @staticmethod
    def raise_reference(running: Running, head: int, octet: int, maxima: list[Float32]) -> None:
        old = running.references[head, octet]
        running.references[head, octet] = new = fold(larger, [*maxima, old])
        factor = exp2(old - new)
        running.totals[head, octet] = multiply(running.totals[head, octet], factor)
        for group in range(GROUPS // WARPS):
            for rows in range(GROUP // 16):
                for i in head, 2 + head:
                    running.sums[i, rows, group, octet] *= factor

    def load_weights(self, rows: Int32) -> list[list[Int32]]:
        row = rows + (cute.arch.lane_idx() & 7) * WEIGHT_ROW_BYTES
        return [_fragments(row + 8 * octet * WEIGHT_ROW_BYTES) for octet in range(self.octets)]

    @cute.jit
    def add_entries(self, shared: Shared, running: Running, stage: Int32, warp: Int32) -> None:
        """Add the tile to the sums of this warp's two groups of channels."""
        rows = stage + 2 * warp * self.group_bytes
        if const_expr(self.widened):
            weights = self.load_weights(shared.weights)
            self.add_bf16_group(running.sums, 0, rows, weights)
            self.add_bf16_group(running.sums, 1, rows, weights)
        else:
            weights, ratios = self.load_weights(shared.scaled_weights), shared.ratios + 2 * warp * WEIGHT_ROW_BYTES
            self.add_fp8_group(running.sums, 0, rows, weights, ratios)
            if warp < WARPS - 1:
                self.add_fp8_group(running.sums, 1, rows, weights, ratios)
            else:
                weights = self.load_weights(shared.weights)
                end_basic_block(warp, 1)  # or both branches become one predicated run, which every warp steps through
                self.add_bf16_group(running.sums, 1, rows, weights)

    def add_bf16_group(self, sums: cute.Tensor, group: Constexpr, rows: Int32, weights: list[list[Int32]]) -> None:
        """Rows g and g + 8 of the accumulators are channels g and g + 8 of 16."""
        for k in range(WARPS):
            start = self.matrix_rows(rows, True) + k * WARP_ENTRIES * self.row_bytes + group * self.group_bytes
            for m in range(GROUP // 16):
                a = load_matrices_transposed(start + 32 * m)
                for octet, b in enumerate(weights):
                    _accumulate(mma_sync, sums[None, m, group, octet], a, b[2 * k : 2 * k + 2])

    def add_fp8_group(
        self, sums: cute.Tensor, group: Constexpr, rows: Int32, weights: list[list[Int32]], ratio_rows: Int32
    ) -> None:
        """`ldmatrix` moves pairs of bytes, so rows g and g + 8 of the accumulators are channels 2 g and 2 g + 1."""
        ratios = _fragments(ratio_rows + group * WEIGHT_ROW_BYTES)  # the same for every head
        for k in range(WARPS):
            start = self.matrix_rows(rows) + k * WARP_ENTRIES * self.row_bytes + group * self.group_bytes
            words = [word for offset in (0, 32) for word in load_matrices_transposed(start + offset)]
            scaled = [[multiply_pairs(b[i], ratios[i], "f16") for i in (2 * k, 2 * k + 1)] for b in weights]
            for m in range(GROUP // 16):
                a = [pair for word in words[2 * m : 2 * m + 2] for pair in e4m3_to_fp16(permute_bytes(word, 0x3120))]
                for octet, b in enumerate(scaled):
                    _accumulate(mma_sync_fp16, sums[None, m, group, octet], a, b)

    def write_partials(self, partials: Partials, running: Running, warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        for octet, head in enumerate(self.own_heads()):
            for i in range(2):
                total = sum_across(running.totals[i, octet], ENTRY_LANE_BITS)
                store_shared_if(partials.totals + ((head + i) * WARPS + warp) * 4, [total], lane < 4)
                reference = running.references[i, octet]
                store_shared_if(partials.references + (head + i) * 4, [reference], (lane < 4) & (warp == 0))
            for group in range(GROUPS // WARPS):
                is_fp8 = 2 * warp + group < self.fp8_groups
                for half in range(2):
                    channel = Int32(select_(is_fp8, (lane >> 2) * 2 + half, (lane >> 2) + 8 * half))
                    at = partials.sums + head * PARTIAL_ROW_BYTES + ((2 * warp + group) * GROUP + channel) * 4
                    for m in range(GROUP // 16):
                        for i in range(2):
                            value = running.sums[2 * half + i, m, group, octet]
                            store_shared(at + i * PARTIAL_ROW_BYTES + 64 * m, [value])


def _accumulate(mma: Any, accumulators: cute.Tensor, a: Any, b: list[Int32]) -> None:
    for i, value in enumerate(mma([accumulators[i] for i in range(4)], a, b)):
        accumulators[i] = value
