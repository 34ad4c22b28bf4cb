"""The grouped GEMM's main loop on mma.sync. A warp's share of a wgmma fragment is an mma.sync fragment, so the
packed weights, the pipeline and the epilogue are those of the Hopper kernel.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.mma import mma_sync
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_matrices
from dsv4_cute.kernels.grouped_gemm.base import GroupedGemmBase
from dsv4_cute.kernels.grouped_gemm.tiling import PANEL_BYTES


class GroupedGemm(GroupedGemmBase):
    @cute.jit
    def multiply(
        self,
        width: cutlass.Constexpr,
        accumulators: cute.Tensor,
        count: Int32,
        stages: Int32,
        slab: Int32,
        split: Int32,
    ) -> None:
        t = self.tiling
        stage, phase = self.stages.place(count)
        for now in cutlass.range(count, count + stages, unroll=1):
            self.stages.wait_full(stage, phase)
            if cutlass.const_expr(t.fp8):
                self._k_tile_fp8(width, accumulators, now, stage, slab, split)
            else:
                self._k_tile_bf16(width, accumulators, stage, slab, split)
            fence_before_async_copy()
            self.stages.release(stage)
            stage, phase = self.stages.advance(stage, phase)

    def _k_tile_bf16(self, width: int, accumulators: cute.Tensor, stage: Int32, slab: Int32, split: Int32) -> None:
        units = [self.load_unit(stage, slab + s, split) for s in range(self.tiling.slabs_per_warpgroup)]
        for pair in range(4):
            weights = [self.decode(*unit, 2 * pair, 2) for unit in units]
            for eight in range(width // 8):
                b = self._load_tokens(stage, split, eight, pair)
                for s, a in enumerate(weights):
                    values = [accumulators[4 * eight + i, s] for i in range(4)]
                    for i, value in enumerate(mma_sync(mma_sync(values, a[:4], b[:2]), a[4:], b[2:])):
                        accumulators[4 * eight + i, s] = value

    def _k_tile_fp8(
        self, width: int, accumulators: cute.Tensor, count: Int32, stage: Int32, slab: Int32, split: Int32
    ) -> None:
        """16 tokens of one slab at a time: chips without an FP8 mma.sync widen its operands, which takes registers."""
        scaled = self.tiling.group_scales
        for s in range(self.tiling.slabs_per_warpgroup):
            a = self.decode(*self.load_unit(stage, slab + s, split), 0, 4)
            for first in range(0, width, 16):
                if first or s:
                    end_basic_block(stage, first + s)
                tokens, partials = range(first, min(first + 16, width)), []
                for token in tokens[::8]:
                    b = [word for pair in range(2) for word in self._load_tokens(stage, split, token // 8, pair)]
                    values = [Float32(0) if scaled else accumulators[token // 2 + i, s] for i in range(4)]
                    for k in range(4):
                        values = mma_sync(values, a[4 * k : 4 * k + 4], b[2 * k : 2 * k + 2], fp8=True)
                    partials += values
                if scaled:
                    self.add_scaled(accumulators[None, s], partials, tokens, self.load_row_scales(tokens, count, split))
                else:
                    for i, value in enumerate(partials):
                        accumulators[first // 2 + i, s] = value

    def _load_tokens(self, stage: Int32, split: Int32, eight: int, pair: int) -> list[Any]:
        """The B registers of 8 tokens, for a pair of MMAs."""
        lane = cute.arch.lane_idx()
        swizzled_chunk = (pair % 2 * 4 + (lane >> 3)) ^ (lane & 7)
        panel = self.panels(stage, split) + pair // 2 * self.tiling.panel_bytes
        return load_matrices(panel + (lane & 7) * PANEL_BYTES + swizzled_chunk * 16 + eight * 8 * PANEL_BYTES)
