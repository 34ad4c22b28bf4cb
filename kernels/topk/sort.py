"""Putting each row of top-k indices in order: by falling score, then by rising index, and -1 last."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common import arguments as stand_in
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.topk import ptx
from dsv4_cute.kernels.topk.geometry import MAX_K
from dsv4_cute.kernels.topk.select import read_bound


def _padded(slot: Any) -> Any:
    """Spreads the threads' accesses over the banks."""
    return slot + (slot >> 3)


def _exchange(held: cute.Tensor, partner: int) -> None:
    """One step: of entries i and i ^ partner, the lower gets the better sort key."""
    for i in range(8):
        if i < i ^ partner:
            held[i], held[i ^ partner] = ptx.better_first(held[i], held[i ^ partner])


class SortPicks:
    """A bitonic network over a row's sort keys in shared memory, in place. A block takes a row.

    A thread takes eight sort keys at a time, which lets it do three steps of the network between two barriers.
    """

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
        threads: Int32,  # a power of two, at least k / 8
        stream: Any,
    ) -> None:
        # Not launched early: its small blocks would pile up on the few SMs that the selection leaves idle.
        self.kernel(scores, picks, starts, starts_width).launch(
            grid=(picks.shape[0], 1, 1),
            block=(threads, 1, 1),
            max_number_threads=(MAX_K // 8, 1, 1),
            stream=stream,
        )

    @cute.kernel
    def kernel(self, scores: cute.Tensor, picks: cute.Tensor, starts: Int64, starts_width: Int32) -> None:
        thread, threads, row = cute.arch.thread_idx()[0], block_threads(), cute.arch.block_idx()[0]
        sort_keys = SmemAllocator().allocate_tensor(Int64, cute.make_layout(_padded(MAX_K)))
        row_picks = cute.make_tensor(picks.iterator + Int64(row) * picks.shape[1], cute.make_layout(picks.shape[1]))

        start = read_bound(starts, starts_width, row, Int32(0))
        held = cute.make_rmem_tensor(8, Int64)
        slots = [thread + i * threads for i in range(8)]
        indices = [ptx.load_word_if(row_picks.iterator + slot, slot < picks.shape[1], -1) for slot in slots]
        first_score = scores[row, None].iterator
        bits = [ptx.load_word_if(first_score + (start + index), index >= 0, -1) for index in indices]  # -1 is a NaN
        for i in cutlass.range_constexpr(8):
            held[i] = ptx.sort_key(ptx.float_of(bits[i]), indices[i])
        for partner in (1, 3, 1, 7, 2, 1):
            _exchange(held, partner)
        for i in cutlass.range_constexpr(8):
            sort_keys[_padded(8 * thread + i)] = held[i]

        # Each round merges pairs of falling runs of 2^top sort keys. Its first step reads the second run backwards.
        top = Int32(3)
        while Int32(1) << top < 8 * threads:
            bit, backwards = top - 2, (Int32(1) << top) - 1
            while bit > -3:
                low = cutlass.max(bit, 0)  # a step that is done already changes nothing when it is done again
                below = thread & ((Int32(1) << low) - 1)
                first = (thread - below) * 8 + below
                places = [_padded((first + (i << low)) ^ (backwards * (i >= 4))) for i in range(8)]
                cute.arch.sync_threads()
                for i in cutlass.range_constexpr(8):
                    held[i] = sort_keys[places[i]]
                for partner in (4, 2, 1):
                    _exchange(held, partner)
                places = [_padded(first + (i << low)) for i in range(8)]
                cute.arch.sync_threads()  # a backwards read takes sort keys from where another thread writes
                for i in cutlass.range_constexpr(8):
                    sort_keys[places[i]] = held[i]
                bit, backwards = bit - 3, Int32(0)
            top += 1
        cute.arch.sync_threads()

        for i in cutlass.range_constexpr(8):
            sort_key = sort_keys[_padded(slots[i])]
            if slots[i] < picks.shape[1]:
                row_picks[slots[i]] = Int32(cutlass.select_(sort_key > 0, ptx.column_of(sort_key), Int32(-1)))
