"""Which keys each block of a score kernel takes.

Neighbouring queries of one sequence form a group, and a group's span is the run of key tiles that any of them sees.
All spans are laid end to end and cut into equal shares, one a block. Every block works this out for itself, so ragged
lengths are balanced with no planning launch, and no block waits for another.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4_cute.kernels.common.indexer_geometry import MAX_KEYS, PAGE_KEYS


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


class Spans(NamedTuple):
    """In shared memory, for each group: its first tile, and how many follow."""

    first: cute.Tensor
    tiles: cute.Tensor


def optional_array(dtype: type, address: Int64) -> cute.Tensor:
    """The array at `address`. Read it only where the address is not 0."""
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem, assumed_align=4)
    return cute.make_tensor(pointer, cute.make_layout(2**31 - 1))


@cute.jit
def visible_columns(ranges: Ranges, row: Int32) -> tuple[Int32, Int32]:
    """The columns [low, high) that a query sees, whatever its start and end hold."""
    last_key = ranges.first_key + ranges.columns
    start, end = Int32(0), last_key
    if ranges.starts != 0:
        start = optional_array(Int32, ranges.starts)[row]
    if ranges.ends != 0:
        end = optional_array(Int32, ranges.ends)[row]
    low = cutlass.min(cutlass.max(start, ranges.first_key), last_key)
    high = cutlass.min(cutlass.max(end, low), last_key)
    return low - ranges.first_key, high - ranges.first_key


def locate(groups: Groups, group: Int32, group_rows: int) -> tuple[Int32, Int32, Int32]:
    """A group's sequence, its first row, and the end of that sequence's rows."""
    per_sequence = cutlass.Uint32(groups.sequence_rows + group_rows - 1) // group_rows
    number = cutlass.Uint32(groups.first + group)
    sequence, place = Int32(number // per_sequence), Int32(number % per_sequence)
    first_row = sequence * groups.sequence_rows
    return sequence, first_row + place * group_rows, first_row + groups.sequence_rows


@cute.jit
def find_spans(spans: Spans, ranges: Ranges, groups: Groups, group_rows: cutlass.Constexpr) -> None:
    """Fill `spans`. The whole block calls this, and must meet at a barrier before reading them."""
    for group in cutlass.range(cute.arch.thread_idx()[0], groups.number, cute.arch.block_dim()[0], unroll=1):
        _, first_row, end_row = locate(groups, group, group_rows)
        lowest, highest = Int32(MAX_KEYS), Int32(0)
        for i in cutlass.range_constexpr(group_rows):
            low, high = visible_columns(ranges, cutlass.min(first_row + i, end_row - 1))
            if low < high:
                lowest, highest = cutlass.min(lowest, low), cutlass.max(highest, high)
        spans.first[group] = lowest // PAGE_KEYS
        spans.tiles[group] = cutlass.max((highest + PAGE_KEYS - 1) // PAGE_KEYS - lowest // PAGE_KEYS, 0)


@cute.jit
def find_share(spans: Spans, groups: Groups) -> tuple[Int32, Int32, Int32]:
    """This block's share: starting from a group, the tiles to skip and the tiles to take. A whole warp calls this."""
    lane = cute.arch.lane_idx()
    run = (groups.number + 31) // 32 | 1  # the groups that a lane adds up; odd, to spread the lanes over the banks
    own = Int32(0)
    for group in cutlass.range(lane * run, cutlass.min(lane * run + run, groups.number), unroll=1):
        own += spans.tiles[group]
    through = own
    for step in cutlass.range_constexpr(5):
        earlier = cute.arch.shuffle_sync_up(through, 1 << step, mask_and_clamp=0)
        if lane >= 1 << step:
            through += earlier

    total, blocks = cutlass.Uint32(cute.arch.shuffle_sync(through, 31)), cutlass.Uint32(cute.arch.grid_dim()[0])
    share, extra, block = Int32(total // blocks), Int32(total % blocks), cute.arch.block_idx()[0]
    begin = block * share + cutlass.min(block, extra)
    lanes_before = cute.arch.popc(cute.arch.vote_ballot_sync(through <= begin))
    skip = begin - cute.arch.shuffle_sync(through - own, lanes_before & 31)
    return lanes_before * run, skip, share + Int32(block < extra)


def next_segment(spans: Spans, group: Int32, skip: Int32, left: Int32) -> tuple[Int32, Int32, Int32]:
    """The part of a share that lies in one group: its first tile, its tiles (maybe 0), and what is still to skip."""
    first, tiles = (cute.arch.make_warp_uniform(table[group]) for table in spans)
    return first + skip, cutlass.min(cutlass.max(tiles - skip, 0), left), cutlass.max(skip - tiles, 0)
