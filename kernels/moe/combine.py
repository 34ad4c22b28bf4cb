"""The last step of an expert layer: each token's weighted sum of its slots' rows, in fp32 and in slot order."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Uint32

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES

LANES = 32
WARPS = 4
VECTOR = 8  # the 16-bit values in one 16-byte access


class Combine:
    """A warp sums `vectors` x 256 columns of a token, loading `in_flight` rows at once. Neither changes the bits."""

    def __init__(self, dtype: str, weight_dtype: str, vectors: int, in_flight: int) -> None:
        self.dtype = FLOAT_TYPES[dtype]
        self.weight_dtype = FLOAT_TYPES[weight_dtype]
        self.vectors = vectors
        self.in_flight = in_flight

    def arguments(self) -> tuple[Any, ...]:
        tokens, slots, hidden = size(), size(), size(VECTOR)
        return (
            strided_rows(BFloat16, slots, hidden),  # the experts' results, sorted by expert
            tensor(Int32, slots, align=4),  # each slot's place among them, or -1
            tensor(self.weight_dtype, tokens, size(), align=self.weight_dtype.width // 8),  # (tokens, top_k)
            strided_rows(self.dtype, tokens, hidden),  # out
            strided_rows(self.dtype, tokens, hidden),  # rows to add to it
            Int32(0),  # whether to
        )

    @cute.jit
    def __call__(
        self,
        rows: cute.Tensor,
        places: cute.Tensor,
        weights: cute.Tensor,
        out: cute.Tensor,
        add: cute.Tensor,
        has_add: Int32,
        stream: Any,
    ) -> None:
        pieces = cute.ceil_div(out.shape[1], self.vectors * LANES * VECTOR)
        self.kernel(rows, places, weights, out, add, has_add, pieces).launch(
            grid=(cute.ceil_div(out.shape[0] * pieces, WARPS), 1, 1),
            block=(WARPS * LANES, 1, 1),
            min_blocks_per_mp=1,  # without a bound, ptxas saves registers by using each row before it loads the next
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(
        self,
        rows: cute.Tensor,
        places: cute.Tensor,
        weights: cute.Tensor,
        out: cute.Tensor,
        add: cute.Tensor,
        has_add: Int32,
        pieces: Int32,
    ) -> None:
        lane = cute.arch.lane_idx()
        item = cute.arch.block_idx()[0] * WARPS + cute.arch.warp_idx()
        token = item // pieces
        piece = item - token * pieces
        top_k = weights.shape[1]
        vectors = [(piece * self.vectors + i) * LANES + lane for i in range(self.vectors)]
        sums = cute.make_rmem_tensor((VECTOR, self.vectors), Float32)
        sums.fill(0.0)
        # The launch's `Overlap` allows this read before the wait.
        place, weight = self.slot(places, weights, token, lane)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()

        if token < out.shape[0]:
            if has_add != 0:
                for i in cutlass.range_constexpr(self.vectors):
                    if vectors[i] * VECTOR < out.shape[1]:
                        added = cute.local_tile(add[token, None], (VECTOR,), (vectors[i],))
                        sums[None, i].store(added.load().to(Float32))
            for choice in cutlass.range(0, top_k, self.in_flight, unroll=1):
                if (choice > 0) & (choice & (LANES - 1) == 0):
                    place, weight = self.slot(places, weights, token, choice + lane)
                self.add_slots(rows, place, weight, choice & (LANES - 1), vectors, sums)
            for i in cutlass.range_constexpr(self.vectors):
                if vectors[i] * VECTOR < out.shape[1]:
                    cute.local_tile(out[token, None], (VECTOR,), (vectors[i],)).store(
                        sums[None, i].load().to(self.dtype)
                    )

    @cute.jit
    def slot(self, places: cute.Tensor, weights: cute.Tensor, token: Int32, choice: Int32) -> tuple[Int32, Float32]:
        place, weight = Int32(-1), Float32(0)
        if (token < weights.shape[0]) & (choice < weights.shape[1]):
            place, weight = places[token * weights.shape[1] + choice], Float32(weights[token, choice])
        return place, weight

    @cute.jit
    def add_slots(
        self, rows: cute.Tensor, place: Int32, weight: Float32, first: Int32, vectors: list[Int32], sums: cute.Tensor
    ) -> None:
        """Add the slots of `in_flight` lanes. A dropped one is skipped, not multiplied by 0: its weight may be NaN."""
        places = [cute.arch.shuffle_sync(place, first + j) for j in range(self.in_flight)]
        weights = [cute.arch.shuffle_sync(weight, first + j) for j in range(self.in_flight)]
        values = cute.make_rmem_tensor((VECTOR, self.vectors, self.in_flight), BFloat16)
        for j in cutlass.range_constexpr(self.in_flight):
            for i in cutlass.range_constexpr(self.vectors):
                if (places[j] >= 0) & (vectors[i] * VECTOR < rows.shape[1]):
                    source = cute.local_tile(rows[Uint32(places[j]), None], (VECTOR,), (vectors[i],))
                    cute.autovec_copy(source, values[None, i, j])
        for j in cutlass.range_constexpr(self.in_flight):
            if places[j] >= 0:
                sums.store(sums.load() + values[None, None, j].load().to(Float32) * weights[j])
