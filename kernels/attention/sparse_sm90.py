"""Sparse attention on wgmma, for many heads. They are the instruction's 64 rows, and a tile is widened once for all.

A cluster takes 64 heads of one query, and its blocks take that query's tiles of 64 entries in turn. Each of a block's
two warpgroups keeps the sums of 256 channels. The two meet at barriers, twice for each tile:

    warpgroup 0  | logits and softmax of tile i                  | weights times tile i, channels 0 to 255   |
    warpgroup 1  | widen tile i + 1 to bf16; start loading i + 2 | weights times tile i, channels 256 to 511 |

Then merge.py joins the blocks. Queries and entries lie in shared memory as panels of 64 rows x 64 bf16 channels, with
the 128-byte swizzle. In the comments, lane (g, t) is lane 4 g + t.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, select_
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.attention import gather
from dsv4_cute.kernels.attention.base import AttentionKernel, Call, Work, allocate_shared
from dsv4_cute.kernels.attention.gather import WARP_ENTRIES, Lists, Loaded, Rows
from dsv4_cute.kernels.attention.geometry import FP8_DIM, GROUP, HEAD_DIM, TILE
from dsv4_cute.kernels.attention.merge import PARTIAL_ROW_BYTES, Partials, merge_and_store
from dsv4_cute.kernels.attention.ptx import store_shared_if
from dsv4_cute.kernels.attention.queries import in_two_parts, prepare_query
from dsv4_cute.kernels.common.addresses import issue_loads
from dsv4_cute.kernels.common.norm_rope import RUN, Angles
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy, wait_for_copies
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.softmax import LOWEST, exp2, larger, max_across

HEADS = 64
HALF = HEAD_DIM // 2
GROUPS = HEAD_DIM // GROUP
PANEL_BYTES = 64 * GROUP * 2
STAGE_BYTES = GROUPS * PANEL_BYTES
WEIGHT_WORDS = TILE // 4  # of a thread's A operands for a tile
WARPGROUP = 128


class Shared(NamedTuple):
    """Addresses in shared memory. The partial sums take the place of the first two."""

    stages: Any
    queries: Any  # a ninth panel holds the low parts of the turned channels
    weights: Any  # from each thread of warpgroup 0 to the same thread of warpgroup 1, as are the next
    corrections: Any  # what the sums of a thread's two heads are multiplied by, as their references rise
    present: Any  # for each stage, a word for each 16 entries
    factors: Any  # see `Query`
    references: Any
    totals: Any


def _meet() -> None:
    """A barrier for both warpgroups, which reach it in different code."""
    cute.arch.barrier(barrier_id=1, number_of_threads=2 * WARPGROUP)


def _in_panel(row: Int32, chunk: Int32) -> Int32:
    """Where 16 bytes of a row lie."""
    return row * (2 * GROUP) + (chunk ^ row & 7) * 16


def _operand(address: Int32, shape: tuple[int, int], transposed: bool = False) -> cute.Tensor:
    """Panels side by side, as (rows, channels), or `transposed` as (channels, rows)."""
    kinds = warpgroup.SmemLayoutAtomKind
    atom = warpgroup.make_smem_layout_atom(kinds.MN_SW128 if transposed else kinds.K_SW128, BFloat16)
    layout = cute.tile_to_shape(atom, shape, order=(1, 0) if transposed else (0, 1))
    pointer = cute.make_ptr(BFloat16, address, cutlass.AddressSpace.smem, assumed_align=1024)
    return cute.make_tensor(cute.recast_ptr(pointer, layout.inner), layout.outer)


def _products(queries: Int32, stage: Int32) -> cute.Tensor:
    """Accumulators 4 j to 4 j + 3 of lane (g, t) are entries 8 j + 2 t and the next, of head g and then g + 8."""
    source, major = warpgroup.OperandSource.SMEM, OperandMajorMode.K
    mma = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(BFloat16, Float32, (HEADS, TILE, 16), source, major, major))
    a = mma.make_fragment_A(mma.get_slice(0).partition_A(_operand(queries, (HEADS, HEAD_DIM + GROUP))))
    b = mma.make_fragment_B(mma.get_slice(0).partition_B(_operand(stage, (TILE, HEAD_DIM))))
    products = cute.make_rmem_tensor(mma.partition_shape_C((HEADS, TILE)), Float32)
    warpgroup.fence()
    for k in range((HEAD_DIM + GROUP) // 16):
        mma.set(warpgroup.Field.ACCUMULATE, k > 0)
        entries_k = k if k < HEAD_DIM // 16 else k - GROUP // 16  # the queries' low parts meet the last panel again
        cute.gemm(mma, products, a[None, None, k], b[None, None, entries_k], products)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    return products


def _add_entries(sums: cute.Tensor, corrections: list[Float32], weights: list[Int32], panels: Int32) -> None:
    for i in range(HALF // 2):
        sums[i] *= corrections[i // 2 % 2]
    operands = (HEADS, HALF, 16), warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.MN
    mma = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(BFloat16, Float32, *operands))
    a = cute.make_rmem_tensor(mma.partition_shape_A((HEADS, TILE)), BFloat16)
    for i, word in enumerate(weights):
        cute.recast_tensor(a, Int32)[i] = word
    b = mma.make_fragment_B(mma.get_slice(0).partition_B(_operand(panels, (HALF, TILE), transposed=True)))
    c = cute.make_tensor(sums.iterator, cute.make_layout(mma.partition_shape_C((HEADS, HALF))))
    warpgroup.fence()
    mma.set(warpgroup.Field.ACCUMULATE, True)
    for k in range(TILE // 16):
        cute.gemm(mma, c, a[None, None, k], b[None, None, k], c)
    warpgroup.commit_group()
    warpgroup.wait_group(0)


def _own_heads() -> list[Int32]:
    thread = cute.arch.thread_idx()[0] & WARPGROUP - 1
    return [(thread >> 5) * 16 + (thread >> 2 & 7) + 8 * half for half in range(2)]


def _mailbox(shared: Shared) -> tuple[list[Int32], Int32]:
    """Where this thread's weights pass, four words at a time, and its corrections."""
    thread = cute.arch.thread_idx()[0] & WARPGROUP - 1
    return [
        shared.weights + 16 * (thread + WARPGROUP * i) for i in range(WEIGHT_WORDS // 4)
    ], shared.corrections + 8 * thread


class SparseAttention(AttentionKernel):
    heads, warps, blocks_per_sm = HEADS, 8, 1

    @cute.kernel
    def kernel(self, call: Call) -> None:
        shared, work = self.shared_memory(), self.find_work(call)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
        start = self.start(call, work, warp)
        rows = Rows(start.rows.values, start.rows.scales, start.rows.present * Int32(warp >= 4), start.rows.paged)
        loaded = gather.load_paged(rows)
        issue_loads(1)  # the first tile travels while the queries are prepared
        self.stage_queries(call, shared, start.query_words, start.angles, warp)

        sums = cute.make_rmem_tensor(HALF // 2, Float32)
        if warp < 4:
            self.weigh_and_add(shared, sums, work, gather.count_tiles(start.lists))
        else:
            self.fill_stage(shared, Int32(0), rows, loaded, warp - 4)
            self.gather_and_add(shared, sums, work, start.lists, start.next_slot, warp - 4)

        cute.arch.sync_threads()
        self.write_sums(shared.stages, sums, warp)
        partials = Partials(shared.stages, shared.references, shared.totals)
        merge_and_store(partials, call, work, start.sinks, start.position, self.warps)

    def shared_memory(self) -> Shared:
        sizes = Shared(
            stages=2 * STAGE_BYTES,
            queries=STAGE_BYTES + PANEL_BYTES,
            weights=4 * WEIGHT_WORDS * WARPGROUP,
            corrections=8 * WARPGROUP,
            present=2 * 16,
            factors=4 * HEADS,
            references=4 * HEADS,
            totals=16 * HEADS,
        )
        assert sizes.stages + sizes.queries >= HEADS * PARTIAL_ROW_BYTES
        return allocate_shared(sizes, 1024)

    def stage_queries(self, call: Call, shared: Shared, heads: list[list[Int32]], angles: Angles, warp: Int32) -> None:
        lane = cute.arch.lane_idx()
        for i, words in enumerate(heads):
            if i == len(heads) // 2:  # or ptxas interleaves all the heads, and spills
                end_basic_block(warp, 0)
            query, head = prepare_query(words, angles, call.scale, call.eps), warp + i * self.warps
            pairs, low_pairs = in_two_parts(query.values)
            for half in range(2):
                at = shared.queries + (lane >> 2) * PANEL_BYTES + _in_panel(head, (lane & 3) * 2 + half)
                store_shared(at, pairs[4 * half : 4 * half + 4])
                store_shared_if(at + PANEL_BYTES, low_pairs[4 * half : 4 * half + 4], lane * RUN >= FP8_DIM)
            store_shared_if(shared.factors + 4 * head, [query.factor], lane == 0)
        fence_before_async_copy()

    @cute.jit
    def weigh_and_add(self, shared: Shared, sums: cute.Tensor, work: Work, tiles: Int32) -> None:
        """Warpgroup 0. A thread's totals are over its own entries of each tile."""
        references, totals = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        references.fill(LOWEST)
        totals.fill(0.0)
        sums.fill(0.0)
        stage = Int32(0)
        for _ in cutlass.range(work.rank, tiles, work.splits, unroll=1):
            _meet()
            panels = shared.stages + stage * STAGE_BYTES
            logits = self.logits(shared, stage, panels)
            corrections, weights = self.softmax(shared, logits, references, totals)
            _meet()
            _add_entries(sums, corrections, weights, panels)
            stage ^= 1
        heads, lane = _own_heads(), cute.arch.lane_idx()
        for half in cutlass.range_constexpr(2):
            store_shared(shared.references + 4 * heads[half], [references[half]])
            store_shared(shared.totals + 16 * heads[half] + 4 * (lane & 3), [totals[half]])

    def logits(self, shared: Shared, stage: Int32, panels: Int32) -> list[Float32]:
        factors = [load_shared(shared.factors + 4 * head, 1, Float32)[0] for head in _own_heads()]
        present = [word >> (cute.arch.lane_idx() & 3) * 2 for word in load_shared(shared.present + 16 * stage, 4)]
        products = _products(shared.queries, panels)
        logits = []
        for i in range(TILE // 2):
            exists = present[i // 8] & (1 << (i // 4 % 2 * 8 + i % 2)) != 0
            logits.append(Float32(select_(exists, multiply(products[i], factors[i // 2 % 2]), Float32(-math.inf))))
        return logits

    def softmax(
        self, shared: Shared, logits: list[Float32], references: cute.Tensor, totals: cute.Tensor
    ) -> tuple[list[Float32], list[Int32]]:
        """The corrections and the weights, which also go to the other warpgroup. Accumulators lie as A operands do."""
        corrections, own = [], [[i for i in range(len(logits)) if i // 2 % 2 == half] for half in range(2)]
        for half in range(2):
            old = references[half]
            references[half] = larger(max_across(fold(larger, [logits[i] for i in own[half]]), (1, 2)), old)
            corrections.append(exp2(old - references[half]))
        weights = [exp2(logit - references[i // 2 % 2]) for i, logit in enumerate(logits)]
        words = [pack_pair(a, b, BFloat16) for a, b in zip(weights[::2], weights[1::2], strict=True)]
        weights_at, corrections_at = _mailbox(shared)
        for i, at in enumerate(weights_at):
            store_shared(at, words[4 * i : 4 * i + 4])
        store_shared(corrections_at, corrections)
        for half in range(2):
            added = fold(lambda a, b: a + b, [weights[i] for i in own[half]])
            totals[half] = multiply_add(totals[half], corrections[half], added)
        return corrections, words

    @cute.jit
    def gather_and_add(
        self, shared: Shared, sums: cute.Tensor, work: Work, lists: Lists, slot: list[Int32], warp: Int32
    ) -> None:
        """Warpgroup 1. The first tile is in its stage, and `slot` is requested for the second."""
        rows = gather.locate(lists, work.rank + work.splits, warp, slot)
        slot = gather.request_slot(lists, work.rank + 2 * work.splits, warp)
        loaded = gather.load_paged(rows)
        sums.fill(0.0)
        tiles, stage = gather.count_tiles(lists), Int32(0)
        for tile in cutlass.range(work.rank, tiles, work.splits, unroll=1):
            _meet()
            if tile + work.splits < tiles:
                self.fill_stage(shared, stage ^ 1, rows, loaded, warp)
            rows = gather.locate(lists, tile + 2 * work.splits, warp, slot)
            slot = gather.request_slot(lists, tile + 3 * work.splits, warp)
            loaded = gather.load_paged(rows)
            _meet()
            weights_at, corrections_at = _mailbox(shared)
            corrections = load_shared(corrections_at, 2, Float32)
            weights = [word for at in weights_at for word in load_shared(at, 4)]
            _add_entries(sums, corrections, weights, shared.stages + stage * STAGE_BYTES + STAGE_BYTES // 2)
            stage ^= 1

    @cute.jit
    def fill_stage(self, shared: Shared, stage: Int32, rows: Rows, loaded: Loaded, warp: Int32) -> None:
        place = self.place_in(shared.stages + stage * STAGE_BYTES + warp * (WARP_ENTRIES * 2 * GROUP))
        if rows.paged:
            gather.store_widened(loaded, place)
        else:
            gather.copy_bf16(rows, place)
            wait_for_copies()
        store_shared(shared.present + 16 * stage + 4 * warp, [rows.present])
        fence_before_async_copy()

    def place_in(self, rows: Int32) -> gather.Place:
        return lambda row, group: rows + _in_panel(row, cute.arch.lane_idx() & 7) + group * PANEL_BYTES

    def write_sums(self, partials: Int32, sums: cute.Tensor, warp: Int32) -> None:
        for half, head in enumerate(_own_heads()):
            at = partials + head * PARTIAL_ROW_BYTES + ((warp >> 2) * HALF + (cute.arch.lane_idx() & 3) * 2) * 4
            for j in range(HALF // 8):
                store_shared(at + 32 * j, [sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]])
