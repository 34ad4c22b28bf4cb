"""Sparse attention on wgmma, for many heads. They are the instruction's 64 rows, and a tile is widened once for all.

A cluster takes 64 heads of one query, and its blocks take that query's tiles of 64 entries in turn. Each of a block's
two warpgroups keeps the sums of 256 channels. The two meet at barriers, twice for each tile:

    warpgroup 0  | logits and softmax of tile i                  | weights times tile i, channels 0 to 255   |
    warpgroup 1  | widen tile i + 1 to bf16; start loading i + 2 | weights times tile i, channels 256 to 511 |

Then merge.py joins the blocks. Queries and entries lie in shared memory as panels of 64 rows x 64 bf16 channels, with
the 128-byte swizzle. In the comments, lane (g, t) is lane 4 g + t.
"""

import math
import operator
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, select_
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.attention import gather
from dsv4_cute.kernels.attention.base import (
    AttentionKernel,
    Call,
    Work,
    allocate_shared,
    in_panel,
    meet,
    request_sinks,
    wait_for_inputs,
)
from dsv4_cute.kernels.attention.gather import WARP_ENTRIES, Lists, Loaded, Rows
from dsv4_cute.kernels.attention.geometry import GROUP, HEAD_DIM, TILE
from dsv4_cute.kernels.attention.merge import PARTIAL_ROW_BYTES, Partials, merge_and_store
from dsv4_cute.kernels.attention.queries import in_two_parts
from dsv4_cute.kernels.common.addresses import issue_loads
from dsv4_cute.kernels.common.norm_rope import (
    RUN,
    Angles,
    inverse_root,
    lanes_sum,
    load_angles,
    request_position,
    settle_position,
    sum_of_squares,
    turn,
)
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy, wait_for_copies
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.softmax import LOG2_E, LOWEST, exp2, larger, max_across
from dsv4_cute.kernels.common.vectors import load_run, widen

HEADS, WARPS = 64, 8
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
    factors: Any  # for each head, from a product to a logit in base 2: the scale, and the query's norm
    references: Any
    totals: Any


class Tile(NamedTuple):
    """A warp's entries of a tile, on their way to registers if they are paged."""

    rows: Rows
    scales: list[Int32]
    passes: list[Loaded]


def _load_tile(rows: Rows) -> Tile:
    return Tile(rows, gather.load_scales(rows), [gather.load_pass(rows, i) for i in range(gather.ROW_PASSES)])


def _widen_and_reload(tile: Tile, next_rows: Rows, place: gather.Place) -> Tile:
    """A pass at a time. What L1 keeps beside shared memory cannot hold a whole tile's loads, which would stall."""
    passes = []
    for i, loaded in enumerate(tile.passes):
        gather.store_widened(loaded, tile.scales, i, place)
        passes.append(gather.load_pass(next_rows, i))
        issue_loads(10 + i)
    return Tile(next_rows, gather.load_scales(next_rows), passes)


def _load_query(call: Call, work: Work) -> list[list[Int32]]:
    """Four threads share a head, and each has RUN channels of every panel. Heads past the last are zeros."""
    thread = cute.arch.thread_idx()[0]
    own = work.start_of(call.q) + ((thread >> 2) * HEAD_DIM + (thread & 3) * RUN)
    return [load_run(own + GROUP * panel, RUN, thread >> 2 < work.heads) for panel in range(GROUPS)]


def _stage_query(call: Call, shared: Shared, panels: list[list[Int32]], angles: Angles) -> None:
    thread = cute.arch.thread_idx()[0]
    for panel, words in enumerate([*panels[:-1], *in_two_parts(turn(widen(panels[-1], BFloat16), angles))]):
        for half in range(2):
            at = shared.queries + panel * PANEL_BYTES + in_panel(thread >> 2, (thread & 3) * 2 + half)
            store_shared(at, words[4 * half : 4 * half + 4])
    squares = lanes_sum(fold(operator.add, [sum_of_squares(widen(words, BFloat16), 1) for words in panels]), 4)
    norm = Float32(select_(call.eps > 0, inverse_root(multiply_add(squares, 1 / HEAD_DIM, call.eps)), Float32(1)))
    store_shared(shared.factors + (thread >> 2) * 4, [norm * (call.scale * LOG2_E)])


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
    heads, warps, blocks_per_sm = HEADS, WARPS, 1

    @cute.kernel
    def kernel(self, call: Call) -> None:
        shared, work = self.shared_memory(), self.find_work(call)
        warp = cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
        wait_for_inputs(work)

        # Two rounds of loads: all that needs no other value, and then the angles and the first tile.
        lists = gather.lists_of(call.first, call.extra, work.token)
        slot, lengths = gather.request_slot(lists, work.rank, warp & 3), gather.request_lengths(lists)
        next_slot, position = (
            gather.request_slot(lists, work.rank + work.splits, warp & 3),
            request_position(call.rope, work.token),
        )
        sinks, query = request_sinks(call, work, WARPS), _load_query(call, work)
        issue_loads(0)
        lists, position = gather.with_lengths(lists, lengths), settle_position(call.rope, position)
        angles = load_angles(call.rope, position, (cute.arch.lane_idx() & 3) * RUN)
        rows = gather.locate(lists, work.rank, warp & 3, slot)
        tile = _load_tile(Rows(rows.values, rows.scales, rows.present * Int32(warp >= 4), rows.paged))
        issue_loads(1)
        _stage_query(call, shared, query, angles)

        sums = cute.make_rmem_tensor(HALF // 2, Float32)
        if warp < 4:
            self.weigh_and_add(shared, sums, work, gather.count_tiles(lists))
        else:
            self.gather_and_add(shared, sums, work, lists, tile, next_slot, warp - 4)

        meet(WARPS)
        self.write_sums(shared.stages, sums, warp)
        partials = Partials(shared.stages, shared.references, shared.totals)
        merge_and_store(partials, call, work, sinks, position, WARPS)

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

    @cute.jit
    def weigh_and_add(self, shared: Shared, sums: cute.Tensor, work: Work, tiles: Int32) -> None:
        """Warpgroup 0. A thread's totals are over its own entries of each tile."""
        references, totals = cute.make_rmem_tensor(2, Float32), cute.make_rmem_tensor(2, Float32)
        references.fill(LOWEST)
        totals.fill(0.0)
        sums.fill(0.0)
        stage = Int32(0)
        fence_before_async_copy()  # for the queries
        for _ in cutlass.range(work.rank, tiles, work.splits, unroll=1):
            meet(WARPS)
            panels = shared.stages + stage * STAGE_BYTES
            logits = self.logits(shared, stage, panels)
            corrections, weights = self.softmax(shared, logits, references, totals)
            meet(WARPS)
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
            added = fold(operator.add, [weights[i] for i in own[half]])
            totals[half] = multiply_add(totals[half], corrections[half], added)
        return corrections, words

    @cute.jit
    def gather_and_add(
        self, shared: Shared, sums: cute.Tensor, work: Work, lists: Lists, tile: Tile, slot: list[Int32], warp: Int32
    ) -> None:
        """Warpgroup 1. `tile` is the first, and `slot` is requested for the second.

        The first pass of the loop only fills a stage, so that the code for that is there once.
        """
        sums.fill(0.0)
        tiles, stage = gather.count_tiles(lists), Int32(1)
        for number in cutlass.range(work.rank - work.splits, tiles, work.splits, unroll=1):
            if number + work.splits < tiles:
                rows = gather.locate(lists, number + 2 * work.splits, warp, slot)
                slot = gather.request_slot(lists, number + 3 * work.splits, warp)
                tile = self.fill_stage(shared, stage ^ 1, tile, rows, warp)
            if number >= 0:
                meet(WARPS)
                weights_at, corrections_at = _mailbox(shared)
                corrections = load_shared(corrections_at, 2, Float32)
                weights = [word for at in weights_at for word in load_shared(at, 4)]
                _add_entries(sums, corrections, weights, shared.stages + stage * STAGE_BYTES + STAGE_BYTES // 2)
            if number + work.splits < tiles:
                fence_before_async_copy()  # it also waits for this thread's loads, so it comes as late as it can
                meet(WARPS)
            stage ^= 1

    @cute.jit
    def fill_stage(self, shared: Shared, stage: Int32, tile: Tile, next_rows: Rows, warp: Int32) -> Tile:
        """Returns the next tile, which is on its way."""
        place = self.place_in(shared.stages + stage * STAGE_BYTES + warp * (WARP_ENTRIES * 2 * GROUP))
        store_shared(shared.present + 16 * stage + 4 * warp, [tile.rows.present])
        if tile.rows.paged:
            tile = _widen_and_reload(tile, next_rows, place)
        else:
            gather.copy_bf16(tile.rows, place)
            tile = _load_tile(next_rows)
            wait_for_copies()
        return tile

    def place_in(self, rows: Int32) -> gather.Place:
        return lambda row, group: rows + in_panel(row, cute.arch.lane_idx() & 7) + group * PANEL_BYTES

    def write_sums(self, partials: Int32, sums: cute.Tensor, warp: Int32) -> None:
        for half, head in enumerate(_own_heads()):
            at = partials + head * PARTIAL_ROW_BYTES + ((warp >> 2) * HALF + (cute.arch.lane_idx() & 3) * 2) * 4
            for j in range(HALF // 8):
                store_shared(at + 32 * j, [sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]])
