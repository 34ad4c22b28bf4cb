"""Norms, turns, transforms and quantizes keys, and writes them to their slots in the paged cache."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8

from dsv4_cute.kernels.common.addresses import issue_loads
from dsv4_cute.kernels.common.arguments import size, strided_rows, tensor
from dsv4_cute.kernels.common.fp8 import fp8_scale, fp8_words
from dsv4_cute.kernels.common.norm_rope import (
    RUN,
    TURNED,
    Norm,
    Rope,
    load_angles,
    norm_argument,
    normalize,
    request_position,
    request_weights,
    rope_argument,
    settle_position,
    sum_of_squares,
    turn,
)
from dsv4_cute.kernels.common.ptx.global_memory import store_words
from dsv4_cute.kernels.common.reduce import abs_max, lanes_max
from dsv4_cute.kernels.common.vectors import load_run, store_run, widen
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, PAGE_BYTES, PAGE_KEYS, PAGE_VALUE_BYTES
from dsv4_cute.kernels.indexer.hadamard import HEAD_LANES, hadamard_if

THREADS = 128
BLOCK_KEYS = THREADS // HEAD_LANES


class StoreKeys:
    """A thread takes RUN neighbouring channels. A skipped key is not read: after the compressor, most are."""

    def __init__(self, wide_slots: bool) -> None:
        self.slot_type = Int64 if wide_slots else Int32

    def arguments(self) -> tuple[Any, ...]:
        rows = size()
        keys, slots = tensor(BFloat16, rows, HEAD_DIM), tensor(self.slot_type, rows, align=self.slot_type.width // 8)
        return (
            strided_rows(Uint8, size(), PAGE_BYTES),
            keys,
            slots,
            norm_argument(),
            rope_argument(),
            Int32(0),
            Int32(0),
        )

    @cute.jit
    def __call__(
        self,
        pages: cute.Tensor,
        keys: cute.Tensor,
        slots: cute.Tensor,
        norm: Any,
        rope: Any,
        hadamard: Int32,
        power_of_two: Int32,
        stream: Any,
    ) -> None:
        self.kernel(pages, keys, slots, Norm(*norm), Rope(*rope), hadamard, power_of_two).launch(
            grid=(cute.ceil_div(keys.shape[0], BLOCK_KEYS), 1, 1), block=(THREADS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self,
        pages: cute.Tensor,
        keys: cute.Tensor,
        slots: cute.Tensor,
        norm: Norm,
        rope: Rope,
        hadamard: Int32,
        power_of_two: Int32,
    ) -> None:
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        thread = cute.arch.thread_idx()[0]
        row, first = cute.arch.block_idx()[0] * BLOCK_KEYS + thread // HEAD_LANES, (thread & HEAD_LANES - 1) * RUN
        valid, slot = row < keys.shape[0], Int64(-1)
        position, weights = request_position(rope, row, valid), request_weights(norm, first)
        if valid:
            slot = Int64(slots[row])
        issue_loads(0)
        is_kept = (slot >= 0) & (slot < Int64(pages.shape[0]) * PAGE_KEYS)
        words = load_run(keys.iterator + Int64(row) * HEAD_DIM + first, RUN, is_kept)
        angles = load_angles(rope, settle_position(rope, position), first - (HEAD_DIM - TURNED), valid=is_kept)
        issue_loads(1)
        values = widen(words, BFloat16)
        values = normalize(values, sum_of_squares(values, HEAD_LANES) * (1 / HEAD_DIM), norm, weights)
        values = hadamard_if(hadamard != 0, turn(values, angles))
        scale = fp8_scale(lanes_max(abs_max(values), HEAD_LANES), power_of_two != 0)

        if is_kept:
            page, place = pages.iterator + slot // PAGE_KEYS * pages.stride[0], slot & PAGE_KEYS - 1
            store_words(page + place * HEAD_DIM + first, fp8_words(values, scale))
            store_run(cute.recast_ptr(page + PAGE_VALUE_BYTES, dtype=Float32) + place, [scale], first == 0)
