"""The producer warp: it walks this block's tiles and fills the ring."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from dsv4_cute.kernels.common.gemm.layout import FACTOR_BYTES
from dsv4_cute.kernels.common.gemm.ring import Ring, Tile
from dsv4_cute.kernels.common.gemm.schedule import Offsets, divide, divide_up, locate, survey_tiles
from dsv4_cute.kernels.common.gemm.tiling import PANEL_BYTES, Tiling
from dsv4_cute.kernels.common.ptx.shared_memory import arrive_after_words, copy_bulk, copy_word


def panel_layout(dtype: Any, rows: int) -> cute.ComposedLayout:
    """`rows` rows of one panel, with the 128-byte swizzle."""
    columns = PANEL_BYTES * 8 // dtype.width
    return cute.make_composed_layout(
        cute.make_swizzle(3, 4, 3), 0, cute.make_layout((rows, columns), stride=(columns, 1))
    )


class Producer:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling = tiling
        self.ring = Ring(tiling)

    @cute.jit
    def run(
        self,
        atom: cute.CopyAtom,
        x: cute.Tensor,
        row_scales: cute.Tensor,
        weights: cute.Tensor,
        factors: cute.Tensor,
        offsets: Offsets,
    ) -> None:
        t = self.tiling
        slabs, steps = weights.shape[1], weights.shape[2]
        run, row_tiles = survey_tiles(offsets, t.width)
        columns = divide_up(slabs, t.slabs * t.cluster)
        tiles, workers = row_tiles * columns, divide(cute.arch.grid_dim()[0], t.cluster)
        worker = divide(cute.arch.block_idx()[0], t.cluster)
        rank = cute.arch.block_idx()[0] - worker * t.cluster

        # A last wave that would leave most blocks idle is cut into parts of fewer slabs.
        whole_tiles, halvings = divide(tiles, workers) * workers, Int32(0)
        if cutlass.const_expr(not t.quantize_out):
            for i in cutlass.range_constexpr(1, math.gcd(t.groups // t.splits, 4).bit_length()):
                halvings += Int32((tiles - whole_tiles) << i <= workers)

        stage, phase = Int32(0), Int32(0)
        for item in cutlass.range(worker, whole_tiles + ((tiles - whole_tiles) << halvings), workers, unroll=1):
            index, skipped, share = item, rank * t.slabs, Int32(t.slabs)
            if item >= whole_tiles:
                index, share = whole_tiles + (worker >> halvings), share >> halvings
                skipped += (worker & ((1 << halvings) - 1)) * share
            expert, first_row, rows, column = locate(offsets, run, index, columns, t.widths)
            first_slab = column * (t.slabs * t.cluster) + skipped
            tile = Tile(first_row, rows, first_slab, max(min(share, slabs - first_slab), 0))
            slab = Int64(expert) * slabs + first_slab

            source = weights.iterator.toint() + (slab + cute.arch.lane_idx()) * steps * t.unit_bytes
            for step in cutlass.range(0, steps, t.splits, unroll=1):
                self._load_steps(atom, x, row_scales, source, tile, step, min(steps - step, t.splits), stage, phase)
                stage, phase = self.ring.advance(stage, phase)

            self._open(stage, phase, tile, tile.slabs * FACTOR_BYTES)
            if (cute.arch.lane_idx() == 0) & (tile.slabs > 0):
                source = factors.iterator.toint() + slab * FACTOR_BYTES
                copy_bulk(self.ring.data(stage), source, tile.slabs * FACTOR_BYTES, self.ring.full(stage).toint())
            self._close(stage)
            stage, phase = self.ring.advance(stage, phase)

        self._open(stage, phase, Tile(Int32(0), Int32(0), Int32(0), Int32(0)), Int32(0))
        self._close(stage)

    @cute.jit
    def _open(self, stage: Int32, phase: Int32, tile: Tile, count: Int32) -> None:
        """Wait for a stage to be free, and announce the tile and how many bytes will come."""
        cute.arch.mbarrier_wait(self.ring.empty(stage), phase ^ 1)
        if cute.arch.lane_idx() == 0:
            self.ring.write_header(stage, tile)
            cute.arch.mbarrier_arrive_and_expect_tx(self.ring.full(stage), count)
        cute.arch.sync_warp()

    def _close(self, stage: Int32) -> None:
        """With FP8, every lane arrives too, once the row scales that it fetches are in."""
        if self.tiling.fp8:
            arrive_after_words(self.ring.full(stage).toint())

    @cute.jit
    def _load_steps(
        self,
        atom: cute.CopyAtom,
        x: cute.Tensor,
        row_scales: cute.Tensor,
        source: Int64,
        tile: Tile,
        step: Int32,
        steps: Int32,
        stage: Int32,
        phase: Int32,
    ) -> None:
        """Fill a stage with `steps` steps from `step` on. `source` is the start of this lane's slab."""
        t = self.tiling
        lane, boxes = cute.arch.lane_idx(), divide_up(tile.rows, t.box_rows)
        box_bytes = t.box_rows * PANEL_BYTES
        self._open(stage, phase, tile, steps * (tile.slabs * t.unit_bytes + boxes * (t.panels_per_step * box_bytes)))
        data, full = self.ring.data(stage), self.ring.full(stage)
        if lane < tile.slabs:
            to = data + t.units_at + lane * (t.splits * t.unit_bytes)
            copy_bulk(to, source + step * t.unit_bytes, steps * t.unit_bytes, full.toint())

        # Rows of other experts come along in the last box, and TMA gives zeros past T and K.
        dtype = atom.value_type
        box = panel_layout(dtype, t.box_rows)
        pointer = cute.recast_ptr(cute.make_ptr(dtype, data, cutlass.AddressSpace.smem, assumed_align=1024), box.inner)
        slots = cute.make_layout(
            (t.panel_bytes // box_bytes, t.splits * t.panels_per_step),
            stride=(box_bytes * 8 // dtype.width, t.panel_bytes * 8 // dtype.width),
        )
        # (box, boxes of a panel, panels) on both sides
        to_boxes, from_boxes = cpasync.tma_partition(
            atom,
            0,
            cute.make_layout(1),
            cute.make_tensor(pointer, cute.prepend(slots, box.outer)),
            cute.group_modes(
                cute.local_tile(cute.domain_offset((tile.first_row, 0), x), box.outer.shape, (None, None)), 0, 2
            ),
        )
        for i in cutlass.range(boxes, unroll=1):
            for panel in cutlass.range_constexpr(t.splits * t.panels_per_step):
                if panel < t.panels_per_step or panel // t.panels_per_step < steps:
                    from_box = from_boxes[None, i, step * t.panels_per_step + panel]
                    cute.copy(atom, from_box, to_boxes[None, i, panel], tma_bar_ptr=full)

        if cutlass.const_expr(t.fp8):
            # Within each 16 rows, the four that a consumer thread sums lie side by side.
            place = (lane & 16) + (lane & 6) * 2 + (lane >> 2 & 2) + (lane & 1)
            for i in cutlass.range(divide_up(tile.rows, 32), unroll=1):
                row = tile.first_row + min(i * 32 + lane, tile.rows - 1)
                scale = row_scales.iterator.toint() + (Int64(row) * row_scales.shape[1] + step) * 4
                for split in cutlass.range_constexpr(t.splits):
                    if split < steps:
                        to = data + t.row_scales_at + split * t.row_scale_bytes + (i * 32 + place) * 4
                        copy_word(to, scale + 4 * split)
        self._close(stage)
