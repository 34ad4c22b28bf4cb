"""`compress_kv`: pools the groups that close in this call, and keeps the tokens' values and gates for later calls.

The two jobs share a launch but no block, so neither waits for the other's loads. They cannot race either: pooling reads
from the state only positions that are not in this call.

    pooling  A team takes a slice of channels, and a span of rows among which it looks for those that close an entry.
             A thread has 4 channels of 4 of the entry's tokens. Spans are short when rows are few, to use every SM.
    keeping  A warp takes up to PIECE channels of a few rows.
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
from dsv4_cute.kernels.common.ptx.async_copy import copy_or_clear, copy_or_clear_if, wait_for_copies
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.ptx.inline import pure
from dsv4_cute.kernels.common.ptx.scheduling import uniform
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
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

PIECE = 256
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


class Shared(NamedTuple):
    by_warp: cute.Tensor  # (channel, field of `Pooled`, warp)
    tokens: cute.Tensor  # (request or position, thread): the rows that each team has looked up
    # Addresses. For want of registers, each thread's share of these waits in shared memory.
    apes: Int32
    values: Int32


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


def own_run(start: Int32, token: int) -> Int32:
    """Where this thread's channels of one of its tokens wait in shared memory."""
    return start + 4 * THREAD_CHANNELS * (32 * WARPS * token + cute.arch.thread_idx()[0])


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
    def __init__(self, ratio: int, blocks_per_sm: int) -> None:
        self.blocks_per_sm = blocks_per_sm
        self.ratio, self.window = ratio, ratio * OVERLAPS[ratio]
        self.team_warps, self.slice = team_warps(ratio), slice_channels(ratio)
        self.token_lanes = self.slice // THREAD_CHANNELS  # that share a token
        self.lane_rows = -(-ratio // 32)  # of a span, which is at most `ratio` long

    def arguments(self) -> tuple[Any, ...]:
        tokens, state = size(), tuple(kind(0) for kind in State.__annotations__.values())
        projected, out = strided_rows(Float32, tokens, size()), strided_rows(BFloat16, tokens, size())
        ape = tensor(Float32, self.ratio, size())
        return projected, ape, out, state, indices_argument(), indices_argument(), Int32(0), Int32(0)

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
        keeping_rows: Int32,  # that a warp keeps, at most 32
        stream: Any,
    ) -> None:
        teams = cute.ceil_div(out.shape[0], span) * (out.shape[1] // self.slice)
        pooling = cute.ceil_div(teams, WARPS // self.team_warps)
        step = cute.ceil_div(out.shape[0], keeping_rows)
        keeping = cute.ceil_div(step * cute.ceil_div(ape.shape[1], PIECE), WARPS)
        call = Call(projected, ape, out, State(*state), Indices(*requests), Indices(*positions))
        self.kernel(call, span, pooling, step).launch(
            grid=(pooling + keeping, 1, 1),
            block=(32 * WARPS, 1, 1),
            min_blocks_per_mp=self.blocks_per_sm,
            # In percent. Without it DSL 4.8 asks the driver, and so cannot compile with no GPU.
            preferred_smem_carveout=70,
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, call: Call, span: Int32, pooling_blocks: Int32, keeping_step: Int32) -> None:
        smem = SmemAllocator()
        shared = Shared(
            smem.allocate_tensor(Float32, cute.make_layout((self.slice, 3, self.team_warps))),
            smem.allocate_tensor(Int32, cute.make_layout((2, 32 * WARPS)), byte_alignment=8),
            *(smem.allocate(4 * 32 * WARPS * THREAD_TOKENS * THREAD_CHANNELS, 16).toint() for _ in range(2)),
        )
        block, warp = cute.arch.block_idx()[0], cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        if block < pooling_blocks:
            self.pool_span(call, shared, divide(block * WARPS + warp, self.team_warps), span)
        else:
            self.keep(call, (block - pooling_blocks) * WARPS + warp, keeping_step)

    def closes(self, token: Token) -> Boolean:
        return token.exists & (token.position & self.ratio - 1 == self.ratio - 1)

    @cute.jit
    def keep(self, call: Call, item: Int32, step: Int32) -> None:
        """Lane i looks up the warp's i-th row. They are `step` apart, since the few to be kept may be adjacent."""
        lane = cute.arch.lane_idx()
        first_row, piece = split_index(item, divide(call.ape.shape[1] + PIECE - 1, PIECE))
        own_row = first_row + lane * step
        words = request_token(call, own_row, first_row < step)
        issue_loads(4)
        token = settle_token(call, words)
        to, kept = state_row(call.state, token.request, token.position, token.exists, 0)
        firsts = [piece * PIECE + lane * THREAD_CHANNELS + i for i in range(0, PIECE, WARP_CHANNELS)]
        lanes = cute.arch.vote_ballot_sync(kept)
        while lanes != 0:
            finder = lowest_bit(lanes)
            position = cute.arch.shuffle_sync(token.position, finder)
            self.copy_to_state(call, first_row + finder * step, position, address_from_lane(to, finder), firsts)
            lanes &= lanes - 1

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
    def pool_span(self, call: Call, shared: Shared, team: Int32, span: Int32) -> None:
        """Every warp of a team finds the same rows, so all reach the same barriers."""
        thread, lane, seen = cute.arch.thread_idx()[0], cute.arch.lane_idx(), shared.tokens
        # In uniform registers: the others are scarce.
        span_number, slice_number = map(uniform, split_index(team, divide(call.out.shape[1], self.slice)))
        # One round trip brings the tokens of the span, and of the rows before it that its entries may pool.
        member = thread & 32 * self.team_warps - 1
        words = request_token(call, span_number * span + member - (self.window - 1), member < span + self.window - 1)
        issue_loads(1)
        own = settle_token(call, words)
        seen[0, thread], seen[1, thread] = own.request, Int32(select_(own.exists, own.position, -2))
        if const_expr(self.team_warps == 1):
            cute.arch.sync_warp()
        else:
            cute.arch.sync_threads()
        origin = thread - member + (self.window - 1)
        rows = [lane * self.lane_rows + i for i in range(self.lane_rows)]
        positions = [seen[1, origin + cutlass.min(row, span - 1)] for row in rows]
        tokens = [Token(Int32(0), positions[i], rows[i] < span) for i in range(self.lane_rows)]
        pending = sum([Int32(self.closes(tokens[i])) << i for i in range(self.lane_rows)])  # a bit for each row
        lanes = cute.arch.vote_ballot_sync(pending != 0)
        if lanes != 0:
            self.request_apes(call, shared, slice_number * self.slice)
        while lanes != 0:
            finder = lowest_bit(lanes)
            in_span = finder * self.lane_rows + lowest_bit(cute.arch.shuffle_sync(pending, finder))
            row = span_number * span + in_span
            pooled = self.pool_in_warp(call, shared, row, origin + in_span, slice_number * self.slice)
            out = call.out.iterator + Int64(row) * call.out.stride[0] + slice_number * self.slice
            if const_expr(self.team_warps == 1):
                entry = [each.weighted * cute.arch.rcp_approx(each.total) for each in pooled]
                store_run(out + lane * THREAD_CHANNELS, entry, lane < self.token_lanes)
            else:
                self.join_warps(shared.by_warp, pooled, out)
            pending &= pending - Int32(lane == finder)
            lanes = cute.arch.vote_ballot_sync(pending != 0)

    def own_share(self, call: Call, first_channel: Int32) -> tuple[Int32, Int64]:
        """This thread's first token of an entry, and how many bytes into a token's values its channels lie."""
        thread = cute.arch.thread_idx()[0] & 32 * self.team_warps - 1
        first_token = divide(thread, self.token_lanes) * THREAD_TOKENS
        # With overlap, the group before gives its first d channels, and the entry's own group its second d.
        channel = first_channel + (thread & self.token_lanes - 1) * THREAD_CHANNELS
        return first_token, Int64(4 * (channel + divide(first_token, self.ratio) * call.out.shape[1]))

    def request_apes(self, call: Call, shared: Shared, first_channel: Int32) -> None:
        first_token, at = self.own_share(call, first_channel)
        for i in range(THREAD_TOKENS):
            ape = row_address(call.ape, (first_token & self.ratio - 1) + i) + at
            copy_or_clear(own_run(shared.apes, i), words_at(ape), True)

    def pool_in_warp(self, call: Call, shared: Shared, row: Int32, place: Int32, first_channel: Int32) -> list[Pooled]:
        """Of this warp's tokens of the entry that `row` closes, for each of this lane's channels.

        `place` is that row's in `shared.tokens`.
        """
        first_token, at = self.own_share(call, first_channel)
        values, gates = self.load_tokens(call, shared, row, place, first_token, at)
        lane_bits = [bit for bit in (1, 2, 4, 8, 16) if bit >= self.token_lanes]
        pooled = []
        for own_values, own_gates in zip(zip(*values, strict=True), zip(*gates, strict=True), strict=True):
            highest = max_across(fold(larger, [*own_gates, LOWEST]), lane_bits)
            weights = [weight(gate, highest) for gate in own_gates]
            sums = fold(lambda a, b: a + b, weights), weighted_sum(weights, own_values)
            pooled.append(Pooled(highest, *(sum_across(each, lane_bits) for each in sums)))
        return pooled

    def find_token(self, call: Call, tokens: cute.Tensor, row: Int32, place: Int32, token: Int32) -> Int64:
        """Where the values of an entry's `token`-th token are, with IN_CALL or KEPT in the address's spare low bits."""
        back = self.window - 1 - token
        request, position = tokens[0, place], tokens[1, place] - back
        in_call = (tokens[0, place - back] == request) & (tokens[1, place - back] == position) & (position >= 0)
        kept_at, kept = state_row(call.state, request, position, (position >= 0) & ~in_call, 2)
        return Int64(select_(in_call, row_address(call.projected, row - back) | IN_CALL, kept_at | Int64(kept) * KEPT))

    def load_tokens(
        self, call: Call, shared: Shared, row: Int32, place: Int32, first_token: Int32, at: Int64
    ) -> tuple[list[Any], list[Any]]:
        """Values and gates, `at` bytes into each token's. A token that is nowhere to be found gets no weight."""
        lane, places = cute.arch.lane_idx(), []
        # Lanes that share tokens find one each.
        own = self.find_token(call, shared.tokens, row, place, first_token + (lane & THREAD_TOKENS - 1))
        for i in range(THREAD_TOKENS):
            found = address_from_lane(own, (lane & -THREAD_TOKENS) + i)
            places.append(((found & -16) + at, Int32(found) & (IN_CALL | KEPT) != 0, Int32(found) & IN_CALL != 0))
        gates_at = Int64(4 * call.ape.shape[1])
        gates = [load_floats(address + gates_at, THREAD_CHANNELS, found) for address, found, _ in places]
        for i, (address, found, _) in enumerate(places):
            copy_or_clear_if(own_run(shared.values, i), address, found, Int32(0))
        issue_loads(3)
        wait_for_copies()
        for i, (_, found, in_call) in enumerate(places):  # the state's gates have their `ape` already
            for j, ape in enumerate(load_shared(own_run(shared.apes, i), THREAD_CHANNELS, Float32)):
                gate = Float32(select_(in_call, gates[i][j] + ape, gates[i][j]))
                gates[i][j] = Float32(select_(found, gate, Float32(-math.inf)))
        return [load_shared(own_run(shared.values, i), THREAD_CHANNELS, Float32) for i in range(THREAD_TOKENS)], gates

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
