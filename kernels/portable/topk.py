"""Exact top-k of each row of scores, by a block or by a cluster of blocks.

1. Read the row once. Give each score a bin, count the bins, and keep them in shared memory.
2. Find the cut: the bin of the k-th best score. If too many scores share it, spread them over all bins and repeat.
3. Scores above the cut are winners. A prefix sum over threads gives each its slot, so their order never varies.
4. Scores in the cut's bin are contenders. The first block ranks them pair by pair, and the best fill the other slots.

Every size is a run-time value, so one kernel serves all shapes, and its time follows a row's range, not its capacity.
"""

import itertools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4_cute.kernels.common import arguments as stand_in
from dsv4_cute.kernels.common.ptx import selection as ptx
from dsv4_cute.kernels.portable import topk_bins as binning
from dsv4_cute.kernels.portable import topk_cut as cutting
from dsv4_cute.kernels.portable.topk_bins import SLOTS, WINNER_BITS, Row, Window
from dsv4_cute.kernels.portable.topk_cut import Cut, Team
from dsv4_cute.kernels.portable.topk_geometry import (
    BINS,
    CHUNK,
    FIXED_SHARED_BYTES,
    KEPT_CHUNK_BYTES,
    MAX_COLUMNS,
    MAX_CONTENDERS,
    MAX_K,
    PAGE_KEYS,
    SHARED_WORDS,
)

CONTENDERS_BARRIER = 3  # after those of the mailboxes
LANES_PER_CONTENDER = 8


class Shared(NamedTuple):
    """Shared memory. `kept` is (word, quad, thread): two quads for each chunk that the thread keeps the bins of."""

    histogram: cute.Tensor
    picks: cute.Tensor
    contenders: cute.Tensor
    mailboxes: cute.Tensor
    warp_results: cute.Tensor
    window: cute.Tensor
    cut: cute.Tensor
    barriers: cute.Tensor
    kept: cute.Tensor


class Share(NamedTuple):
    """A warp's chunks: `first`, `first + step`, ... below `end`. It has room for the bins of the first `kept`."""

    warp: Int32
    first: Int32
    step: Int32
    end: Int32
    kept: Int32


class Output(NamedTuple):
    """A row of the result. An index is the column minus `start`, and goes through `pages` unless that address is 0."""

    slots: cute.Tensor
    start: Int32
    pages: Int64


def _carve_shared_memory() -> Shared:
    # Through a shuffle, or ptxas derives the address from a slow special register again at every use.
    address = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Int32, alignment=128).toint()))
    base = cute.make_ptr(Int32, address, cutlass.AddressSpace.smem, assumed_align=128)
    *offsets, end = itertools.accumulate(SHARED_WORDS.values(), initial=0)
    parts = {
        name: cute.make_tensor(base + offset, cute.make_layout(words))
        for (name, words), offset in zip(SHARED_WORDS.items(), offsets, strict=True)
    }
    threads = cute.arch.block_dim()[0]
    layout = cute.make_layout((4, 512, threads), stride=(1, cute.assume(4 * threads, divby=4), 4))
    return Shared(**parts, kept=cute.make_tensor(base + end, layout))


@cute.jit
def read_bound(address: Int64, width: Int32, row: Int32, default: Int32) -> Int32:
    """Entry `row` of a list of `width`-byte integers, within +-MAX_COLUMNS. A width of 0 stands for no list."""
    bound = Int64(default)
    if width == 4:
        bound = Int64(ptx.load_global(Int32, address + Int64(row) * 4))
    if width == 8:
        bound = ptx.load_global(Int64, address + Int64(row) * 8)
    return Int32(cutlass.max(cutlass.min(bound, Int64(MAX_COLUMNS)), Int64(-MAX_COLUMNS)))


class TopK:
    """Writes each row's best k columns in an order that repeats, and -1 in the slots that are left."""

    def __init__(self, clustered: bool = True) -> None:
        self.clustered = clustered

    def arguments(self) -> tuple[Any, ...]:
        rows = stand_in.size()
        scores = stand_in.strided_rows(Float32, rows, stand_in.size(), align=4)
        out = stand_in.tensor(Int32, rows, stand_in.size(), align=4)
        bounds = Int64(0), Int32(0), Int64(0), Int32(0), Int32(0)
        return scores, out, *bounds, Int64(0), Int64(0), Int32(0), *(Int32(0) for _ in range(5))

    @cute.jit
    def __call__(
        self,
        scores: cute.Tensor,
        out: cute.Tensor,
        starts: Int64,  # address, and bytes an entry: see read_bound
        starts_width: Int32,
        ends: Int64,
        ends_width: Int32,
        settled_bounds: Int32,  # whether starts and ends may be read while the kernel before this one still runs
        block_table: Int64,  # address or 0, and bytes from one of its rows to the next
        table_stride: Int64,
        rows_per_table_row: Int32,
        threads: Int32,
        cluster: Int32,
        kept_chunks: Int32,  # for each warp
        solo_chunks: Int32,  # a row of up to this many chunks is left to one block
        share_log2: Int32,  # a longer row gets a block for each 2^share_log2 chunks, as far as the cluster goes
        stream: Any,
    ) -> None:
        bounds = starts, starts_width, ends, ends_width, settled_bounds
        table = block_table, table_stride, rows_per_table_row
        self.kernel(scores, out, bounds, table, kept_chunks, solo_chunks, share_log2).launch(
            grid=(scores.shape[0] * cluster, 1, 1),
            block=(threads, 1, 1),
            cluster=(cluster, 1, 1) if cutlass.const_expr(self.clustered) else None,
            max_number_threads=(1024, 1, 1),
            min_blocks_per_mp=1,
            smem=FIXED_SHARED_BYTES + threads // 32 * kept_chunks * KEPT_CHUNK_BYTES,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        scores: cute.Tensor,
        out: cute.Tensor,
        bounds: Any,
        table: Any,
        kept_chunks: Int32,
        solo_chunks: Int32,
        share_log2: Int32,
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        starts, starts_width, ends, ends_width, settled_bounds = bounds
        block_table, table_stride, rows_per_table_row = table
        thread, cluster = cute.arch.thread_idx()[0], cute.arch.block_in_cluster_dim()[0]
        row_number, rank = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster()
        shared = _carve_shared_memory()
        barriers = cute.recast_ptr(shared.barriers.iterator, dtype=Int64)
        clear_histogram(shared)
        if cluster > 1:
            if thread <= CONTENDERS_BARRIER:
                cute.arch.mbarrier_init(barriers + thread, 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()  # no block sends before all barriers are set up
        pages = block_table + Int64(row_number // rows_per_table_row) * table_stride

        if settled_bounds == 0:
            cute.arch.griddepcontrol_wait()
        columns = scores.shape[1]
        given_start = read_bound(starts, starts_width, row_number, Int32(0))
        start = cutlass.min(cutlass.max(given_start, 0), columns)
        end = cutlass.min(cutlass.max(read_bound(ends, ends_width, row_number, columns), start), columns)
        row = Row(Int64(scores[row_number, None].iterator.toint()), start, end, start & -32)

        chunks = (end - row.origin + (CHUNK - 1)) >> (CHUNK.bit_length() - 1)
        blocks = Int32(1)
        if chunks > solo_chunks:
            blocks = cutlass.min(((chunks - 1) >> share_log2) + 1, cluster)
        if rank < blocks:  # the others are sent nothing, and may leave
            warp = cute.arch.make_warp_uniform(thread >> 5)
            share = Share(warp, warp * blocks + rank, (cute.arch.block_dim()[0] >> 5) * blocks, chunks, kept_chunks)
            team = Team(rank, blocks, shared.mailboxes.iterator, barriers)
            cute.arch.griddepcontrol_wait()
            select(row, share, team, shared, Output(out[row_number, None], given_start, pages))


@cute.jit
def select(row: Row, share: Share, team: Team, shared: Shared, output: Output) -> None:
    k = Int32(output.slots.shape[0])
    scores, sample = cute.make_rmem_tensor(SLOTS, Float32), cute.make_rmem_tensor(SLOTS, Float32)
    if share.warp == 0:
        binning.load_sample(row, sample)
    if share.first < share.end:
        binning.load_chunk(row, share.first, scores)
    if share.warp == 0:
        binning.guess_window(row, k, sample, shared.window)
    cute.arch.sync_threads()  # the window is written, and the histogram is clear
    guess = binning.read_score_window(shared.window)
    cut = count_and_cut(row, share, team, guess, Int32(0), k, scores, shared)

    if (cut.contenders <= MAX_CONTENDERS) & ((cut.bin > 0) | (guess.scale == binning.FLAT_SCALE)):
        write_picks(row, team, cut, collect_picks(row, share, guess, cut, shared), shared, output)
    else:
        zoom_into_cut(row, share, team, guess, cut, Int32(0), shared)
        select_by_merit(row, share, team, shared, output)


@cute.jit
def select_by_merit(row: Row, share: Share, team: Team, shared: Shared, output: Output) -> None:
    """For crowds and ties. Each attempt narrows the cut's range of merits 256-fold or more, so seven are enough."""
    k, scores = Int32(output.slots.shape[0]), cute.make_rmem_tensor(SLOTS, Float32)
    attempt, contenders = Int32(1), Int32(MAX_CONTENDERS + 1)
    while contenders > MAX_CONTENDERS:
        if share.first < share.end:
            binning.load_chunk(row, share.first, scores)
        window = binning.read_merit_window(shared.window)
        cut = count_and_cut(row, share, team, window, attempt, k, scores, shared)
        if cut.contenders > MAX_CONTENDERS:
            zoom_into_cut(row, share, team, window, cut, attempt, shared)
        attempt, contenders = attempt + 1, cut.contenders
    last_window, last_cut = binning.read_merit_window(shared.window), cutting.read_cut(shared.cut)
    write_picks(row, team, last_cut, collect_picks(row, share, last_window, last_cut, shared), shared, output)


@cute.jit
def count_and_cut(
    row: Row, share: Share, team: Team, window: Window, attempt: Int32, k: Int32, scores: cute.Tensor, shared: Shared
) -> Cut:
    count_bins(row, share, window, scores, shared)
    cute.arch.sync_threads()
    if share.warp == 0:
        cutting.find_cut(team, attempt, k, shared.histogram, shared.cut)
    cute.arch.sync_threads()
    return cutting.read_cut(shared.cut)


@cute.jit
def clear_histogram(shared: Shared) -> None:
    quads = cute.make_tensor(shared.histogram.iterator, cute.make_layout((4, BINS // 4)))
    for quad in cutlass.range(cute.arch.thread_idx()[0], BINS // 4, cute.arch.block_dim()[0], unroll=1):
        quads[None, quad].fill(0)


@cute.jit
def count_bins(row: Row, share: Share, window: Window, scores: cute.Tensor, shared: Shared) -> None:
    """Count and keep the bins of this warp's chunks. The first chunk is in `scores` already."""
    thread = cute.arch.thread_idx()[0]
    bins, pairs = cute.make_rmem_tensor(SLOTS, Int32), cute.make_rmem_tensor((4, 2), Int32)
    chunk, turn = share.first, Int32(0)
    while chunk < share.end:
        binning.find_bins(row, window, chunk, scores, bins)
        chunk += share.step
        if chunk < share.end:
            binning.load_chunk(row, chunk, scores)  # in flight while this chunk is counted
        for slot in cutlass.range_constexpr(SLOTS):
            ptx.count(shared.histogram.iterator + bins[slot])
        if turn < share.kept:
            binning.pack_bins(bins, pairs)
            for half in cutlass.range_constexpr(2):
                shared.kept[None, 2 * turn + half, thread].store(pairs[None, half].load())
        turn += 1


@cute.jit
def zoom_into_cut(row: Row, share: Share, team: Team, window: Window, cut: Cut, attempt: Int32, shared: Shared) -> None:
    """Write a window that spans just the merits in the cut's bin, and clear the histogram for it."""
    lane = cute.arch.lane_idx()
    scores, bins = cute.make_rmem_tensor(SLOTS, Float32), cute.make_rmem_tensor(SLOTS, Int32)
    lowest, highest = Int64(2**63 - 1), Int64(0)
    chunk = share.first
    while chunk < share.end:
        binning.load_chunk(row, chunk, scores)
        binning.find_bins(row, window, chunk, scores, bins)
        for slot in cutlass.range_constexpr(SLOTS):
            merit = ptx.merit(scores[slot], binning.column_at(row, chunk, lane, slot))
            if (bins[slot] == cut.bin) & (merit > 0):
                lowest, highest = cutlass.min(lowest, merit), cutlass.max(highest, merit)
        chunk += share.step
    lowest, highest = cutting.warp_extremes(lowest, highest)
    extremes = cute.recast_tensor(shared.warp_results, Int64)
    if lane == 0:
        extremes[share.warp], extremes[32 + share.warp] = lowest, highest
    clear_histogram(shared)
    cute.arch.sync_threads()
    if share.warp == 0:
        warp = cutlass.min(lane, (cute.arch.block_dim()[0] >> 5) - 1)
        lowest, highest = cutting.warp_extremes(extremes[warp], extremes[32 + warp])
        lowest, highest = cutting.team_extremes(team, attempt, lowest, highest)
        if lane == 0:
            binning.write_merit_window(lowest, highest, shared.window)
    cute.arch.sync_threads()


@cute.jit
def reload_bins(row: Row, window: Window, chunk: Int32, pairs: cute.Tensor) -> None:
    """For a chunk that there was no room to keep."""
    scores, bins = cute.make_rmem_tensor(SLOTS, Float32), cute.make_rmem_tensor(SLOTS, Int32)
    binning.load_chunk(row, chunk, scores)
    binning.find_bins(row, window, chunk, scores, bins)
    binning.pack_bins(bins, pairs)


@cute.jit
def collect_picks(row: Row, share: Share, window: Window, cut: Cut, shared: Shared) -> Int32:
    """List the places of this block's winners in `picks`, and of its contenders from entry MAX_K on.

    Counts here are two to a word, the winners' in the low half. Returns the block's.
    """
    thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    pairs = cute.make_rmem_tensor((4, 2), Int32)

    # A chunk's marks are an eighth of the size of its bins, and overwrite bins that this thread has already read.
    counts, chunk, turn = Int32(0), share.first, Int32(0)
    while chunk < share.end:
        if turn < share.kept:
            for half in cutlass.range_constexpr(2):
                pairs[None, half].store(shared.kept[None, 2 * turn + half, thread].load())
        else:
            reload_bins(row, window, chunk, pairs)
        marks = binning.mark(pairs, cut.bin)
        counts += cute.arch.popc(marks & WINNER_BITS) + (cute.arch.popc(marks & ~WINNER_BITS) << 16)
        if turn < 8 * share.kept:
            shared.kept[turn & 3, turn >> 2, thread] = marks
        chunk, turn = chunk + share.step, turn + 1

    running = ptx.warp_prefix_sum(counts)
    if lane == 31:
        shared.warp_results[share.warp] = running
    cute.arch.sync_threads()
    warp_counts = shared.warp_results[lane]
    earlier = running - counts + cute.arch.warp_redux_sync(warp_counts * Int32(lane < share.warp), "add")
    block_counts = cute.arch.warp_redux_sync(warp_counts * Int32(lane < cute.arch.block_dim()[0] >> 5), "add")

    next_winner, next_contender = earlier & 0xFFFF, MAX_K + (earlier >> 16)
    chunk, turn = share.first, Int32(0)
    while chunk < share.end:
        found = Int32(0)
        if turn < 8 * share.kept:
            found = shared.kept[turn & 3, turn >> 2, thread]
        else:
            reload_bins(row, window, chunk, pairs)
            found = binning.mark(pairs, cut.bin)
        next_winner = list_places(found & WINNER_BITS, chunk, next_winner, shared)
        next_contender = list_places(found & ~WINNER_BITS, chunk, next_contender, shared)
        chunk, turn = chunk + share.step, turn + 1
    cute.arch.sync_threads()
    return block_counts


@cute.jit
def list_places(marks: Int32, chunk: Int32, entry: Int32, shared: Shared) -> Int32:
    """Append the marked places to `picks` from `entry` on. Returns the next free entry."""
    while marks != 0:
        bit = ptx.highest_bit(marks)
        shared.picks[entry] = binning.place_of(chunk) + bit
        marks, entry = marks ^ (Int32(1) << bit), entry + 1
    return entry


@cute.jit
def write_index(output: Output, slot: Int32, column: Int32) -> None:
    index = column - output.start
    if output.pages != 0:
        page = ptx.load_global(Int32, output.pages + Int64(index >> (PAGE_KEYS.bit_length() - 1)) * 4)
        index = page * PAGE_KEYS + (index & (PAGE_KEYS - 1))
    slots = output.slots
    slots[slot] = index


@cute.jit
def write_picks(row: Row, team: Team, cut: Cut, counts: Int32, shared: Shared, output: Output) -> None:
    thread, threads, k = cute.arch.thread_idx()[0], cute.arch.block_dim()[0], output.slots.shape[0]
    merits, arrived = cute.recast_tensor(shared.contenders, Int64), team.barriers + CONTENDERS_BARRIER

    # The last threads take the contenders, since the first have the most winners to write.
    contender = threads - 1 - thread
    if contender < counts >> 16:
        column = binning.column_of_place(row, shared.picks[MAX_K + contender])
        merit = ptx.merit(binning.load_score(row, column), column)
        if team.blocks > 1:
            ptx.send(merit, merits.iterator + (cut.earlier_contenders + contender), arrived, Int32(0))
        else:
            merits[contender] = merit
    winner = thread
    while winner < counts & 0xFFFF:
        write_index(output, cut.earlier_winners + winner, binning.column_of_place(row, shared.picks[winner]))
        winner += threads

    if team.rank == 0:
        if team.blocks > 1:
            if thread == 0:
                cute.arch.mbarrier_arrive_and_expect_tx(arrived, 8 * cut.contenders)
            cute.arch.mbarrier_wait(arrived, 0)
        else:
            cute.arch.sync_threads()
        rank_contenders(cut, merits, output)
        slots, unfilled = output.slots, cut.winners + cut.contenders + thread
        while unfilled < k:
            slots[unfilled] = Int32(-1)
            unfilled += threads


@cute.jit
def rank_contenders(cut: Cut, merits: cute.Tensor, output: Output) -> None:
    """A contender's slot follows the winners' by the number of better contenders."""
    thread, shift = cute.arch.thread_idx()[0], LANES_PER_CONTENDER.bit_length() - 1
    part, contender = thread & (LANES_PER_CONTENDER - 1), thread >> shift
    while contender - (cute.arch.lane_idx() >> shift) < cut.contenders:  # whole warps, for the shuffles
        merit, better = merits[contender], Int32(0)
        for other in cutlass.range(part, cut.contenders, LANES_PER_CONTENDER, unroll=4):
            better += Int32(merits[other] > merit)
        for step in cutlass.range_constexpr(shift):
            better += cute.arch.shuffle_sync_bfly(better, 1 << step)
        if (part == 0) & (contender < cut.contenders) & (cut.winners + better < output.slots.shape[0]):
            write_index(output, cut.winners + better, ptx.column_of(merit))
        contender += cute.arch.block_dim()[0] >> shift
