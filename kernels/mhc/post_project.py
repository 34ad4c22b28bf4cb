"""The first launch of `mhc_post_pre`: `mhc_post`, and the projection of the new streams while they are in registers."""

import operator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, range_constexpr
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.global_memory import load_words, prefetch, store_words
from dsv4_cute.kernels.common.ptx.inline import effect
from dsv4_cute.kernels.common.ptx.scheduling import end_basic_block
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.vectors import store_run, widen
from dsv4_cute.kernels.mhc.geometry import K_TILE, POST_TOKENS, PROJECTIONS, RECORD, STREAMS, VECTOR
from dsv4_cute.kernels.mhc.project import PANELS, STAGED_ROW, Projection, put
from dsv4_cute.kernels.mhc.streams import new_stream

COLUMNS = K_TILE // STREAMS  # of each stream, in a warp
INPUTS = STREAMS + 1  # the old streams, and y
GATES = STREAMS + STREAMS**2  # post, and comb
SHARED_RECORD = RECORD + 8  # floats; the padding spreads a warp's stores over all banks


class MhcPostProject(Projection):
    """A block keeps one part of the columns, 32 for each of its `warps`, and walks over the tokens, 16 at a time.

    So the blocks together pass through memory row by row, as `MhcPost` does, and each splits its share of fn only once.
    A warp's k-tile is the same columns of each stream. A lane then has all that it needs to make its own fragments:
    8 columns of y and of the old streams, for two tokens. It projects the new streams as rounded to bf16, which is
    what `mhc_pre` would read.
    """

    def __init__(self, warps: int) -> None:
        self.warps = warps

    def arguments(self) -> tuple[Any, ...]:
        tokens, hidden = size(), size(VECTOR)
        x, out = (tensor(BFloat16, tokens, STREAMS, hidden) for _ in range(2))
        post, comb = tensor(Float32, tokens, STREAMS), tensor(Float32, tokens, STREAMS, STREAMS)
        fn, partials = tensor(Float32, PROJECTIONS, size(32)), tensor(Float32, tokens, size(), RECORD)
        return tensor(BFloat16, tokens, hidden), x, post, comb, fn, out, partials, Int32(0)

    @cute.jit
    def __call__(
        self,
        y: cute.Tensor,
        x: cute.Tensor,
        post: cute.Tensor,
        comb: cute.Tensor,
        fn: cute.Tensor,
        out: cute.Tensor,
        partials: cute.Tensor,
        blocks_per_part: Int32,
        stream: Any,
    ) -> None:
        self.kernel((y, x, post, comb), fn, out, partials).launch(
            grid=(partials.shape[1], blocks_per_part, 1),
            block=(32 * self.warps, 1, 1),
            min_blocks_per_mp=8 // self.warps,
            preferred_smem_carveout=70,  # percent; the rest is L1, where loads in flight land
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, inputs: Any, fn: cute.Tensor, out: cute.Tensor, partials: cute.Tensor) -> None:
        tokens, _, hidden = out.shape
        part, block, _ = cute.arch.block_idx()
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        first_column, step = (part * self.warps + warp) * COLUMNS, cute.arch.grid_dim()[1] * POST_TOKENS
        # Lane i stages 4 columns of fn's part for stream i // 8, and lane (g, t) mixes 8 columns of tokens g and g + 8.
        fn_column, column = first_column + (lane & 7) * 4, first_column + (lane & 3) * VECTOR
        fn_rows = [
            fn.iterator + (Int64(row * STREAMS + (lane >> 3)) * hidden + fn_column) for row in range(PROJECTIONS)
        ]

        smem = SmemAllocator()
        staged = smem.allocate_array(Int32, self.warps * PROJECTIONS * STAGED_ROW, byte_alignment=16)
        staged += warp * PROJECTIONS * STAGED_ROW
        records = smem.allocate_array(Float32, 2 * self.warps * POST_TOKENS * SHARED_RECORD, byte_alignment=16)
        words, gates = cute.make_rmem_tensor(2 * INPUTS * 4, Int32), cute.make_rmem_tensor(2 * GATES, Int32)
        accumulators = cute.make_rmem_tensor((PANELS + 2) * 4, Float32)

        for row in fn_rows:
            prefetch(row, (fn_column < hidden) & (block == 0))
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        fn_words = [load_words(row, 4, fn_column < hidden) for row in fn_rows]
        self.fetch(inputs, block * POST_TOKENS, column, words, gates)
        end_basic_block(part, 0)
        for row in range_constexpr(8):
            self.stage([word for four in fn_words[row::8] for word in four], staged + row * STAGED_ROW + lane * 4)
        cute.arch.sync_warp()

        turn = Int32(0)
        for first in cutlass.range(block * POST_TOKENS, tokens, step, unroll=1):
            new = self.write_streams(words, gates, out, first, column)
            self.fetch(inputs, first + step, column, words, gates)
            self.prefetch(inputs, first + 2 * step, column)
            accumulators.fill(0.0)
            self.multiply(new, staged + (lane >> 2) * STAGED_ROW + (lane & 3) * 8, accumulators)
            # Two buffers in turn: whoever writes one has passed the barrier that followed its last reading.
            buffer = records + turn * (self.warps * POST_TOKENS * SHARED_RECORD)
            mine = [buffer + (warp * POST_TOKENS + token) * SHARED_RECORD for token in _lane_tokens(0)]
            self.store_records(accumulators, [(record, cutlass.Boolean(True)) for record in mine], _store_shared_pair)
            cute.arch.sync_threads()
            self.sum_records(buffer, partials, first, part)
            turn ^= 1

    def fetch(self, inputs: Any, first: Int32, column: Int32, words: cute.Tensor, gates: cute.Tensor) -> None:
        """Start loading what the lane's two tokens need into registers; zeros past an edge."""
        y, x, post, comb = inputs
        for half, token in enumerate(_lane_tokens(first)):
            live = (token < y.shape[0]) & (column < y.shape[1])
            for i, row in enumerate(_input_rows(y, x, token)):
                put(words, 4 * (half * INPUTS + i), load_words(row + column, 4, live, hint=".cg"))
            put(gates, half * GATES, load_words(post.iterator + Int64(token) * STREAMS, STREAMS, live))
            put(gates, half * GATES + STREAMS, load_words(comb.iterator + Int64(token) * STREAMS**2, STREAMS**2, live))

    def prefetch(self, inputs: Any, first: Int32, column: Int32) -> None:
        """The registers hold too little of the way ahead to keep memory busy."""
        y, x, _, _ = inputs
        for token in _lane_tokens(first):
            for row in _input_rows(y, x, token):
                prefetch(row + column, (token < y.shape[0]) & (column < y.shape[1]))

    def write_streams(self, words: Any, gates: Any, out: cute.Tensor, first: Int32, column: Int32) -> list[Int32]:
        """Store the lane's part of the new streams, and return it in the order that `multiply` takes."""
        new = {}
        for half, token in enumerate(_lane_tokens(first)):
            *x_words, y_words = ([words[4 * (half * INPUTS + j) + i] for i in range(4)] for j in range(INPUTS))
            factors = widen([gates[half * GATES + i] for i in range(GATES)], Float32)
            live = (token < out.shape[0]) & (column < out.shape[2])
            for k in range(STREAMS):
                sums = new_stream(k, y_words, x_words, factors[:STREAMS], factors[STREAMS:])
                new[k, half] = [pack_pair(sums[i], sums[i + 1], BFloat16) for i in range(0, VECTOR, 2)]
                store_words(_stream(out, token, k) + column, new[k, half], live)
        return [word for place in sorted(new) for word in new[place]]

    def sum_records(self, buffer: cute.Pointer, partials: cute.Tensor, first: Int32, part: Int32) -> None:
        """Add the warps' records into the block's, in a fixed order. Sixteen threads take a token."""
        thread = cute.arch.thread_idx()[0]
        for down in range(0, POST_TOKENS, 2 * self.warps):
            token, entry = down + (thread >> 4), 2 * (thread & 15)
            places = [buffer + ((warp * POST_TOKENS + token) * SHARED_RECORD + entry) for warp in range(self.warps)]
            pairs = [load_shared(place.toint(), 2, Float32) for place in places]
            sums = [fold(operator.add, [pair[i] for pair in pairs]) for i in range(2)]
            record = partials.iterator + (Int64(first + token) * partials.shape[1] + part) * RECORD
            store_run(record + entry, sums, first + token < partials.shape[0])


def _lane_tokens(first: Any) -> list[Int32]:
    return [first + (cute.arch.lane_idx() >> 2) + down for down in (0, 8)]


def _stream(x: cute.Tensor, token: Int32, stream: int) -> cute.Pointer:
    return x.iterator + (Int64(token) * STREAMS + stream) * x.shape[2]


def _input_rows(y: cute.Tensor, x: cute.Tensor, token: Int32) -> list[cute.Pointer]:
    return [*(_stream(x, token, j) for j in range(STREAMS)), y.iterator + Int64(token) * y.shape[1]]


def _store_shared_pair(pointer: cute.Pointer, values: list[Float32], valid: Any) -> None:
    """Only the first two values. The rest of a record is padding, which is summed and stored but never used."""
    text = "{.reg .pred p; setp.ne.b32 p, $1, 0; @p st.shared.v2.f32 [$0], {$2, $3};}"
    effect(text, pointer.toint(), Int32(valid), *values[:2])
