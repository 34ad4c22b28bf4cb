"""The indexer's scores on FP8 mma.sync, within 99 KB of shared memory."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.mma import mma_sync
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM
from dsv4_cute.kernels.indexer.scores_base import ScoreKernel

_COLUMNS_AT_ONCE = 64


def _address(rows: cute.Tensor, row: Int32, chunk: Int32) -> Int32:
    """Of 16 bytes of a row, under the 128-byte swizzle."""
    return Int32(rows.iterator.toint()) + row * HEAD_DIM + (chunk ^ (row & 7)) * 16


class IndexerScores(ScoreKernel):
    """Each warp multiplies 16 keys of a tile by 64 columns at a time."""

    def __init__(self, heads: int, paged: bool, columns: int, share_keys: bool) -> None:
        q_stages = 1 if share_keys else 2
        super().__init__(heads, paged, columns, share_keys, warpgroups=2, stages=6, q_stages=q_stages)

    def multiply(self, keys: cute.Tensor, q: cute.Tensor) -> Iterator[cute.Tensor]:
        lane, warp = cute.arch.lane_idx(), cute.arch.thread_idx()[0] >> 5 & 3
        a = [load_matrices(_address(keys, 16 * warp + (lane & 15), 2 * k + (lane >> 4))) for k in range(4)]
        halves = [_address(q, lane & 7, 4 * half + (lane >> 3)) for half in range(2)]
        for first in range(0, self.width, _COLUMNS_AT_ONCE):
            products = cute.make_rmem_tensor(_COLUMNS_AT_ONCE // 2, Float32)
            for eight in range(_COLUMNS_AT_ONCE // 8):
                if (first or eight) and eight % 2 == 0:
                    end_basic_block(Int32(keys.iterator.toint()), first + eight)
                b = [word for half in halves for word in load_matrices(half + (first + 8 * eight) * HEAD_DIM)]
                accumulators = [Float32(0)] * 4
                for k in range(4):
                    accumulators = mma_sync(accumulators, a[k], b[2 * k : 2 * k + 2], fp8=True)
                for i, value in enumerate(accumulators):
                    products[4 * eight + i] = value
            yield products
        fence_before_async_copy()
