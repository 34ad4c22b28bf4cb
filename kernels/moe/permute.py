"""Sorts an expert layer's slots, and in the same launch copies each token's row to its slots' places.

The copy also converts or quantizes the rows, and the first GEMM can then fetch them by TMA.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Uint8, Uint32, const_expr

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.ptx.convert import to_bf16_pair
from dsv4_cute.kernels.common.ptx.floats import max_keeping_nan
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, load_run, store_run, widen
from dsv4_cute.kernels.moe.expert_ids import DROPPED, ExpertIds, expert_ids_arguments, prefetch_map
from dsv4_cute.kernels.moe.sort import LANES, SortBase

VECTOR = 8  # the 16-bit values in one 16-byte access
WORDS = VECTOR // 2
SPAN = LANES * VECTOR
FP8_GROUP = 128


class Permute(SortBase):
    """Block (i, j) sorts the slots of the i-th run of tokens, a slot a thread, and copies the j-th share of their rows.

    A warp copies `vectors` x 256 columns of a row at a time: a piece. With `fp8` it quantizes them, with a scale for
    each 128 or, with `row_scale`, for the row; a warp then takes all the pieces of a row.
    """

    def __init__(
        self, dtype: str, fp8: bool, capacity: int, threads: int, vectors: int, row_scale: bool = False
    ) -> None:
        super().__init__(capacity, threads, in_flight=2 * vectors)
        self.dtype = FLOAT_TYPES[dtype]
        self.fp8, self.row_scale = fp8, row_scale
        self.vectors = vectors

    def arguments(self) -> tuple[Any, ...]:
        tokens, slots, hidden = size(), size(), size(VECTOR)
        return (
            strided_rows(self.dtype, tokens, hidden),  # x
            *expert_ids_arguments(),
            tensor(Int32, slots, align=4),  # out: each slot's place among the sorted rows
            tensor(Int32, size(), align=4),  # out: each expert's end row
            strided_rows(Uint8, slots, hidden, align=8) if self.fp8 else strided_rows(BFloat16, slots, hidden),
            strided_rows(Float32, slots, size(), align=4) if self.fp8 else None,  # out: the rows' scales
            Int32(0),  # tokens in a run: their slots must not outnumber the threads
            Int32(0),  # shares
        )

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        ids: cute.Tensor,
        id_words: Int32,
        expert_map: cute.Tensor,
        map_words: Int32,
        top_k: Int32,
        places: cute.Tensor,
        ends: cute.Tensor,
        rows: cute.Tensor,
        row_scales: cute.Tensor | None,
        run: Int32,
        shares: Int32,
        stream: Any,
    ) -> None:
        grid = (cute.ceil_div(x.shape[0], run), shares, 1)
        routing = ExpertIds(ids, id_words, expert_map, map_words, top_k)
        self.kernel(x, routing, places, ends, rows, row_scales, run).launch(
            grid=grid, block=(self.threads, 1, 1), min_blocks_per_mp=1, stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self,
        x: cute.Tensor,
        routing: ExpertIds,
        places: cute.Tensor,
        ends: cute.Tensor,
        rows: cute.Tensor,
        row_scales: cute.Tensor | None,
        run: Int32,
    ) -> None:
        thread, top_k = cute.arch.thread_idx()[0], routing.top_k
        run_index, share, _ = cute.arch.block_idx()
        first_token = run_index * run
        tokens = cutlass.min(run, x.shape[0] - first_token)
        first_slot, own_slots = first_token * top_k, tokens * top_k

        shared = cutlass.memory.SmemAllocator()
        counters = self.allocate(shared)
        own_places = shared.allocate_tensor(Int32, cute.make_layout(self.threads), 16)
        prefetch_map(routing)
        pieces = Int32(1) if const_expr(self.row_scale) else cute.ceil_div(x.shape[1], self.vectors * SPAN)  # in a row
        item = share * self.warps + cute.arch.warp_idx()  # token x pieces + piece
        token = item // pieces
        piece = item - token * pieces
        cute.arch.sync_threads()
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

        # The first piece is on its way during the sort, which at decode sizes hides the only load.
        values = cute.make_rmem_tensor((WORDS, self.vectors), Int32)
        self.load_piece(x[first_token + cutlass.min(token, tokens - 1), None], piece, values)

        place = self.sort(routing, places.shape[0], first_slot, own_slots, counters, ends, run_index + share == 0)
        own_places[thread] = place
        if (share == 0) & (thread < own_slots):
            places[first_slot + thread] = place
        cute.arch.sync_threads()

        loaded = Boolean(True)
        while token < tokens:
            for choice in cutlass.range(0, top_k, LANES, unroll=1):
                destination = Int32(DROPPED)
                if choice + cute.arch.lane_idx() < top_k:
                    destination = own_places[token * top_k + choice + cute.arch.lane_idx()]
                live = Uint32(cute.arch.vote_ballot_sync(destination != DROPPED))
                if live != 0:
                    if const_expr(self.row_scale):
                        self.copy_row(x[first_token + token, None], values, destination, live, rows, row_scales)
                    else:
                        if not loaded:
                            self.load_piece(x[first_token + token, None], piece, values)
                        self.store_piece(values, piece, destination, live, rows, row_scales, None)
            loaded = Boolean(False)
            item += cute.arch.grid_dim()[1] * self.warps
            token = item // pieces
            piece = item - token * pieces

    @cute.jit
    def copy_row(
        self,
        row: cute.Tensor,
        values: cute.Tensor,
        destination: Int32,
        live: Uint32,
        rows: cute.Tensor,
        row_scales: Any,
    ) -> None:
        """Read the row for its largest magnitude, and then again, from the cache, to quantize it."""
        amax, pieces = Float32(0), cute.ceil_div(row.shape[0], self.vectors * SPAN)
        for piece in cutlass.range(pieces, unroll=2):
            self.load_piece(row, piece, values)
            words = [values[i] for i in range(WORDS * self.vectors)]
            amax = max_keeping_nan(amax, abs_max_of_words(words, self.dtype))
        amax = lanes_max(amax)
        for piece in cutlass.range(pieces, unroll=1):
            self.load_piece(row, piece, values)
            self.store_piece(values, piece, destination, live, rows, row_scales, amax)

    def first_column(self, piece: Int32) -> Int32:
        """Of the 8 that this lane holds as its first vector. Each later one is a warp's span further on."""
        return piece * (self.vectors * SPAN) + cute.arch.lane_idx() * VECTOR

    def load_piece(self, row: cute.Tensor, piece: Int32, values: cute.Tensor) -> None:
        """Lanes past the end hold zeros, which leave the largest value of a short FP8 group as it is."""
        column = self.first_column(piece)
        source, left = row.iterator + column, row.shape[0] - column
        for i in range(self.vectors):
            for j, word in enumerate(load_run(source + i * SPAN, VECTOR, i * SPAN < left)):
                values[j, i] = word

    @cute.jit
    def store_piece(
        self,
        values: cute.Tensor,
        piece: Int32,
        destination: Int32,
        live: Uint32,
        rows: cute.Tensor,
        row_scales: Any,
        row_amax: Float32 | None,
    ) -> None:
        """Convert a piece once, and write it to the `destination` of each lane in the mask `live`."""
        converted, scales = [], []
        for i in cutlass.range_constexpr(self.vectors):
            words = [values[j, i] for j in range(WORDS)]
            if const_expr(self.fp8):
                amax = row_amax
                if const_expr(not self.row_scale):
                    amax = lanes_max(abs_max_of_words(words, self.dtype), FP8_GROUP // VECTOR)
                words, scale = quantize_to_fp8(widen(words, self.dtype), amax)
                scales.append(scale)
            elif const_expr(self.dtype is not BFloat16):
                words = [to_bf16_pair(word, self.dtype) for word in words]
            converted.append(words)
        column = self.first_column(piece)
        left = rows.shape[1] - column
        while live != 0:
            lane = cute.arch.bfind(live)
            live ^= Uint32(1) << lane
            row = cute.arch.shuffle_sync(destination, lane)
            to = rows[row, None].iterator + column
            for i in cutlass.range_constexpr(self.vectors):
                store_words(to + i * SPAN, converted[i], i * SPAN < left)
            if const_expr(self.row_scale):
                store_run(row_scales[row, None].iterator, scales[:1], column == 0)
            elif const_expr(self.fp8):
                scales_to = row_scales[row, None].iterator + (column >> 7)
                for i in cutlass.range_constexpr(self.vectors):
                    leads_group = (i * SPAN < left) & (column & (FP8_GROUP - 1) == 0)
                    store_run(scales_to + i * (SPAN // FP8_GROUP), [scales[i]], leads_group)
