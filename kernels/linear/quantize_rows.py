"""The launch before a tiled `fp8_linear` of bf16 rows."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.reduce import abs_max_of_words, lanes_max
from dsv4_cute.kernels.common.vectors import keep_loads_together, load_run, store_run, widen
from dsv4_cute.kernels.linear.geometry import K_TILE_BYTES

RUN = 16  # values in a lane
LANES = K_TILE_BYTES // RUN  # that share a scale
TOKENS, K_TILES = 8, 4  # of a block; eight tokens' scales fill a sector


class QuantizeColumns:
    """The bytes of `quantize_fp8(x, power_of_two=True)`, with the scales stored (k-tile, token), as tiles read them."""

    def arguments(self) -> tuple[Any, ...]:
        tokens, columns = size(), size(K_TILE_BYTES)
        return strided_rows(BFloat16, tokens, columns), tensor(Uint8, tokens, columns), tensor(Float32, size(), tokens)

    @cute.jit
    def __call__(self, x: cute.Tensor, values: cute.Tensor, scales: cute.Tensor, stream: Any) -> None:
        blocks = cute.ceil_div(x.shape[0], TOKENS) * cute.ceil_div(scales.shape[0], K_TILES)
        self.kernel(x, values, scales).launch(
            grid=(blocks, 1, 1), block=(TOKENS * K_TILES * LANES // 2, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, x: cute.Tensor, values: cute.Tensor, scales: cute.Tensor) -> None:
        """A warp takes the block's k-tiles of two tokens."""
        (k_tiles, tokens), lane = scales.shape, cute.arch.lane_idx()
        down, across = split_index(cute.arch.block_idx()[0], (k_tiles + K_TILES - 1) >> 2)
        k_tile, column = across * K_TILES + (lane >> 3), across * K_TILES * K_TILE_BYTES + lane * RUN
        mine = [down * TOKENS + (cute.arch.thread_idx()[0] >> 5) * 2 + i for i in range(2)]
        valid = [(token < tokens) & (k_tile < k_tiles) for token in mine]
        cute.arch.griddepcontrol_launch_dependents()  # before the wait, so that the product can prefetch its weights
        cute.arch.griddepcontrol_wait()

        loaded = [load_run(x[mine[i], None].iterator + column, RUN, valid[i]) for i in range(2)]
        keep_loads_together()
        for token, words, live in list(zip(mine, loaded, valid, strict=True)):
            amax = lanes_max(abs_max_of_words(words, BFloat16), LANES)
            codes, scale = quantize_to_fp8(widen(words, BFloat16), amax)
            store_words(values.iterator + (Int64(token) * x.shape[1] + column), codes, live)
            store_run(scales.iterator + (Int64(k_tile) * tokens + token), [scale], live & (lane & LANES - 1 == 0))
