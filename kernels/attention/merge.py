"""The end of attention: join the partial results of a cluster's blocks, in the order of their ranks, and store them."""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, select_

from dsv4_cute.kernels.attention.geometry import FP8_DIM, HEAD_DIM, MAX_SPLITS
from dsv4_cute.kernels.attention.ptx import load_from_block
from dsv4_cute.kernels.common.addresses import load_floats
from dsv4_cute.kernels.common.norm_rope import Angles, Rope, load_angles, turn
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.softmax import LOG2_E, LOWEST, exp2, max_across, sum_across
from dsv4_cute.kernels.common.vectors import keep_loads_together, store_run

PARTIAL_ROW_BYTES = 4 * HEAD_DIM + 16  # padded for the banks
_RUN, _RUNS = 4, HEAD_DIM // 128  # a lane has _RUNS runs of _RUN channels, 128 apart
_RANKS_AT_ONCE = 4
_RANK_BITS = [1 << bit for bit in range(MAX_SPLITS.bit_length() - 1)]


class Partials(NamedTuple):
    """Addresses in shared memory, the same in each block. A weight is 2^(logit - its block's reference)."""

    sums: Int32  # for each head, a row of the weighted sum of the entries
    references: Int32  # for each head, a float
    totals: Int32  # for each head, four floats that add up to the sum of the weights


def load_sink(sink: Int64, head: Int32, valid: cutlass.Boolean) -> Float32:
    """A head's sink, or -inf."""
    exists = (sink != 0) & valid
    return Float32(select_(exists, load_floats(sink + Int64(head) * 4, 1, exists)[0], Float32(-math.inf)))


def load_result_angles(rope: Rope, position: Int32) -> Angles:
    """For this lane's last run."""
    return load_angles(rope, position, 128 * (_RUNS - 1) + cute.arch.lane_idx() * _RUN - FP8_DIM, _RUN)


@cute.jit
def merge_and_store(
    partials: Partials, out: cute.Pointer, heads: Int32, sinks: Float32, angles: Angles, warps: Constexpr
) -> None:
    """For all threads of the cluster, once each has written its partials. A warp takes a head at a time.

    `out` points to the first of the block's `heads` rows. Lane i has in `sinks` that of the i-th head of its warp.
    """
    splits, rank = cute.arch.block_in_cluster_dim()[0], cute.arch.block_idx_in_cluster()
    lane, warp = cute.arch.lane_idx(), cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
    if splits > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()
    sums, done = cute.make_rmem_tensor(_RUNS * _RUN, Float32), Int32(0)
    for head in cutlass.range(rank + splits * warp, heads, splits * warps, unroll=1):
        share = _share_of_rank(partials, head, splits, cute.arch.shuffle_sync(sinks, done))
        sums.fill(0.0)
        for first in cutlass.range(0, splits, _RANKS_AT_ONCE, unroll=1):
            _add_ranks(sums, partials.sums + head * PARTIAL_ROW_BYTES + lane * (4 * _RUN), share, first, splits)
        _store_head(out + (head * HEAD_DIM + lane * _RUN), sums, angles)
        done += 1
    if splits > 1:  # a block's shared memory must last while others read it
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


def merged_head(warps: int) -> Int32:
    """In lane i, the i-th head that `merge_and_store` gives to this warp."""
    splits, rank = cute.arch.block_in_cluster_dim()[0], cute.arch.block_idx_in_cluster()
    return rank + splits * ((cute.arch.thread_idx()[0] >> 5) + warps * cute.arch.lane_idx())


def _share_of_rank(partials: Partials, head: Int32, splits: Int32, sink: Float32) -> Float32:
    """In lane r, what the sums of rank r are multiplied by. With no entries at all, that is 0."""
    rank = cute.arch.lane_idx() & MAX_SPLITS - 1
    reference = load_from_block(partials.references + 4 * head, rank, 1, rank < splits)[0]
    totals = load_from_block(partials.totals + 16 * head, rank, 4, rank < splits)
    reference = Float32(select_(rank < splits, reference, Float32(LOWEST)))
    highest = max_across(reference, _RANK_BITS)
    factor = exp2(reference - highest)
    total = sum_across(multiply(factor, (totals[0] + totals[1]) + (totals[2] + totals[3])), _RANK_BITS)
    total += exp2(multiply_add(sink, LOG2_E, -highest))
    return Float32(select_(total == 0, Float32(0), factor * cute.arch.rcp_approx(total)))


def _add_ranks(sums: cute.Tensor, address: Int32, share: Float32, first: Int32, splits: Int32) -> None:
    ranks = [first + i for i in range(_RANKS_AT_ONCE)]
    loaded = [
        [value for run in range(_RUNS) for value in load_from_block(address + 512 * run, rank, _RUN, rank < splits)]
        for rank in ranks
    ]
    keep_loads_together()
    for rank, values in zip(ranks, loaded, strict=True):
        factor = cute.arch.shuffle_sync(share, rank)
        for i, value in enumerate(values):
            sums[i] = multiply_add(value, factor, sums[i])


def _store_head(out: cute.Pointer, sums: cute.Tensor, angles: Angles) -> None:
    assert out.dtype is BFloat16
    for run in range(_RUNS):
        values = [sums[run * _RUN + i] for i in range(_RUN)]
        store_run(out + 128 * run, turn(values, angles, back=True) if run == _RUNS - 1 else values)
