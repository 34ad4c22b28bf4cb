"""Which keys each block of a score kernel takes.

Neighbouring queries of one sequence form a group, and a group's span is the run of key tiles that any of them sees.
All spans are laid end to end and cut into equal shares, one a block. Every block works this out for itself, so ragged
lengths are balanced with no planning launch, and no block waits for another.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.barriers import any_in_block
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.ptx.global_memory import load_entry
from dsv4_cute.kernels.common.ptx.scheduling import uniform
from dsv4_cute.kernels.common.ptx.shuffle import warp_scan
from dsv4_cute.kernels.indexer.geometry import MAX_KEYS, PAGE_KEYS

_TILE_SHIFT = PAGE_KEYS.bit_length() - 1


class Ranges(NamedTuple):
    """The keys that each query sees. `starts` and `ends` are addresses of int32 arrays, or 0 for no bound."""

    starts: Int64
    ends: Int64
    first_key: Int32  # the key in column 0 of the scores
    columns: Int32


class Groups(NamedTuple):
    """The groups of one launch, numbered from 0. Dense keys count as one sequence."""

    first: Int32  # how many groups earlier launches took
    number: Int32
    sequence_rows: Int32


class Grouping(NamedTuple):
    """What is known of the groups when compiling."""

    rows: int
    paged: bool
    one_per_sequence: bool
    setup: int  # starting a group takes about as long as this many tiles


class Spans(NamedTuple):
    """In shared memory, for each group: its first tile, and its cost, which is its setup plus its tiles, or 0."""

    first: cute.Tensor
    costs: cute.Tensor


class Share(NamedTuple):
    """What a block has still to do: from the start of `group`, it skips a cost of `skip` and takes one of `left`."""

    group: Int32
    skip: Int32
    left: Int32


def visible_columns(ranges: Ranges, row: Int32) -> tuple[Int32, Int32]:
    """The columns [low, high) that a query sees, whatever its start and end hold."""
    return _clamp(ranges, *_bounds(ranges, row))


def _bounds(ranges: Ranges, row: Int32) -> tuple[Int32, Int32]:
    return load_entry(ranges.starts, row), load_entry(ranges.ends, row, MAX_KEYS)


def _clamp(ranges: Ranges, start: Int32, end: Int32) -> tuple[Int32, Int32]:
    last_key = ranges.first_key + ranges.columns
    low = cutlass.min(cutlass.max(start, ranges.first_key), last_key)
    high = cutlass.min(cutlass.max(end, low), last_key)
    return low - ranges.first_key, high - ranges.first_key


def locate(groups: Groups, group: Int32, grouping: Grouping) -> tuple[Int32, Int32, Int32]:
    """A group's sequence, its first row, and the end of that sequence's rows."""
    sequence, place = Int32(0), groups.first + group
    if grouping.one_per_sequence:
        sequence, place = place, Int32(0)
    elif grouping.paged:
        sequence, place = split_index(place, cute.ceil_div(groups.sequence_rows, grouping.rows))
    first_row = sequence * groups.sequence_rows
    return sequence, first_row + place * grouping.rows, first_row + groups.sequence_rows


@cute.jit
def plan(spans: Spans, ranges: Ranges, groups: Groups, grouping: cutlass.Constexpr) -> Share:
    """Fill `spans`, and find this block's share. The whole block calls this."""
    for group in cutlass.range(cute.arch.thread_idx()[0], groups.number, block_threads(), unroll=1):
        first, cost = _span(ranges, groups, group, grouping)
        spans.first[group], spans.costs[group] = first, cost
    cute.arch.sync_threads()
    return _find_share(spans, groups)


@cute.jit
def is_stale(spans: Spans, ranges: Ranges, groups: Groups, grouping: cutlass.Constexpr) -> Boolean:
    """Whether the bounds now give other spans. The whole block calls this, and may then plan again."""
    differs = Boolean(False)
    for group in cutlass.range(cute.arch.thread_idx()[0], groups.number, block_threads(), unroll=1):
        first, cost = _span(ranges, groups, group, grouping)
        differs = differs | (first != spans.first[group]) | (cost != spans.costs[group])
    return uniform(Int32(any_in_block(differs))) != 0


@cute.jit
def _span(ranges: Ranges, groups: Groups, group: Int32, grouping: cutlass.Constexpr) -> tuple[Int32, Int32]:
    _, first_row, end_row = locate(groups, group, grouping)
    bounds = [_bounds(ranges, cutlass.min(first_row + i, end_row - 1)) for i in range(grouping.rows)]
    lowest, highest = Int32(MAX_KEYS), Int32(0)
    for i in cutlass.range_constexpr(grouping.rows):
        low, high = _clamp(ranges, *bounds[i])
        if low < high:
            lowest, highest = cutlass.min(lowest, low), cutlass.max(highest, high)
    first, end = lowest >> _TILE_SHIFT, (highest + PAGE_KEYS - 1) >> _TILE_SHIFT
    return first, Int32(highest > 0) * (grouping.setup + end - first)


@cute.jit
def _find_share(spans: Spans, groups: Groups) -> Share:
    """Each warp by itself: a lane adds up a run of groups, and the warp finds the run where the share begins."""
    lane = cute.arch.lane_idx()
    run = (groups.number + 31) >> 5 | 1  # odd, to spread the lanes over the banks
    own = Int32(0)
    for group in cutlass.range(lane * run, cutlass.min(lane * run + run, groups.number), unroll=1):
        own += spans.costs[group]
    through = warp_scan(own)

    share, extra = split_index(cute.arch.shuffle_sync(through, 31), cute.arch.grid_dim()[0])
    block = cute.arch.block_idx()[0]
    begin = block * share + cutlass.min(block, extra)
    lanes_before = cute.arch.popc(cute.arch.vote_ballot_sync(through <= begin))
    skip = begin - cute.arch.shuffle_sync(through - own, lanes_before & 31)
    return Share(uniform(lanes_before * run), uniform(skip), uniform(share + Int32(block < extra)))


def next_segment(spans: Spans, share: Share, grouping: Grouping) -> tuple[Int32, Int32, Share]:
    """A share's part in its first group, as a first tile and a count (maybe not positive), and the rest."""
    first, cost = (uniform(table[share.group]) for table in spans)
    taken = cutlass.min(cutlass.max(cost - share.skip, 0), share.left)
    begin, end = cutlass.max(share.skip - grouping.setup, 0), share.skip + taken - grouping.setup
    rest = Share(share.group + 1, cutlass.max(share.skip - cost, 0), share.left - taken)
    return first + begin, end - begin, rest
