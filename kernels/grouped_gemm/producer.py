"""The producer warpgroup: it walks this block's tiles and fills the pipeline.

One warp alone cannot issue copies as fast as the consumers empty stages. So each of the four fetches one unit,
and a share of the rows of that unit's k-tile.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from dsv4_cute.kernels.common.integers import divide, divide_up
from dsv4_cute.kernels.common.ptx.async_copy import (
    cache_policy,
    copy_4_bytes,
    copy_bulk,
    hold_until_copies_arrive,
    prefetch_bulk,
)
from dsv4_cute.kernels.common.ptx.scheduling import uniform
from dsv4_cute.kernels.grouped_gemm.layout import FACTOR_BYTES
from dsv4_cute.kernels.grouped_gemm.schedule import Offsets, Survey, copy_ends, locate, survey
from dsv4_cute.kernels.grouped_gemm.stages import PRODUCERS_BARRIER, Stages, Tile
from dsv4_cute.kernels.grouped_gemm.tiling import PANEL_BYTES, SCALE_K_TILES

_EARLY_STAGES = 6  # about what memory can deliver between two kernels


class Inputs(NamedTuple):
    x: cute.Tensor  # as TMA coordinates
    row_scales: cute.Tensor
    weights: cute.Tensor  # (E, slabs, k-tiles, bytes)
    factors: cute.Tensor
    offsets: Offsets
    settled: Int32  # not 0: the previous kernel does not write the offsets


def panel_layout(dtype: Any, rows: int) -> cute.ComposedLayout:
    """`rows` rows of one panel, with the 128-byte swizzle."""
    columns = PANEL_BYTES * 8 // dtype.width
    plain = cute.make_layout((rows, columns), stride=(columns, 1))
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, plain)


class Producer:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.tiling = stages.tiling

    @cute.jit
    def run(self, atom: cute.CopyAtom, inputs: Inputs, warp: Int32) -> Int32:
        """Returns how many rows belong to any expert.

        The first pass is a guess, made while the previous kernel may still be writing the offsets: it only asks L2 for
        the first weights, which keeps memory busy between the two kernels.
        """
        t = self.tiling
        slab = divide(warp, t.splits)
        split = warp - slab * t.splits
        workers, worker = divide(cute.arch.grid_dim()[0], t.cluster), divide(cute.arch.block_idx()[0], t.cluster)
        columns = divide_up(inputs.weights.shape[1], t.slabs * t.cluster)
        count, found = Int32(0), Survey(*[Int32(0) for _ in Survey._fields])
        for certain in cutlass.range(2, unroll=1):
            if certain == 1:
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
            if (certain == 0) | (inputs.settled == 0):
                cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)
                copy_ends(inputs.offsets, self.stages.ends(), 128)
                cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)
                found = survey(self.stages.ends(), inputs.offsets.experts, t.width)

            # A last wave that would leave most blocks idle is cut into parts of fewer slabs.
            tiles = found.row_tiles * columns
            whole_tiles, halvings = divide(tiles, workers) * workers, Int32(0)
            if cutlass.const_expr(not t.quantize_out):
                for i in cutlass.range_constexpr(1, math.gcd(t.warpgroups // t.splits, 4).bit_length()):
                    halvings += Int32((tiles - whole_tiles) << i <= workers)
            items = whole_tiles + ((tiles - whole_tiles) << halvings)

            for item in cutlass.range(worker, items if certain == 1 else min(items, workers), workers, unroll=1):
                index, skipped, share = item, (cute.arch.block_idx()[0] - worker * t.cluster) * t.slabs, Int32(t.slabs)
                if item >= whole_tiles:
                    index, share = whole_tiles + (worker >> halvings), share >> halvings
                    skipped += (worker & ((1 << halvings) - 1)) * share
                tile, slab_index, reused = self._tile(inputs, found, index, columns, skipped, share)
                if certain == 1:
                    count = self._load_tile(atom, inputs, tile, slab_index, reused, slab, split, count)
                elif (slab < tile.slabs) & (split == 0):
                    nbytes = min(_EARLY_STAGES * t.splits, inputs.weights.shape[2]) * t.unit_bytes
                    prefetch_bulk(self._slab_address(inputs, slab_index + slab), nbytes)

        stage, phase = self.stages.place(count)
        self.stages.wait_empty(stage, phase)
        self.stages.write_header(stage, Tile(Int32(0), Int32(0), Int32(0), Int32(0)), warp)
        self.stages.publish(stage, Int32(0))
        return found.rows

    def _tile(
        self, inputs: Inputs, found: Survey, index: Int32, columns: Int32, skipped: Int32, share: Int32
    ) -> tuple[Tile, Int32, Int32]:
        """A tile, the index of its first slab among all experts', and whether other tiles read the same weights."""
        t, slabs = self.tiling, inputs.weights.shape[1]
        expert, first_row, rows, column, row_tiles = locate(self.stages.ends(), found, index, columns, t.widths)
        first_slab = column * (t.slabs * t.cluster) + skipped
        tile = Tile(first_row, rows, first_slab, cutlass.max(cutlass.min(share, slabs - first_slab), 0))
        return tile, expert * slabs + first_slab, row_tiles - 1

    def _slab_address(self, inputs: Inputs, slab: Int32) -> Int64:
        return inputs.weights.iterator.toint() + Int64(slab) * (inputs.weights.shape[2] * self.tiling.unit_bytes)

    @cute.jit
    def _load_tile(
        self,
        atom: cute.CopyAtom,
        inputs: Inputs,
        tile: Tile,
        slab_index: Int32,
        reused: Int32,
        slab: Int32,
        split: Int32,
        count: Int32,
    ) -> Int32:
        """Returns the pipeline's count at the next tile."""
        t = self.tiling
        k_tiles, warp, sharers = inputs.weights.shape[2], slab * t.splits + split, 4 // t.splits
        boxes = divide_up(tile.rows, t.box_rows)
        unit_bytes = t.unit_bytes * Int32(slab < tile.slabs)
        nbytes = divide_up(boxes - slab, sharers) * (t.panels_per_k_tile * t.box_rows * PANEL_BYTES) + unit_bytes
        nbytes, unit_bytes, boxes = [uniform(value) for value in (nbytes, unit_bytes, boxes)]
        source = self._slab_address(inputs, slab_index + slab) + split * t.unit_bytes
        # Weights that are read once must not push the rows, the offsets and this code out of L2.
        policy = cache_policy(keep=reused)

        stage, phase = self.stages.place(count)
        self.stages.wait_empty(stage, phase)
        self.stages.write_header(stage, tile, warp)
        for k_tile in cutlass.range(split, k_tiles + split, t.splits, unroll=1):
            data, full = self.stages.data(stage), self.stages.full(stage)
            if t.splits == 1 or k_tile < k_tiles:
                if unit_bytes > 0:
                    copy_bulk(data + t.units_at + warp * t.unit_bytes, source, t.unit_bytes, full.toint(), policy)
                for box in cutlass.range(slab, boxes, sharers, unroll=1):
                    to = data + split * (t.panels_per_k_tile * t.panel_bytes) + box * (t.box_rows * PANEL_BYTES)
                    self._load_box(atom, inputs.x, tile.first_row + box * t.box_rows, k_tile, to, full)
            if cutlass.const_expr(t.fp8):
                if (k_tile - split) & (SCALE_K_TILES - 1) == 0:
                    self._load_scales(inputs.row_scales, tile, k_tile - split, count * t.splits, full)
            self.stages.publish(stage, nbytes if t.splits == 1 or k_tile < k_tiles else Int32(0))
            source += t.splits * t.unit_bytes
            stage, phase = self.stages.advance(stage, phase)
            self.stages.wait_empty(stage, phase)

        self.stages.write_header(stage, tile, warp)
        nbytes = tile.slabs * FACTOR_BYTES if warp == 0 else Int32(0)
        if nbytes > 0:
            source = inputs.factors.iterator.toint() + Int64(slab_index) * FACTOR_BYTES
            copy_bulk(self.stages.data(stage), source, nbytes, self.stages.full(stage).toint(), policy)
        self.stages.publish(stage, nbytes)
        return count + divide_up(k_tiles, t.splits) + 1

    @cute.jit
    def _load_scales(self, scales: cute.Tensor, tile: Tile, first_k_tile: Int32, serial: Int32, full: Any) -> None:
        """The FP8 row scales of several k-tiles. Each sector that a copy reads costs it one access to shared memory,
        which the main loop is short of: so neighbouring lanes take one row's k-tiles.
        """
        thread, k_tiles = cute.arch.thread_idx()[0] & 127, scales.shape[1]
        k_tile, token = first_k_tile + (thread & (SCALE_K_TILES - 1)), divide(thread, SCALE_K_TILES)
        if k_tile < k_tiles:
            # Within each 16 rows, the four that a consumer thread accumulators lie side by side.
            to = self.stages.row_scales(serial + k_tile) + ((token & 6) * 2 + (token >> 2 & 2) + (token & 1)) * 4
            source = scales.iterator.toint() + (Int64(tile.first_row + token) * k_tiles + k_tile) * 4
            for _ in cutlass.range(token, tile.rows, 16, unroll=1):
                copy_4_bytes(to, source)
                to, source = to + 16 * 4, source + 16 * 4 * k_tiles
        hold_until_copies_arrive(full.toint())

    def _load_box(self, atom: cute.CopyAtom, x: cute.Tensor, row: Int32, k_tile: Int32, to: Int32, full: Any) -> None:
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
