"""`compress_kv`: pools the groups that close in this call, and keeps the tokens' values and gates for later calls.

The two jobs share a launch but no block, so neither waits for the other's loads. They cannot race either: pooling reads
from the state only positions that are not in this call.

    pooling  A team takes a slice of channels, and a span of rows among which it looks for those that close an entry.
             A thread has 4 channels of 4 of the entry's tokens. Spans are short when rows are few, to use every SM.
    keeping  A warp takes up to PIECE channels of one row. It also clears the result of a row that closes nothing.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, const_expr, select_
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.addresses import (
    Indices,
    address_from_lane,
    indices_argument,
    is_below,
    issue_loads,
    load_floats,
    request_index,
    settle_index,
    words_at,
)
from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.integers import divide, split_index
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.ptx.inline import pure
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.softmax import LOG2_E, LOWEST, exp2, larger, max_across, sum_across
from dsv4_cute.kernels.common.vectors import keep_loads_together, store_run
from dsv4_cute.kernels.compressor.geometry import (
    OVERLAPS,
    THREAD_CHANNELS,
    THREAD_TOKENS,
    WARPS,
    slice_channels,
    team_warps,
)

PIECE = 512
IN_CALL, KEPT = 1, 2
WARP_CHANNELS = 32 * THREAD_CHANNELS


class State(NamedTuple):
    """The state and its block table. Strides are in bytes."""

    address: Int64
    page_stride: Int64
    row_stride: Int64
    pages: Int32
    page_rows: Int32
    table: Int64
    table_stride: Int64
    table_item_bytes: Int32
    table_rows: Int32
    table_columns: Int32


class Call(NamedTuple):
    projected: cute.Tensor
    ape: cute.Tensor
    out: cute.Tensor
    state: State
    requests: Indices
    positions: Indices


class Token(NamedTuple):
    request: Int32
    position: Int32
    exists: Boolean  # not padding


class Pooled(NamedTuple):
    """One channel's softmax over some tokens: the largest gate, and the sums of the weights and the weighted values."""

    highest: Float32
    total: Float32
    weighted: Float32


def request_token(call: Call, row: Int32, wanted: Any = True) -> list[list[Int32]]:
    wanted = is_below(row, call.out.shape[0]) & Boolean(wanted)
    return [request_index(indices, row, wanted) for indices in (call.requests, call.positions)]


def settle_token(call: Call, words: list[list[Int32]]) -> Token:
    request, position = settle_index(call.requests, words[0]), settle_index(call.positions, words[1])
    return Token(request, position, is_below(request, call.state.table_rows) & is_below(position, Int32(2**31 - 1)))


def state_row(state: State, request: Int32, position: Int32, wanted: Boolean, site: int) -> tuple[Int64, Boolean]:
    """Where a position's values are kept, and whether they are. Loads requested before this travel with its own."""
    column, row = split_index(cutlass.max(position, 0), state.page_rows)
    table = Indices(state.table + Int64(request) * state.table_stride, state.table_item_bytes)
    words = request_index(table, column, wanted & (column < state.table_columns))
    issue_loads(site)
    page = settle_index(table, words)
    return state.address + Int64(page) * state.page_stride + Int64(row) * state.row_stride, is_below(page, state.pages)


def row_address(matrix: cute.Tensor, row: Int32) -> Int64:
    return Int64((matrix.iterator + Int64(row) * matrix.stride[0]).toint())


def weight(gate: Float32, highest: Float32) -> Float32:
    return exp2(multiply(gate - highest, LOG2_E))


def weighted_sum(weights: Sequence[Float32], values: Sequence[Float32]) -> Float32:
    total = Float32(0)
    for factor, value in zip(weights, values, strict=True):
        total = multiply_add(factor, value, total)
    return total


def lowest_bit(word: Int32) -> Int32:
    return pure("bfind.u32 $0, $1;", Int32, word & -word)


class CompressKv:
    def __init__(self, ratio: int) -> None:
        self.ratio, self.window = ratio, ratio * OVERLAPS[ratio]
        self.team_warps, self.slice = team_warps(ratio), slice_channels(ratio)
        self.token_lanes = self.slice // THREAD_CHANNELS  # that share a token
        self.lane_rows = -(-ratio // 32)  # of a span, which is at most `ratio` long

    def arguments(self) -> tuple[Any, ...]:
        tokens, state = size(), tuple(kind(0) for kind in State.__annotations__.values())
        projected, out = strided_rows(Float32, tokens, size()), strided_rows(BFloat16, tokens, size())
        ape = tensor(Float32, self.ratio, size())
        return projected, ape, out, state, indices_argument(), indices_argument(), Int32(0)

    @cute.jit
    def __call__(
        self,
        projected: cute.Tensor,
        ape: cute.Tensor,
        out: cute.Tensor,
        state: Any,
        requests: Any,
        positions: Any,
        span: Int32,
        stream: Any,
    ) -> None:
        teams = cute.ceil_div(out.shape[0], span) * (out.shape[1] // self.slice)
        pooling = cute.ceil_div(teams, WARPS // self.team_warps)
        keeping = cute.ceil_div(out.shape[0] * cute.ceil_div(ape.shape[1], PIECE), WARPS)
        call = Call(projected, ape, out, State(*state), Indices(*requests), Indices(*positions))
        self.kernel(call, span, pooling).launch(
            grid=(pooling + keeping, 1, 1),
            block=(32 * WARPS, 1, 1),
            min_blocks_per_mp=3,
            # In percent. Without it DSL 4.8 asks the driver, and so cannot compile with no GPU.
            preferred_smem_carveout=10,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: Call, span: Int32, pooling_blocks: Int32) -> None:
        by_warp = SmemAllocator().allocate_tensor(Float32, cute.make_layout((self.slice, 3, self.team_warps)))
        block, warp = cute.arch.block_idx()[0], cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        if block < pooling_blocks:
            self.pool_span(call, by_warp, divide(block * WARPS + warp, self.team_warps), span)
        else:
            self.keep(call, (block - pooling_blocks) * WARPS + warp)

    def closes(self, token: Token) -> Boolean:
        return token.exists & (token.position & self.ratio - 1 == self.ratio - 1)

    @cute.jit
    def keep(self, call: Call, item: Int32) -> None:
        channels = call.ape.shape[1]
        row, piece = split_index(item, cute.ceil_div(channels, PIECE))
        words = request_token(call, row)
        issue_loads(4)
        token = settle_token(call, words)
        to, kept = state_row(call.state, token.request, token.position, token.exists, 0)
        firsts = [piece * PIECE + cute.arch.lane_idx() * THREAD_CHANNELS + i for i in range(0, PIECE, WARP_CHANNELS)]
        if (row < call.out.shape[0]) & ~self.closes(token):
            for i in cutlass.range_constexpr(len(firsts)):
                zeros = call.out.iterator + Int64(row) * call.out.stride[0] + firsts[i]
                store_words(zeros, [Int32(0)] * (THREAD_CHANNELS // 2), firsts[i] < call.out.shape[1])
        if kept:
            self.copy_to_state(call, row, token.position, to, firsts)

    def copy_to_state(self, call: Call, row: Int32, position: Int32, to: Int64, firsts: list[Int32]) -> None:
        gates_at = Int64(4 * call.ape.shape[1])
        values = row_address(call.projected, row)
        sources = values, values + gates_at, row_address(call.ape, position & self.ratio - 1)
        runs = [(Int64(4 * first), first < call.ape.shape[1]) for first in firsts]
        loaded = [[load_floats(source + at, THREAD_CHANNELS, valid) for source in sources] for at, valid in runs]
        keep_loads_together()
        for (at, valid), (values, gates, ape) in zip(runs, loaded, strict=True):
            for offset, run in (at, values), (at + gates_at, [a + b for a, b in zip(gates, ape, strict=True)]):
                store_words(words_at(to + offset), [value.bitcast(Int32) for value in run], valid)

    @cute.jit
    def pool_span(self, call: Call, by_warp: cute.Tensor, team: Int32, span: Int32) -> None:
        """Every warp of a team finds the same rows, so all reach the same barriers."""
        lane = cute.arch.lane_idx()
        span_number, slice_number = split_index(team, divide(call.out.shape[1], self.slice))
        rows = [lane * self.lane_rows + i for i in range(self.lane_rows)]
        requested = [request_token(call, span_number * span + row, row < span) for row in rows]
        issue_loads(1)
        tokens = [settle_token(call, words) for words in requested]
        pending = sum([Int32(self.closes(tokens[i])) << i for i in range(self.lane_rows)])  # a bit for each row
        lanes = cute.arch.vote_ballot_sync(pending != 0)
        while lanes != 0:
            finder = lowest_bit(lanes)
            row = span_number * span + finder * self.lane_rows + lowest_bit(cute.arch.shuffle_sync(pending, finder))
            pooled = self.pool_in_warp(call, row, slice_number * self.slice)
            out = call.out.iterator + Int64(row) * call.out.stride[0] + slice_number * self.slice
            if const_expr(self.team_warps == 1):
                entry = [each.weighted * cute.arch.rcp_approx(each.total) for each in pooled]
                store_run(out + lane * THREAD_CHANNELS, entry, lane < self.token_lanes)
            else:
                self.join_warps(by_warp, pooled, out)
            pending &= pending - Int32(lane == finder)
            lanes = cute.arch.vote_ballot_sync(pending != 0)

    def pool_in_warp(self, call: Call, row: Int32, first_channel: Int32) -> list[Pooled]:
        """Of this warp's tokens of the entry that `row` closes, for each of this lane's channels."""
        thread = cute.arch.thread_idx()[0] & 32 * self.team_warps - 1
        first_token = divide(thread, self.token_lanes) * THREAD_TOKENS
        # With overlap, the group before gives its first d channels, and the entry's own group its second d.
        channel = first_channel + (thread & self.token_lanes - 1) * THREAD_CHANNELS
        at = Int64(4 * (channel + divide(first_token, self.ratio) * call.out.shape[1]))
        values, gates = self.load_tokens(call, row, first_token, at)
        lane_bits = [bit for bit in (1, 2, 4, 8, 16) if bit >= self.token_lanes]
        pooled = []
        for own_values, own_gates in zip(zip(*values, strict=True), zip(*gates, strict=True), strict=True):
            highest = max_across(fold(larger, [*own_gates, LOWEST]), lane_bits)
            weights = [weight(gate, highest) for gate in own_gates]
            sums = fold(lambda a, b: a + b, weights), weighted_sum(weights, own_values)
            pooled.append(Pooled(highest, *(sum_across(each, lane_bits) for each in sums)))
        return pooled

    def find_token(self, call: Call, row: Int32, closer: Token, token: Int32) -> Int64:
        """Where the values of an entry's `token`-th token are, with IN_CALL or KEPT in the address's spare low bits."""
        back = self.window - 1 - token
        position, words = closer.position - back, request_token(call, row - back)
        kept_at, kept = state_row(call.state, closer.request, position, position >= 0, 2)
        neighbour = settle_token(call, words)
        in_call = (neighbour.request == closer.request) & (neighbour.position == position) & (position >= 0)
        return Int64(select_(in_call, row_address(call.projected, row - back) | IN_CALL, kept_at | Int64(kept) * KEPT))

    def load_tokens(self, call: Call, row: Int32, first_token: Int32, at: Int64) -> tuple[list[Any], list[Any]]:
        """Values and gates, `at` bytes into each token's. A token that is nowhere to be found gets no weight."""
        lane, closer, places = cute.arch.lane_idx(), settle_token(call, request_token(call, row)), []
        # Lanes that share tokens find one each.
        own = self.find_token(call, row, closer, first_token + (lane & THREAD_TOKENS - 1))
        for i in range(THREAD_TOKENS):
            found = address_from_lane(own, (lane & -THREAD_TOKENS) + i)
            flags, ape = Int32(found), row_address(call.ape, (closer.position + 1 + first_token + i) & self.ratio - 1)
            places.append(((found & -16) + at, flags & (IN_CALL | KEPT) != 0, ape + at, flags & IN_CALL != 0))
        gates_at = Int64(4 * call.ape.shape[1])
        values = [load_floats(address, THREAD_CHANNELS, found) for address, found, _, _ in places]
        gates = [load_floats(address + gates_at, THREAD_CHANNELS, found) for address, found, _, _ in places]
        apes = [load_floats(ape, THREAD_CHANNELS, in_call) for _, _, ape, in_call in places]
        issue_loads(3)
        return values, [
            [Float32(select_(found, a + b, Float32(-math.inf))) for a, b in zip(gate, ape, strict=True)]
            for gate, ape, (_, found, _, _) in zip(gates, apes, places, strict=True)
        ]

    @cute.jit
    def join_warps(self, by_warp: cute.Tensor, pooled: list[Pooled], out: cute.Pointer) -> None:
        thread, lane = cute.arch.thread_idx()[0], cute.arch.lane_idx()
        channels = cute.make_tensor(out, cute.make_layout(self.slice))
        if lane < self.token_lanes:
            for i in cutlass.range_constexpr(THREAD_CHANNELS):
                for field in cutlass.range_constexpr(3):
                    by_warp[lane * THREAD_CHANNELS + i, field, thread >> 5] = pooled[i][field]
        cute.arch.sync_threads()
        if thread < self.slice:
            highest, total, weighted = [[by_warp[thread, field, w] for w in range(WARPS)] for field in range(3)]
            overall = fold(larger, highest)
            factors = [weight(each, overall) for each in highest]
            entry = weighted_sum(factors, weighted) * cute.arch.rcp_approx(weighted_sum(factors, total))
            channels[thread] = BFloat16(entry)
        cute.arch.sync_threads()
