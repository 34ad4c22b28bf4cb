"""The producer warpgroup: it walks this block's tiles and fills the ring.

One warp alone cannot issue copies as fast as the consumers empty stages. So each of the four fetches one unit,
and a share of the rows of that unit's step.
"""

import math
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from dsv4_cute.kernels.common.gemm.layout import FACTOR_BYTES
from dsv4_cute.kernels.common.gemm.ring import PRODUCERS_BARRIER, Ring, Tile, computed_once
from dsv4_cute.kernels.common.gemm.schedule import Offsets, Survey, copy_ends, divide, divide_up, locate, survey
from dsv4_cute.kernels.common.gemm.tiling import PANEL_BYTES, SCALE_STEPS
from dsv4_cute.kernels.common.ptx.shared_memory import (
    cache_policy,
    copy_bulk,
    copy_word,
    hold_until_words_arrive,
    prefetch_bulk,
)

_EARLY_STAGES = 6  # about what memory can deliver between two kernels


class Inputs(NamedTuple):
    x: cute.Tensor  # as TMA coordinates
    row_scales: cute.Tensor
    weights: cute.Tensor  # (E, slabs, steps, bytes)
    factors: cute.Tensor
    offsets: Offsets
    settled: Int32  # not 0: the previous kernel does not write the offsets


def panel_layout(dtype: Any, rows: int) -> cute.ComposedLayout:
    """`rows` rows of one panel, with the 128-byte swizzle."""
    columns = PANEL_BYTES * 8 // dtype.width
    plain = cute.make_layout((rows, columns), stride=(columns, 1))
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, plain)


class Producer:
    def __init__(self, ring: Ring) -> None:
        self.ring = ring
        self.tiling = ring.tiling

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
        turn, found = Int32(0), Survey(*[Int32(0) for _ in Survey._fields])
        for certain in cutlass.range(2, unroll=1):
            if certain == 1:
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
            if (certain == 0) | (inputs.settled == 0):
                cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)
                copy_ends(inputs.offsets, self.ring.ends(), 128)
                cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)
                found = survey(self.ring.ends(), inputs.offsets.experts, t.width)

            # A last wave that would leave most blocks idle is cut into parts of fewer slabs.
            tiles = found.row_tiles * columns
            whole_tiles, halvings = divide(tiles, workers) * workers, Int32(0)
            if cutlass.const_expr(not t.quantize_out):
                for i in cutlass.range_constexpr(1, math.gcd(t.groups // t.splits, 4).bit_length()):
                    halvings += Int32((tiles - whole_tiles) << i <= workers)
            items = whole_tiles + ((tiles - whole_tiles) << halvings)

            for item in cutlass.range(worker, items if certain == 1 else min(items, workers), workers, unroll=1):
                index, skipped, share = item, (cute.arch.block_idx()[0] - worker * t.cluster) * t.slabs, Int32(t.slabs)
                if item >= whole_tiles:
                    index, share = whole_tiles + (worker >> halvings), share >> halvings
                    skipped += (worker & ((1 << halvings) - 1)) * share
                tile, slab_index, reused = self._tile(inputs, found, index, columns, skipped, share)
                if certain == 1:
                    turn = self._load_tile(atom, inputs, tile, slab_index, reused, slab, split, turn)
                elif (slab < tile.slabs) & (split == 0):
                    count = min(_EARLY_STAGES * t.splits, inputs.weights.shape[2]) * t.unit_bytes
                    prefetch_bulk(self._slab_address(inputs, slab_index + slab), count)

        stage, phase = self.ring.place(turn)
        self.ring.wait_empty(stage, phase)
        self.ring.write_header(stage, Tile(Int32(0), Int32(0), Int32(0), Int32(0)), warp)
        self.ring.publish(stage, Int32(0))
        return found.rows

    def _tile(
        self, inputs: Inputs, found: Survey, index: Int32, columns: Int32, skipped: Int32, share: Int32
    ) -> tuple[Tile, Int32, Int32]:
        """A tile, the index of its first slab among all experts', and whether other tiles read the same weights."""
        t, slabs = self.tiling, inputs.weights.shape[1]
        expert, first_row, rows, column, row_tiles = locate(self.ring.ends(), found, index, columns, t.widths)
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
        turn: Int32,
    ) -> Int32:
        """Returns the next tile's first turn."""
        t = self.tiling
        steps, warp, sharers = inputs.weights.shape[2], slab * t.splits + split, 4 // t.splits
        boxes = divide_up(tile.rows, t.box_rows)
        unit_bytes = t.unit_bytes * Int32(slab < tile.slabs)
        count = divide_up(boxes - slab, sharers) * (t.panels_per_step * t.box_rows * PANEL_BYTES) + unit_bytes
        count, unit_bytes, boxes = [computed_once(value) for value in (count, unit_bytes, boxes)]
        source = self._slab_address(inputs, slab_index + slab) + split * t.unit_bytes
        # Weights that are read once must not push the rows, the offsets and this code out of L2.
        policy = cache_policy(keep=reused)

        stage, phase = self.ring.place(turn)
        self.ring.wait_empty(stage, phase)
        self.ring.write_header(stage, tile, warp)
        for step in cutlass.range(split, steps + split, t.splits, unroll=1):
            data, full = self.ring.data(stage), self.ring.full(stage)
            if t.splits == 1 or step < steps:
                if unit_bytes > 0:
                    copy_bulk(data + t.units_at + warp * t.unit_bytes, source, t.unit_bytes, full.toint(), policy)
                for box in cutlass.range(slab, boxes, sharers, unroll=1):
                    to = data + split * (t.panels_per_step * t.panel_bytes) + box * (t.box_rows * PANEL_BYTES)
                    self._load_box(atom, inputs.x, tile.first_row + box * t.box_rows, step, to, full)
            if cutlass.const_expr(t.fp8):
                if (step - split) & (SCALE_STEPS - 1) == 0:
                    self._load_scales(inputs.row_scales, tile, step - split, turn * t.splits, full)
            self.ring.publish(stage, count if t.splits == 1 or step < steps else Int32(0))
            source += t.splits * t.unit_bytes
            stage, phase = self.ring.advance(stage, phase)
            self.ring.wait_empty(stage, phase)

        self.ring.write_header(stage, tile, warp)
        count = tile.slabs * FACTOR_BYTES if warp == 0 else Int32(0)
        if count > 0:
            source = inputs.factors.iterator.toint() + Int64(slab_index) * FACTOR_BYTES
            copy_bulk(self.ring.data(stage), source, count, self.ring.full(stage).toint(), policy)
        self.ring.publish(stage, count)
        return turn + divide_up(steps, t.splits) + 1

    @cute.jit
    def _load_scales(self, scales: cute.Tensor, tile: Tile, first_step: Int32, serial: Int32, full: Any) -> None:
        """The FP8 row scales of several steps. Each sector that a copy reads costs it one access to shared memory,
        which the main loop is short of: so neighbouring lanes take one row's steps.
        """
        thread, steps = cute.arch.thread_idx()[0] & 127, scales.shape[1]
        step, token = first_step + (thread & (SCALE_STEPS - 1)), divide(thread, SCALE_STEPS)
        if step < steps:
            # Within each 16 rows, the four that a consumer thread sums lie side by side.
            to = self.ring.row_scales(serial + step) + ((token & 6) * 2 + (token >> 2 & 2) + (token & 1)) * 4
            source = scales.iterator.toint() + (Int64(tile.first_row + token) * steps + step) * 4
            for _ in cutlass.range(token, tile.rows, 16, unroll=1):
                copy_word(to, source)
                to, source = to + 16 * 4, source + 16 * 4 * steps
        hold_until_words_arrive(full.toint())

    def _load_box(self, atom: cute.CopyAtom, x: cute.Tensor, row: Int32, step: Int32, to: Int32, full: Any) -> None:
        """One box of rows in each panel of a step. Other experts' rows may come along; past T and K come zeros."""
        t, dtype = self.tiling, atom.value_type
        box = panel_layout(dtype, t.box_rows)
        pointer = cute.recast_ptr(cute.make_ptr(dtype, to, cutlass.AddressSpace.smem, assumed_align=1024), box.inner)
        panels = cute.make_layout(t.panels_per_step, stride=t.panel_bytes * 8 // dtype.width)
        from_boxes = cute.local_tile(cute.domain_offset((row, 0), x), box.outer.shape, (0, None))
        # (box, panels) on both sides
        to_boxes, from_boxes = cpasync.tma_partition(
            atom,
            0,
            cute.make_layout(1),
            cute.make_tensor(pointer, cute.prepend(panels, box.outer)),
            cute.group_modes(from_boxes, 0, 2),
        )
        for panel in range(t.panels_per_step):
            cute.copy(atom, from_boxes[None, step * t.panels_per_step + panel], to_boxes[None, panel], tma_bar_ptr=full)
