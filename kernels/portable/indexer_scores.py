"""The indexer's scores on FP8 mma.sync, within 99 KB of shared memory."""

import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32
from cutlass.cute.nvgpu import warp

from dsv4_cute.kernels.common.indexer_geometry import HEAD_DIM, PAGE_KEYS
from dsv4_cute.kernels.common.indexer_scores import ScoreKernel, hand_back, ldmatrix, load_fragment


class IndexerScores(ScoreKernel):
    """Each warp multiplies 16 keys of a tile by one query at a time."""

    def __init__(self, heads: int, paged: bool, columns: int, share_keys: bool) -> None:
        q_stages = 1 if share_keys else 2
        super().__init__(heads, paged, columns, share_keys, warpgroups=2, stages=6, q_stages=q_stages)

    def score_tile(self, keys: cute.Tensor, q: cute.Tensor, weights: cute.Tensor, empty: cute.Pointer) -> list[Float32]:
        op = warp.MmaFP8Op(Float8E4M3FN, Float32, (16, 8, 32))
        mma = cute.make_tiled_mma(op, (4, 1, 1), permutation_mnk=(PAGE_KEYS, 16, 32))
        a = cute.make_rmem_tensor(mma.partition_shape_A((PAGE_KEYS, HEAD_DIM)), Float8E4M3FN)
        load_fragment(cute.make_tiled_copy_A(ldmatrix(), mma), keys, a)

        totals = []
        for query in range(self.queries):
            b = cute.make_rmem_tensor(mma.partition_shape_B((self.heads, HEAD_DIM)), Float8E4M3FN)
            heads = cute.local_tile(q, (self.heads, HEAD_DIM), (query, 0))
            load_fragment(cute.make_tiled_copy_B(ldmatrix(), mma), heads, b)
            products = cute.make_rmem_tensor(mma.partition_shape_C((PAGE_KEYS, self.heads)), Float32)
            products.fill(0.0)
            cute.gemm(mma, products, a, b, products)
            totals += self.weigh_heads(products, weights, query)
        hand_back(empty)
        return totals
