"""The grouped GEMM's main loop on wgmma: decoded weights are the register operand, and tokens come from the stage."""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float8E4M3FN, Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup

from dsv4_cute.kernels.common.gemm.kernel import GroupedGemmBase
from dsv4_cute.kernels.common.gemm.tiling import PANEL_BYTES
from dsv4_cute.kernels.common.ptx.inline import effect


class GroupedGemm(GroupedGemmBase):
    def __init__(
        self,
        overlap_from: int = 999,
        batch: int = 4,
        piece: int = 96,
        ahead: int = 0,
        pin: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        self.overlap_from = overlap_from
        self.batch = batch
        self.piece, self.ahead, self.pin = piece, ahead, pin
        self.dtype = Float8E4M3FN if self.tiling.fp8 else BFloat16

    def multiply(self, width: int, sums: cute.Tensor, turn: Int32, stages: Int32, slab: Int32, split: Int32) -> None:
        main_loop = self._multiply_fp8 if self.tiling.fp8 else self._multiply_bf16
        main_loop(width, sums, turn, stages, slab, split)

    @cute.jit
    def _multiply_bf16(
        self, width: cutlass.Constexpr, sums: cute.Tensor, turn: Int32, stages: Int32, slab: Int32, split: Int32
    ) -> None:
        """One panel is decoded while the panel before it is multiplied.

        A wide tile keeps that up across stages. A narrow one is bound by memory, and returns each stage at once.
        """
        overlap = width >= self.overlap_from
        stage, phase = self.ring.place(turn)
        previous = stage
        for i in cutlass.range(stages, unroll=1):
            self.ring.wait_full(stage, phase)
            for s in cutlass.range_constexpr(self.tiling.slabs_per_group):
                codes, levels = self.load_unit(stage, slab + s, split)
                for first in cutlass.range_constexpr(0, 8, self.batch):
                    weights = self.decode(codes, levels, first, self.batch)
                    self._start(width, sums[None, s], weights, self.panels(stage, split), first)
                    if cutlass.const_expr(overlap or (s, first) != (0, 0)):
                        warpgroup.wait_group(1)
                    if cutlass.const_expr(overlap and (s, first) == (0, 0)):
                        self.ring.release(previous, condition=i)
            if cutlass.const_expr(not overlap):
                warpgroup.wait_group(0)
                self.ring.release(stage)
            previous = stage
            stage, phase = self.ring.advance(stage, phase)
        if cutlass.const_expr(overlap):
            warpgroup.wait_group(0)
            self.ring.release(previous)

    @cute.jit
    def _multiply_fp8(
        self, width: cutlass.Constexpr, sums: cute.Tensor, turn: Int32, stages: Int32, slab: Int32, split: Int32
    ) -> None:
        """Each step is summed apart, and then scaled. Registers hold those sums for only a piece of a wide tile."""
        piece = 16 * math.ceil(width / math.ceil(width / self.piece) / 16)
        stage, phase = self.ring.place(turn)
        for _ in cutlass.range(stages, unroll=1):
            self.ring.wait_full(stage, phase)
            self._step_fp8(width, piece, sums, stage, slab, split)
            self.ring.release(stage)
            stage, phase = self.ring.advance(stage, phase)

    def _step_fp8(self, width: int, piece: int, sums: cute.Tensor, stage: Int32, slab: Int32, split: Int32) -> None:
        units = [self.load_unit(stage, slab + s, split) for s in range(self.tiling.slabs_per_group)]
        weights = {0: self.decode(*units[0], 0, 4)}
        pending = []
        for first in range(0, width, piece):
            tokens = range(first, min(first + piece, width))
            for s in range(len(units)):
                step_sums = cute.make_rmem_tensor(len(tokens) // 2, Float32)
                if self.pin and (first or s):
                    effect("{.reg .pred p; setp.eq.s32 p, $0, $1; @p trap;}", stage, 100 + first + s)
                self._start(len(tokens), step_sums, weights[s], self.panels(stage, split) + first * PANEL_BYTES, 0)
                if s + 1 < len(units) and first == 0:
                    weights[s + 1] = self.decode(*units[s + 1], 0, 4)
                if s == 0:
                    scales = self.load_row_scales(tokens, stage, split)
                pending.append((sums[None, s], step_sums, tokens, scales))
                if len(pending) > self.ahead:
                    warpgroup.wait_group(self.ahead)
                    self.add_scaled(*pending.pop(0))
        if pending:
            warpgroup.wait_group(0)
            self.add_scaled(*pending.pop(0))

    def _start(self, width: int, sums: cute.Tensor, weights: list[Any], panels: Int32, first: int) -> None:
        """Start a unit's wgmmas from `first` on, one for each four registers of `weights`, as one group."""
        t = self.tiling
        depth, count = 32 * 8 // self.dtype.width, len(weights) // 4
        operands = (64, width, depth), warpgroup.OperandSource.RMEM, OperandMajorMode.K, OperandMajorMode.K
        if t.fp8:
            mma = cute.make_tiled_mma(warpgroup.MmaF8Op(self.dtype, self.dtype, Float32, *operands))
        else:
            mma = cute.make_tiled_mma(warpgroup.MmaF16BF16Op(self.dtype, Float32, *operands))

        atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, self.dtype)
        panel = cute.tile_to_shape(atom, (width, 4 * depth), order=(1, 0))
        layout = cute.append(panel.outer, cute.make_layout(2, stride=t.panel_bytes * 8 // self.dtype.width))
        pointer = cute.make_ptr(self.dtype, panels, cutlass.AddressSpace.smem, assumed_align=1024)
        tokens = cute.make_tensor(cute.recast_ptr(pointer, panel.inner), layout)
        b = mma.make_fragment_B(mma.get_slice(0).partition_B(tokens))  # (descriptor, 1, MMAs of a panel, panels)
        a = cute.make_rmem_tensor(mma.partition_shape_A((64, count * depth)), self.dtype)  # (values, 1, MMAs)
        for i, word in enumerate(weights):
            cute.recast_tensor(a, Int32)[i] = word
        c = cute.make_tensor(sums.iterator, cute.make_layout(mma.partition_shape_C((64, width))))

        warpgroup.fence()
        for i in range(first, first + count):
            mma.set(warpgroup.Field.ACCUMULATE, not t.fp8 or i > 0)
            cute.gemm(mma, c, a[None, None, i - first], b[None, None, i % 4, i // 4], c)
        warpgroup.commit_group()
