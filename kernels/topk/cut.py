"""Finding the bin that holds a row's k-th best score, from the histograms of the blocks that share the row."""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4_cute.kernels.common.ptx.barriers import send_word
from dsv4_cute.kernels.common.ptx.shuffle import warp_scan
from dsv4_cute.kernels.topk.geometry import MAX_CLUSTER

# A mailbox and a barrier for each kind of message. Using them in turn makes reuse safe: a block sends one kind again
# only after it has had the next kind from every block, and each of those had finished with the first.
GROUP_COUNTS, BIN_COUNTS, EXTREMES = range(3)
COUNT_CAP = 0xFFFF // MAX_CLUSTER  # more than k, so a count above it decides nothing else


class Team(NamedTuple):
    """The first `blocks` blocks of a cluster, which share a row: one, or an even number. This one is number `rank`."""

    rank: Int32
    blocks: Int32
    mailboxes: cute.Pointer
    barriers: cute.Pointer


class Cut(NamedTuple):
    """The bin of the k-th best score, or 0 if the others hold fewer than k. Winners lie above it, contenders in it."""

    bin: Int32
    winners: Int32
    contenders: Int32
    earlier_winners: Int32  # those in blocks of lower rank
    earlier_contenders: Int32


def read_cut(words: cute.Tensor) -> Cut:
    return Cut(*(words[i] for i in range(len(Cut._fields))))


@cute.jit
def _gather(team: Team, kind: cutlass.Constexpr, attempt: Int32, word: Int32, later_word: Int32) -> cute.Tensor:
    """One warp of each block calls this. Returns every such lane's word, as (block, lane).

    Blocks of higher rank than the sender get its `later_word` instead.
    """
    lane = cute.arch.lane_idx()
    mailbox, barrier = team.mailboxes + kind * MAX_CLUSTER * 32, team.barriers + kind
    for pair in cutlass.range(team.blocks >> 1, unroll=1):
        for i in cutlass.range_constexpr(2):
            message = Int32(cutlass.select_(2 * pair + i > team.rank, later_word, word))
            send_word((mailbox + team.rank * 32 + lane).toint(), message, barrier.toint(), 2 * pair + i)
    if lane == 0:
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, team.blocks * 128)
    cute.arch.mbarrier_wait(barrier, attempt & 1)
    cute.arch.sync_warp()
    return cute.make_tensor(mailbox, cute.make_layout((MAX_CLUSTER, 32), stride=(32, 1)))


def _tree_sum(values: list[Int32]) -> Int32:
    while len(values) > 1:
        values = [sum(values[i + 1 : i + 3], values[i]) for i in range(0, len(values), 3)]
    return values[0]


@cute.jit
def _descend(team: Team, kind: cutlass.Constexpr, attempt: Int32, own: Int32, wanted: Int32) -> Any:
    """Each lane brings this block's count for one step of a ladder, the highest step in lane 0.

    Returns the first lane at which the team's counts add up to `wanted` (or the last lane), and then as in `Cut`.
    """
    lane = cute.arch.lane_idx()
    total, earlier = own, Int32(0)
    if team.blocks > 1:
        # One sum gives the team's count in its low half, and that of the earlier blocks in its high half.
        capped = cutlass.min(own, COUNT_CAP)
        counts = _gather(team, kind, attempt, capped, capped * 0x10001)
        both = _tree_sum([counts[block, lane] * Int32(block < team.blocks) for block in range(MAX_CLUSTER)])
        total, earlier = both & 0xFFFF, both >> 16 & 0xFFFF
    running = warp_scan(total)
    found = cute.arch.popc(cute.arch.vote_ballot_sync((running < wanted) & (lane < 31)))
    above, within = cute.arch.shuffle_sync(running - total, found), cute.arch.shuffle_sync(total, found)
    earlier_above = cute.arch.warp_redux_sync(earlier * Int32(lane < found), "add")
    return found, above, within, earlier_above, cute.arch.shuffle_sync(earlier, found)


@cute.jit
def find_cut(team: Team, attempt: Int32, k: Int32, histogram: cute.Tensor, words: cute.Tensor) -> None:
    """One warp of each block finds the group of 32 bins, then the bin, and writes the `Cut`."""
    lane = cute.arch.lane_idx()
    quads = cute.make_tensor(histogram.iterator, cute.make_layout((4, 8, 32)))
    loaded = [quads[None, i ^ (lane & 7), 31 - lane].load() for i in range(8)]  # each lane starts in other banks
    group_count = _tree_sum([quad[i] for quad in loaded for i in range(4)])
    skipped, above, _, earlier, _ = _descend(team, GROUP_COUNTS, attempt, group_count, k)

    highest = 32 * (31 - skipped) + 31
    found, more, within, more_earlier, earlier_within = _descend(
        team, BIN_COUNTS, attempt, histogram[highest - lane], k - above
    )
    contenders = within * Int32(found < highest)  # bin 0 has none
    cut = Cut(highest - found, above + more, contenders, earlier + more_earlier, earlier_within)
    if lane == 0:
        for i in cutlass.range_constexpr(len(cut)):
            words[i] = cut[i]


@cute.jit
def warp_extremes(lowest: Int64, highest: Int64) -> Any:
    for bit in cutlass.range(5, unroll=1):
        lowest = cutlass.min(lowest, cute.arch.shuffle_sync_bfly(lowest, Int32(1) << bit))
        highest = cutlass.max(highest, cute.arch.shuffle_sync_bfly(highest, Int32(1) << bit))
    return lowest, highest


@cute.jit
def team_extremes(team: Team, attempt: Int32, lowest: Int64, highest: Int64) -> Any:
    """From one warp of each block, whose lanes agree: the lowest and the highest of all."""
    if team.blocks > 1:
        lane = cute.arch.lane_idx()
        value = lowest
        if lane >= 2:
            value = highest
        word = Int32(value >> Int64(32 * (lane & 1)))
        values = cute.recast_tensor(_gather(team, EXTREMES, attempt, word, word), Int64)
        for block in cutlass.range(team.blocks, unroll=1):
            lowest, highest = cutlass.min(lowest, values[block, 0]), cutlass.max(highest, values[block, 1])
    return lowest, highest
