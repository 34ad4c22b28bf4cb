"""Sorting an expert layer's slots by expert, in one launch.

It is a stable counting sort. Every block counts all the ids for itself and then places only its own run of tokens, a
slot a thread, so that blocks never wait for one another. The repeated counting is cheap: an id is 4 bytes from L2.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.ptx.shared_memory import count_in_shared
from dsv4_cute.kernels.common.ptx.shuffle import warp_scan
from dsv4_cute.kernels.moe.expert_ids import DROPPED, ExpertIds, expert_ids_arguments, local_experts, prefetch_map

LANES = 32
ALL_LANES = 0xFFFFFFFF


class Counters(NamedTuple):
    """In shared memory."""

    counts: cute.Tensor  # (expert, 2): its slots before this block's run, and from that run on
    warp_totals: cute.Tensor


class SortBase:
    """`capacity` bounds the number of local experts. Each thread has `in_flight` loads of ids under way."""

    def __init__(self, capacity: int, threads: int, in_flight: int) -> None:
        self.capacity, self.threads, self.in_flight = capacity, threads, in_flight
        self.warps = threads // LANES

    def allocate(self, shared: Any) -> Counters:
        """The block must synchronize before it sorts."""
        counts = shared.allocate_tensor(Int32, cute.make_layout((self.capacity, 2)), 16)
        for start in range(0, 2 * self.capacity, self.threads):
            counts[start + cute.arch.thread_idx()[0]] = 0
        return Counters(counts, shared.allocate_tensor(Int32, cute.make_layout(self.warps), 16))

    @cute.jit
    def sort(
        self,
        routing: ExpertIds,
        slots: Int32,
        first_slot: Int32,
        own_slots: Int32,
        counters: Counters,
        ends: cute.Tensor,
        writes_ends: Boolean,
    ) -> Int32:
        """The sorted row of slot `first_slot + thread`, or DROPPED."""
        expert = self.count(routing, slots, ends.shape[0], first_slot, counters.counts)
        if cute.arch.thread_idx()[0] >= own_slots:
            expert = Int32(DROPPED)
        cute.arch.sync_threads()
        self.scan(counters.counts, counters.warp_totals, ends, writes_ends)
        return self.place(expert, counters.counts[None, 0], own_slots)

    @cute.jit
    def count(self, routing: ExpertIds, slots: Int32, experts: Int32, first_slot: Int32, counts: cute.Tensor) -> Int32:
        """Count each expert's slots. Returns the expert of slot `first_slot + thread`.

        The walk starts at this block's slots and wraps round, so its first pass also finds the thread's own expert.
        """
        own = Int32(DROPPED)
        in_flight = self.in_flight
        for start in cutlass.range(0, slots, in_flight * self.threads, unroll=1):
            offsets = [start + i * self.threads + cute.arch.thread_idx()[0] for i in range(in_flight)]
            wrapped = [Int32(offset >= slots - first_slot) for offset in offsets]
            indices = [first_slot + offsets[i] - wrapped[i] * slots for i in range(in_flight)]
            local = local_experts(routing, indices, [offset < slots for offset in offsets], experts)
            for i in cutlass.range_constexpr(in_flight):
                if local[i] != DROPPED:
                    count_in_shared(counts.iterator + (local[i] + (1 - wrapped[i]) * self.capacity))
            if start == 0:
                own = local[0]
        return own

    @cute.jit
    def scan(self, counts: cute.Tensor, warp_totals: cute.Tensor, ends: cute.Tensor, writes_ends: Boolean) -> None:
        """Turn `counts[e, 0]` into the place of this run's first slot for expert e."""
        lane, warp = cute.arch.lane_idx(), cute.arch.warp_idx()
        each = self.capacity // self.threads
        first = cute.arch.thread_idx()[0] * each
        before = [counts[first + i, 0] for i in range(each)]
        totals = [before[i] + counts[first + i, 1] for i in range(each)]
        own_total = sum(totals)
        running = warp_scan(own_total)
        if lane == LANES - 1:
            warp_totals[warp] = running
        cute.arch.sync_threads()
        earlier_warp = Int32(0)
        if lane < warp:
            earlier_warp = warp_totals[lane]
        row = cute.arch.warp_redux_sync(earlier_warp, "add") + running - own_total
        for i in cutlass.range_constexpr(each):
            counts[first + i, 0] = row + before[i]
            row += totals[i]
            if writes_ends & (first + i < ends.shape[0]):
                ends[first + i] = row

    @cute.jit
    def place(self, expert: Int32, next_place: cute.Tensor, own_slots: Int32) -> Int32:
        """Hand out places in slot order. Warps take turns, since atomics would give a different order on each run."""
        same_expert = cute.arch.match_sync(ALL_LANES, expert)
        rank = Int32(cute.arch.popc(same_expert & cute.arch.lanemask_lt()))
        place = Int32(DROPPED)
        for warp in cutlass.range(cute.ceil_div(own_slots, LANES), unroll=1):
            cute.arch.sync_threads()  # the scan, or the previous warp, has written `next_place`
            if warp == cute.arch.warp_idx():
                if expert != DROPPED:
                    place = next_place[expert] + rank
                cute.arch.sync_warp()
                if (expert != DROPPED) & (rank == 0):
                    next_place[expert] = place + Int32(cute.arch.popc(same_expert))
        return place


class Sort(SortBase):
    """Writes where each slot goes and where each sorted row comes from. The first GEMM then gathers the rows."""

    def arguments(self) -> tuple[Any, ...]:
        slots = size()
        places, sources = (tensor(Int32, slots, align=4) for _ in range(2))
        return *expert_ids_arguments(), places, sources, tensor(Int32, size(), align=4), Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        ids: cute.Tensor,
        id_words: Int32,
        expert_map: cute.Tensor,
        map_words: Int32,
        top_k: Int32,
        places: cute.Tensor,  # out: each slot's sorted row, or DROPPED
        sources: cute.Tensor,  # out: each sorted row's token
        ends: cute.Tensor,  # out: each expert's end row
        run: Int32,  # tokens for a block: their slots must not outnumber its threads
        blocks: Int32,
        stream: Any,
    ) -> None:
        self.kernel(ExpertIds(ids, id_words, expert_map, map_words, top_k), places, sources, ends, run).launch(
            grid=(blocks, 1, 1), block=(self.threads, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self, routing: ExpertIds, places: cute.Tensor, sources: cute.Tensor, ends: cute.Tensor, run: Int32
    ) -> None:
        thread, block, slots = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], places.shape[0]
        first_slot = block * run * routing.top_k
        own_slots = cutlass.min(run * routing.top_k, slots - first_slot)
        counters = self.allocate(cutlass.memory.SmemAllocator())
        prefetch_map(routing)
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

        place = self.sort(routing, slots, first_slot, own_slots, counters, ends, block == 0)
        if thread < own_slots:
            places[first_slot + thread] = place
        if place != DROPPED:
            sources[place] = block * run + divide(thread, routing.top_k)
