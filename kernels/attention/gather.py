"""From a query's lists of slots to rows in shared memory.

The lists are cut into tiles, which are numbered through the first list and on through the extra one. A warp gathers
WARP_ENTRIES rows of a tile. An absent entry's row is filled with zeros, since a weight of 0 would not stop a NaN.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64, select_

from dsv4_cute.kernels.attention.geometry import FP8_DIM, FP8_GROUPS, GROUP, HEAD_DIM, SCALE_BYTES, TILE, VALUE_BYTES
from dsv4_cute.kernels.attention.ptx import (
    copy_bulk_if,
    copy_or_zero,
    multiply_pairs,
    permute_bytes,
    store_shared_if,
    uniform_address,
)
from dsv4_cute.kernels.common.addresses import (
    Indices,
    address_from_lane,
    is_below,
    request_index,
    settle_index,
    words_at,
)
from dsv4_cute.kernels.common.integers import divide_up, split_index
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_bf16
from dsv4_cute.kernels.common.ptx.global_memory import load_words
from dsv4_cute.kernels.common.ptx.shared_memory import store_shared

WARP_ENTRIES = 16
ROW_LANES = 8  # that share a row, so that a warp takes four rows at a time
ROW_PASSES = WARP_ENTRIES * ROW_LANES // 32


class Source(NamedTuple):
    """A cache, and each query's list of slots in it. Strides are in bytes."""

    cache: Int64
    stride: Int64  # from page to page, or from row to row of a bf16 matrix
    page_entries: Int32  # 0 for a bf16 matrix
    entries: Int32
    slots: Int64
    slots_stride: Int64
    slot_bytes: Int32
    width: Int32
    lengths: Int64
    length_bytes: Int32


def source_argument() -> tuple[Any, ...]:
    return tuple(kind(0) for kind in Source.__annotations__.values())


class Lists(NamedTuple):
    """One query's two lists."""

    first: Source
    extra: Source
    token: Int32
    first_length: Int32
    extra_length: Int32


class Rows(NamedTuple):
    """Where lane i's entry, number i % 16 of its warp, lies. Bit i of `present` says whether it exists."""

    values: Int64
    scales: Int64
    present: Int32
    paged: Boolean


class Loaded(NamedTuple):
    """A lane's part of one pass's paged entry, in registers."""

    codes: list[list[Int32]]
    turned: list[Int32]


def lists_of(first: Source, extra: Source, token: Int32) -> Lists:
    """The widths stand in for the lengths, which `request_slot` does not need."""
    return Lists(first, extra, token, first.width, extra.width)


def request_lengths(lists: Lists) -> list[list[Int32]]:
    sources = lists.first, lists.extra
    return [request_index(Indices(s.lengths, s.length_bytes), lists.token, default=s.width) for s in sources]


def with_lengths(lists: Lists, requested: list[list[Int32]]) -> Lists:
    def length(source: Source, words: list[Int32]) -> Int32:
        given = settle_index(Indices(source.lengths, source.length_bytes), words)
        return cutlass.max(cutlass.min(given, source.width), 0)

    return Lists(*lists[:3], length(lists.first, requested[0]), length(lists.extra, requested[1]))


def count_tiles(lists: Lists) -> Int32:
    """Up to the last tile that may hold an entry."""
    with_extra = divide_up(lists.first.width, TILE) + divide_up(lists.extra_length, TILE)
    return Int32(select_(lists.extra_length > 0, with_extra, divide_up(lists.first_length, TILE)))


def _place(lists: Lists, tile: Int32, warp: Int32) -> tuple[Source, Int32, Int32]:
    """The tile's source, this lane's column in that list, and the list's length."""
    first_tiles = divide_up(lists.first.width, TILE)

    def either(of_first: Any, of_extra: Any) -> Any:
        return type(of_first)(select_(tile < first_tiles, of_first, of_extra))

    column = either(tile, tile - first_tiles) * TILE + warp * WARP_ENTRIES + (cute.arch.lane_idx() & WARP_ENTRIES - 1)
    return Source(*map(either, lists.first, lists.extra)), column, either(lists.first_length, lists.extra_length)


def request_slot(lists: Lists, tile: Int32, warp: Int32) -> list[Int32]:
    """Start loading this lane's slot. It does not wait for the length, which `locate` applies."""
    source, column, _ = _place(lists, tile, warp)
    slots = Indices(source.slots + Int64(lists.token) * source.slots_stride, source.slot_bytes)
    return request_index(slots, column, column < source.width)


def locate(lists: Lists, tile: Int32, warp: Int32, requested: list[Int32]) -> Rows:
    source, column, length = _place(lists, tile, warp)
    slot = settle_index(Indices(source.slots, source.slot_bytes), requested)
    present = (column < length) & is_below(slot, source.entries)
    page_number, entry = split_index(slot * Int32(present), cutlass.max(source.page_entries, 1))
    page = source.cache + Int64(page_number) * source.stride
    scales = page + Int64(source.page_entries) * VALUE_BYTES + Int64(entry) * SCALE_BYTES
    return Rows(page + Int64(entry) * VALUE_BYTES, scales, cute.arch.vote_ballot_sync(present), source.page_entries > 0)


def _pass_row(number: int) -> Int32:
    """The row that this lane helps with in a pass."""
    return (cute.arch.lane_idx() >> 3) + number * (32 // ROW_LANES)


def _pass(rows: Rows, number: int) -> tuple[Int32, Int64, Boolean]:
    """That row, the address of its values, and whether it is present."""
    row = _pass_row(number)
    return row, address_from_lane(rows.values, row), rows.present >> row & 1 != 0


def _copy_scales(rows: Rows, to: Int32, row_bytes: int) -> None:
    lane = cute.arch.lane_idx()
    present = rows.present >> lane & 1 != 0
    copy_or_zero(to + lane * row_bytes + VALUE_BYTES, rows.scales, SCALE_BYTES, present, lane < WARP_ENTRIES)


def copy_packed_by_tma(rows: Rows, to: Int32, row_bytes: int, barrier: Int32) -> Int32:
    """Start copying paged entries as they are stored, each with its scales behind its values.

    Returns the bytes that `barrier` must expect. The scales are too short for TMA, and go by `cp.async`.
    """
    _copy_scales(rows, to, row_bytes)
    return copy_values_by_tma(rows, to, row_bytes, barrier)


@cute.jit
def copy_values_by_tma(rows: Rows, to: Int32, row_bytes: cutlass.Constexpr, barrier: Int32) -> Int32:
    """The same without the scales."""
    if rows.present == -1:  # a predicate on each copy would double the instructions
        _copy_rows(rows, to, row_bytes, barrier, -1)
    else:
        _copy_rows(rows, to, row_bytes, barrier, rows.present)
        _clear_absent(rows, to, row_bytes)
    return (cute.arch.popc(rows.present) >> 1) * VALUE_BYTES  # two lanes vote for each entry


def _copy_rows(rows: Rows, to: Int32, row_bytes: int, barrier: Int32, present: Any) -> None:
    for i in range(WARP_ENTRIES):
        copy_bulk_if(to + i * row_bytes, uniform_address(rows.values, i), VALUE_BYTES, barrier, present >> i & 1 != 0)


def _clear_absent(rows: Rows, to: Int32, row_bytes: int) -> None:
    lane = cute.arch.lane_idx()
    half_row = to + (lane & WARP_ENTRIES - 1) * row_bytes + (lane >> 4) * (VALUE_BYTES // 2)
    for offset in range(0, VALUE_BYTES // 2, 16):
        store_shared_if(half_row + offset, [Int32(0)] * 4, rows.present >> lane & 1 == 0)
    fence_before_async_copy()


# Below, `place(row, group)` is where this lane's 16 bytes of a row's 64 bf16 channels go.
Place = Callable[[Int32, int], Int32]


def copy_bf16(rows: Rows, place: Place) -> None:
    """Start copying rows of a bf16 matrix."""
    start = Int64((cute.arch.lane_idx() & ROW_LANES - 1) * 16)
    for row, values, present in (_pass(rows, i) for i in range(ROW_PASSES)):
        for group in range(HEAD_DIM // GROUP):
            copy_or_zero(place(row, group), values + start + 2 * GROUP * group, 16, present)


def load_scales(rows: Rows) -> list[Int32]:
    """Those of this lane's own entry. Nothing is read from a bf16 matrix, here or in `load_pass`."""
    return load_words(words_at(rows.scales), 2, rows.paged & (rows.present >> cute.arch.lane_idx() & 1 != 0))


def load_pass(rows: Rows, number: int) -> Loaded:
    _, values, present = _pass(rows, number)
    part, wanted = Int64(cute.arch.lane_idx() & ROW_LANES - 1), rows.paged & present
    codes = [load_words(words_at(values + part * 8 + GROUP * group), 2, wanted) for group in range(FP8_GROUPS)]
    return Loaded(codes, load_words(words_at(values + part * 16 + FP8_DIM), 4, wanted))


def store_widened(loaded: Loaded, own_scales: list[Int32], number: int, place: Place) -> None:
    """A pass's entries as bf16. The scales are powers of two, so this is exact."""
    row = _pass_row(number)
    scales = [cute.arch.shuffle_sync(word, row) for word in own_scales]
    for group, words in enumerate(loaded.codes):
        scale = permute_bytes(scales[group // 4], 0x4040 + 0x0101 * (group % 4)) << 7  # twice, as bf16
        pairs = [multiply_pairs(pair, scale, "bf16") for word in words for pair in e4m3_to_bf16(word)]
        store_shared(place(row, group), pairs)
    store_shared(place(row, FP8_GROUPS), loaded.turned)
