"""From a warpgroup's products of keys and heads to stored scores: the ReLU, the weights, and the sum over heads.

A thread holds two keys, 8 apart, and two neighbours of every 8 columns; the four lanes of a quad share their keys.
The queries' heads are cut into runs, and each bundle of four runs is interleaved along the columns, two heads at a
time, so that a lane gets one whole run. Where there are four queries a run is a query, and no lane needs another's
sum. Otherwise it is a quarter of one, and the quad adds up by shuffles.

Both ways add the same quarters in the same order, so a score has the same bits in every form of the kernel.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64

from dsv4_cute.kernels.indexer.ptx import add_weighted_relu, hold_address, store_score, zero_after


class Columns(NamedTuple):
    """How a warpgroup's queries lie along the columns of its product."""

    queries: int
    heads: int

    @property
    def lane_has_query(self) -> bool:
        return self.queries % 4 == 0

    @property
    def run(self) -> int:
        return self.heads if self.lane_has_query else self.heads // 4

    @property
    def bundles(self) -> int:
        return self.queries * self.heads // (4 * self.run)


class OutputRow(NamedTuple):
    address: Int64  # of the score of the thread's first key in tile 0
    keys: Int32  # how many scores there are from there on; none if there is no such query


def _quad_lane() -> Int32:
    return cute.arch.thread_idx()[0] & 3


def own_keys(columns: Columns) -> list[Int32]:
    """The keys of a tile whose scores this thread stores."""
    thread = cute.arch.thread_idx()[0]
    first = (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
    return [first, first + 8] if columns.lane_has_query else [first + 8 * (thread & 1)]


def own_rows(columns: Columns, scores: cute.Tensor, first_row: Int32, end_row: Int32) -> list[OutputRow]:
    """The rows that this thread stores to. After shuffles, each half of a quad has one of every two queries."""
    stride, own = (4, _quad_lane()) if columns.lane_has_query else (2, _quad_lane() >> 1)
    key, rows = own_keys(columns)[0], []
    for first in range(0, columns.queries, stride):
        row = first_row + first + own
        exists = (first + own < columns.queries) & (row < end_row)
        address = hold_address(scores[row, None].iterator + key)
        rows.append(OutputRow(address, Int32(exists) * (scores.shape[1] - key)))
    return rows


def load_own_runs(columns: Columns, table: cute.Pointer, first_row: Int32, end_row: Int32) -> cute.Tensor:
    """From an fp32 table (T, heads), the entries of this thread's columns, as (head of a run, bundle)."""
    entries, row_runs = cute.make_rmem_tensor((columns.run, columns.bundles), Float32), columns.heads // columns.run
    for bundle in range(columns.bundles):
        run = cutlass.min(first_row * row_runs + 4 * bundle + _quad_lane(), end_row * row_runs - 1)
        source = cute.make_tensor(table + cute.assume(Int64(run) * columns.run, divby=4), columns.run)
        cute.autovec_copy(source, entries[None, bundle])
    return entries


def sum_heads(columns: Columns, fragments: Iterable[cute.Tensor], weights: cute.Tensor) -> list[list[Float32]]:
    """From the thread's accumulator fragments, in the order of their columns: a sum for each own row and own key."""
    length, head = columns.heads // 4, 0
    quarters: list[list[Float32]] = []
    for products in fragments:
        for first in range(0, cute.size(products) // 2, length):
            # Each quarter waits for the one before. With only two chains to run, ptxas marks every FMA to yield the
            # scheduler; with more, this warp never yields, and holds up the other warpgroup's wgmma.
            sums = [zero_after(total) for total in quarters[-1]] if quarters else [Float32(0)] * 2
            for i in range(first, first + length):
                for key in range(2):
                    sums[key] = add_weighted_relu(sums[key], weights[head], products[i // 2 * 4 + 2 * key + i % 2])
                head += 1
            quarters.append(sums)

    if columns.lane_has_query:
        queries = (zip(*quarters[i : i + 4], strict=True) for i in range(0, len(quarters), 4))
        return [[(a + b) + (c + d) for a, b, c, d in keys] for keys in queries]
    halves = [_add_across(first, second, 1) for first, second in quarters]
    return [[_add_across(halves[i], halves[min(i + 1, len(halves) - 1)], 2)] for i in range(0, len(halves), 2)]


def store_scores(
    rows: list[OutputRow], first_key: Int32, sums: list[list[Float32]], key_scales: list[Float32], keys_exist: Boolean
) -> None:
    for row, row_sums in zip(rows, sums, strict=True):
        for i, (total, scale) in enumerate(zip(row_sums, key_scales, strict=True)):
            score = Float32(cutlass.select_(keys_exist, total * scale, Float32(-math.inf)))
            store_score(row.address + Int64(first_key) * 4, 32 * i, score, first_key < row.keys - 8 * i)


def _add_across(first: Float32, second: Float32, distance: int) -> Float32:
    """Of two lanes `distance` apart, the lower gets the sum of their `first`, and the higher that of their `second`."""
    higher = _quad_lane() & distance != 0
    kept, sent = (Float32(cutlass.select_(higher, *pair)) for pair in ((second, first), (first, second)))
    return kept + cute.arch.shuffle_sync_bfly(sent, distance)
