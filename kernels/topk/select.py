"""Exact top-k of each row of scores, by a block or by a cluster of blocks.

1. Read the row once. Give each score a bin, count the bins, and keep them in shared memory.
2. Find the cut: the bin of the k-th best score. If too many scores share it, spread them over all bins and repeat.
3. Scores above the cut are winners. A prefix sum over the threads gives each its slot, so their order never varies.
4. Scores in the cut's bin are contenders. The first block ranks them pair by pair, and the best fill the other slots.

Every size is a run-time value, so one kernel serves all shapes, and its time follows a row's range, not its capacity.
"""

import itertools
import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4_cute.kernels.common import arguments as stand_in
from dsv4_cute.kernels.common.ptx.barriers import any_in_block, send_word
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.ptx.shared_memory import count_in_shared
from dsv4_cute.kernels.common.ptx.shuffle import warp_scan
from dsv4_cute.kernels.topk import bins as binning
from dsv4_cute.kernels.topk import cut as cutting
from dsv4_cute.kernels.topk import ptx
from dsv4_cute.kernels.topk.bins import BIN_0, CONTENDER_BITS, SLOTS, Row, Window
from dsv4_cute.kernels.topk.cut import Cut, Team
from dsv4_cute.kernels.topk.geometry import (
    BINS,
    CHUNK,
    FIXED_SHARED_BYTES,
    KEPT_CHUNK_BYTES,
    MAX_COLUMNS,
    MAX_CONTENDERS,
    MAX_K,
    MIN_THREADS,
    PAGE_KEYS,
    SHARED_WORDS,
)

CONTENDERS_BARRIER = 3  # after those of the mailboxes


class Shared(NamedTuple):
    """Shared memory. The warps' kept bins follow these, from `rest` on."""

    histogram: cute.Tensor
    winners: cute.Tensor
    contenders: cute.Tensor
    sort_keys: cute.Tensor
    mailboxes: cute.Tensor
    warp_results: cute.Tensor
    window: cute.Tensor
    cut: cute.Tensor
    tickets: cute.Tensor
    barriers: cute.Tensor
    rest: cute.Pointer


class Share(NamedTuple):
    """A warp's chunks: `first`, `first + stride`, ... below `end`. At `room` it keeps the bins of the first `kept`."""

    warp: Int32
    first: Int32
    stride: Int32
    end: Int32
    kept: Int32
    room: cute.Pointer


class Output(NamedTuple):
    """A row of the result. An index is the column minus `start`, and goes through `pages` unless that address is 0."""

    slots: cute.Tensor
    start: Int32
    pages: Int64


def _shared_words(address: Int32) -> cute.Pointer:
    return cute.make_ptr(Int32, address, cutlass.AddressSpace.smem, assumed_align=16)


def _carve_shared_memory() -> Shared:
    # Through a shuffle, or ptxas derives the address from a slow special register again at every use.
    base = _shared_words(cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(Int32, alignment=16).toint())))
    *offsets, end = itertools.accumulate(SHARED_WORDS.values(), initial=0)
    parts = {
        name: cute.make_tensor(base + offset, cute.make_layout(words))
        for (name, words), offset in zip(SHARED_WORDS.items(), offsets, strict=True)
    }
    return Shared(**parts, rest=base + end)


def _warps() -> Int32:
    return block_threads() >> 5


def _kept_bins(share: Share, ordinal: Int32) -> cute.Tensor:
    """This lane's (4, 2) words for the warp's chunk number `ordinal`."""
    address = Int32(share.room.toint()) + ordinal * KEPT_CHUNK_BYTES + 16 * cute.arch.lane_idx()
    return cute.make_tensor(_shared_words(address), cute.make_layout((4, 2), stride=(1, 128)))


def _kept_marks(share: Share, ordinal: Int32) -> cute.Tensor:
    """This lane's one word. A chunk's marks are an eighth the size of its bins, and replace bins that were read."""
    return cute.make_tensor(share.room + ordinal * 32 + cute.arch.lane_idx(), cute.make_layout(1))


@cute.jit
def read_bound(address: Int64, width: Int32, row: Int32, default: Int32) -> Int32:
    """Entry `row` of a list of `width`-byte integers, at least -MAX_COLUMNS. A width of 0 stands for no list."""
    bound, entry = default, address + Int64(row) * Int64(width)
    if width == 4:
        bound = ptx.load_global(Int32, entry)
    if width == 8:
        bound = ptx.saturate_to_int32(ptx.load_global(Int64, entry))
    return cutlass.max(bound, -MAX_COLUMNS)


class TopK:
    """Writes each row's best k columns in an order that repeats, and -1 in the slots that are left."""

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
            cluster=(cluster, 1, 1),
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
        starts, starts_width, ends, ends_width, settled_bounds = bounds
        block_table, table_stride, rows_per_table_row = table
        thread, cluster = cute.arch.thread_idx()[0], cute.arch.block_in_cluster_dim()[0]
        row_number, rank = cute.arch.cluster_idx()[0], cute.arch.block_idx_in_cluster()
        shared = _carve_shared_memory()
        barriers = cute.recast_ptr(shared.barriers.iterator, dtype=Int64)
        clear_histogram(shared)
        if thread == 0:
            shared.tickets[0] = Int32(0)
        if cluster > 1:
            if thread <= CONTENDERS_BARRIER:
                cute.arch.mbarrier_init(barriers + thread, 1)
            cute.arch.mbarrier_init_fence()
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()  # no block sends before all barriers are set up
        pages = block_table
        if block_table != 0:
            pages += Int64(row_number // rows_per_table_row) * table_stride

        if settled_bounds == 0:
            cute.arch.griddepcontrol_wait()
        columns = scores.shape[1]
        given_start = read_bound(starts, starts_width, row_number, Int32(0))
        start = cutlass.min(cutlass.max(given_start, 0), columns)
        end = cutlass.min(cutlass.max(read_bound(ends, ends_width, row_number, columns), start), columns)
        row = Row(Int64(scores[row_number, None].iterator.toint()), start, end, start & -32)

        chunks = (end - row.origin + (CHUNK - 1)) >> (CHUNK.bit_length() - 1)
        blocks = Int32(1)
        if (chunks > solo_chunks) & (end - start > out.shape[1]):
            blocks = cutlass.min((((chunks - 1) >> share_log2) + 2) & -2, cluster)
        if rank < blocks:  # the others are sent nothing, and may leave
            warp = cute.arch.make_warp_uniform(thread >> 5)
            room = shared.rest + warp * kept_chunks * (KEPT_CHUNK_BYTES // 4)
            share = Share(warp, warp * blocks + rank, _warps() * blocks, chunks, kept_chunks, room)
            team = Team(rank, blocks, shared.mailboxes.iterator, barriers)
            cute.arch.griddepcontrol_wait()
            cute.arch.griddepcontrol_launch_dependents()
            output, done = Output(out[row_number, None], given_start, pages), cutlass.Boolean(False)
            if end - start <= out.shape[1]:
                done = take_all(row, output)
            if not done:
                select(row, share, team, shared, output)


@cute.jit
def take_all(row: Row, output: Output) -> cutlass.Boolean:
    """Pick every column of a range no longer than k. Returns whether that was right: not if any is NaN or -inf."""
    thread, threads, length = cute.arch.thread_idx()[0], block_threads(), row.end - row.start
    positions = [thread + i * threads for i in range(MAX_K // MIN_THREADS)]
    scores = [ptx.load_if_below(row.address + Int64(row.start + at) * 4, at, length) for at in positions]
    slots = output.slots
    for slot in cutlass.range(thread, slots.shape[0], threads, unroll=1):
        if slot < length:
            write_index(output, slot, row.start + slot)
        else:
            slots[slot] = Int32(-1)
    barred = cutlass.Boolean(False)
    for i in cutlass.range_constexpr(len(positions)):
        barred |= (positions[i] < length) & (ptx.larger(scores[i], Float32(-math.inf)) == -math.inf)
    return not any_in_block(barred)  # the barrier also puts these writes before those that replace them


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
        write_picks(row, share, team, guess, cut, shared, output)
    else:
        zoom_into_cut(row, share, team, guess, cut, Int32(0), shared)
        select_by_sort_key(row, share, team, shared, output)


@cute.jit
def select_by_sort_key(row: Row, share: Share, team: Team, shared: Shared, output: Output) -> None:
    """For crowds and ties. Each attempt narrows the cut's range of sort keys 256-fold or more, so seven are enough."""
    k, scores = Int32(output.slots.shape[0]), cute.make_rmem_tensor(SLOTS, Float32)
    attempt, contenders = Int32(1), Int32(MAX_CONTENDERS + 1)
    while contenders > MAX_CONTENDERS:
        if share.first < share.end:
            binning.load_chunk(row, share.first, scores)
        window = binning.read_sort_key_window(shared.window)
        cut = count_and_cut(row, share, team, window, attempt, k, scores, shared)
        if cut.contenders > MAX_CONTENDERS:
            zoom_into_cut(row, share, team, window, cut, attempt, shared)
        attempt, contenders = attempt + 1, cut.contenders
    last_window, last_cut = binning.read_sort_key_window(shared.window), cutting.read_cut(shared.cut)
    write_picks(row, share, team, last_window, last_cut, shared, output)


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
    for quad in cutlass.range(cute.arch.thread_idx()[0], BINS // 4, block_threads(), unroll=1):
        quads[None, quad].fill(0)


@cute.jit
def count_bins(row: Row, share: Share, window: Window, scores: cute.Tensor, shared: Shared) -> None:
    """Count and keep the bins of this warp's chunks. The first chunk is in `scores` already."""
    bins, pairs = cute.make_rmem_tensor(SLOTS, Int32), cute.make_rmem_tensor((4, 2), Int32)
    chunk, ordinal = share.first, Int32(0)
    while chunk < share.end:
        binning.find_bins(row, window, chunk, scores, bins)
        chunk += share.stride
        if chunk < share.end:
            binning.load_chunk(row, chunk, scores)  # in flight while this chunk is counted
        for slot in cutlass.range_constexpr(SLOTS):
            count_in_shared(shared.histogram.iterator + (bins[slot] - BIN_0))
        if ordinal < share.kept:
            binning.pack_bins(bins, pairs)
            cute.autovec_copy(pairs, _kept_bins(share, ordinal))
        ordinal += 1


@cute.jit
def zoom_into_cut(row: Row, share: Share, team: Team, window: Window, cut: Cut, attempt: Int32, shared: Shared) -> None:
    """Write a window that spans just the sort keys in the cut's bin, and clear the histogram for it."""
    lane = cute.arch.lane_idx()
    scores, bins = cute.make_rmem_tensor(SLOTS, Float32), cute.make_rmem_tensor(SLOTS, Int32)
    lowest, highest = Int64(2**63 - 1), Int64(0)
    chunk = share.first
    while chunk < share.end:
        binning.load_chunk(row, chunk, scores)
        binning.find_bins(row, window, chunk, scores, bins)
        for slot in cutlass.range_constexpr(SLOTS):
            sort_key = ptx.sort_key(scores[slot], binning.column_at(row, chunk, lane, slot))
            if (bins[slot] == BIN_0 + cut.bin) & (sort_key > 0):
                lowest, highest = cutlass.min(lowest, sort_key), cutlass.max(highest, sort_key)
        chunk += share.stride
    lowest, highest = cutting.warp_extremes(lowest, highest)
    extremes = cute.recast_tensor(shared.warp_results, Int64)
    if lane == 0:
        extremes[share.warp], extremes[32 + share.warp] = lowest, highest
    clear_histogram(shared)
    cute.arch.sync_threads()
    if share.warp == 0:
        warp = cutlass.min(lane, _warps() - 1)
        lowest, highest = cutting.warp_extremes(extremes[warp], extremes[32 + warp])
        lowest, highest = cutting.team_extremes(team, attempt, lowest, highest)
        if lane == 0:
            binning.write_sort_key_window(lowest, highest, shared.window)
    cute.arch.sync_threads()


@cute.jit
def write_picks(row: Row, share: Share, team: Team, window: Window, cut: Cut, shared: Shared, output: Output) -> None:
    thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
    own = mark_picks(row, share, team, window, cut, shared)
    running = warp_scan(own)
    if lane == 31:
        shared.warp_results[share.warp] = running
    cute.arch.sync_threads()  # also completes the contenders of a block that is alone
    warp_winners = shared.warp_results[lane]
    warp_first = cute.arch.warp_redux_sync(warp_winners * Int32(lane < share.warp), "add")
    block_winners = cute.arch.warp_redux_sync(warp_winners * Int32(lane < _warps()), "add")

    # A thread for each contender. Its score is in flight while the winners are listed.
    ranks = (team.rank == 0) & (32 * share.warp < cut.contenders)
    column, score = Int32(0), Float32(-math.inf)
    if ranks:
        if team.blocks > 1:
            if thread == 0:
                cute.arch.mbarrier_arrive_and_expect_tx(team.barriers + CONTENDERS_BARRIER, 4 * cut.contenders)
            cute.arch.mbarrier_wait(team.barriers + CONTENDERS_BARRIER, 0)
        if thread < cut.contenders:
            column = binning.column_of_place(row, shared.contenders[thread])
            score = binning.load_score(row, column)

    list_winners(row, share, window, cut, warp_first + running - own, shared)
    sort_keys = cute.recast_tensor(shared.sort_keys, Int64)
    if ranks:
        sort_keys[thread] = ptx.sort_key(score, column)  # 0 from spare lanes
    cute.arch.sync_threads()

    if ranks:
        write_contender(cut, sort_keys, output)
    if share.warp > 0:  # the first warp has its hands full with the contenders
        entry = thread - 32
        while entry < block_winners:
            write_index(output, cut.earlier_winners + entry, binning.column_of_place(row, shared.winners[entry]))
            entry += block_threads() - 32
    if (team.rank == 0) & (cut.bin == 0):
        slots = output.slots
        for slot in cutlass.range(cut.winners + thread, slots.shape[0], 32 * _warps(), unroll=1):
            slots[slot] = Int32(-1)


@cute.jit
def mark_picks(row: Row, share: Share, team: Team, window: Window, cut: Cut, shared: Shared) -> Int32:
    """Hand this thread's contenders to the first block, and keep the marks of its winners. Returns their number."""
    pairs = cute.make_rmem_tensor((4, 2), Int32)
    winners, chunk, ordinal = Int32(0), share.first, Int32(0)
    while (chunk < share.end) & (ordinal < share.kept):
        cute.autovec_copy(_kept_bins(share, ordinal), pairs)
        marks = hand_in_contenders(binning.mark(pairs, cut.bin), chunk, team, cut, shared)
        cute.arch.sync_warp()  # every lane has read the bins that the marks replace
        _kept_marks(share, ordinal).fill(marks)
        winners, chunk, ordinal = winners + cute.arch.popc(marks), chunk + share.stride, ordinal + 1
    while chunk < share.end:
        marks = hand_in_contenders(mark_again(row, window, cut, chunk), chunk, team, cut, shared)
        if ordinal < 8 * share.kept:
            _kept_marks(share, ordinal).fill(marks)
        winners, chunk, ordinal = winners + cute.arch.popc(marks), chunk + share.stride, ordinal + 1
    return winners


@cute.jit
def mark_again(row: Row, window: Window, cut: Cut, chunk: Int32) -> Int32:
    """The marks of a chunk that there was no room to keep."""
    scores, bins = cute.make_rmem_tensor(SLOTS, Float32), cute.make_rmem_tensor(SLOTS, Int32)
    pairs = cute.make_rmem_tensor((4, 2), Int32)
    binning.load_chunk(row, chunk, scores)
    binning.find_bins(row, window, chunk, scores, bins)
    binning.pack_bins(bins, pairs)
    return binning.mark(pairs, cut.bin)


@cute.jit
def hand_in_contenders(marks: Int32, chunk: Int32, team: Team, cut: Cut, shared: Shared) -> Int32:
    """Their order may vary, since ranking decides their slots. Returns the winners' marks."""
    left = marks & (CONTENDER_BITS * Int32(cut.bin > 0))
    while left != 0:
        entry = ptx.take_ticket(shared.tickets.iterator)
        bit = ptx.highest_bit(left)
        if team.blocks > 1:
            to = shared.contenders.iterator + (cut.earlier_contenders + entry)
            send_word(to.toint(), binning.place_of(chunk) + bit, (team.barriers + CONTENDERS_BARRIER).toint(), 0)
        else:
            shared.contenders[entry] = binning.place_of(chunk) + bit
        left ^= Int32(1) << bit
    return marks & ~CONTENDER_BITS


@cute.jit
def list_winners(row: Row, share: Share, window: Window, cut: Cut, entry: Int32, shared: Shared) -> None:
    """Put the places of this thread's winners in the block's list, from `entry` on."""
    chunk, ordinal = share.first, Int32(0)
    while (chunk < share.end) & (ordinal < 8 * share.kept):
        entry = list_places(_kept_marks(share, ordinal)[0], chunk, entry, shared.winners)
        chunk, ordinal = chunk + share.stride, ordinal + 1
    while chunk < share.end:
        entry = list_places(mark_again(row, window, cut, chunk) & ~CONTENDER_BITS, chunk, entry, shared.winners)
        chunk += share.stride


@cute.jit
def list_places(marks: Int32, chunk: Int32, entry: Int32, places: cute.Tensor) -> Int32:
    """Works from both ends, which halves the warp's wait for its fullest lane. Returns the next free entry."""
    end = entry + cute.arch.popc(marks)
    last = end - 1
    while marks != 0:
        low_bit, high_bit = ptx.highest_bit(marks & -marks), ptx.highest_bit(marks)
        places[entry], places[last] = binning.place_of(chunk) + low_bit, binning.place_of(chunk) + high_bit
        marks, entry, last = marks & (marks - 1) & ~(Int32(1) << high_bit), entry + 1, last - 1
    return end


@cute.jit
def write_contender(cut: Cut, sort_keys: cute.Tensor, output: Output) -> None:
    """A contender's slot follows the winners' by the number of better contenders."""
    sort_key = sort_keys[cute.arch.thread_idx()[0]]
    eights = cute.make_tensor(sort_keys.iterator, cute.make_layout((8, MAX_CONTENDERS // 8)))
    slot, eight = cut.winners, Int32(0)
    while 8 * eight < cut.contenders:
        others = eights[None, eight].load()
        slot -= sum(Int32((sort_key - others[i]) >> 32) >> 31 for i in range(8))  # the sign: -1 for each better one
        eight += 1
    if slot < output.slots.shape[0]:  # never for a spare lane: winners and contenders together are at least k
        write_index(output, slot, ptx.column_of(sort_key))


@cute.jit
def write_index(output: Output, slot: Int32, column: Int32) -> None:
    index = column - output.start
    if output.pages != 0:
        page = ptx.load_global(Int32, output.pages + Int64(index >> (PAGE_KEYS.bit_length() - 1)) * 4)
        index = page * PAGE_KEYS + (index & (PAGE_KEYS - 1))
    slots = output.slots
    slots[slot] = index
