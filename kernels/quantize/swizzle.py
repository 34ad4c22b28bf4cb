"""Moves block scales to or from Blackwell's layout: tiles of 128 rows by 4 columns, as (r % 32, r // 32, c % 4)."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int64

from dsv4_cute.kernels.common.arguments import size, tensor

TILES_PER_BLOCK = 8


class Swizzle:
    """A thread moves 16 scales that lie together in a tile: 4 columns of 4 rows that are 32 apart."""

    def __init__(self, scale_bytes: int, inverse: bool) -> None:
        self.dtype = {1: cutlass.Uint8, 2: cutlass.Int16, 4: cutlass.Int32}[scale_bytes]
        self.inverse = inverse

    def arguments(self) -> tuple[Any, ...]:
        return tensor(self.dtype, size(), size(), align=self.dtype.width // 8), tensor(self.dtype, size(), 512)

    @cute.jit
    def __call__(self, plain: cute.Tensor, tiles: cute.Tensor, stream: Any) -> None:
        grid = (cute.ceil_div(tiles.shape[0], TILES_PER_BLOCK), 1, 1)
        self.kernel(plain, tiles).launch(grid=grid, block=(TILES_PER_BLOCK, 32, 1), stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, plain: cute.Tensor, tiles: cute.Tensor) -> None:
        rows, columns = plain.shape
        tile_in_block, row_in_tile, _ = cute.arch.thread_idx()
        tile = cute.arch.block_idx()[0] * TILES_PER_BLOCK + tile_in_block
        across = cute.ceil_div(columns, 4)
        first_row, first_column = tile // across * 128 + row_in_tile, tile % across * 4
        start = (tiles.iterator + Int64(tile) * 512 + row_in_tile * 16).align(16)
        swizzled = cute.make_tensor(start, cute.make_layout(16))
        held = cute.make_rmem_tensor(16, self.dtype)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        if tile < tiles.shape[0]:
            if cutlass.const_expr(self.inverse):
                cute.autovec_copy(swizzled, held)
            else:
                held.fill(0)
            for i in cutlass.range_constexpr(16):
                row, column = first_row + i // 4 * 32, first_column + i % 4
                scale = cute.make_tensor(plain.iterator + Int64(row) * columns + column, cute.make_layout(1))
                if (row < rows) & (column < columns):
                    if cutlass.const_expr(self.inverse):
                        scale[0] = held[i]
                    else:
                        held[i] = scale[0]
            if cutlass.const_expr(not self.inverse):
                cute.autovec_copy(held, swizzled)
