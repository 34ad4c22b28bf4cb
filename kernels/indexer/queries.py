"""`indexer_queries`: turns, transforms and quantizes each head, and folds its scale into its weight."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.addresses import issue_loads
from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.fp8 import fp8_scale, fp8_words
from dsv4_cute.kernels.common.integers import divide
from dsv4_cute.kernels.common.norm_rope import (
    RUN,
    TURNED,
    Rope,
    load_angles,
    request_position,
    rope_argument,
    settle_position,
    turn,
)
from dsv4_cute.kernels.common.ptx.floats import multiply
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.reduce import abs_max, lanes_max
from dsv4_cute.kernels.common.vectors import FLOAT_TYPES, load_run, store_run, widen
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM
from dsv4_cute.kernels.indexer.hadamard import HEAD_LANES, hadamard_if

THREADS = 128
BLOCK_ROWS = THREADS // HEAD_LANES


class IndexerQueries:
    """A row is one head of one token. A thread takes RUN neighbouring channels."""

    def __init__(self, weight_type: str) -> None:
        self.weight_type = FLOAT_TYPES[weight_type]

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        q, weights = tensor(BFloat16, rows, HEAD_DIM), tensor(self.weight_type, rows, align=self.weight_type.width // 8)
        codes, folded = tensor(Uint8, rows, HEAD_DIM), tensor(Float32, rows)
        return q, weights, codes, folded, rope_argument(), Int32(0), Int32(0), Float32(0)

    @cute.jit
    def __call__(
        self,
        q: cute.Tensor,
        weights: cute.Tensor,
        codes: cute.Tensor,
        folded: cute.Tensor,
        rope: Any,
        heads: Int32,
        hadamard: Int32,
        scale: Float32,
        stream: Any,
    ) -> None:
        self.kernel(q, weights, codes, folded, Rope(*rope), heads, hadamard, scale).launch(
            grid=(cute.ceil_div(q.shape[0], BLOCK_ROWS), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self,
        q: cute.Tensor,
        weights: cute.Tensor,
        codes: cute.Tensor,
        folded: cute.Tensor,
        rope: Rope,
        heads: Int32,
        hadamard: Int32,
        scale: Float32,
    ) -> None:
        thread = cute.arch.thread_idx()[0]
        row, first = cute.arch.block_idx()[0] * BLOCK_ROWS + thread // HEAD_LANES, (thread & HEAD_LANES - 1) * RUN
        valid, at, token = row < q.shape[0], Int64(row) * HEAD_DIM + first, divide(row, heads)
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        words, position = load_run(q.iterator + at, RUN, valid), request_position(rope, token, valid)
        weight = weights[row * Int32(valid)]
        issue_loads(0)
        angles = load_angles(rope, settle_position(rope, position), first - (HEAD_DIM - TURNED))
        values = hadamard_if(hadamard != 0, turn(widen(words, BFloat16), angles))
        step = fp8_scale(lanes_max(abs_max(values), HEAD_LANES), False)
        store_words(codes.iterator + at, fp8_words(values, step), valid)
        store_run(folded.iterator + row, [multiply(multiply(Float32(weight), step), scale)], valid & (first == 0))
