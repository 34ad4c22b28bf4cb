"""`mhc_post`: X'[k] = post[k] y + the sum over j of comb[j, k] X[j]."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int64

from dsv4_cute.kernels.common.arguments import size, tensor
from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.global_memory import prefetch
from dsv4_cute.kernels.common.vectors import blocks_for, deal_runs, keep_loads_together, load_run, store_run, widen
from dsv4_cute.kernels.mhc.geometry import STREAMS, VECTOR
from dsv4_cute.kernels.mhc.streams import new_stream

THREADS = 128
EARLY_BLOCKS = 512


class MhcPost:
    """A thread takes 8 columns of one token, in all streams."""

    def arguments(self) -> tuple[Any, ...]:
        tokens, hidden = size(), size(VECTOR)
        x, out = (tensor(BFloat16, tokens, STREAMS, hidden) for _ in range(2))
        post, comb = tensor(Float32, tokens, STREAMS), tensor(Float32, tokens, STREAMS, STREAMS)
        return tensor(BFloat16, tokens, hidden), x, post, comb, out

    @cute.jit
    def __call__(
        self, y: cute.Tensor, x: cute.Tensor, post: cute.Tensor, comb: cute.Tensor, out: cute.Tensor, stream: Any
    ) -> None:
        grid = (blocks_for(y.shape[0], y.shape[1] // VECTOR, THREADS), 1, 1)
        self.kernel(y, x, post, comb, out).launch(grid=grid, block=(THREADS, 1, 1), stream=stream, use_pdl=True)

    @cute.kernel
    def kernel(self, y: cute.Tensor, x: cute.Tensor, post: cute.Tensor, comb: cute.Tensor, out: cute.Tensor) -> None:
        tokens, hidden = y.shape
        run = deal_runs(cute.arch.block_idx()[0], THREADS, 1)[0]
        token, run_in_row = split_index(run, hidden // VECTOR)
        first = token * STREAMS * hidden + run_in_row * VECTOR
        offsets = [first + Int64(hidden) * stream for stream in range(STREAMS)]
        valid = token < tokens
        # The first blocks start while the kernel before still runs. A prefetch is safe then, and a load is not.
        cute.arch.griddepcontrol_launch_dependents()
        gates = post.iterator + token * STREAMS, comb.iterator + token * STREAMS**2
        for pointer in (*(x.iterator + offset for offset in offsets), *gates):
            prefetch(pointer, valid & (cute.arch.block_idx()[0] < EARLY_BLOCKS))
        cute.arch.griddepcontrol_wait()

        y_words = load_run(y.iterator + run * VECTOR, VECTOR, valid)
        x_words = [load_run(x.iterator + offset, VECTOR, valid) for offset in offsets]
        y_gates = widen(load_run(gates[0], STREAMS, valid), Float32)
        x_gates = widen(load_run(gates[1], STREAMS**2, valid), Float32)
        keep_loads_together()
        for k in cutlass.range_constexpr(STREAMS):
            store_run(out.iterator + offsets[k], new_stream(k, y_words, x_words, y_gates, x_gates), valid)
