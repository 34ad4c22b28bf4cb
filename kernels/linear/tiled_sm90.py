"""The tiled product on wgmma, with both operands in shared memory."""

import cutlass.cute as cute
from cutlass import BFloat16, Float8E4M3FN, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.linear.tiled_base import SLAB, TiledKernel
from dsv4_cute.kernels.linear.tma import swizzled_box


class TiledLinear(TiledKernel):
    """A warpgroup waits for its product, and scales it while the tensor cores work for another."""

    def multiply(self, sums: cute.Tensor, x: Int32, weights: Int32, fresh: bool) -> None:
        dtype = Float8E4M3FN if self.fp8 else BFloat16
        shape = SLAB, self.rows, 32 * 8 // dtype.width
        operands = shape, warpgroup.OperandSource.SMEM, OperandMajorMode.K, OperandMajorMode.K
        if self.fp8:
            mma = cute.make_tiled_mma(warpgroup.MmaF8Op(dtype, dtype, Float32, *operands))
        else:
            mma = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(dtype, Float32, *operands))
        a = mma.make_fragment_A(mma.get_slice(0).partition_A(swizzled_box(x, SLAB, dtype)))
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(swizzled_box(weights, self.rows, dtype)))
        c = cute.make_tensor(sums.iterator, cute.make_layout(mma.partition_shape_C((SLAB, self.rows))))

        warpgroup.fence()
        for k in range(4):
            mma.set(warpgroup.Field.ACCUMULATE, k > 0 or not fresh)
            cute.gemm(mma, c, a[None, None, k], b[None, None, k], c)
        warpgroup.commit_group()

    def wait_for_products(self, but_last: int) -> None:
        warpgroup.wait_group(but_last)
