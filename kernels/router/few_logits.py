"""The router's logits for a token or two, where starting a pipeline would take longer than the product.

A warp takes one part of K for one expert, with all its loads in flight at once.
"""

import operator
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.ptx.floats import multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import prefetch
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.vectors import keep_loads_together, load_run, widen
from dsv4_cute.kernels.router.geometry import FEW_PART

WARPS = 8
RUN = 8  # columns in one load


class FewLogits:
    def arguments(self) -> tuple[Any, ...]:
        tokens, hidden = size(), size(RUN)
        x, gate = strided_rows(BFloat16, tokens, hidden), strided_rows(BFloat16, size(), hidden)
        return x, gate, tensor(Float32, tokens, size(), size())

    @cute.jit
    def __call__(self, x: cute.Tensor, gate: cute.Tensor, logits: cute.Tensor, stream: Any) -> None:
        """`logits` is (T, parts, at least E)."""
        self.kernel(x, gate, logits).launch(
            grid=(logits.shape[1], cute.ceil_div(gate.shape[0], WARPS), 1),
            block=(32 * WARPS, 1, 1),
            min_blocks_per_mp=3,
            preferred_smem_carveout=100,  # as the picks have, so that they can start beside it
            stream=stream,
            use_pdl=True,
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, gate: cute.Tensor, logits: cute.Tensor) -> None:
        (part, block, _), lane = cute.arch.block_idx(), cute.arch.lane_idx()
        expert = block * WARPS + (cute.arch.thread_idx()[0] >> 5)
        columns = [part * FEW_PART + first + lane * RUN for first in range(0, FEW_PART, 32 * RUN)]
        present = [(column < x.shape[1]) & (expert < gate.shape[0]) for column in columns]
        row = gate.iterator + Int64(expert) * gate.stride[0]
        for column, exists in zip(columns, present, strict=True):
            prefetch(row + column, exists)
        # In this order, since the launch states `Overlap.writes`.
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()

        weights = _load(row, columns, present)
        for token in cutlass.range(x.shape[0], unroll=1):
            values = _load(x.iterator + Int64(token) * x.stride[0], columns, present)
            keep_loads_together()
            total = fold(operator.add, list(map(_dot, weights, values)))
            total = cute.arch.warp_reduction(total, operator.add)
            if (lane == 0) & (expert < gate.shape[0]):
                logits[token, part, expert] = total


def _load(row: cute.Pointer, columns: list[Int32], present: list[Any]) -> list[list[Int32]]:
    return [load_run(row + column, RUN, exists) for column, exists in zip(columns, present, strict=True)]


def _dot(first: list[Int32], second: list[Int32]) -> Float32:
    total = Float32(0)
    for a, b in zip(widen(first, BFloat16), widen(second, BFloat16), strict=True):
        total = multiply_add(a, b, total)
    return total
