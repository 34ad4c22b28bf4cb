"""For tests only: the native FP4 GEMM with its tcgen05 instructions emulated, slowly, so that the rest runs on Hopper.

Each method does what its namesake in `ptx/tcgen05.py` is documented to do, at once, with tensor memory held in shared
memory. That tests the copies, layouts, barriers, schedule and epilogue, but neither descriptors nor tcgen05's fences.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.async_copy import fence_before_async_copy
from dsv4_cute.kernels.common.ptx.barriers import arrive_once
from dsv4_cute.kernels.common.ptx.convert import unpack_e4m3
from dsv4_cute.kernels.common.ptx.shared_memory import load_shared, store_shared
from dsv4_cute.kernels.fp4_gemm.layout import ROW_BYTES, TILE_ROWS
from dsv4_cute.kernels.fp4_gemm.sm100 import ACCUMULATOR_COLUMNS, STAGE_COLUMNS, Fp4GemmBase, shared_address

_STAGES = 2
_ACCUMULATOR_BYTES = ACCUMULATOR_COLUMNS * TILE_ROWS * 4
_DOUBLED_MAGNITUDES = 0xC8643210 - 2**32  # of the eight E2M1 codes, a nibble each


class EmulatedFp4Gemm(Fp4GemmBase):
    def __init__(self) -> None:
        super().__init__(None, _STAGES)
        self.cores = EmulatedCores(self.shared_bytes)
        self.shared_bytes += _ACCUMULATOR_BYTES + _STAGES * STAGE_COLUMNS * 32 * 4


class EmulatedCores:
    """Columns of scales are the same in each quarter of the lanes, so only the first quarter is kept."""

    def __init__(self, at: int) -> None:
        self.at = at

    def _accumulator(self, lane: Any, column: Any) -> Int32:
        return shared_address(self.at + (column * TILE_ROWS + lane) * 4)

    def _scales(self, lane: Any, column: Any) -> Int32:
        return shared_address(self.at + _ACCUMULATOR_BYTES + ((column - ACCUMULATOR_COLUMNS) * 32 + lane) * 4)

    def allocate(self, slot: Int32) -> None:
        store_shared(slot, [0])

    def free(self, address: Int32) -> None:
        pass

    def fence_before_sync(self) -> None:
        pass

    def fence_after_sync(self) -> None:
        pass

    def copy_scales(self, to: Int32, atom: Int32) -> None:
        lane = cute.arch.lane_idx()
        for column, word in enumerate(load_shared(atom + lane * 16, 4)):
            store_shared(self._scales(lane, to + column), [word])
        cute.arch.sync_warp()

    @cute.jit
    def multiply(
        self, accumulators: Int32, a: Int32, b: Int32, a_scales: Int32, b_scales: Int32, accumulate: Int32
    ) -> None:
        for m in cutlass.range(cute.arch.lane_idx(), TILE_ROWS, 32, unroll=1):
            row = self._values(a, a_scales, m)
            for n in cutlass.range(TILE_ROWS, unroll=1):
                total = _dot(row, self._values(b, b_scales, n))
                if accumulate != 0:
                    total += load_shared(self._accumulator(m, accumulators + n), 1, Float32)[0]
                store_shared(self._accumulator(m, accumulators + n), [total])

    def _values(self, codes: Int32, scales: Int32, row: Int32) -> list[Any]:
        """The 64 values that one MMA takes from a row."""
        (word,) = load_shared(self._scales(row & 31, scales + (row >> 5)), 1)
        four_scales, values = unpack_e4m3(word & 0x7F7F7F7F), []
        for block in range(4):
            address = codes + row * ROW_BYTES + block * 8
            for eight in load_shared(address ^ (address >> 7 & 7) << 4, 2):
                values += [_decode(eight >> shift) * four_scales[block] for shift in range(0, 32, 4)]
        return values

    def commit(self, barrier: Int32) -> None:
        fence_before_async_copy()
        cute.arch.sync_warp()
        arrive_once(barrier)

    def load_accumulators(self, address: Int32) -> list[Any]:
        lane, column = (address >> 16) + cute.arch.lane_idx(), address & 0xFFFF
        return [load_shared(self._accumulator(lane, column + i), 1, Float32)[0] for i in range(16)]


def _decode(code: Int32) -> Float32:
    doubled = Int32(_DOUBLED_MAGNITUDES) >> (code & 7) * 4 & 15
    return Float32(doubled * (4 - (code & 8))) * 0.125


def _dot(a: list[Any], b: list[Any]) -> Float32:
    return sum((x * y for x, y in zip(a, b, strict=True)), Float32(0))
