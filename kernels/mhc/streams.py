"""The arithmetic of `mhc_post`, which two kernels share."""

from typing import Any

from cutlass import BFloat16, Float32

from dsv4_cute.kernels.common.ptx.floats import multiply_add
from dsv4_cute.kernels.common.vectors import widen
from dsv4_cute.kernels.mhc.geometry import STREAMS, VECTOR


def new_stream(k: int, y_words: Any, x_words: Any, y_gates: Any, x_gates: Any) -> list[Float32]:
    """Eight columns of X'[k], from those of y and of each stream."""
    sums = [y_gates[k] * value for value in widen(y_words, BFloat16)]
    for j in range(STREAMS):
        values = widen(x_words[j], BFloat16)
        sums = [multiply_add(x_gates[STREAMS * j + k], values[i], sums[i]) for i in range(VECTOR)]
    return sums
