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
from dsv4_cute.kernels.attention.ptx import copy_or_zero, multiply_pairs, permute_bytes
from dsv4_cute.kernels.common.addresses import (
    Indices,
    address_from_lane,
    is_below,
    request_index,
    settle_index,
    words_at,
)
from dsv4_cute.kernels.common.integers import divide_up, split_index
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
    """Paged entries in registers: the scales of the lane's own entry, and its part of each pass's."""

    scales: list[Int32]
    codes: list[list[list[Int32]]]
    turned: list[list[Int32]]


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


def _pass_rows() -> list[Int32]:
    """For each pass, the row that this lane helps with."""
    return [(cute.arch.lane_idx() >> 3) + i * (32 // ROW_LANES) for i in range(ROW_PASSES)]


def _passes(rows: Rows) -> list[tuple[Int32, Int64, Boolean]]:
    """With each of those rows, the address of its values, and whether it is present."""
    return [(row, address_from_lane(rows.values, row), rows.present >> row & 1 != 0) for row in _pass_rows()]


def copy_packed(rows: Rows, to: Int32, row_bytes: int) -> None:
    """Start copying paged entries as they are stored, each with its scales behind its values."""
    lane = cute.arch.lane_idx()
    start = (lane & ROW_LANES - 1) * 16
    for row, values, present in _passes(rows):
        for offset in range(0, VALUE_BYTES, 16 * ROW_LANES):
            active = offset + 16 * ROW_LANES <= VALUE_BYTES or start < VALUE_BYTES - offset
            copy_or_zero(to + row * row_bytes + start + offset, values + Int64(start) + offset, 16, present, active)
    present = rows.present >> lane & 1 != 0
    copy_or_zero(to + lane * row_bytes + VALUE_BYTES, rows.scales, SCALE_BYTES, present, lane < WARP_ENTRIES)


# Below, `place(row, group)` is where this lane's 16 bytes of a row's 64 bf16 channels go.
Place = Callable[[Int32, int], Int32]


def copy_bf16(rows: Rows, place: Place) -> None:
    """Start copying rows of a bf16 matrix."""
    start = Int64((cute.arch.lane_idx() & ROW_LANES - 1) * 16)
    for row, values, present in _passes(rows):
        for group in range(HEAD_DIM // GROUP):
            copy_or_zero(place(row, group), values + start + 2 * GROUP * group, 16, present)


def load_paged(rows: Rows) -> Loaded:
    """Start loading entries for `store_widened`. Nothing is read from a bf16 matrix."""
    lane = cute.arch.lane_idx()
    scales = load_words(words_at(rows.scales), 2, rows.paged & (rows.present >> lane & 1 != 0))
    part, codes, turned = Int64(lane & ROW_LANES - 1), [], []
    for _, values, present in _passes(rows):
        pointers = [words_at(values + part * 8 + GROUP * group) for group in range(FP8_GROUPS)]
        codes.append([load_words(pointer, 2, rows.paged & present) for pointer in pointers])
        turned.append(load_words(words_at(values + part * 16 + FP8_DIM), 4, rows.paged & present))
    return Loaded(scales, codes, turned)


def store_widened(loaded: Loaded, place: Place) -> None:
    """As bf16. The scales are powers of two, so this is exact."""
    for row, codes, turned in zip(_pass_rows(), loaded.codes, loaded.turned, strict=True):
        scales = [cute.arch.shuffle_sync(word, row) for word in loaded.scales]
        for group, words in enumerate(codes):
            scale = permute_bytes(scales[group // 4], 0x4040 + 0x0101 * (group % 4)) << 7  # twice, as bf16
            pairs = [multiply_pairs(pair, scale, "bf16") for word in words for pair in e4m3_to_bf16(word)]
            store_shared(place(row, group), pairs)
        store_shared(place(row, FP8_GROUPS), turned)
