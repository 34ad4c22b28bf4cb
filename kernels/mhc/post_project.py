"""The first launch of `mhc_post_pre`: `mhc_post`, and the projection of the new streams while they are in registers."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.global_memory import load_words, prefetch, store_words
from dsv4_cute.kernels.common.vectors import load_run, widen
from dsv4_cute.kernels.mhc.geometry import K_TILE, PROJECTIONS, RECORD, STREAMS, TILE_TOKENS, VECTOR
from dsv4_cute.kernels.mhc.project import PANELS, STAGED_ROW, WARPS, Projection, put, rows_of_warp
from dsv4_cute.kernels.mhc.streams import new_stream

COLUMNS = K_TILE // STREAMS  # of each stream in a k-tile
INPUTS = STREAMS + 1  # the old streams, and y


class MhcPostProject(Projection):
    """`MhcProject`, where a k-tile is the same 32 columns of each stream.

    A lane then has all that it needs to make its own fragments: 8 columns of y and of the old streams, for two tokens.
    It projects the new streams as rounded to bf16, which is what `mhc_pre` would read.
    """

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
        k_tiles_per_part: Int32,
        stream: Any,
    ) -> None:
        self.kernel((y, x, post, comb), fn, out, partials, k_tiles_per_part).launch(
            grid=(cute.ceil_div(x.shape[0], TILE_TOKENS), partials.shape[1], 1),
            block=(32 * WARPS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=25,  # percent; the rest is L1, where loads in flight land
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self, inputs: Any, fn: cute.Tensor, out: cute.Tensor, partials: cute.Tensor, k_tiles_per_part: Int32
    ) -> None:
        y, x, post, comb = inputs
        tokens, hidden = y.shape
        tile, part, _ = cute.arch.block_idx()
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        first_token = tile * TILE_TOKENS + warp * 16
        my_tokens = [first_token + (lane >> 2), first_token + (lane >> 2) + 8]
        # Lane i stages 4 columns of fn's part for stream i // 8.
        fn_rows = [fn.iterator + Int64(row * STREAMS + (lane >> 3)) * hidden for row in rows_of_warp(warp)]
        start = part * k_tiles_per_part * COLUMNS
        end = cutlass.min(start + k_tiles_per_part * COLUMNS, hidden)

        staged = SmemAllocator().allocate_array(Int32, 2 * PROJECTIONS * STAGED_ROW, byte_alignment=16)
        inputs_next = cute.make_rmem_tensor(2 * INPUTS * 4, Int32)
        fn_next = cute.make_rmem_tensor(PANELS * 4, Int32)
        accumulators = cute.make_rmem_tensor((PANELS + 2) * 4, Float32)
        accumulators.fill(0.0)

        for ahead in [start + k_tile * COLUMNS + (lane & 7) * 4 for k_tile in range(2)]:
            for row in fn_rows:
                prefetch(row + ahead, ahead < end)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        self.fetch_fn(fn_rows, start, end, fn_next)
        self.fetch_inputs(y, x, my_tokens, start, end, inputs_next)
        gates = [_load_gates(post, comb, token) for token in my_tokens]
        for column in cutlass.range(start, end, COLUMNS, unroll=1):
            # Two buffers in turn: whoever writes one has passed the barrier that followed its last reading.
            buffer = staged + (column // COLUMNS & 1) * (PROJECTIONS * STAGED_ROW)
            self.stage(fn_next, buffer + warp * STAGED_ROW + lane * 4)
            self.fetch_fn(fn_rows, column + COLUMNS, end, fn_next)
            cute.arch.sync_threads()
            if first_token < tokens:
                new = self.write_streams(inputs_next, gates, out, my_tokens, column, end)
                self.fetch_inputs(y, x, my_tokens, column + COLUMNS, end, inputs_next)
                self.multiply(new, buffer + (lane >> 2) * STAGED_ROW + (lane & 3) * 8, accumulators)
        self.store_records(accumulators, partials, my_tokens, part)

    def fetch_fn(self, fn_rows: list[Any], column: Int32, end: Int32, fn: cute.Tensor) -> None:
        """Start loading the k-tile at `column` into registers; zeros from `end` on."""
        column += (cute.arch.lane_idx() & 7) * 4
        for panel, row in enumerate(fn_rows):
            put(fn, 4 * panel, load_words(row + column, 4, column < end))

    def fetch_inputs(self, y: Any, x: Any, my_tokens: Any, column: Int32, end: Int32, inputs: cute.Tensor) -> None:
        tokens, hidden = y.shape
        column += (cute.arch.lane_idx() & 3) * VECTOR
        for half, token in enumerate(my_tokens):
            rows = [*(_stream(x, token, j) for j in range(STREAMS)), y.iterator + Int64(token) * hidden]
            for i, row in enumerate(rows):
                words = load_words(row + column, 4, (token < tokens) & (column < end), hint=".cg.L2::256B")
                put(inputs, 4 * (half * INPUTS + i), words)

    def write_streams(
        self, inputs: cute.Tensor, gates: Any, out: cute.Tensor, my_tokens: Any, column: Int32, end: Int32
    ) -> list[Int32]:
        """Store the lane's part of the new streams, and return it in the order that `multiply` takes."""
        column += (cute.arch.lane_idx() & 3) * VECTOR
        new = {}
        for half, token in enumerate(my_tokens):
            *x_words, y_words = ([inputs[4 * (half * INPUTS + j) + i] for i in range(4)] for j in range(INPUTS))
            for k in range(STREAMS):
                sums = new_stream(k, y_words, x_words, *gates[half])
                new[k, half] = [pack_pair(sums[i], sums[i + 1], BFloat16) for i in range(0, VECTOR, 2)]
                store_words(_stream(out, token, k) + column, new[k, half], (token < out.shape[0]) & (column < end))
        return [word for place in sorted(new) for word in new[place]]


def _stream(x: cute.Tensor, token: Int32, stream: int) -> cute.Pointer:
    return x.iterator + (Int64(token) * STREAMS + stream) * x.shape[2]


def _load_gates(post: cute.Tensor, comb: cute.Tensor, token: Int32) -> tuple[list[Float32], list[Float32]]:
    live = token < post.shape[0]
    y_gates = load_run(post.iterator + Int64(token) * STREAMS, STREAMS, live)
    return widen(y_gates, Float32), widen(
        load_run(comb.iterator + Int64(token) * STREAMS**2, STREAMS**2, live), Float32
    )
