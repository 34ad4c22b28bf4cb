"""Putting each row of top-k indices in order: by falling score, then by rising index, and -1 last."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common import arguments as stand_in
from dsv4_cute.kernels.common.ptx import selection as ptx
from dsv4_cute.kernels.portable.topk import read_bound
from dsv4_cute.kernels.portable.topk_geometry import MAX_K


class SortPicks:
    """A bitonic network over a row's merits in shared memory, in place. A block takes a row, and a thread a pair."""

    def arguments(self) -> tuple[Any, ...]:
        rows = stand_in.size()
        scores = stand_in.strided_rows(Float32, rows, stand_in.size(), align=4)
        return scores, stand_in.tensor(Int32, rows, stand_in.size(), align=4), Int64(0), Int32(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        scores: cute.Tensor,
        picks: cute.Tensor,
        starts: Int64,  # address, and bytes an entry: see read_bound
        starts_width: Int32,
        threads: Int32,  # a power of two, at least 32 and at least k / 2
        stream: Any,
    ) -> None:
        self.kernel(scores, picks, starts, starts_width).launch(
            grid=(picks.shape[0], 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_K // 2, 1, 1),
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, scores: cute.Tensor, picks: cute.Tensor, starts: Int64, starts_width: Int32) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        thread, threads, row = cute.arch.thread_idx()[0], cute.arch.block_dim()[0], cute.arch.block_idx()[0]
        merits = SmemAllocator().allocate_tensor(Int64, cute.make_layout(MAX_K))
        row_picks = cute.make_tensor(picks.iterator + Int64(row) * picks.shape[1], cute.make_layout(picks.shape[1]))
        cute.arch.griddepcontrol_wait()

        start = read_bound(starts, starts_width, row, Int32(0))
        for half in cutlass.range_constexpr(2):
            slot, merit = thread + half * threads, Int64(0)
            if slot < picks.shape[1]:
                index = row_picks[slot]
                if index >= 0:
                    merit = ptx.merit(scores[row, start + index], index)
            merits[slot] = merit

        # Runs of `run` merits fall and rise in turn, and each round merges two of them.
        run = Int32(1)
        while run <= threads:
            distance = run
            while distance > 0:
                # Up to a distance of 32, a warp stays within its own 64 merits.
                if (distance >= 32) | (run == 1):
                    cute.arch.sync_threads()
                else:
                    cute.arch.sync_warp()
                left = 2 * thread - (thread & (distance - 1))
                first, second = merits[left], merits[left + distance]
                if (first < second) == ((thread & run) == 0):
                    merits[left], merits[left + distance] = second, first
                distance >>= 1
            run *= 2
        cute.arch.sync_threads()

        for half in cutlass.range_constexpr(2):
            slot = thread + half * threads
            if slot < picks.shape[1]:
                index = Int32(-1)
                if merits[slot] > 0:
                    index = ptx.column_of(merits[slot])
                row_picks[slot] = index
