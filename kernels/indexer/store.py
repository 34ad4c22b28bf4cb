"""Quantizes keys to FP8 and writes them to their slots in the paged cache."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.fp8 import fp8_scale, fp8_words
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.reduce import abs_max, lanes_max
from dsv4_cute.kernels.common.vectors import load_run, store_run, widen
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, PAGE_BYTES, PAGE_KEYS, PAGE_VALUE_BYTES

THREADS, RUN = 128, 8  # a thread takes RUN neighbouring elements
KEY_LANES = HEAD_DIM // RUN
BLOCK_KEYS = THREADS // KEY_LANES


class StoreKeys:
    def __init__(self, wide_slots: bool) -> None:
        self.slot_type = Int64 if wide_slots else Int32

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        keys, slots = tensor(BFloat16, rows, HEAD_DIM), tensor(self.slot_type, rows, align=self.slot_type.width // 8)
        return strided_rows(Uint8, size(), PAGE_BYTES), keys, slots, Int32(0)

    @cute.jit
    def __call__(
        self, pages: cute.Tensor, keys: cute.Tensor, slots: cute.Tensor, power_of_two: Int32, stream: Any
    ) -> None:
        self.kernel(pages, keys, slots, power_of_two).launch(
            grid=(cute.ceil_div(keys.shape[0], BLOCK_KEYS), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(self, pages: cute.Tensor, keys: cute.Tensor, slots: cute.Tensor, power_of_two: Int32) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        thread = cute.arch.thread_idx()[0]
        row, first = cute.arch.block_idx()[0] * BLOCK_KEYS + thread // KEY_LANES, (thread & KEY_LANES - 1) * RUN
        slot = Int64(-1)
        if row < keys.shape[0]:
            slot = Int64(slots[row])
        values = widen(load_run(keys.iterator + Int64(row) * HEAD_DIM + first, RUN, row < keys.shape[0]), BFloat16)
        scale = fp8_scale(lanes_max(abs_max(values), KEY_LANES), power_of_two != 0)

        if (slot >= 0) & (slot < Int64(pages.shape[0]) * PAGE_KEYS):
            page, position = pages.iterator + slot // PAGE_KEYS * pages.stride[0], slot & PAGE_KEYS - 1
            store_words(page + position * HEAD_DIM + first, fp8_words(values, scale))
            store_run(cute.recast_ptr(page + PAGE_VALUE_BYTES, dtype=Float32) + position, [scale], first == 0)
