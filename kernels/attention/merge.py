"""The end of attention: join the partial results of a cluster's blocks, in the order of their ranks, and store them."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, select_

from dsv4_cute.kernels.attention.base import Call, Work, meet
from dsv4_cute.kernels.attention.geometry import FP8_DIM, HEAD_DIM, MAX_SPLITS
from dsv4_cute.kernels.attention.ptx import load_from_block
from dsv4_cute.kernels.common.norm_rope import Angles, load_angles, turn
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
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


@cute.jit
def merge_and_store(
    partials: Partials, call: Call, work: Work, sinks: Float32, position: Int32, warps: Constexpr
) -> None:
    """For the first `warps` of each block, with their partials written; any others call `stand_by`.

    A warp takes a head at a time.
    """
    lane, splits = cute.arch.lane_idx(), work.splits
    # Through a shuffle, or ptxas keeps addresses from the start of the kernel until here, and spills.
    position, first_head = (cute.arch.shuffle_sync(value, 0) for value in (position, work.first_head))
    work = Work(work.token, first_head, work.heads, work.splits, work.rank)
    angles = load_angles(call.rope, position, 128 * (_RUNS - 1) + lane * _RUN - FP8_DIM, _RUN)
    rows, out = partials.sums + lane * (4 * _RUN), work.start_of(call.out) + lane * _RUN
    sums, done = cute.make_rmem_tensor(_RUNS * _RUN, Float32), Int32(0)
    if splits == 1:  # the same arithmetic, at a fifth of the instructions
        meet(warps)
        for head in cutlass.range(work.first_merged_head(), work.heads, warps, unroll=2):
            own = _alone(partials, head, rows + head * PARTIAL_ROW_BYTES, cute.arch.shuffle_sync(sinks, done))
            _store_head(out + head * HEAD_DIM, own, angles)
            done += 1
    else:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
        for head in cutlass.range(work.first_merged_head(), work.heads, splits * warps, unroll=1):
            share = _share_of_rank(partials, head, splits, cute.arch.shuffle_sync(sinks, done))
            sums.fill(0.0)
            for first in cutlass.range(0, splits, _RANKS_AT_ONCE, unroll=1):
                _add_ranks(sums, rows + head * PARTIAL_ROW_BYTES, share, first, splits)
            _store_head(out + head * HEAD_DIM, sums, angles)
            done += 1
        # A block's shared memory must last while others read it.
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()


@cute.jit
def stand_by(work: Work) -> None:
    """Pass the merge's two barriers of the cluster."""
    if work.splits > 1:
        for _ in cutlass.range_constexpr(2):
            cute.arch.cluster_arrive_relaxed()
            cute.arch.cluster_wait()


def normalizer(total: Float32, reference: Float32, sink: Float32) -> Float32:
    """One over the softmax's denominator. With no entries and no sink, 0."""
    total += exp2(multiply_add(sink, LOG2_E, -reference))
    return Float32(select_(total == 0, Float32(0), cute.arch.rcp_approx(total)))


def _alone(partials: Partials, head: Int32, row: Int32, sink: Float32) -> list[Float32]:
    reference = load_shared(partials.references + 4 * head, 1, Float32)[0]
    totals = load_shared(partials.totals + 16 * head, 4, Float32)
    values = [value for run in range(_RUNS) for value in load_shared(row + 512 * run, _RUN, Float32)]
    factor = normalizer((totals[0] + totals[1]) + (totals[2] + totals[3]), reference, sink)
    return [multiply(value, factor) for value in values]


def _share_of_rank(partials: Partials, head: Int32, splits: Int32, sink: Float32) -> Float32:
    """In lane r, what the sums of rank r are multiplied by."""
    rank = cute.arch.lane_idx() & MAX_SPLITS - 1
    reference = load_from_block(partials.references + 4 * head, rank, 1, rank < splits)[0]
    totals = load_from_block(partials.totals + 16 * head, rank, 4, rank < splits)
    reference = Float32(select_(rank < splits, reference, Float32(LOWEST)))
    highest = max_across(reference, _RANK_BITS)
    factor = exp2(reference - highest)
    total = sum_across(multiply(factor, (totals[0] + totals[1]) + (totals[2] + totals[3])), _RANK_BITS)
    return factor * normalizer(total, highest, sink)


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


def _store_head(out: cute.Pointer, sums: Any, angles: Angles) -> None:
    for run in range(_RUNS):
        values = [sums[run * _RUN + i] for i in range(_RUN)]
        store_run(out + 128 * run, turn(values, angles, back=True) if run == _RUNS - 1 else values)
