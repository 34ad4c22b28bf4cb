"""The indexer's scores on FP8 mma.sync, within 99 KB of shared memory."""

from collections.abc import Iterator

import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32
from cutlass.cute.nvgpu import warp

from dsv4_cute.kernels.common.indexer_geometry import HEAD_DIM, PAGE_KEYS
from dsv4_cute.kernels.common.indexer_scores import ScoreKernel, ldmatrix, load_fragment

_STEP = 64


class IndexerScores(ScoreKernel):
    """Each warp multiplies 16 keys of a tile by 64 columns at a time."""

    registers = 40, 232  # sm_100a widens FP8 operands to fp16 in registers, and would spill at an even split

    def __init__(self, heads: int, paged: bool, columns: int, share_keys: bool) -> None:
        q_stages = 1 if share_keys else 2
        super().__init__(heads, paged, columns, share_keys, warpgroups=2, stages=6, q_stages=q_stages)

    def multiply(self, keys: cute.Tensor, q: cute.Tensor) -> Iterator[cute.Tensor]:
        op = warp.MmaFP8Op(Float8E4M3FN, Float32, (16, 8, 32))
        mma = cute.make_tiled_mma(op, (4, 1, 1), permutation_mnk=(PAGE_KEYS, 16, 32))
        a = cute.make_rmem_tensor(mma.partition_shape_A((PAGE_KEYS, HEAD_DIM)), Float8E4M3FN)
        load_fragment(cute.make_tiled_copy_A(ldmatrix(), mma), keys, a)

        for i in range(self.width // _STEP):
            b = cute.make_rmem_tensor(mma.partition_shape_B((_STEP, HEAD_DIM)), Float8E4M3FN)
            load_fragment(cute.make_tiled_copy_B(ldmatrix(), mma), cute.local_tile(q, (_STEP, HEAD_DIM), (i, 0)), b)
            products = cute.make_rmem_tensor(mma.partition_shape_C((PAGE_KEYS, _STEP)), Float32)
            products.fill(0.0)
            cute.gemm(mma, products, a, b, products)
            yield products
