"""Sylvester's Hadamard transform of a head, which lies in neighbouring lanes, RUN channels to each."""

import cutlass.cute as cute
from cutlass import Boolean, Float32, select_

from dsv4_cute.kernels.common.norm_rope import RUN
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM

HEAD_LANES = HEAD_DIM // RUN


@cute.jit
def hadamard_if(wanted: Boolean, values: list[Float32]) -> list[Float32]:
    """For the whole warp, in which `wanted` is the same."""
    if wanted:
        values = _hadamard(values)
    return values


def _hadamard(values: list[Float32]) -> list[Float32]:
    """A butterfly for each bit of the channel's number: the low ones within a lane, the high ones across lanes."""
    for bit in (1 << i for i in range(RUN.bit_length() - 1)):
        values = [values[i ^ bit] - values[i] if i & bit else values[i] + values[i ^ bit] for i in range(RUN)]
    for bit in (1 << i for i in range(HEAD_LANES.bit_length() - 1)):
        sign = Float32(select_(cute.arch.lane_idx() & bit == 0, Float32(1), Float32(-1)))
        values = [multiply_add(value, sign, cute.arch.shuffle_sync_bfly(value, bit)) for value in values]
    return [multiply(value, HEAD_DIM**-0.5) for value in values]
