"""From a warp's sums, 16 tokens by a tile's weight rows, to the result.

Lane (g, t) has four sums for each 8 rows: rows 2 t and 2 t + 1 for token g, and then for token g + 8.
"""

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, const_expr, range_constexpr, select_

from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.barriers import arrive_once_expecting
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.common.swiglu import swiglu
from dsv4_cute.kernels.linear import tma
from dsv4_cute.kernels.linear.problem import Problem, Tile, global_words, out_address, row_scale
from dsv4_cute.kernels.linear.ptx import send_words, store_matrices

BOX_OUTPUTS = 64  # bf16 values in a row of a TMA box


def sync_cluster() -> None:
    """Every thread of the cluster must call it. It orders no writes."""
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()


@cute.jit
def sum_cluster(sums: cute.Tensor, inbox: Int32, arrived: cute.Pointer, warp: Int32, live_tokens: Int32) -> Boolean:
    """Add up a split tile, in the order of the blocks. True in the warp that then has the total.

    That is warp w of block w mod split. `arrived` has an mbarrier for each warp. Lanes with no token send nothing.
    """
    rank, split = cute.arch.block_idx_in_cluster(), cute.arch.block_in_cluster_dim()[0]
    count, lane, barrier = cute.size(sums), cute.arch.lane_idx(), arrived + warp
    slot_bytes, live_lanes = 32 * 4 * count, 4 * cutlass.min(live_tokens, 8)
    turn, owner = split_index(warp, split)
    first_slot = inbox + turn * split * slot_bytes + 16 * lane
    if lane < live_lanes:
        for i in range_constexpr(0, count, 4):
            send_words(first_slot + rank * slot_bytes + 128 * i, _four(sums, i), barrier.toint(), owner)
    is_mine = (live_tokens > 0) & (owner == rank)
    if is_mine:
        arrive_once_expecting(barrier.toint(), split * live_lanes * 4 * count)
        cute.arch.mbarrier_wait(barrier, 0)
        sums.fill(0.0)
        for block in cutlass.range(split, unroll=1):
            for i in range_constexpr(0, count, 4):
                values = load_shared(first_slot + block * slot_bytes + 128 * i, 4, Float32)
                for j in range_constexpr(4):
                    sums[i + j] += values[j]
    return is_mine


@cute.jit
def activate(problem: Problem, tile: Tile, sums: cute.Tensor) -> None:
    """Apply the row scales and SwiGLU, where there are any. SwiGLU leaves its results in the first half."""
    half = cute.size(sums) // 2
    if problem.row_scales.shape[0] > 0:
        for i in range_constexpr(0, 2 * half, 4):
            row = tile.half_rows[i // half] + 2 * (i % half) + 2 * (cute.arch.lane_idx() & 3)
            for j in range_constexpr(2):
                scale = row_scale(problem, row + j)
                sums[i + j] *= scale
                sums[i + j + 2] *= scale
    if problem.gated != 0:
        for i in range_constexpr(half):
            sums[i] = swiglu(sums[i], sums[half + i], problem.activation)


@cute.jit
def store_directly(problem: Problem, tile: Tile, top: Int32, sums: cute.Tensor, may_be_bf16: cutlass.Constexpr) -> None:
    """16 bytes a lane, so a row of the result must have room for whole runs of that. For a whole warp."""
    lane, count = cute.arch.lane_idx(), cute.size(sums)
    room = cutlass.min(problem.outputs - tile.first_output, 2 * count >> problem.gated)
    for down in range_constexpr(2):
        token = tile.first_token + top + (lane >> 2) + 8 * down
        target = global_words(out_address(problem, token, tile.group, tile.first_output))
        live_room = Int32(select_(token < problem.x.shape[0], room, Int32(0)))
        if (problem.out_fp32 != 0) | (not may_be_bf16):
            first = 8 * (lane & 1) + 2 * (lane & 2)
            for i in range_constexpr(0, count, 8):
                pairs = [[sums[at + 2 * down + j].bitcast(Int32) for j in range(2)] for at in (i, i + 4)]
                store_words(target + first + 2 * i, _trade(pairs[0], pairs[1], 1), first + 2 * i < live_room)
        elif const_expr(may_be_bf16):
            for i in range_constexpr(0, count, 16):
                words = [[_bf16_pair(sums, i + 4 * j + 2 * down)] for j in range(4)]
                run = _trade(_trade(words[0], words[1], 1), _trade(words[2], words[3], 1), 2)
                store_words(target + 4 * (lane & 3) + i, run, 8 * (lane & 3) + 2 * i < live_room)


def _trade(first: list[Int32], second: list[Int32], distance: int) -> list[Int32]:
    """Of two lanes `distance` apart, the lower gets the `first` words of both, and the upper the `second`."""
    is_upper = cute.arch.lane_idx() & distance != 0

    def choose(upper: list[Int32], lower: list[Int32]) -> list[Int32]:
        return [Int32(select_(is_upper, a, b)) for a, b in zip(upper, lower, strict=True)]

    received = [cute.arch.shuffle_sync_bfly(word, distance) for word in choose(first, second)]
    return choose(received + second, first + received)


@cute.jit
def store_by_tma(problem: Problem, target: tma.Map, tile: Tile, top: Int32, sums: cute.Tensor, buffer: Int32) -> None:
    """Through the warp's own `buffer`, as a box for each half of the tile."""
    assert cute.size(sums) == BOX_OUTPUTS
    lane = cute.arch.lane_idx()
    for half in range_constexpr(2):
        if problem.gated * half == 0:
            box = buffer + half * tma.STORE_ROWS * 2 * BOX_OUTPUTS
            for chunk in range_constexpr(0, 8, 2):
                address = box + (lane & 15) * 128 + ((chunk + (lane >> 4)) ^ (lane & 7)) * 16
                store_matrices(address, [_bf16_pair(sums, 32 * half + 4 * chunk + 2 * i) for i in range(4)])
            fence_before_async_copy()
            cute.arch.sync_warp()
            tma.store(target, tile.first_token + top, tile.group, 2 * (tile.first_output + half * BOX_OUTPUTS), box)
    cute.arch.cp_async_bulk_commit_group()


def wait_until_stores_are_read() -> None:
    """After this the warp may write to its buffers again, or exit."""
    cute.arch.cp_async_bulk_wait_group(0, read=True)
    cute.arch.sync_warp()


def _four(sums: cute.Tensor, first: int) -> list[Float32]:
    return [sums[first + i] for i in range(4)]


def _bf16_pair(sums: cute.Tensor, first: int) -> Int32:
    return pack_pair(sums[first], sums[first + 1], BFloat16)
