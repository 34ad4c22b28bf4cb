"""The indexer's scores on FP8 wgmma."""

import cutlass.cute as cute
from cutlass import Float8E4M3FN, Float32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.common.indexer_geometry import HEAD_DIM, PAGE_KEYS
from dsv4_cute.kernels.common.indexer_scores import ScoreKernel, hand_back, ldmatrix, load_fragment


class IndexerScores(ScoreKernel):
    def __init__(
        self,
        heads: int,
        paged: bool,
        columns: int,
        share_keys: bool,
        warpgroups: int = 2,
        parts: int = 1,
        rs: bool = False,
        stages: int = 0,
    ) -> None:
        stages = stages or (8 if share_keys else 12)
        super().__init__(heads, paged, columns, share_keys, warpgroups, stages, q_stages=2)
        self.parts, self.rs = parts, rs
        self.registers = {(2, 256): (24, 240), (3, 192): (32, 160), (4, 128): (32, 112), (3, 128): (40, 152)}.get(
            (warpgroups, columns)
        )

    def score_tile(self, keys: cute.Tensor, q: cute.Tensor, weights: cute.Tensor, empty: cute.Pointer) -> list[Float32]:
        width, major = self.columns // self.parts, OperandMajorMode.K
        source = warpgroup.OperandSource.RMEM if self.rs else warpgroup.OperandSource.SMEM
        op = warpgroup.MmaF8Op(Float8E4M3FN, Float8E4M3FN, Float32, (PAGE_KEYS, width, 32), source, major, major)
        mma = cute.make_tiled_mma(op)
        if self.rs:
            a = cute.make_rmem_tensor(mma.partition_shape_A((PAGE_KEYS, HEAD_DIM)), Float8E4M3FN)
            load_fragment(cute.make_tiled_copy_A(ldmatrix(), mma), keys, a)
        else:
            a = mma.make_fragment_A(mma.get_slice(0).partition_A(keys))
        products = [
            cute.make_rmem_tensor(mma.partition_shape_C((PAGE_KEYS, width)), Float32) for _ in range(self.parts)
        ]

        warpgroup.fence()
        for part, sums in enumerate(products):
            b = mma.make_fragment_B(mma.get_slice(0).partition_B(cute.local_tile(q, (width, HEAD_DIM), (part, 0))))
            for k in range(HEAD_DIM // 32):
                mma.set(warpgroup.Field.ACCUMULATE, k > 0)
                cute.gemm(mma, sums, a[None, None, k], b[None, None, k], sums)
            warpgroup.commit_group()

        # One part's heads are added up while the tensor cores work on the next.
        totals = []
        for part, sums in enumerate(products):
            warpgroup.wait_group(self.parts - 1 - part)
            if part == self.parts - 1:
                hand_back(empty)
            totals += self.weigh_heads(sums, weights, part * width // self.heads)
        return totals
