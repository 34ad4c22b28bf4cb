"""The grouped GEMM's main loop on wgmma: decoded weights are the register operand, and tokens come from the stage."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float8E4M3FN, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.grouped_gemm.base import GroupedGemmBase
from dsv4_cute.kernels.grouped_gemm.tiling import PANEL_BYTES

_ACCUMULATOR_REGISTERS = 200  # of a thread's 232 or 240; the rest hold codes and addresses


def _piece_width(width: int, slabs: int) -> int:
    """Tokens in each of the fewest equal pieces whose partial sums and scales fit beside a tile's accumulators."""
    widest = (_ACCUMULATOR_REGISTERS - slabs * width // 2) * 4 // 3 // 16 * 16
    return 16 * math.ceil(width / math.ceil(width / widest) / 16)


class GroupedGemm(GroupedGemmBase):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.dtype = Float8E4M3FN if self.tiling.fp8 else BFloat16
        if self.tiling.group_scales and self.tiling.width > 96:
            self.registers = 24, 240  # the partial sums take all that the producer can spare

    def multiply(
        self, width: int, accumulators: cute.Tensor, count: Int32, stages: Int32, slab: Int32, split: Int32
    ) -> None:
        main_loop = self._multiply_and_scale if self.tiling.group_scales else self._multiply_in_place
        main_loop(width, accumulators, count, stages, slab, split)

    @cute.jit
    def _multiply_in_place(
        self,
        width: cutlass.Constexpr,
        accumulators: cute.Tensor,
        count: Int32,
        stages: Int32,
        slab: Int32,
        split: Int32,
    ) -> None:
        """The tensor cores keep the accumulators. One panel's weights are decoded while the last are multiplied.

        Each stage is drained: ptxas serializes wgmmas that stay in flight from one pass of the loop to the next.
        """
        t = self.tiling
        stage, phase = self.stages.place(count)
        for _ in cutlass.range(stages, unroll=1):
            self.stages.wait_full(stage, phase)
            for s in cutlass.range_constexpr(t.slabs_per_warpgroup):
                codes, levels = self.load_unit(stage, slab + s, split)
                for panel in cutlass.range_constexpr(t.panels_per_k_tile):
                    weights = self.decode(codes, levels, 4 * panel, 4)
                    self._start(range(width), accumulators[None, s], weights, self.panels(stage, split), panel)
                    if cutlass.const_expr((s, panel) != (0, 0)):
                        warpgroup.wait_group(1)
            warpgroup.wait_group(0)
            self.stages.release(stage)
            stage, phase = self.stages.advance(stage, phase)

    @cute.jit
    def _multiply_and_scale(
        self,
        width: cutlass.Constexpr,
        accumulators: cute.Tensor,
        count: Int32,
        stages: Int32,
        slab: Int32,
        split: Int32,
    ) -> None:
        """Each k-tile is summed apart, and then scaled. Registers hold those partials for only a piece of a tile."""
        stage, phase = self.stages.place(count)
        for now in cutlass.range(count, count + stages, unroll=1):
            self.stages.wait_full(stage, phase)
            self._scaled_k_tile(width, accumulators, now, stage, slab, split)
            self.stages.release(stage)
            stage, phase = self.stages.advance(stage, phase)

    def _scaled_k_tile(
        self, width: int, accumulators: cute.Tensor, count: Int32, stage: Int32, slab: Int32, split: Int32
    ) -> None:
        piece = _piece_width(width, self.tiling.slabs_per_warpgroup)
        units = [self.load_unit(stage, slab + s, split) for s in range(self.tiling.slabs_per_warpgroup)]
        weights = [self.decode(*units[0], 0, 4)]
        for first in range(0, width, piece):
            tokens = range(first, min(first + piece, width))
            for s in range(len(units)):
                if first or s:
                    end_basic_block(stage, first + s)
                partials = cute.make_rmem_tensor(len(tokens) // 2, Float32)
                self._start(tokens, partials, weights[s], self.panels(stage, split), 0)
                if s == 0:
                    scales = self.load_row_scales(tokens, count, split)
                if len(weights) < len(units):
                    weights.append(self.decode(*units[s + 1], 0, 4))
                warpgroup.wait_group(0)
                self.add_scaled(accumulators[None, s], partials, tokens, scales)

    def _start(self, tokens: range, accumulators: cute.Tensor, weights: list[Any], panels: Int32, panel: int) -> None:
        """Start the four wgmmas of one panel's `tokens`, as one group. With group scales they begin new sums."""
        t = self.tiling
        width, depth = len(tokens), 32 * 8 // self.dtype.width
        operands = (64, width, depth), warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.K
        if t.fp8:
            mma = cute.make_tiled_mma(warpgroup.MmaF8Op(self.dtype, self.dtype, Float32, *operands))
        else:
            mma = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(self.dtype, Float32, *operands))

        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype)
        rows = cute.tile_to_shape(atom, (width, 4 * depth), order=(1, 0))
        # The offset is a mode of the layout, so that all of a stage's descriptors derive from one.
        offset = (panel * t.panel_bytes + tokens.start * PANEL_BYTES) * 8 // self.dtype.width
        layout = cute.append(rows.outer, cute.make_layout(2, stride=offset))
        pointer = cute.make_ptr(self.dtype, panels, cutlass.AddressSpace.smem, assumed_align=1024)
        in_stage = cute.make_tensor(cute.recast_ptr(pointer, rows.inner), layout)
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(in_stage))  # (descriptor, 1, MMAs, offset)
        a = cute.make_rmem_tensor(mma.partition_shape_A((64, 4 * depth)), self.dtype)  # (values, 1, MMAs)
        for i, word in enumerate(weights):
            cute.recast_tensor(a, Int32)[i] = word
        c = cute.make_tensor(accumulators.iterator, cute.make_layout(mma.partition_shape_C((64, width))))

        warpgroup.fence()
        for i in range(4):
            mma.set(warpgroup.Field.ACCUMULATE, not t.group_scales or i > 0)
            cute.gemm(mma, c, a[None, None, i], b[None, None, i, 1], c)
        warpgroup.commit_group()
