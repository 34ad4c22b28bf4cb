"""Reading a row of scores, and sorting them into bins.

A window maps scores to bins so that a better score never gets a lower bin, and NaN and -inf get bin 0. Any such map
gives the exact result; a good one leaves few scores in the bin of the k-th best. The first window is linear in the
score and guessed from a sample. Later ones are linear in the sort key (`ptx.sort_key`), which no two columns share.
"""

import functools
import math
import struct
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.topk import ptx
from dsv4_cute.kernels.topk.geometry import BINS, CHUNK

SLOTS = CHUNK // 32  # scores that a lane holds of a chunk
BIN_0 = 0x6400  # a bin is held as the fp16 number 1024 + bin, whose bits are BIN_0 + bin
FLAT_SCALE = 2.0**-130  # with a bias of 0.5, it keeps every finite score off bin 0


class Row(NamedTuple):
    """Columns [start, end) of one row. Chunks are counted from `origin`, the start rounded down to a cache line."""

    address: Int64
    start: Int32
    end: Int32
    origin: Int32


class ScoreWindow(NamedTuple):
    """The bin is clamp(score * scale + bias, 0, 1) times the last bin. Set too high, it hides picks in bin 0."""

    scale: Float32
    bias: Float32


class SortKeyWindow(NamedTuple):
    """The bin is 1 + ((sort key - low) >> shift), or 0 below `low`. Nothing below `low` is to be picked."""

    low: Int64
    shift: Int32


Window = ScoreWindow | SortKeyWindow


def read_score_window(words: cute.Tensor) -> ScoreWindow:
    return ScoreWindow(ptx.float_of(words[0]), ptx.float_of(words[1]))


def read_sort_key_window(words: cute.Tensor) -> SortKeyWindow:
    return SortKeyWindow(cute.recast_tensor(words, Int64)[1], words[4])


def column_at(row: Row, chunk: Any, lane: Any, slot: Any) -> Int32:
    return row.origin + chunk * CHUNK + (slot >> 2) * 128 + lane * 4 + (slot & 3)


def load_score(row: Row, column: Int32) -> Float32:
    return ptx.load_global(Float32, row.address + Int64(column) * 4)


@cute.jit
def _load_quads(row: Row, first: Int32, offsets: Any, inside: Boolean, scores: cute.Tensor) -> None:
    """Four runs of four scores, at `first` plus each offset. Unless all are `inside` the range, -inf fills in."""
    address = row.address + Int64(first) * 4
    if inside & ((row.address & 15) == 0):
        for quad in cutlass.range_constexpr(4):
            four = ptx.load_quad(address + Int64(offsets[quad]) * 4)
            for i in cutlass.range_constexpr(4):
                scores[4 * quad + i] = four[i]
    else:
        for slot in cutlass.range_constexpr(SLOTS):
            offset = offsets[slot // 4] + slot % 4
            scores[slot] = ptx.load_if_below(
                address + Int64(offset) * 4, first - row.start + offset, row.end - row.start
            )


def load_chunk(row: Row, chunk: Int32, scores: cute.Tensor) -> None:
    first = column_at(row, chunk, 0, 0)
    inside = (first >= row.start) & (first + CHUNK <= row.end)
    _load_quads(row, first + 4 * cute.arch.lane_idx(), (0, 128, 256, 384), inside, scores)


def load_sample(row: Row, scores: cute.Tensor) -> None:
    """A quad from the middle of each 128th of the range. Each lane gets one from every quarter."""
    length, lane = row.end - row.start, cute.arch.lane_idx()
    first = (row.start + ptx.high_product(length, (2 * lane + 1) << 24)) & -4
    _load_quads(row, first, [quarter * ((length >> 2) & -4) for quarter in range(4)], length >= 1024, scores)


def _ordered(bits: Int32) -> Int32:
    """Turns a float's bits into an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _key(score: Float32) -> Int32:
    return _ordered(ptx.bits_of(score))


def _choose(condition: Boolean, yes: Any, no: Any) -> Any:
    return type(yes)(cutlass.select_(condition, yes, type(yes)(no)))


@cute.jit
def guess_window(row: Row, k: Int32, sample: cute.Tensor, words: cute.Tensor) -> None:
    """One warp writes a window that starts below the k-th best score and ends above it, all but certainly.

    It starts at the lowest of the 32 lanes' maxima. The longer the row is beside k, the more samples go into each
    maximum, and the fewer scores are counted at all. For independent scores it starts too high once in 100,000 rows.
    """
    never = Float32(-math.inf)
    spaced = [ptx.larger(sample[4 * quad], never) for quad in range(4)]
    best_of_4 = functools.reduce(ptx.larger, spaced)
    best_of_8 = functools.reduce(ptx.larger, [sample[slot] for slot in range(2, SLOTS, 4)], best_of_4)
    best_of_16 = ptx.larger(best_of_8, functools.reduce(ptx.larger, [sample[slot] for slot in range(1, SLOTS, 2)]))
    worst_of_4 = -functools.reduce(ptx.larger, [_choose(score > never, -score, never) for score in spaced])

    # Rows are often masked with -inf, so their length is judged from the sample too.
    eligible = cute.arch.warp_redux_sync(sum(Int32(score > never) for score in spaced), "add")
    length = Float32(row.end - row.start) * Float32(eligible) * (1 / 128)
    short = length < 5.0 * Float32(k)
    lane_low = _choose(short, worst_of_4, best_of_4)
    lane_low = _choose(length >= 7.0 * Float32(k), best_of_8, lane_low)
    lane_low = _choose(length >= 14.0 * Float32(k), best_of_16, lane_low)
    low_key = cute.arch.warp_redux_sync(_key(_choose(lane_low > never, lane_low, math.inf)), "min")

    # The runner-up among the lanes stands for the top, so that one outlier does not stretch the window.
    lane_key = _key(best_of_16)
    best_key = cute.arch.warp_redux_sync(lane_key, "max")
    top_key = cute.arch.warp_redux_sync(_choose(lane_key < best_key, lane_key, low_key), "max")
    low, top = ptx.float_of(_ordered(low_key)), ptx.float_of(_ordered(top_key))

    spread = top - low
    low = _choose(short, low - spread, low)
    scale = cute.arch.rcp_approx(top + spread - low)
    bias = -low * scale
    usable = (row.end - row.start > k) & (scale > 0.0) & (bias > never) & (bias < math.inf)
    if cute.arch.lane_idx() == 0:
        words[0] = ptx.bits_of(_choose(usable, scale, FLAT_SCALE))
        words[1] = ptx.bits_of(_choose(usable, bias, 0.5))


def write_sort_key_window(lowest: Int64, highest: Int64, words: cute.Tensor) -> None:
    """Spread the sort keys from `lowest` to `highest` over at most 512 bins. An empty range hides nothing."""
    empty = lowest > highest
    cute.recast_tensor(words, Int64)[1] = _choose(empty, Int64(1), lowest)
    words[4] = _choose(empty, Int32(0), cutlass.max(ptx.highest_bit(highest - lowest) - 8, 0))


def find_bins(row: Row, window: Window, chunk: Int32, scores: cute.Tensor, bins: cute.Tensor) -> None:
    for slot in range(SLOTS):
        if isinstance(window, ScoreWindow):
            bins[slot] = ptx.linear_step(scores[slot], window.scale, window.bias, BIN_0, BINS - 1)
        else:
            excess = ptx.sort_key(scores[slot], column_at(row, chunk, cute.arch.lane_idx(), slot)) - window.low
            steps = cutlass.min(excess >> Int64(window.shift), Int64(BINS - 2))
            bins[slot] = BIN_0 + _choose(excess < 0, Int32(0), Int32(steps) + 1)


def pack_bins(bins: cute.Tensor, pairs: cute.Tensor) -> None:
    """Two bins to a word, in `pairs` (4, 2): word (i, half) has slots 8 * half + i and 4 more."""
    for half in range(2):
        for i in range(4):
            pairs[i, half] = bins[8 * half + i] + bins[8 * half + i + 4] * 0x10000


# A lane's marks for a chunk are one word. Slot s sets bit 2s if it is in the cut's bin, and bit 2s + 1 if it is above.
CONTENDER_BITS = 0x55555555


def _twice(value: float) -> int:
    """A word whose halves both hold `value` as fp16."""
    return struct.unpack("<i", struct.pack("<ee", value, value))[0]


def mark(pairs: cute.Tensor, cut_bin: Int32) -> Int32:
    """clamp((bin - cut + 1) / 2) is 0, 1/2 or 1. Four of those, weighted and added to 1024, make a byte of marks."""
    bias = ptx.fma_halves((BIN_0 + cut_bin) * 0x10001, _twice(-0.5), _twice(0.5))
    sums = [Int32(_twice(1024))] * 2
    for half in range(2):
        for i in range(4):
            side = ptx.fma_halves(pairs[i, half], _twice(0.5), bias, saturate=True)
            sums[half] = ptx.fma_halves(side, _twice(2 * 4**i), sums[half])
    return Int32(cute.arch.prmt(sums[0], sums[1], 0x6420))


def place_of(chunk: Int32) -> Int32:
    """Add a mark's bit number to this, and `column_of_place` gives its column."""
    return chunk << 10 | cute.arch.lane_idx() << 5


def column_of_place(row: Row, place: Int32) -> Int32:
    return column_at(row, (place >> 10) & 0x3FFFFF, (place >> 5) & 31, (place >> 1) & 15)
