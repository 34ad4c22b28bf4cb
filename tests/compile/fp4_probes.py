"""One k-tile of the native FP4 GEMM, issued by our PTX and by the DSL's atoms. They are compiled and never run.

All addresses are constants, so that the compiler folds each descriptor to a number.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Float4E2M1FN, Float8E4M3FN, Float32, Int32
from cutlass.cute.nvgpu import tcgen05
from cutlass.utils import blackwell_helpers, blockscaled_layout

from dsv4_cute.kernels.common.arguments import tensor
from dsv4_cute.kernels.fp4_gemm.sm100 import Fp4Gemm

TILE = (128, 128, 256)
START = 1024  # of the shared memory that a kernel may use


class Probe:
    def arguments(self):
        return [tensor(Int32, 1)]  # a launch takes its stream from a tensor

    @cute.jit
    def __call__(self, unused, stream):
        self.kernel().launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)

    @cute.kernel
    def kernel(self):
        self.issue()


class OurStep(Probe):
    def issue(self):
        Fp4Gemm().multiply_k_tile(Int32(0), Int32(0), Int32(0), Int32(0))


class AtomsStep(Probe):
    """Only where each operand starts is ours. The layouts, and so every offset inside them, are the DSL's."""

    def issue(self):
        one, shared = tcgen05.CtaGroup.ONE, tcgen05.OperandSource.SMEM
        mma = cute.make_tiled_mma(tcgen05.MmaMXF4NVF4Op(Float8E4M3FN, (128, 128, 64), one, shared))
        sums = _in_tensor_memory(Float32, 0, mma.make_fragment_C(mma.partition_shape_C(TILE[:2])).layout)
        a = mma.make_fragment_A(_codes(blackwell_helpers.make_smem_layout_a(mma, TILE, Float4E2M1FN, 1), START))
        b = mma.make_fragment_B(_codes(blackwell_helpers.make_smem_layout_b(mma, TILE, Float4E2M1FN, 1), START + 18432))
        a_scales, b_scales = _copy_scales(mma, "sfa", START + 16384, 256), _copy_scales(mma, "sfb", START + 34816, 272)
        for k in range(4):
            mma.set(tcgen05.Field.ACCUMULATE, k > 0)
            mma.set(tcgen05.Field.SFA, a_scales[None, None, k].iterator)
            mma.set(tcgen05.Field.SFB, b_scales[None, None, k].iterator)
            cute.gemm(mma, sums, a[None, None, k, 0], b[None, None, k, 0], sums)


def _in_tensor_memory(kind, column, layout):
    pointer = cute.make_ptr(Float32, Int32(column), cutlass.AddressSpace.tmem, assumed_align=16)
    return cute.make_tensor(cute.recast_ptr(pointer, dtype=kind), layout)


def _shared(kind, address, swizzle=None):
    pointer = cute.make_ptr(cutlass.Uint8, Int32(address), cutlass.AddressSpace.smem, assumed_align=1024)
    return cute.recast_ptr(pointer, swizzle, dtype=kind)


def _codes(layout, address):
    return cute.make_tensor(_shared(Float4E2M1FN, address, layout.inner), layout.outer)


def _copy_scales(mma, side, address, column):
    staged = getattr(blockscaled_layout, f"make_smem_layout_{side}")(mma, TILE, 16, 1)
    layout = getattr(blockscaled_layout, f"make_tmem_layout_{side}")(mma, TILE, 16, cute.select(staged, [0, 1, 2]))
    scales = _in_tensor_memory(Float8E4M3FN, column, layout)
    source, target = map(cute.filter_zeros, (cute.make_tensor(_shared(Float8E4M3FN, address), staged), scales))
    atom = cute.make_copy_atom(tcgen05.Cp4x32x128bOp(tcgen05.CtaGroup.ONE), Float8E4M3FN)
    copy = tcgen05.make_s2t_copy(atom, target)
    descriptors = tcgen05.get_s2t_smem_desc_tensor(copy, copy.get_slice(0).partition_S(source))
    cute.copy(copy, descriptors[None, None, None, None, 0], copy.get_slice(0).partition_D(target))
    return scales
