"""The activation between an expert's two GEMMs."""

import math
from typing import NamedTuple

from cutlass import Float32

from dsv4_cute.kernels.common.ptx.floats import logistic_base2, max_keeping_nan, min_keeping_nan


class Activation(NamedTuple):
    """A `SwiGLU`'s numbers, as run-time values."""

    limit: Float32
    gate_limit: Float32
    alpha: Float32
    up_offset: Float32


def swiglu(gate: Float32, up: Float32, activation: Activation) -> Float32:
    limit, gate_limit, alpha, up_offset = activation
    gate = min_keeping_nan(gate, gate_limit)
    up = max_keeping_nan(min_keeping_nan(up, limit), -limit) + up_offset
    return gate * logistic_base2(gate * (alpha * -math.log2(math.e))) * up
