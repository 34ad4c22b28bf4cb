"""The second launch of `route_tokens`: from a token's logits, in parts along K, to its experts and their weights."""

import math
import operator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, range_constexpr, select_
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.block import block_threads
from dsv4_cute.kernels.common.ptx.floats import absolute, max_keeping_nan, multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import load_past_l1, load_words
from dsv4_cute.kernels.common.ptx.inline import pure
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.vectors import keep_loads_together, widen
from dsv4_cute.kernels.router.geometry import VECTOR

MAX_THREADS = 256
_TAKEN = -(2**31)  # a sort key below every expert's


class PickExperts:
    """A row of a block's threads takes a token, and a thread `run` experts, with `loads` parts of them in flight.

    With `one_token` a block has one such row. Otherwise it has as many as fit, so that few blocks read the bias: when
    thousands do, they queue for its few lines in L2.
    """

    def __init__(self, run: int, loads: int, one_token: bool) -> None:
        self.run, self.loads, self.one_token = run, loads, one_token

    def arguments(self) -> tuple[Any, ...]:
        """An absent bias or table is empty. The table and the token ids come as words: an int64 is two."""
        tokens, top_k = size(), size()
        return (
            tensor(Float32, tokens, size(), size(VECTOR)),
            tensor(Float32, size(), align=4),
            tensor(Int32, size(), size(), align=4),
            tensor(Int32, size(), size(), align=4),
            tensor(Int32, tokens, top_k, align=4),
            tensor(Float32, tokens, top_k, align=4),
            Int32(0),
            Float32(0),
        )

    @cute.jit
    def __call__(
        self,
        logits: cute.Tensor,
        bias: cute.Tensor,
        table: cute.Tensor,
        token_ids: cute.Tensor,
        ids: cute.Tensor,
        weights: cute.Tensor,
        experts: Int32,
        scale: Float32,
        stream: Any,
    ) -> None:
        threads = 32 * cute.ceil_div(experts, 32 * self.run)
        tokens = 1 if self.one_token else MAX_THREADS // threads
        self.kernel(logits, (bias, table, token_ids), (ids, weights), (experts, threads, Int32(tokens)), scale).launch(
            grid=(cute.ceil_div(logits.shape[0], tokens), 1, 1),
            block=(threads, tokens, 1),
            max_number_threads=(MAX_THREADS, 1, 1),
            # Room for all the loads to be in flight; with few, 64 registers, so that 32 tokens run at once in an SM.
            min_blocks_per_mp=2 if self.loads * self.run > 24 else 4,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, logits: cute.Tensor, inputs: Any, outputs: Any, counts: Any, scale: Float32) -> None:
        bias, table, token_ids = inputs
        ids, weights = outputs
        (thread, row, _), (experts, threads, rows) = cute.arch.thread_idx(), counts
        top_k, index = ids.shape[1], Int64(cute.arch.block_idx()[0]) * rows + row
        token = cutlass.min(index, Int64(ids.shape[0] - 1))  # rows past the end repeat the last, and store nothing
        smem = SmemAllocator()

        def for_each_thread(dtype: Any, count: int) -> cute.Tensor:
            """This row's share."""
            first = smem.allocate_array(dtype, MAX_THREADS * count, byte_alignment=16)
            share = first + cute.assume(row * threads * count, 32)
            return cute.make_tensor(share, cute.make_layout(MAX_THREADS * count))

        scores, picks = for_each_thread(Float32, self.run), for_each_thread(Int32, 1)
        # (sort key or expert, place)
        finalists = cute.make_tensor(for_each_thread(Int32, 2).iterator, cute.make_layout((2, MAX_THREADS)))
        all_biases = smem.allocate_tensor(Float32, cute.make_layout(MAX_THREADS * self.run), byte_alignment=16)

        # The product lets this kernel start only when all earlier ones are done, so only the logits need the wait.
        places = [(i * rows + row) * threads + thread for i in range(self.run)]
        loaded = [load_words(bias.iterator + e, 1, e < bias.shape[0], ".cg")[0].bitcast(Float32) for e in places]
        for i in range_constexpr(self.run):
            all_biases[places[i]] = loaded[i]
        cute.arch.sync_threads()
        mine = [self.run * thread + i for i in range(self.run)]
        biases = [all_biases[expert] for expert in mine]
        pick = Int32(-1)
        if (table.shape[0] > 0) & (thread < top_k):
            pick = self.look_up(table, token_ids, token, top_k, experts)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        sums, several_warps = self.sum_parts(logits, token), threads > 32
        own_scores = [_sqrt_softplus(sums[i]) for i in range(self.run)]
        for i in range_constexpr(self.run):
            scores[mine[i]] = own_scores[i]
        if table.shape[0] == 0:
            keys = [
                Int32(select_(mine[i] < experts, _sort_key(own_scores[i] + biases[i]), _TAKEN)) for i in range(self.run)
            ]
            self.nominate(keys, finalists, top_k)
            if several_warps:
                cute.arch.sync_threads()
                self.rank(finalists, picks, top_k)
        cute.arch.sync_threads()

        if thread < 32:
            if (table.shape[0] == 0) & (thread < top_k):
                pick = Int32(select_(several_warps, picks[thread], finalists[1, thread]))
            score = Float32(select_(pick >= 0, scores[cutlass.max(pick, 0)], Float32(0)))
            total = cute.arch.warp_reduction(score, operator.add)
            if (thread < top_k) & (index == token):
                ids[token, thread] = pick
                weights[token, thread] = Float32(select_(pick >= 0, score / (total + 1e-20) * scale, Float32(0)))

    @cute.jit
    def look_up(self, table: cute.Tensor, token_ids: cute.Tensor, token: Int64, top_k: Int32, experts: Int32) -> Int32:
        """This thread's entry of the token's row; -1 if the token or the entry is out of range."""
        row, pick = _load_index(token_ids[token, None].iterator, token_ids.shape[1], table.shape[0]), Int32(-1)
        if row >= 0:
            width = Int32(select_(table.shape[1] > top_k, Int32(2), Int32(1)))
            entry = table.iterator + (Int64(row) * table.shape[1] + cute.arch.thread_idx()[0] * width)
            pick = _load_index(entry, width, experts)
        return pick

    @cute.jit
    def sum_parts(self, logits: cute.Tensor, token: Int64) -> cute.Tensor:
        """The thread's logits. The parts are added in their order, whatever `loads` is."""
        _, parts, columns = logits.shape
        first = self.run * cute.arch.thread_idx()[0]
        row = logits.iterator + (token * parts * columns + first)
        sums = cute.make_rmem_tensor(self.run, Float32)
        sums.fill(0.0)
        for done in cutlass.range(0, parts, self.loads, unroll=1):
            places = [(done + part, i) for part in range(self.loads) for i in range(0, self.run, VECTOR)]
            loaded = [
                widen(load_words(row + (part * columns + i), VECTOR, (part < parts) & (first + i < columns)), Float32)
                for part, i in places
            ]
            keep_loads_together()
            for i in range_constexpr(self.loads * self.run):
                sums[i % self.run] += loaded[i // VECTOR][i % VECTOR]
        return sums

    @cute.jit
    def nominate(self, sort_keys: Any, finalists: cute.Tensor, top_k: Int32) -> None:
        """List the `top_k` best of this warp's experts, best first. Of equals, the lowest lane has the lowest id."""
        thread = cute.arch.thread_idx()[0]
        keys = cute.make_rmem_tensor(self.run, Int32)
        for i in range_constexpr(self.run):
            keys[i] = sort_keys[i]
        for place in cutlass.range((thread >> 5) * top_k, ((thread >> 5) + 1) * top_k, unroll=1):
            best, index = fold(cutlass.max, [keys[i] for i in range(self.run)]), Int32(self.run - 1)
            for i in range_constexpr(self.run - 2, -1, -1):
                index = Int32(select_(keys[i] == best, Int32(i), index))
            holders = Int32(cute.arch.vote_ballot_sync(best == Int32(cute.arch.warp_redux_sync(best, "max"))))
            wins = (holders & -holders) == (Int32(1) << (thread & 31))
            if wins:
                finalists[0, place], finalists[1, place] = best, self.run * thread + index
            for i in range_constexpr(self.run):
                keys[i] = Int32(select_(wins & (index == i), Int32(_TAKEN), keys[i]))

    @cute.jit
    def rank(self, finalists: cute.Tensor, picks: cute.Tensor, top_k: Int32) -> None:
        """A thread counts the finalists that beat its own. Equal ones are listed in the order of their ids."""
        thread, count = cute.arch.thread_idx()[0], (block_threads() >> 5) * top_k
        if thread < count:
            key, ahead = finalists[0, thread], Int32(0)
            for other in cutlass.range(count, unroll=6):
                ahead += Int32((finalists[0, other] > key) | ((finalists[0, other] == key) & (other < thread)))
            if ahead < top_k:
                picks[ahead] = finalists[1, thread]


def _load_index(words: cute.Pointer, width: Int32, limit: Int32) -> Int32:
    """An int32 (`width` 1) or int64 (`width` 2), or -1 unless it is from 0 to `limit` - 1."""
    low, high = load_past_l1(words.toint()), load_past_l1((words + (width - 1)).toint())
    return Int32(select_((low >= 0) & (low < limit) & ((width == 1) | (high == 0)), low, Int32(-1)))


def _sqrt_softplus(logit: Float32) -> Float32:
    """softplus(x) is max(x, 0) + log(1 + e), with e = exp(-|x|). The hardware's logarithm is poor near 1, so that
    term is the series of 2 atanh(e / (2 + e)). Far below zero the root is exp(x / 2), which outlasts e itself.
    """
    root_e = cute.math.exp2(absolute(logit) * (-math.log2(math.e) / 2), fastmath=True)
    z = root_e * root_e * cute.arch.rcp_approx(multiply_add(root_e, root_e, 2.0))
    series = Float32(2 / 15)
    for odd in range(13, 0, -2):
        series = multiply_add(series, z * z, 2 / odd)
    root = pure("sqrt.approx.ftz.f32 $0, $1;", Float32, multiply_add(z, series, max_keeping_nan(logit, 0.0)))
    return Float32(select_(logit < -30.0, root_e, root))


def _sort_key(value: Float32) -> Int32:
    """An integer that orders as the value does, with NaN as -inf."""
    bits = Float32(select_(value == value, value, Float32(-math.inf))).bitcast(Int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
