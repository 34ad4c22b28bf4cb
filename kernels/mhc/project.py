"""The first launch of `mhc_pre`: fn x flat(X) and the sum of flat(X)'s squares, in parts along K."""

from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64
from cutlass.memory import SmemAllocator

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.ptx.convert import pack_pair, unpack_pair
from dsv4_cute.kernels.common.ptx.global_memory import load_words, prefetch
from dsv4_cute.kernels.common.ptx.mma import mma_sync
from dsv4_cute.kernels.common.vectors import store_run, widen
from dsv4_cute.kernels.mhc.geometry import K_TILE, PROJECTIONS, RECORD, TILE_TOKENS, VECTOR

WARPS = TILE_TOKENS // 16
PANELS = PROJECTIONS // 8  # of 8 rows of fn, the instruction's N
SPANS = K_TILE // 32  # of 32 columns: one 16-byte load in each of a row's four lanes
STAGED_ROW = (K_TILE // 4 + 1) * 4  # words; the padding spreads two rows' fragments over all banks


class Projection:
    """The steps that `MhcProject` and `MhcPostProject` share."""

    def stage(self, fn: Any, target: cute.Pointer) -> None:
        """Four values become one lane's operands of two instructions: two words of high parts, two of low parts."""
        for panel in range(PANELS):
            values = widen([fn[4 * panel + i] for i in range(4)], Float32)
            parts = cute.make_rmem_tensor(4, Int32)
            for i in range(2):
                a, b = values[2 * i : 2 * i + 2]
                high = pack_pair(a, b, BFloat16)
                high_a, high_b = unpack_pair(high, BFloat16)
                parts[i], parts[2 + i] = high, pack_pair(a - high_a, b - high_b, BFloat16)
            cute.autovec_copy(parts, _four_words(target + 8 * panel * STAGED_ROW))

    def multiply(self, x: list[Int32], staged: cute.Pointer, accumulators: Any) -> None:
        # Tensor cores truncate as they add. Starting each k-tile from zero keeps that bias from growing with K.
        fresh = [[Float32(0)] * 4 for _ in range(PANELS + 2)]
        for mma in range(2 * SPANS):
            at = 8 * (mma // 2) + 2 * (mma % 2)
            upper, lower = x[at : at + 2], x[at + 4 : at + 6]
            a = [upper[0], lower[0], upper[1], lower[1]]
            for panel in range(PANELS):
                b = _four_words(staged + 8 * panel * STAGED_ROW + 32 * (mma // 2) + 4 * (mma % 2)).load()
                fresh[panel] = mma_sync(mma_sync(fresh[panel], a, [b[2], b[3]]), a, [b[0], b[1]])
            fresh[PANELS] = mma_sync(fresh[PANELS], a, upper)
            fresh[PANELS + 1] = mma_sync(fresh[PANELS + 1], a, lower)
        for i, value in enumerate(value for fragment in fresh for value in fragment):
            accumulators[i] += value

    def store_records(self, accumulators: cute.Tensor, records: list[Any], store: Callable[..., None]) -> None:
        """`store(pointer, values, valid)` to the records of the lane's two tokens, which come as (pointer, valid)."""
        group, member = cute.arch.lane_idx() >> 2, cute.arch.lane_idx() & 3
        for half, (record, live) in enumerate(records):
            for panel in range(PANELS):
                store(record + 8 * panel + 2 * member, [accumulators[4 * panel + 2 * half + i] for i in range(2)], live)
            # A token's sum of squares lies on the diagonal of X X'.
            even, odd = (accumulators[4 * (PANELS + half) + 2 * half + i] for i in range(2))
            squares = Float32(cutlass.select_((group & 1) == 0, even, odd))
            store(record + PROJECTIONS, [squares] * (RECORD - PROJECTIONS), live & (member == group >> 1))


class MhcProject(Projection):
    """A block takes 128 tokens and a range of k-tiles, and writes one record for each token.

    X goes from global memory straight into fragments. A sum over K may take any order, so a lane's 8 adjacent
    columns serve as its share of two instructions. fn is fp32: each k-tile is split into a high and a low bf16
    part, 16 bits together, which go through shared memory to all warps. Rows that fn lacks count as zeros.
    """

    def arguments(self) -> tuple[Any, ...]:
        tokens, columns = size(), size(32)
        partials = tensor(Float32, tokens, size(), RECORD)
        return tensor(BFloat16, tokens, columns), tensor(Float32, size(), columns), partials, Int32(0)

    @cute.jit
    def __call__(
        self, x: cute.Tensor, fn: cute.Tensor, partials: cute.Tensor, k_tiles_per_part: Int32, stream: Any
    ) -> None:
        self.kernel(x, fn, partials, k_tiles_per_part).launch(
            grid=(cute.ceil_div(x.shape[0], TILE_TOKENS), partials.shape[1], 1),
            block=(32 * WARPS, 1, 1),
            min_blocks_per_mp=2,
            preferred_smem_carveout=25,  # percent; the rest is L1, where loads in flight land
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, fn: cute.Tensor, partials: cute.Tensor, k_tiles_per_part: Int32) -> None:
        tokens, columns = x.shape
        tile, part, _ = cute.arch.block_idx()
        warp, lane = cute.arch.make_warp_uniform(cute.arch.warp_idx()), cute.arch.lane_idx()
        group, member = lane >> 2, lane & 3
        first_token = tile * TILE_TOKENS + warp * 16
        my_tokens = [first_token + group, first_token + group + 8]
        x_rows = [(x.iterator + Int64(token) * columns, token < tokens) for token in my_tokens]
        fn_rows = [
            (fn.iterator + Int64(row) * columns, row < fn.shape[0])
            for row in [8 * panel + warp for panel in range(PANELS)]
        ]
        start = part * k_tiles_per_part * K_TILE
        end = cutlass.min(start + k_tiles_per_part * K_TILE, columns)

        staged = SmemAllocator().allocate_array(Int32, 2 * PROJECTIONS * STAGED_ROW, byte_alignment=16)
        x_next = cute.make_rmem_tensor(2 * SPANS * 4, Int32)
        fn_next = cute.make_rmem_tensor(PANELS * 4, Int32)
        accumulators = cute.make_rmem_tensor((PANELS + 2) * 4, Float32)
        accumulators.fill(0.0)

        # With few tokens, fn's way from memory is much of the time, and a prefetch need not wait for earlier kernels.
        for ahead in [start + k_tile * K_TILE + lane * 4 for k_tile in range(2)]:
            for row, exists in fn_rows:
                prefetch(row + ahead, exists & (ahead < end))

        # The second launch reads X before its own wait, so it may start only once this wait is over.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        self.fetch(x_rows, fn_rows, start, end, x_next, fn_next)
        for column in cutlass.range(start, end, K_TILE, unroll=1):
            # Two buffers in turn: whoever writes one has passed the barrier that followed its last reading.
            buffer = staged + (column // K_TILE & 1) * (PROJECTIONS * STAGED_ROW)
            self.stage(fn_next, buffer + warp * STAGED_ROW + lane * 4)
            x_words = [x_next[i] for i in range(2 * SPANS * 4)]
            self.fetch(x_rows, fn_rows, column + K_TILE, end, x_next, fn_next)
            cute.arch.sync_threads()
            if first_token < tokens:
                self.multiply(x_words, buffer + group * STAGED_ROW + member * 8, accumulators)

        records = [partials.iterator + (Int64(token) * partials.shape[1] + part) * RECORD for token in my_tokens]
        self.store_records(accumulators, [(records[i], my_tokens[i] < tokens) for i in range(2)], store_run)

    def fetch(self, x_rows: list[Any], fn_rows: list[Any], column: Int32, end: Int32, x: Any, fn: Any) -> None:
        """Start loading the k-tile at `column` into registers; zeros from `end` on."""
        lane = cute.arch.lane_idx()
        for panel, (row, exists) in enumerate(fn_rows):
            put(fn, 4 * panel, load_words(row + column + lane * 4, 4, exists & (column + lane * 4 < end)))
        for span in range(SPANS):
            for half, (row, live) in enumerate(x_rows):
                source = row + (column + (lane & 3) * VECTOR) + 32 * span
                words = load_words(source, 4, live & (column + 32 * span < end), hint=".cg.L2::256B")
                put(x, 8 * span + 4 * half, words)


def put(registers: cute.Tensor, first: int, words: list[Int32]) -> None:
    for i, word in enumerate(words):
        registers[first + i] = word


def _four_words(pointer: cute.Pointer) -> cute.Tensor:
    return cute.make_tensor(pointer.align(16), cute.make_layout(4))
