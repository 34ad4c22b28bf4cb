"""The pipeline's stages, and all else that the block keeps in shared memory."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from dsv4_cute.kernels.common.integers import divide_up
from dsv4_cute.kernels.common.pipeline import Pipeline, barrier_at
from dsv4_cute.kernels.common.ptx.scheduling import uniform
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.grouped_gemm.tiling import HEADER_BYTES, Tiling

# Named barriers. The last is the first of one for each consumer warpgroup.
PRODUCERS_BARRIER, CONSUMERS_BARRIER, WARPGROUP_BARRIERS = 1, 2, 3
SHARED_TILE = 2  # in a paired plan, the `slabs` of a tile whose K the two blocks share


class Tile(NamedTuple):
    """What the producer tells the consumers, in the headers of a tile's first and last stage."""

    first_row: Int32
    rows: Int32  # 0 ends the kernel
    first_slab: Int32
    slabs: Int32  # fewer than the plan's at the edge of N, and in a last wave that is spread over more blocks


class Stages(Pipeline):
    """The pipeline, with the addresses that `Tiling` lays out."""

    def __init__(self, tiling: Tiling) -> None:
        super().__init__(tiling.stages, lambda index: barrier_at(self._at(tiling.barriers_at + index * 8)))
        self.tiling = tiling

    def find_start(self) -> None:
        """First thing in the kernel."""
        self._start = uniform(Int32(cute.arch.get_dyn_smem(cutlass.Uint8, alignment=1024).toint()))

    def _at(self, offset: Any) -> Int32:
        return self._start + offset

    def maxima_full(self, buffer: Any) -> cute.Pointer:
        return self._barrier(2 * self.tiling.stages + buffer)

    def maxima(self) -> Int32:
        return self._at(self.tiling.maxima_at)

    def partner_full(self) -> cute.Pointer:
        """A paired plan does not quantize, so it has no other use for this barrier."""
        return self.maxima_full(0)

    def partner_sums(self) -> Int32:
        return self._at(self.tiling.partner_sums_at)

    def ends(self) -> Int32:
        return self._at(self.tiling.ends_at)

    def sources(self) -> Int32:
        return self._at(self.tiling.sources_at)

    def live_rows(self) -> Int32:
        """A word for each producer warp."""
        return self._at(self.tiling.live_rows_at + (cute.arch.warp_idx() & 3) * 4)

    def data(self, stage: Any) -> Int32:
        return self._at(stage * self.tiling.stage_bytes)

    def row_scales(self, serial: Int32) -> Int32:
        """FP8 row scales arrive ahead of their stages, in a circular buffer. `serial` is count x splits + split."""
        t = self.tiling
        return self._at(t.row_scales_at + (serial & (t.scale_slots - 1)) * t.scale_slot_bytes)

    def k_range(self, slabs: Int32, k_tiles: Int32) -> tuple[Any, Int32]:
        """This block's first k-tile of a tile that has `slabs`, and its end. A shared tile is cut between stages."""
        if not self.tiling.paired:
            return 0, k_tiles
        cut = divide_up(k_tiles, 2 * self.tiling.splits) * self.tiling.splits
        is_shared, is_second = slabs == SHARED_TILE, cute.arch.block_idx()[0] & 1 == 1
        first = Int32(cutlass.select_(is_shared & is_second, cut, Int32(0)))
        return first, Int32(cutlass.select_(is_shared & ~is_second, cut, k_tiles))

    @cute.jit
    def write_header(self, stage: Int32, tile: Tile, warp: Int32) -> None:
        if (warp == 0) & (cute.arch.lane_idx() == 0):
            store_shared(self._at(self.tiling.headers_at + stage * HEADER_BYTES), tile)

    def read_header(self, stage: Int32) -> Tile:
        return Tile(*load_shared(self._at(self.tiling.headers_at + stage * HEADER_BYTES), 4))
