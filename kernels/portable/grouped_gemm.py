"""The grouped GEMM's main loop on mma.sync. A warp's share of a wgmma fragment is an mma.sync fragment, so the
packed weights, the pipeline and the epilogue are those of the Hopper kernel.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.gemm.kernel import GroupedGemmBase
from dsv4_cute.kernels.common.gemm.tiling import PANEL_BYTES
from dsv4_cute.kernels.common.ptx.mma import mma_sync
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices


class GroupedGemm(GroupedGemmBase):
    @cute.jit
    def multiply(
        self, width: cutlass.Constexpr, sums: cute.Tensor, turn: Int32, stages: Int32, slab: Int32, split: Int32
    ) -> None:
        t = self.tiling
        stage, phase = self.ring.place(turn)
        for now in cutlass.range(turn, turn + stages, unroll=1):
            self.ring.wait_full(stage, phase)
            units = [self.load_unit(stage, slab + s, split) for s in range(t.slabs_per_group)]
            if cutlass.const_expr(t.fp8):
                step_sums = cute.make_rmem_tensor((width // 2, t.slabs_per_group), Float32)
                step_sums.fill(0.0)
                self._multiply_step(width, step_sums, units, self.panels(stage, split))
                scales = self.load_row_scales(range(width), now, split)
                for s in cutlass.range_constexpr(t.slabs_per_group):
                    self.add_scaled(sums[None, s], step_sums[None, s], range(width), scales)
            else:
                self._multiply_step(width, sums, units, self.panels(stage, split))
            self.ring.release(stage)
            stage, phase = self.ring.advance(stage, phase)

    def _multiply_step(self, width: int, sums: cute.Tensor, units: list[Any], panels: Int32) -> None:
        """One ldmatrix brings 8 tokens for two MMAs, and serves each of the warp's slabs."""
        t = self.tiling
        lane = cute.arch.lane_idx()
        for pair in range(2 * t.panels_per_step):
            swizzled_chunk = (pair % 2 * 4 + (lane >> 3)) ^ (lane & 7)
            tokens = panels + pair // 2 * t.panel_bytes + (lane & 7) * PANEL_BYTES + swizzled_chunk * 16
            weights = [self.decode(codes, levels, 2 * pair, 2) for codes, levels in units]
            for eight in range(width // 8):
                b = load_matrices(tokens + eight * 8 * PANEL_BYTES)
                for s, a in enumerate(weights):
                    values = [sums[4 * eight + i, s] for i in range(4)]
                    values = mma_sync(mma_sync(values, a[:4], b[:2], t.fp8), a[4:], b[2:], t.fp8)
                    for i, value in enumerate(values):
                        sums[4 * eight + i, s] = value
