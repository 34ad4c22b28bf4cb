"""The producer warpgroup: it walks this block's tiles and fills the pipeline.

    offsets --> survey --> waves --> tile, tile, ..., a tile of no rows, which ends the consumers

    a tile:  | header, rows, units | rows, units | ... | header, factors |
               a stage for each `splits` k-tiles         the epilogue's stage

One warp alone cannot issue copies as fast as the consumers empty stages. So each of the four has a *role*: one unit of
every stage, and a share of the rows of that unit's k-tile. All four walk the same tiles, and all arrive on each stage.
"""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4_cute.kernels.common.integers import divide, divide_up
from dsv4_cute.kernels.common.ptx.async_copy import cache_policy, copy_bulk, prefetch_bulk
from dsv4_cute.kernels.common.ptx.scheduling import uniform
from dsv4_cute.kernels.common.ptx.shared_memory import store_shared
from dsv4_cute.kernels.grouped_gemm.layout import FACTOR_BYTES
from dsv4_cute.kernels.grouped_gemm.row_loader import RowLoader, Rows
from dsv4_cute.kernels.grouped_gemm.schedule import Offsets, Survey, copy_ends, locate, survey
from dsv4_cute.kernels.grouped_gemm.stages import PRODUCERS_BARRIER, SHARED_TILE, Stages, Tile
from dsv4_cute.kernels.grouped_gemm.tiling import PANEL_BYTES, SCALE_K_TILES

_EARLY_STAGES = 6  # about what memory can deliver between two kernels


class Inputs(NamedTuple):
    rows: Rows
    weights: cute.Tensor  # (E, slabs, k-tiles, bytes)
    factors: cute.Tensor
    offsets: Offsets
    settled: Int32  # not 0: the offsets may be trusted before the wait


class Role(NamedTuple):
    """Which of a stage's units a warp fetches."""

    warp: Int32
    slab: Int32
    split: Int32


class Waves(NamedTuple):
    """How the tiles are dealt to the *workers*, which are clusters, or blocks where the plan has none.

    A last wave that would leave most workers idle is cut finer: each of its tiles becomes 2^`halvings` items of fewer
    slabs, or in a paired plan of less K. Every other item is a whole tile.
    """

    workers: Int32
    worker: Int32  # this one
    columns: Int32  # tiles along N
    whole_tiles: Int32
    halvings: Int32
    items: Int32


class Work(NamedTuple):
    """This block's part of an item."""

    tile: Tile
    slab_index: Int32  # of its first slab, among all experts'
    reused: Int32  # not 0: other tiles read the same weights


class Producer:
    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.tiling = stages.tiling
        self.row_loader = RowLoader(stages)

    @cute.jit
    def run(self, atom: cute.CopyAtom, inputs: Inputs, warp: Int32) -> None:
        """Two passes. The first is a guess, made while the previous kernel may still be writing the offsets: it only
        asks L2 for the first weights, which keeps memory busy between the two kernels. The passes share one loop, so
        that the second finds its instructions in the cache.
        """
        slab = divide(warp, self.tiling.splits)
        role = Role(warp, slab, warp - slab * self.tiling.splits)
        count, found = Int32(0), Survey(*[Int32(0) for _ in Survey._fields])
        for certain in cutlass.range(2, unroll=1):
            if certain == 1:
                cute.arch.griddepcontrol_wait()
                cute.arch.griddepcontrol_launch_dependents()
            if (certain == 0) | (inputs.settled == 0):
                found = self.read_offsets(inputs.offsets)
            waves = self.plan_waves(inputs, found)
            end = waves.items if certain == 1 else min(waves.items, waves.workers)
            for item in cutlass.range(waves.worker, end, waves.workers, unroll=1):
                work = self.find_work(inputs, found, waves, item)
                if certain == 1:
                    count = self.load_tile(atom, inputs, work, role, count)
                else:
                    self.prefetch_weights(inputs, work, role)
        self.end_consumers(role, count)

    def read_offsets(self, offsets: Offsets) -> Survey:
        cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)  # the guess no longer reads the ends
        copy_ends(offsets, self.stages.ends(), 128)
        cute.arch.barrier(barrier_id=PRODUCERS_BARRIER, number_of_threads=128)
        found = survey(self.stages.ends(), offsets, self.tiling.width)
        store_shared(self.stages.live_rows(), [found.rows])  # the producer has no register to keep it in
        return found

    def plan_waves(self, inputs: Inputs, found: Survey) -> Waves:
        t = self.tiling
        workers, worker = divide(cute.arch.grid_dim()[0], t.cluster), divide(cute.arch.block_idx()[0], t.cluster)
        columns = divide_up(inputs.weights.shape[1], t.slabs * t.cluster)
        tiles = found.row_tiles * columns
        whole_tiles, halvings = divide(tiles, workers) * workers, Int32(0)
        if not t.quantize_out:  # an FP8 group of the result needs all its slabs together
            for i in range(1, math.gcd(t.warpgroups // t.splits, 4).bit_length()):
                halvings += Int32((tiles - whole_tiles) << i <= workers)
        if t.paired:
            halvings = Int32((2 * (tiles - whole_tiles) <= workers) & (inputs.weights.shape[2] > t.splits))
        items = whole_tiles + ((tiles - whole_tiles) << halvings)
        return Waves(workers, worker, columns, whole_tiles, halvings, items)

    @cute.jit
    def find_work(self, inputs: Inputs, found: Survey, waves: Waves, item: Int32) -> Work:
        t, slabs = self.tiling, inputs.weights.shape[1]
        index, share = item, Int32(t.slabs)
        skipped = (cute.arch.block_idx()[0] - waves.worker * t.cluster) * t.slabs  # the slabs that other blocks take
        if item >= waves.whole_tiles:
            index, share = waves.whole_tiles + (waves.worker >> waves.halvings), share >> waves.halvings
            skipped += (waves.worker & ((1 << waves.halvings) - 1)) * share
        expert, first_row, rows, column, row_tiles = locate(
            self.stages.ends(), inputs.offsets, found, index, waves.columns, t.widths
        )
        first_slab = column * (t.slabs * t.cluster) + skipped
        own_slabs = cutlass.max(cutlass.min(share, slabs - first_slab), 0)
        if cutlass.const_expr(t.paired):  # its one slab was halved to none
            own_slabs = Int32(cutlass.select_(share == 0, Int32(SHARED_TILE), own_slabs))
        tile = Tile(first_row, rows, first_slab, own_slabs)
        return Work(tile, expert * slabs + first_slab, row_tiles - 1)

    @cute.jit
    def prefetch_weights(self, inputs: Inputs, work: Work, role: Role) -> None:
        t = self.tiling
        if (role.slab < work.tile.slabs) & (role.split == 0):
            first, end = self.stages.k_range(work.tile.slabs, inputs.weights.shape[2])
            nbytes = min(_EARLY_STAGES * t.splits, end - first) * t.unit_bytes
            prefetch_bulk(self._slab_address(inputs, work.slab_index + role.slab) + first * t.unit_bytes, nbytes)

    @cute.jit
    def load_tile(self, atom: cute.CopyAtom, inputs: Inputs, work: Work, role: Role, count: Int32) -> Int32:
        """Fill the tile's stages. Returns the pipeline's count after them."""
        t, tile, rows = self.tiling, work.tile, inputs.rows
        first, end = self.stages.k_range(tile.slabs, inputs.weights.shape[2])
        sharers = 4 // t.splits  # so many warps share a k-tile's rows
        boxes = divide_up(tile.rows, t.box_rows)
        if rows.sources != 0:
            boxes = Int32(0)
            self.row_loader.list_sources(rows, tile)
        unit_bytes = t.unit_bytes * Int32(role.slab < tile.slabs)
        box_bytes = t.panels_per_k_tile * t.box_rows * PANEL_BYTES
        nbytes = divide_up(boxes - role.slab, sharers) * box_bytes + unit_bytes
        nbytes, unit_bytes, boxes = [uniform(value) for value in (nbytes, unit_bytes, boxes)]
        source = self._slab_address(inputs, work.slab_index + role.slab) + (first + role.split) * t.unit_bytes
        # Weights that are read once must not push the rows, the offsets and this code out of L2.
        policy = cache_policy(keep=work.reused)

        stage, phase = self.stages.place(count)
        self.stages.wait_empty(stage, phase)
        self.stages.write_header(stage, tile, role.warp)
        for k_tile in cutlass.range(first + role.split, end + role.split, t.splits, unroll=1):
            data, full = self.stages.data(stage), self.stages.full(stage)
            panels = data + role.split * (t.panels_per_k_tile * t.panel_bytes)
            if t.splits == 1 or k_tile < end:  # the last stage may lack the later splits
                if unit_bytes > 0:
                    copy_bulk(data + t.units_at + role.warp * t.unit_bytes, source, t.unit_bytes, full.toint(), policy)
                for box in cutlass.range(role.slab, boxes, sharers, unroll=1):
                    to = panels + box * (t.box_rows * PANEL_BYTES)
                    self.row_loader.load_box(atom, rows.boxes, tile.first_row + box * t.box_rows, k_tile, to, full)
                if boxes == 0:
                    self.row_loader.gather(rows, tile, role.slab, k_tile, panels, full)
            if cutlass.const_expr(t.group_scales):
                if (k_tile - first - role.split) & (SCALE_K_TILES - 1) == 0:
                    self.row_loader.load_scales(rows, tile, k_tile - role.split, count * t.splits - first, full)
            self.stages.publish(stage, nbytes if t.splits == 1 or k_tile < end else Int32(0))
            source += t.splits * t.unit_bytes
            stage, phase = self.stages.advance(stage, phase)
            self.stages.wait_empty(stage, phase)

        self.load_epilogue_stage(inputs, work, role, stage, policy)
        return count + divide_up(end - first, t.splits) + 1

    @cute.jit
    def load_epilogue_stage(self, inputs: Inputs, work: Work, role: Role, stage: Int32, policy: Int64) -> None:
        data, full = self.stages.data(stage), self.stages.full(stage)
        self.stages.write_header(stage, work.tile, role.warp)
        slabs = Int32(1) if cutlass.const_expr(self.tiling.paired) else work.tile.slabs
        nbytes = slabs * FACTOR_BYTES if role.warp == 0 else Int32(0)
        if nbytes > 0:
            source = inputs.factors.iterator.toint() + Int64(work.slab_index) * FACTOR_BYTES
            copy_bulk(data, source, nbytes, full.toint(), policy)
        if cutlass.const_expr(not self.tiling.group_scales):
            if inputs.rows.has_factors != 0:
                self.row_loader.load_factors(inputs.rows, work.tile, data + self.tiling.row_factors_at, full)
        self.stages.publish(stage, nbytes)

    def end_consumers(self, role: Role, count: Int32) -> None:
        stage, phase = self.stages.place(count)
        self.stages.wait_empty(stage, phase)
        self.stages.write_header(stage, Tile(Int32(0), Int32(0), Int32(0), Int32(0)), role.warp)
        self.stages.publish(stage, Int32(0))

    def _slab_address(self, inputs: Inputs, slab: Int32) -> Int64:
        return inputs.weights.iterator.toint() + Int64(slab) * (inputs.weights.shape[2] * self.tiling.unit_bytes)
