"""Carries each query's winners from one chunk of keys to the next, when a row of scores does not fit the budget.

A row of candidates holds the scores of the winners so far, and then those of the chunk. Winners are kept by falling
score, ties by lower index, and all come before the chunk's keys: so a tie between columns goes the same way as one
between keys.
"""

import math
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.ptx.global_memory import load_entry

THREADS = 256


class CarryWinners:
    """`picks` are sorted columns of `candidates`. Their scores move to its front, and their indices to `winners`."""

    def __init__(self, max_k: int) -> None:
        self.rounds = -(-max_k // THREADS)

    def arguments(self) -> tuple[Any, ...]:
        rows, k = size(), size()
        picks, winners = (tensor(Int32, rows, k, align=4) for _ in range(2))
        return strided_rows(Float32, rows, size(), align=4), picks, winners, Int64(0), Int32(0)

    @cute.jit
    def __call__(
        self,
        candidates: cute.Tensor,
        picks: cute.Tensor,
        winners: cute.Tensor,
        starts: Int64,
        first_key: Int32,
        stream: Any,
    ) -> None:
        self.kernel(candidates, picks, winners, starts, first_key).launch(
            grid=(picks.shape[0], 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self, candidates: cute.Tensor, picks: cute.Tensor, winners: cute.Tensor, starts: Int64, first_key: Int32
    ) -> None:
        cute.arch.griddepcontrol_wait()
        row, thread, k = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], picks.shape[1]
        start = cutlass.max(load_entry(starts, row), -(2**30))  # as selection clamps it

        scores, indices = cute.make_rmem_tensor(self.rounds, Float32), cute.make_rmem_tensor(self.rounds, Int32)
        for i in cutlass.range_constexpr(self.rounds):
            scores[i], indices[i] = Float32(-math.inf), Int32(-1)
            if thread + i * THREADS < k:
                pick = picks[row, thread + i * THREADS]
                if pick >= 0:
                    scores[i], indices[i] = candidates[row, pick], first_key + pick - k - start
                    if pick < k:
                        indices[i] = winners[row, pick]
        cute.arch.sync_threads()  # every old winner has been read before any is replaced
        for i in cutlass.range_constexpr(self.rounds):
            if thread + i * THREADS < k:
                candidates[row, thread + i * THREADS] = scores[i]
                winners[row, thread + i * THREADS] = indices[i]
