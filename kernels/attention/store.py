"""`store_kv`: norms, turns and quantizes entries, and writes them to their slots in the paged cache."""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Int32, Int64, Uint8

from dsv4_cute.kernels.attention.geometry import FP8_DIM, GROUP, HEAD_DIM, SCALE_BYTES, VALUE_BYTES
from dsv4_cute.kernels.common.addresses import (
    Indices,
    indices_argument,
    is_below,
    issue_loads,
    request_index,
    settle_index,
)
from dsv4_cute.kernels.common.arguments import size, strided_rows
from dsv4_cute.kernels.common.fp8_power_of_two import quantize_to_fp8
from dsv4_cute.kernels.common.integers import split_index
from dsv4_cute.kernels.common.norm_rope import (
    RUN,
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
from dsv4_cute.kernels.common.ptx.convert import pack_pair
from dsv4_cute.kernels.common.ptx.global_memory import store_byte, store_words
from dsv4_cute.kernels.common.reduce import abs_max, lanes_max
from dsv4_cute.kernels.common.vectors import load_run, widen

WARPS = 4


class StoreKv:
    """A warp takes an entry. A skipped entry is not read: after the compressor, most are."""

    def arguments(self) -> tuple[Any, ...]:
        pages, kv = strided_rows(Uint8, size(), size()), strided_rows(BFloat16, size(), HEAD_DIM)
        return pages, Int32(0), kv, indices_argument(), norm_argument(), rope_argument()

    @cute.jit
    def __call__(
        self, pages: cute.Tensor, page_entries: Int32, kv: cute.Tensor, slots: Any, norm: Any, rope: Any, stream: Any
    ) -> None:
        self.kernel(pages, page_entries, kv, Indices(*slots), Norm(*norm), Rope(*rope)).launch(
            grid=(cute.ceil_div(kv.shape[0], WARPS), 1, 1), block=(32 * WARPS, 1, 1), stream=stream, use_pdl=True
        )

    @cute.kernel
    def kernel(
        self, pages: cute.Tensor, page_entries: Int32, kv: cute.Tensor, slots: Indices, norm: Norm, rope: Rope
    ) -> None:
        token = cute.arch.block_idx()[0] * WARPS + (cute.arch.thread_idx()[0] >> 5)
        first = cute.arch.lane_idx() * RUN
        cute.arch.griddepcontrol_launch_dependents()
        cute.arch.griddepcontrol_wait()
        slot_words = request_index(slots, token, token < kv.shape[0])
        position_words = request_position(rope, token, token < kv.shape[0])
        issue_loads(0)
        slot = settle_index(slots, slot_words)
        # Through a shuffle, or ptxas moves the position's load into the branch, behind the slot's.
        position = cute.arch.shuffle_sync(settle_position(rope, position_words), 0)
        if is_below(slot, pages.shape[0] * page_entries):
            words = load_run(kv.iterator + Int64(token) * kv.stride[0] + first, RUN)
            weights, angles = request_weights(norm, first), load_angles(rope, position, first - FP8_DIM)
            issue_loads(1)
            values = widen(words, BFloat16)
            values = normalize(values, sum_of_squares(values) * (1 / HEAD_DIM), norm, weights)
            codes, scale = quantize_to_fp8(values, lanes_max(abs_max(values), GROUP // RUN))
            turned = turn(values, angles)

            page_number, entry = split_index(slot, page_entries)
            page = pages.iterator + Int64(page_number) * pages.stride[0]
            row, is_fp8 = page + Int64(entry) * VALUE_BYTES, first < FP8_DIM
            store_words(row + first, codes, is_fp8)
            pairs = [pack_pair(turned[i], turned[i + 1], BFloat16) for i in range(0, RUN, 2)]
            store_words(row + (2 * first - FP8_DIM), pairs, first >= FP8_DIM)
            scales = page + (Int64(page_entries) * VALUE_BYTES + Int64(entry) * SCALE_BYTES)
            # The turned channels' place gets a zero, so that readers of all eight bytes meet none that is unwritten.
            exponent = (scale.bitcast(Int32) >> 23) * Int32(is_fp8)
            store_byte(scales + first // GROUP, exponent, first % GROUP == 0)
