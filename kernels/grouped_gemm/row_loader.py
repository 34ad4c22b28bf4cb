"""The producer's work on the rows of x: their values, their FP8 scales and their factors.

Rows that are already sorted by expert come as TMA boxes. Otherwise `sources` says which row of x each sorted row is,
and the producer gathers them with `cp.async`, which spares the expert layer writing a sorted copy and reading it back.
Both ways fill the same swizzled panels.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.ptx.async_copy import copy_4_bytes, hold_until_copies_arrive
from dsv4_cute.kernels.common.ptx.global_memory import load_entry
from dsv4_cute.kernels.common.ptx.inline import effect
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.grouped_gemm.stages import PRODUCERS_BARRIER, Stages, Tile
from dsv4_cute.kernels.grouped_gemm.tiling import GATHER_ROWS, PANEL_BYTES, SCALE_K_TILES


class Rows(NamedTuple):
    boxes: cute.Tensor  # x, as TMA coordinates
    x: cute.Tensor
    sources: Int64  # the address of an int32 for each sorted row, or 0 if x is sorted
    scales: cute.Tensor  # (rows of x, k-tiles) if the plan has group scales; else factors, (rows of x or 1, 1)
    has_factors: Int32


def panel_layout(dtype: Any, rows: int) -> cute.ComposedLayout:
    """`rows` rows of one panel, with the 128-byte swizzle."""
    columns = PANEL_BYTES * 8 // dtype.width
    plain = cute.make_layout((rows, columns), stride=(columns, 1))
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, plain)


def copy_row_chunk(to: Int32, source: Int64, valid: Any) -> None:
    """Start copying 16 bytes to shared memory, past L1; zeros if not `valid`, and then nothing is read."""
    effect(
        "{.reg .pred p; setp.eq.b32 p, $2, 0; cp.async.cg.shared.global [$0], [$1], 16, p;}", to, source, Int32(valid)
    )


class RowLoader:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.tiling = stages.tiling

    def load_box(self, atom: cute.CopyAtom, x: cute.Tensor, row: Int32, k_tile: Int32, to: Int32, full: Any) -> None:
        """One box of rows in each panel of a k-tile. Other experts' rows may come along; past T and K come zeros."""
        t, dtype = self.tiling, atom.value_type
        box = panel_layout(dtype, t.box_rows)
        pointer = cute.recast_ptr(cute.make_ptr(dtype, to, cutlass.AddressSpace.smem, assumed_align=1024), box.inner)
        panels = cute.make_layout(t.panels_per_k_tile, stride=t.panel_bytes * 8 // dtype.width)
        from_boxes = cute.local_tile(cute.domain_offset((row, 0), x), box.outer.shape, (0, None))
        # (box, panels) on both sides
        to_boxes, from_boxes = cpasync.tma_partition(
            atom,
            0,
            cute.make_layout(1),
            cute.make_tensor(pointer, cute.prepend(panels, box.outer)),
            cute.group_modes(from_boxes, 0, 2),
        )
        for panel in range(t.panels_per_k_tile):
            cute.copy(
                atom, from_boxes[None, k_tile * t.panels_per_k_tile + panel], to_boxes[None, panel], tma_bar_ptr=full
            )

    @cute.jit
    def list_sources(self, rows: Rows, tile: Tile) -> None:
        """Keep the tile's rows of x in shared memory, with -1 past its last. The whole warpgroup calls this."""
        cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)  # the last tile's list has been read
        for first in cutlass.range_constexpr(0, self.tiling.sources_bytes // 4, 128):
            token = first + (cute.arch.thread_idx()[0] & 127)
            if token < self.tiling.sources_bytes // 4:
                array = Int64(cutlass.select_(token < tile.rows, rows.sources, Int64(0)))
                store_shared(self.stages.sources() + token * 4, [load_entry(array, tile.first_row + token, -1)])
        cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)

    @cute.jit
    def gather(self, rows: Rows, tile: Tile, sharer: Int32, k_tile: Int32, panels: Int32, full: Any) -> None:
        """This warp's share of the listed rows, for one k-tile. Past K and past the last row come zeros.

        Eight lanes copy one row's 128 bytes in a panel, and take four neighbouring rows in turn.
        """
        t, lane = self.tiling, cute.arch.lane_idx()
        row_bytes = rows.x.shape[1] * (rows.x.element_type.width // 8)
        column = k_tile * (t.panels_per_k_tile * PANEL_BYTES) + (lane & 7) * 16
        for group in cutlass.range(sharer * GATHER_ROWS, tile.rows, GATHER_ROWS * 4 // t.splits, unroll=1):
            first = group + ((lane >> 3) * 4 & (min(t.width, GATHER_ROWS) - 1))
            to = panels + first * PANEL_BYTES + ((lane & 7) ^ (first & 4)) * 16
            sources = load_shared(self.stages.sources() + first * 4, 4)
            for i in cutlass.range_constexpr(4):
                source = rows.x.iterator.toint() + Int64(sources[i]) * Int64(row_bytes) + column
                for panel in cutlass.range_constexpr(t.panels_per_k_tile):
                    swizzled = (to ^ i * 16) + (i * PANEL_BYTES + panel * t.panel_bytes)
                    valid = (column + panel * PANEL_BYTES < row_bytes) & (sources[i] >= 0)
                    copy_row_chunk(swizzled, source + panel * PANEL_BYTES, valid)
        hold_until_copies_arrive(full.toint())

    @cute.jit
    def _row_of_x(self, rows: Rows, tile: Tile, token: Int32) -> Int32:
        row = tile.first_row + token
        if rows.sources != 0:
            row = load_shared(self.stages.sources() + token * 4, 1)[0]
        return row

    @cute.jit
    def load_scales(self, rows: Rows, tile: Tile, first_k_tile: Int32, serial: Int32, full: Any) -> None:
        """The FP8 scales of several k-tiles. Each sector that a copy reads costs it one access to shared memory,
        which the main loop is short of: so neighbouring lanes take one row's k-tiles.
        """
        thread, k_tiles = cute.arch.thread_idx()[0] & 127, rows.scales.shape[1]
        k_tile, first = first_k_tile + (thread & (SCALE_K_TILES - 1)), divide(thread, SCALE_K_TILES)
        if k_tile < k_tiles:
            # Within each 16 rows, the four whose accumulators a consumer thread holds lie side by side.
            to = self.stages.row_scales(serial + k_tile) + ((first & 6) * 2 + (first >> 2 & 2) + (first & 1)) * 4
            column = rows.scales.iterator.toint() + k_tile * 4
            for token in cutlass.range(first, tile.rows, 16, unroll=1):
                copy_4_bytes(to, column + Int64(self._row_of_x(rows, tile, token)) * Int64(4 * k_tiles))
                to += 16 * 4
        hold_until_copies_arrive(full.toint())

    @cute.jit
    def load_factors(self, rows: Rows, tile: Tile, to: Int32, full: Any) -> None:
        """A factor for each row, for the epilogue."""
        for token in cutlass.range(cute.arch.thread_idx()[0] & 127, tile.rows, 128, unroll=1):
            row = cutlass.min(self._row_of_x(rows, tile, token), rows.scales.shape[0] - 1)
            copy_4_bytes(to + token * 4, rows.scales.iterator.toint() + Int64(row) * 4)
        hold_until_copies_arrive(full.toint())
