"""Gives rows that are sorted by expert their own scales, from scales that are kept expert by expert.

A warp takes a row. Its lanes find the first expert that ends after the row, count the 128-row tiles of the experts
before that one, and fetch the row's scales from their tile.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor

WARPS = 4
TILE_ROWS = 128
E4M3_NAN = 0x7F


class GatherExpertScales:
    def __init__(self, wide_offsets: bool) -> None:
        self.offset_type = Int64 if wide_offsets else Int32

    def arguments(self) -> tuple[Any, ...]:
        """A global scale that is absent comes as an empty tensor."""
        rows = size()
        return (
            strided_rows(Uint8, size(), size(), align=1),  # a row of tiles in each row
            tensor(self.offset_type, size(), align=self.offset_type.width // 8),
            tensor(Float32, size(), align=4),
            tensor(Float32, size(), align=4),
            strided_rows(Uint8, rows, size(), align=1),
            tensor(Float32, rows, align=4),
        )

    @cute.jit
    def __call__(
        self,
        tiles: cute.Tensor,
        ends: cute.Tensor,
        first: cute.Tensor,
        second: cute.Tensor,
        scales: cute.Tensor,
        row_scales: cute.Tensor,
        stream: Any,
    ) -> None:
        self.kernel(tiles, ends, first, second, scales, row_scales).launch(
            grid=(cute.ceil_div(scales.shape[0], WARPS), 1, 1), block=(32 * WARPS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self,
        tiles: cute.Tensor,
        ends: cute.Tensor,
        first: cute.Tensor,
        second: cute.Tensor,
        scales: cute.Tensor,
        row_scales: cute.Tensor,
    ) -> None:
        lane, (rows, columns) = cute.arch.lane_idx(), scales.shape
        row = cute.arch.block_idx()[0] * WARPS + cute.arch.make_warp_uniform(cute.arch.warp_idx())
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        if row < rows:
            expert = Int32(ends.shape[0])
            for candidate in cutlass.range(lane, ends.shape[0], 32, unroll=4):
                if ends[candidate] > row:
                    expert = cutlass.min(expert, candidate)
            expert = cute.arch.warp_redux_sync(expert, "min")
            start, tile = Int32(0), Int32(0)
            for earlier in cutlass.range(lane, expert, 32, unroll=1):
                begin, end = Int32(0), clamped(ends[earlier], rows)
                if earlier > 0:
                    begin = clamped(ends[earlier - 1], rows)
                start = cutlass.max(start, end)
                tile += (cutlass.max(end - begin, 0) + TILE_ROWS - 1) // TILE_ROWS
            offset = row - cute.arch.warp_redux_sync(start, "max")
            tile = cute.arch.warp_redux_sync(tile, "add") + offset // TILE_ROWS

            # A row past the last end gets zeros. One whose tile is missing gets NaN, which the result then shows.
            live = expert < ends.shape[0]
            within = (offset & 31) * 16 + (offset >> 5 & 3) * 4
            for column in cutlass.range(lane, columns, 32, unroll=8):
                scale = Uint8(Int32(live) * E4M3_NAN)
                if live & (tile >= 0) & (tile < tiles.shape[0]):
                    scale = tiles[tile, (column >> 2) * 512 + within + (column & 3)]
                scales[row, column] = scale
            if lane == 0:
                product = Float32(1)
                if expert < first.shape[0]:
                    product = first[expert]
                if expert < second.shape[0]:
                    product *= second[expert]
                row_scales[row] = product


def clamped(end: Any, rows: Int32) -> Int32:
    return Int32(cutlass.min(cutlass.max(end, 0), rows))
