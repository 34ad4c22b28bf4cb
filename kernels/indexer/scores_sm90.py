"""The indexer's scores on FP8 wgmma."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, PAGE_KEYS
from dsv4_cute.kernels.indexer.scores_base import ScoreKernel


class IndexerScores(ScoreKernel):
    """A warpgroup waits for its product, and adds up the heads while the tensor cores work for the others."""

    def __init__(self, heads: int, paged: bool, columns: int, share_keys: bool) -> None:
        warpgroups, stages = 3 if columns == 64 else 2, 8 if share_keys else 6
        super().__init__(heads, paged, columns, share_keys, warpgroups, stages, q_stages=2)
        if columns == 256:
            self.registers = 24, 240
        else:  # over half of an SM's, or blocks that start early would pair up on the SMs that are idle then
            self.least_shared_bytes = 116 * 1024

    def multiply(self, keys: cute.Tensor, q: cute.Tensor) -> Iterator[cute.Tensor]:
        source, major = warpgroup.OperandSource.SMEM, OperandMajorMode.K
        op = warpgroup.MmaF8Op(Float8E4M3FN, Float8E4M3FN, Float32, (PAGE_KEYS, self.width, 32), source, major, major)
        mma = cute.make_tiled_mma(op)
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(keys))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(q))
        products = cute.make_rmem_tensor(mma.partition_shape_C((PAGE_KEYS, self.width)), Float32)

        warpgroup.fence()
        for k in range(HEAD_DIM // 32):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0)
            cute.gemm(mma, products, a[None, None, k], b[None, None, k], products)
        warpgroup.commit_group()
        warpgroup.wait_group(0)
        yield products
