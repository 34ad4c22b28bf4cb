"""A few rows times FP8 weights, with an optional INT4 residual. The time is that of reading the weights once.

The product is taken transposed: weights are the 16 rows of `mma.sync` and tokens its 8 columns. K is cut into groups
of 128, the reach of a scale. A block streams its weight rows, the tokens and the scales through a pipeline of stages in
shared memory, `k_warps` groups a stage. Each warp takes 16 rows of one group.

A sum does not care for the order of its terms, so lane (g, t) takes the 32 neighbouring columns from 32 t of each
operand, in place of the scattered ones that the instruction names. Every load is then 16 bytes, with no repacking.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Uint8, const_expr, range_constexpr
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.ptx.async_copy import copy_4_bytes, copy_16_bytes
from dsv4_cute.kernels.common.ptx.convert import e4m3_to_bf16, int4_to_bf16
from dsv4_cute.kernels.common.ptx.mma import mma_sync

GROUP = 128
CHUNK = 16  # bytes in one copy or load


class Operands(NamedTuple):
    """What is streamed, in global or in shared memory. None where this form has no such operand."""

    x: Any
    x_scales: Any
    values: Any
    block_scales: Any
    residual: Any
    residual_scales: Any


def swizzled(chunk: Int32, group_bytes: int) -> Int32:
    """Where a stage keeps a chunk, so that eight lanes that load together meet in no bank. Repeats every two rows."""
    return chunk ^ (chunk >> 3 & group_bytes // CHUNK // 4 - 1)


def lane_words(staged: cute.Tensor, stage: Int32, top: Int32, lane: Int32, group_bytes: int) -> list[Int32]:
    """Lane (g, t) gets quarter t of row `top` + g."""
    chunks = group_bytes // CHUNK // 4
    slots = [top * 4 * chunks + swizzled(lane * chunks + i, group_bytes) for i in range(chunks)]
    return [chunk[i] for chunk in [staged[None, slot, stage].load() for slot in slots] for i in range(4)]


def decoded(decode: Any, words: list[Int32]) -> list[Int32]:
    return [pair for word in words for pair in decode(word)]


def group_products(upper: list[Int32], lower: list[Int32], tokens: list[list[Int32]], fp8: bool) -> list[list[Float32]]:
    """For each tile of 8 tokens: rows g and g + 8 times tokens 2 t and 2 t + 1, summed over one group."""
    accumulators = [[Float32(0)] * 4 for _ in tokens]
    for i in range(0, len(upper), 2):
        weights = upper[i], lower[i], upper[i + 1], lower[i + 1]
        accumulators = [
            mma_sync(so_far, weights, words[i : i + 2], fp8) for words, so_far in zip(tokens, accumulators, strict=True)
        ]
    return accumulators


class Fp8Gemv:
    """`rows` weight rows, a divisor of 128, and `tokens` tokens a block."""

    def __init__(
        self, fp8_rows: bool, residual: bool, rows: int, k_warps: int, tokens: int, stages: int, blocks_per_sm: int
    ) -> None:
        self.fp8_rows, self.residual = fp8_rows, residual
        self.rows, self.k_warps, self.tokens, self.stages = rows, k_warps, tokens, stages
        self.blocks_per_sm = blocks_per_sm  # caps the registers
        self.threads = 32 * (rows // 16) * k_warps
        self.x_bytes = GROUP if fp8_rows else 2 * GROUP  # of one token's group

    def arguments(self) -> tuple[Any, ...]:
        """Row and block scales that are absent come as empty tensors, so that one kernel serves every mix."""
        tokens, outputs, groups = size(), size(), size()
        return (
            strided_rows(Uint8, tokens, size(GROUP)),
            tensor(Float32, tokens, groups, align=4) if self.fp8_rows else None,
            strided_rows(Uint8, outputs, size(GROUP)),
            tensor(Float32, size(), align=4),  # block scales, flat
            strided_rows(Uint8, outputs, size(GROUP // 2)) if self.residual else None,
            tensor(Float32, outputs, groups, align=4) if self.residual else None,
            tensor(Float32, size(), align=4),  # row scales
            strided_rows(Uint8, tokens, size(2), align=2),  # the result: its width tells bf16 from fp32
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        x_scales: Any,
        values: cute.Tensor,
        block_scales: cute.Tensor,
        residual: Any,
        residual_scales: Any,
        row_scales: cute.Tensor,
        out: cute.Tensor,
        stream: Any,
    ) -> None:
        blocks = cute.ceil_div(x.shape[0], self.tokens) * cute.ceil_div(values.shape[0], self.rows)
        source = Operands(x, x_scales, values, block_scales, residual, residual_scales)
        self.kernel(source, row_scales, out).launch(
            grid=(blocks, 1, 1),
            block=(self.threads, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, source: Operands, row_scales: cute.Tensor, out: cute.Tensor) -> None:
        thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
        # Blocks that read the same weights are neighbours, so that all but the first find them in L2.
        token_tiles = cute.ceil_div(source.x.shape[0], self.tokens)
        first_row, first_token = block // token_tiles * self.rows, block % token_tiles * self.tokens
        warp = cute.arch.make_warp_uniform(thread // 32)
        k_warp, top = warp % self.k_warps, warp // self.k_warps * 16
        groups = source.values.shape[1] // GROUP
        staged = self.allocate_stages()
        accumulators, residual_accumulators = (cute.make_rmem_tensor((4, self.tokens // 8), Float32) for _ in range(2))
        accumulators.fill(0.0)
        residual_accumulators.fill(0.0)

        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        for early in cutlass.range(self.stages - 1, unroll=1):
            self.fetch(source, staged, early, first_row, first_token, early * self.k_warps)
        stage, free = Int32(0), Int32(self.stages - 1)
        for count in cutlass.range(cute.ceil_div(groups, self.k_warps), unroll=1):
            cute.arch.cp_async_wait_group(self.stages - 2)
            # Past this barrier every thread's copies into `stage` have landed, and none still reads `free`.
            cute.arch.sync_threads()
            self.fetch(source, staged, free, first_row, first_token, (count + self.stages - 1) * self.k_warps)
            if count * self.k_warps + k_warp < groups:
                block_scale = Float32(1)
                if source.block_scales.shape[0] > 0:
                    block_scale = staged.block_scales[k_warp, stage]
                self.multiply(staged, stage, k_warp, top, block_scale, accumulators, residual_accumulators)
            free = stage
            stage += 1
            if stage == self.stages:
                stage = Int32(0)

        # The stages are spent: no copy is under way, and past the barrier none is read. Rows are padded for the banks.
        cute.arch.sync_threads()
        layout = cute.make_layout((self.rows + 4, self.tokens, self.k_warps))
        parts = cute.make_tensor(cute.recast_ptr(staged.values.iterator, dtype=Float32), layout)
        for half in range_constexpr(2):
            row, row_scale = top + 8 * half + thread % 32 // 4, Float32(1)
            if first_row + row < row_scales.shape[0]:
                row_scale = row_scales[first_row + row]
            for i in range_constexpr(self.tokens // 4):
                at = 2 * half + i % 2, i // 2
                token = i // 2 * 8 + thread % 4 * 2 + i % 2
                parts[row, token, k_warp] = accumulators[at] * row_scale + residual_accumulators[at]
        cute.arch.sync_threads()
        self.store(parts, out, source.values.shape[0], first_row, first_token)

    def allocate_stages(self) -> Operands:
        """Data is (word, chunk, stage) and scales are (row, stage). Rows are counted on through a stage's groups."""
        smem = SmemAllocator()

        def data(rows: int, group_bytes: int) -> cute.Tensor:
            layout = cute.make_layout((4, self.k_warps * rows * group_bytes // CHUNK, self.stages))
            return smem.allocate_tensor(Int32, layout, byte_alignment=128)

        def scales(rows: int) -> cute.Tensor:
            return smem.allocate_tensor(Float32, cute.make_layout((self.k_warps * rows, self.stages)), byte_alignment=8)

        return Operands(
            x=data(self.tokens, self.x_bytes),
            values=data(self.rows, GROUP),
            residual=data(self.rows, GROUP // 2) if self.residual else None,
            x_scales=scales(self.tokens) if self.fp8_rows else None,
            residual_scales=scales(self.rows) if self.residual else None,
            block_scales=scales(1),
        )

    @cute.jit
    def fetch(
        self, source: Operands, staged: Operands, stage: Int32, first_row: Int32, first_token: Int32, group: Int32
    ) -> None:
        """Start filling a stage. What lies past an edge is left stale, and reaches only results that are not stored."""
        self.fetch_data(source.values, staged.values[None, None, stage], first_row, self.rows, group, GROUP)
        self.fetch_data(source.x, staged.x[None, None, stage], first_token, self.tokens, group, self.x_bytes)
        if const_expr(self.fp8_rows):
            self.fetch_scales(source.x_scales, staged.x_scales[None, stage], first_token, self.tokens, group)
        if const_expr(self.residual):
            self.fetch_data(
                source.residual, staged.residual[None, None, stage], first_row, self.rows, group, GROUP // 2
            )
            self.fetch_scales(source.residual_scales, staged.residual_scales[None, stage], first_row, self.rows, group)
        thread, groups = cute.arch.thread_idx()[0], source.values.shape[1] // GROUP
        if (source.block_scales.shape[0] > 0) & (thread < self.k_warps) & (group + thread < groups):
            scale = source.block_scales.iterator + (first_row // GROUP * groups + group + thread)
            copy_4_bytes((staged.block_scales[None, stage].iterator + thread).toint(), scale.toint())
        cute.arch.cp_async_commit_group()

    @cute.jit
    def fetch_data(
        self, source: cute.Tensor, to: cute.Tensor, first: Int32, rows: Constexpr, group: Int32, group_bytes: Constexpr
    ) -> None:
        chunks = group_bytes // CHUNK
        across = chunks * self.k_warps  # threads along a row
        thread = cute.arch.thread_idx()[0]
        row, chunk = thread // across, thread % across
        column = group * group_bytes + chunk * CHUNK
        # Addresses are made outside the branch, where the compiler can lift most of the work out of the K loop.
        at = source[first + row, None].iterator + column
        slot = to[None, swizzled((chunk // chunks * rows + row) * chunks + chunk % chunks, group_bytes)].iterator
        for down in range_constexpr(0, rows, self.threads // across):
            if (row < cutlass.min(rows, source.shape[0] - first) - down) & (column < source.shape[1]):
                copy_16_bytes((slot + down * chunks * 4).toint(), at.toint())
            at += source.stride[0] * (self.threads // across)

    @cute.jit
    def fetch_scales(self, source: cute.Tensor, to: cute.Tensor, first: Int32, rows: Constexpr, group: Int32) -> None:
        thread = cute.arch.thread_idx()[0]
        row, k_warp = thread // self.k_warps, thread % self.k_warps
        at = source.iterator + (Int64(first + row) * source.shape[1] + k_warp) + group
        if (row < cutlass.min(rows, source.shape[0] - first)) & (group + k_warp < source.shape[1]):
            copy_4_bytes((to.iterator + (k_warp * rows + row)).toint(), at.toint())

    def multiply(
        self,
        staged: Operands,
        stage: Int32,
        k_warp: Int32,
        top: Int32,
        block_scale: Float32,
        accumulators: cute.Tensor,
        residual_accumulators: cute.Tensor,
    ) -> None:
        """Add this warp's group. The residual has accumulators of its own, since the row scale does not apply to it."""
        lane = cute.arch.lane_idx()
        rows = [k_warp * self.rows + top + 8 * half for half in range(2)]
        both_fp8 = self.fp8_rows and not self.residual  # otherwise everything is widened to bf16, exactly
        tiles = [k_warp * self.tokens + first for first in range(0, self.tokens, 8)]
        tokens = [lane_words(staged.x, stage, first, lane, self.x_bytes) for first in tiles]
        values = [lane_words(staged.values, stage, first, lane, GROUP) for first in rows]
        if not both_fp8:
            values = [decoded(e4m3_to_bf16, words) for words in values]
            tokens = [decoded(e4m3_to_bf16, words) if self.fp8_rows else words for words in tokens]

        def accumulate(into: cute.Tensor, weights: list[list[Int32]], scales: list[Float32]) -> None:
            for tile, parts in enumerate(group_products(weights[0], weights[1], tokens, both_fp8)):
                for i, part in enumerate(parts):
                    x_scale = staged.x_scales[tiles[tile] + lane % 4 * 2 + i % 2, stage] if self.fp8_rows else 1.0
                    into[i, tile] += part * (scales[i // 2] * x_scale)

        accumulate(accumulators, values, [block_scale] * 2)
        if self.residual:
            codes = [decoded(int4_to_bf16, lane_words(staged.residual, stage, at, lane, GROUP // 2)) for at in rows]
            accumulate(residual_accumulators, codes, [staged.residual_scales[at + lane // 4, stage] for at in rows])

    @cute.jit
    def store(self, parts: cute.Tensor, out: cute.Tensor, outputs: Int32, first_row: Int32, first_token: Int32) -> None:
        """Add the warps' parts in a fixed order. Neighbouring threads write neighbouring outputs."""
        thread = cute.arch.thread_idx()[0]
        row, live_tokens = thread % self.rows, cutlass.min(self.tokens, out.shape[0] - first_token)
        if first_row + row < outputs:
            for token in cutlass.range(thread // self.rows, live_tokens, self.threads // self.rows, unroll=1):
                total = parts[row, token, None].load().reduce(cute.ReductionOp.ADD, Float32(0), 0)
                address = out[first_token + token, None].iterator.toint()
                if out.shape[1] == 4 * outputs:
                    row_at(address, Float32, outputs)[first_row + row] = total
                else:
                    row_at(address, BFloat16, outputs)[first_row + row] = BFloat16(total)


def row_at(address: Int64, dtype: Any, length: Int32) -> cute.Tensor:
    return cute.make_tensor(cute.make_ptr(dtype, address, cutlass.AddressSpace.gmem), cute.make_layout(length))
