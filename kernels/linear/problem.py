"""The product that the skinny and the tiled kernel both compute, and how it is cut into tiles.

For each group g, out[t, g] = x[t, g] times the transpose of the group's weight rows. A tile's weight rows come in two
halves. They are neighbours in a plain product; with SwiGLU they are the gate rows and the up rows of the same outputs.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8, select_
from cutlass.cute.runtime import make_fake_tensor

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.integers import divide, divide_up
from dsv4_cute.kernels.common.ptx.async_copy import prefetch_bulk
from dsv4_cute.kernels.common.ptx.global_memory import load_words
from dsv4_cute.kernels.common.swiglu import Activation
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES


class Problem(NamedTuple):
    """Scales that are absent have no rows, so that one kernel serves every mix."""

    x: cute.Tensor  # (T, groups x K), as bytes
    x_scales: cute.Tensor  # (T, groups x k_tiles)
    weights: cute.Tensor  # (N, K), as bytes
    block_scales: cute.Tensor  # (N / 128, k_tiles)
    row_scales: cute.Tensor  # (N,)
    out: cute.Tensor  # (T, groups, outputs), as bytes
    outputs: Int32  # of one group
    k_tiles: Int32  # of one group
    group_rows: Int32  # from one group's weights to the next one's: this many rows down,
    group_k_tiles: Int32  # and this many k-tiles to the right
    out_fp32: Int32  # 1, or 0 for bf16
    gated: Int32  # 1 with SwiGLU
    early_k_tiles: Int32  # of a block's weights, to prefetch while the kernel before still runs
    activation: Activation


class Tile(NamedTuple):
    first_token: Int32
    group: Int32
    first_output: Int32  # within the group
    half_rows: tuple[Int32, Int32]  # the first weight row of each half


def stand_ins(out_align: int) -> tuple[Any, ...]:
    """For the fields of a `Problem`, with the activation's four in place of it."""
    tokens = size()

    def scales() -> cute.Tensor:
        return make_fake_tensor(Float32, (size(), size()), (cute.sym_int64(), cute.sym_int64()), assumed_align=4)

    out_strides = *(cute.sym_int64(divisibility=out_align) for _ in range(2)), 1
    return (
        strided_rows(Uint8, tokens, size(16)),
        scales(),
        strided_rows(Uint8, size(), size(16)),
        scales(),
        tensor(Float32, size(), align=4),
        make_fake_tensor(Uint8, (tokens, size(), size()), out_strides, assumed_align=out_align),
        *(Int32(0) for _ in range(7)),
        *(Float32(0) for _ in Activation._fields),
    )


class DenseKernel:
    """Subclasses supply `launch`."""

    out_align = 2

    def launch(self, problem: Problem, blocks: Int32, split: Int32, warps: Int32, stream: Any) -> None:
        raise NotImplementedError

    def arguments(self) -> tuple[Any, ...]:
        return *stand_ins(self.out_align), Int32(0), Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        x_scales: cute.Tensor,
        weights: cute.Tensor,
        block_scales: cute.Tensor,
        row_scales: cute.Tensor,
        out: cute.Tensor,
        outputs: Int32,
        k_tiles: Int32,
        group_rows: Int32,
        group_k_tiles: Int32,
        out_fp32: Int32,
        gated: Int32,
        early_k_tiles: Int32,
        limit: Float32,
        gate_limit: Float32,
        alpha: Float32,
        up_offset: Float32,
        blocks: Int32,
        split: Int32,  # blocks of a cluster that share a tile's K
        warps: Int32,  # of a block, where the kernel leaves that open
        stream: Any,
    ) -> None:
        tensors = x, x_scales, weights, block_scales, row_scales, out
        numbers = outputs, k_tiles, group_rows, group_k_tiles, out_fp32, gated, early_k_tiles
        problem = Problem(*tensors, *numbers, Activation(limit, gate_limit, alpha, up_offset))
        self.launch(problem, blocks, split, warps, stream)


def tiles_in_group(problem: Problem, rows: int) -> Int32:
    """Tiles of `rows` weight rows."""
    return divide_up(problem.outputs << problem.gated, rows)


def locate(problem: Problem, first_token: Int32, group: Int32, index: Int32, rows: int) -> Tile:
    """The group's tile number `index`."""
    first_output = index * rows >> problem.gated
    top = group * problem.group_rows + first_output
    apart = Int32(select_(problem.gated != 0, problem.outputs, Int32(rows // 2)))
    return Tile(first_token, group, first_output, (top, top + apart))


def share_of_k(problem: Problem, rank: Int32, split: Int32) -> tuple[Int32, Int32]:
    """The first k-tile of a cluster's block, and its end."""
    return divide(problem.k_tiles * rank, split), divide(problem.k_tiles * (rank + 1), split)


@cute.jit
def prefetch_weights(
    problem: Problem, tile: Tile, rows: cutlass.Constexpr, first: Int32, end: Int32, warp: Int32, warps: Any
) -> None:
    """Start a tile's first weights on their way to L2. That is safe before the wait, as loading them would not be."""
    start = (tile.group * problem.group_k_tiles + first) * K_TILE_BYTES
    wanted = cutlass.min(end - first, problem.early_k_tiles) * K_TILE_BYTES
    count = cutlass.min(wanted, problem.weights.shape[1] - start)
    if (tile.first_token == 0) & (count > 0):
        for i in cutlass.range(warp, rows // 2, warps, unroll=1):
            for top in tile.half_rows:
                if top + i < problem.weights.shape[0]:
                    prefetch_bulk(problem.weights[top + i, None].iterator.toint() + start, count)


def load_scale(pointer: cute.Pointer, present: Any) -> Float32:
    """A scale, or 1 if it is not `present`."""
    return Float32(select_(present, load_words(pointer, 1, present)[0].bitcast(Float32), Float32(1)))


def scale_at(scales: cute.Tensor, row: Int32, k_tile: Int32) -> cute.Pointer:
    """Rows past the end get the last one's."""
    row = cutlass.min(row, scales.shape[0] - 1)
    return scales.iterator + (Int64(row) * scales.stride[0] + Int64(k_tile) * scales.stride[1])


def row_scale(problem: Problem, row: Int32) -> Float32:
    return load_scale(problem.row_scales.iterator + row, row < problem.row_scales.shape[0])


def out_address(problem: Problem, token: Int32, group: Int32, output: Int32) -> Int64:
    offset = Int64(token) * problem.out.stride[0] + Int64(group) * problem.out.stride[1]
    return Int64(problem.out.iterator.toint()) + offset + (output * 2 << problem.out_fp32)


def global_words(address: Int64) -> cute.Pointer:
    return cute.make_ptr(Int32, address, cutlass.AddressSpace.gmem)
