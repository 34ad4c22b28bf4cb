"""The list of tiles, which one warp derives from the experts' end rows. It needs no table and no planning launch.

Each lane owns a run of consecutive experts. Ends are clamped to be rising and at most T, so that any values are safe.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

BAND = 8  # row tiles that pass over all the weights together, so that a wave's rows and weights both stay in L2


class Offsets(NamedTuple):
    """`expert_offsets`, seen as 32-bit words."""

    words: cute.Tensor
    words_each: Int32  # 1 for int32, 2 for int64, 0 when one expert has every row
    experts: Int32
    rows: Int32


class Run(NamedTuple):
    """A lane's experts."""

    first: Int32
    last: Int32  # one past
    first_row: Int32
    first_tile: Int32  # row tiles before them
    end_tile: Int32


def divide(a: Any, b: Any) -> Int32:
    """For values that are not negative: the signed `//` pays for rounding towards minus infinity."""
    return Int32(cutlass.Uint32(a) // cutlass.Uint32(b))


def divide_up(a: Any, b: Any) -> Int32:
    return divide(a + b - 1, b)


@cute.jit
def _end_of(offsets: Offsets, expert: Int32) -> Int32:
    """An expert's end row, at most T. Counting from the back skips a leading 0."""
    end = offsets.rows
    if offsets.words_each > 0:
        at = offsets.words.shape[0] - (offsets.experts - expert) * offsets.words_each
        low, top = offsets.words[at], offsets.words[at + offsets.words_each - 1]
        if top < 0:
            end = Int32(0)
        elif (low >= 0) & ((top == 0) | (offsets.words_each == 1)):
            end = min(low, end)
    return end


@cute.jit
def _scan(value: Int32, combine: cutlass.Constexpr) -> tuple[Int32, Int32]:
    """`combine` over the earlier lanes (0 for lane 0), and over all lanes."""
    lane = cute.arch.lane_idx()
    for bit in cutlass.range_constexpr(5):
        earlier = cute.arch.shuffle_sync(value, lane - (1 << bit))
        if lane >= 1 << bit:
            value = combine(value, earlier)
    before = cute.arch.shuffle_sync(value, lane - 1)
    return before if lane > 0 else Int32(0), cute.arch.shuffle_sync(value, 31)


@cute.jit
def survey_rows(offsets: Offsets) -> tuple[Int32, Int32, Int32, Int32]:
    """This lane's first expert, the one past its last, and its first row; and the rows that any expert has."""
    length = divide_up(offsets.experts, 32)
    first = min(cute.arch.lane_idx() * length, offsets.experts)
    last = min(first + length, offsets.experts)
    end = Int32(0)
    for expert in cutlass.range(first, last, unroll=1):
        end = max(end, _end_of(offsets, expert))
    first_row, live_rows = _scan(end, cutlass.max)
    return first, last, first_row, live_rows


@cute.jit
def survey_tiles(offsets: Offsets, width: cutlass.Constexpr) -> tuple[Run, Int32]:
    """This lane's run, and the number of row tiles in all."""
    first, last, first_row, _ = survey_rows(offsets)
    start, tiles = first_row, Int32(0)
    for expert in cutlass.range(first, last, unroll=1):
        end = max(start, _end_of(offsets, expert))
        tiles += divide_up(end - start, width)
        start = end
    first_tile, total = _scan(tiles, Int32.__add__)
    return Run(first, last, first_row, first_tile, first_tile + tiles), total


@cute.jit
def locate(
    offsets: Offsets, run: Run, tile: Int32, columns: Int32, widths: cutlass.Constexpr
) -> tuple[Int32, Int32, Int32, Int32]:
    """A tile's expert, first row, row count and column, where each row tile has `columns` tiles."""
    row_tile = divide(tile, columns)
    expert, start, end, first_tile, end_tile = (
        run.first - 1,
        run.first_row,
        run.first_row,
        run.first_tile,
        run.first_tile,
    )
    owner = (run.first_tile <= row_tile) & (row_tile < run.end_tile)
    while owner & (end_tile <= row_tile):
        expert, start, first_tile = expert + 1, end, end_tile
        end = max(start, _end_of(offsets, expert))
        end_tile += divide_up(end - start, widths[-1])
    lane = cute.arch.popc(cute.arch.vote_ballot_sync(run.end_tile <= row_tile))
    expert, start, end, first_tile = [cute.arch.shuffle_sync(v, lane) for v in (expert, start, end, first_tile)]

    row_tiles = divide_up(end - start, widths[-1])
    band = divide(row_tile - first_tile, BAND) * BAND
    within_band, band_height = tile - (first_tile + band) * columns, min(row_tiles - band, BAND)
    column = divide(within_band, band_height)
    # An expert's tiles are equally tall, since a short last tile would decode its weights for a few rows.
    grain = widths[-1] - ((0, *widths))[-2]
    height = min(divide_up(divide_up(end - start, row_tiles), grain) * grain, widths[-1])
    first_row = start + (band + within_band - column * band_height) * height
    return expert, first_row, min(height, end - first_row), column
