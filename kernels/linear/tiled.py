"""The tiled product on `mma.sync`, for every chip. Its accumulators lie as wgmma's do."""

from typing import Any

import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.mma import mma_sync
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES
from dsv4_cute.kernels.linear.tiled_base import TiledKernel


class TiledLinear(TiledKernel):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.registers = (56, 224) if self.rows > 64 else ()  # the operands take registers too

    def multiply(self, sums: cute.Tensor, x: Int32, weights: Int32, fresh: bool) -> None:
        lane, warp = cute.arch.lane_idx(), cute.arch.thread_idx()[0] >> 5 & 3
        a = [load_matrices(_chunk(x, 16 * warp + (lane & 15), 2 * k + (lane >> 4))) for k in range(4)]
        for first in range(0, self.rows // 2, 4):
            rows = weights + 2 * first * K_TILE_BYTES
            b = [word for half in range(2) for word in load_matrices(_chunk(rows, lane & 7, 4 * half + (lane >> 3)))]
            four = [Float32(0) if fresh else sums[first + i] for i in range(4)]
            for k in range(4):
                four = mma_sync(four, a[k], b[2 * k : 2 * k + 2], self.fp8)
            for i, value in enumerate(four):
                sums[first + i] = value
        fence_before_async_copy()


def _chunk(box: Int32, row: Int32, chunk: Int32) -> Int32:
    """The address of a row's 16 bytes, under the 128-byte swizzle."""
    return box + row * K_TILE_BYTES + (chunk ^ (row & 7)) * 16
