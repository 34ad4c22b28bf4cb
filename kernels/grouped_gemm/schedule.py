"""The list of tiles, which a warp derives from the experts' end rows. It needs no planning launch.

Each lane owns a run of consecutive experts. Ends are clamped to be rising and at most T, so that any values are safe.
In the *masked* layout each expert has `capacity` rows, of which only the first few are live: there the offsets are
counts, and an expert starts at its own multiple of `capacity`, not at the end of the one before.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4_cute.kernels.common.integers import divide, divide_up
from dsv4_cute.kernels.common.ptx.global_memory import load_past_l1
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.common.ptx.shuffle import from_lane_below, warp_scan

BAND = 8  # row tiles that pass over all the weights together, so that a wave's rows and weights both stay in L2


class Offsets(NamedTuple):
    """`expert_offsets`, seen as 32-bit words."""

    words: cute.Tensor
    words_each: Int32  # 1 for int32, 2 for int64, 0 when one expert has every row
    experts: Int32
    rows: Int32
    capacity: Int32  # 0 unless the layout is masked


class Survey(NamedTuple):
    # Of this lane's run:
    first_row: Int32
    first_tile: Int32
    # Of all lanes:
    run_length: Int32
    rows: Int32
    row_tiles: Int32


@cute.jit
def copy_ends(offsets: Offsets, ends: Int32, threads: cutlass.Constexpr) -> None:
    """Put each expert's end row, at most T, in shared memory at `ends`, four to a thread. The last one is repeated."""
    for first in cutlass.range((cute.arch.thread_idx()[0] & (threads - 1)) * 4, offsets.experts, threads * 4, unroll=1):
        a, b, c, d = offsets.rows, offsets.rows, offsets.rows, offsets.rows
        if offsets.words_each > 0:
            experts = [cutlass.min(first + i, offsets.experts - 1) for i in range(4)]
            words = [_load_end(offsets, expert) for expert in experts]
            a, b, c, d = [experts[i] * offsets.capacity + _clamp_end(offsets, *words[i]) for i in range(4)]
        store_shared(ends + first * 4, [a, b, c, d])


def _load_end(offsets: Offsets, expert: Int32) -> tuple[Int32, Int32]:
    """The lowest and the highest word of an offset. Counting from the back skips a leading 0."""
    word = offsets.words.shape[0] - (offsets.experts - expert) * offsets.words_each
    at = offsets.words.iterator.toint() + Int64(word * 4)
    return load_past_l1(at), load_past_l1(at + (offsets.words_each - 1) * 4)


def _clamp_end(offsets: Offsets, low: Int32, top: Int32) -> Int32:
    limit = Int32(cutlass.select_(offsets.capacity > 0, offsets.capacity, offsets.rows))
    fits = (low >= 0) & ((top == 0) | (offsets.words_each == 1))
    return Int32(cutlass.select_(top < 0, Int32(0), cutlass.select_(fits, cutlass.min(low, limit), limit)))


def _scan(value: Int32, combine: Any) -> tuple[Int32, Int32]:
    """`combine` over the earlier lanes (0 for lane 0), and over all lanes."""
    through = warp_scan(value, combine)
    return from_lane_below(through), cute.arch.shuffle_sync(through, 31)


@cute.jit
def survey(ends: Int32, offsets: Offsets, width: cutlass.Constexpr) -> Survey:
    """Count the rows, and the row tiles of at most `width`."""
    experts = offsets.experts
    length = divide_up(experts, 4 * 32) * 4
    first = cute.arch.lane_idx() * length
    last = min(first + length, experts)
    highest = Int32(0)
    for expert in cutlass.range(first, last, 4, unroll=1):
        highest = cutlass.max(highest, *load_shared(ends + expert * 4, 4))
    first_row, rows = _scan(highest, cutlass.max)

    start, tiles = first_row, Int32(0)
    for expert in cutlass.range(first, last, 4, unroll=1):
        four = load_shared(ends + expert * 4, 4)
        for i in cutlass.range_constexpr(4):
            start = max(start, (expert + i) * offsets.capacity)
            tiles += divide_up(max(four[i] - start, 0), width)
            start = max(start, four[i])
    first_tile, row_tiles = _scan(tiles, Int32.__add__)
    return Survey(first_row, first_tile, length, rows, row_tiles)


@cute.jit
def locate(
    ends: Int32, offsets: Offsets, found: Survey, tile: Int32, columns: Int32, widths: cutlass.Constexpr
) -> tuple[Int32, Int32, Int32, Int32, Int32]:
    """A tile's expert, first row, row count and column, and that expert's row tiles. Each has `columns` tiles."""
    row_tile = divide(tile, columns)
    # Find the run that holds it. Then each lane takes one expert of that run.
    run = cute.arch.popc(cute.arch.vote_ballot_sync(found.first_tile <= row_tile)) - 1
    run_row, run_tile = [cute.arch.shuffle_sync(value, run) for value in (found.first_row, found.first_tile)]
    own_expert = min(run * found.run_length + cute.arch.lane_idx(), offsets.experts - 1)
    (end,) = load_shared(ends + own_expert * 4, 1)
    start = max(_scan(end, cutlass.max)[0], run_row, own_expert * offsets.capacity)
    tiles = divide_up(max(end - start, 0), widths[-1])
    first_tile = run_tile + _scan(tiles, Int32.__add__)[0]
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(first_tile + tiles <= row_tile))
    start, end, first_tile = [cute.arch.shuffle_sync(value, lane) for value in (start, end, first_tile)]
    expert = run * found.run_length + lane

    row_tiles = divide_up(end - start, widths[-1])
    first_row, rows, column = start, end - start, tile - first_tile * columns
    if row_tiles > 1:
        band = divide(row_tile - first_tile, BAND) * BAND
        within_band, band_height = column - band * columns, min(row_tiles - band, BAND)
        column = divide(within_band, band_height)
        # The rows are dealt evenly in grains, since a short last tile would decode its weights for a few rows.
        grain = widths[-1] - (0, *widths)[-2]
        grains, place = divide_up(rows, grain), band + within_band - column * band_height
        each = divide(grains, row_tiles)
        taller = grains - each * row_tiles
        first_row += (place * each + min(place, taller)) * grain
        rows = min((each + Int32(place < taller)) * grain, end - first_row)
    return expert, first_row, rows, column, row_tiles
