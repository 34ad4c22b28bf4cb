"""RMSNorm and RoPE of a row that is spread over neighbouring lanes, RUN channels to each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, select_

from dsv4_cute.kernels.common.addresses import (
    Indices,
    indices_argument,
    load_floats,
    request_index,
    settle_index,
    words_at,
)
from dsv4_cute.kernels.common.ptx.floats import multiply, multiply_add
from dsv4_cute.kernels.common.ptx.global_memory import load_words
from dsv4_cute.kernels.common.ptx.inline import pure
from dsv4_cute.kernels.common.reduce import fold
from dsv4_cute.kernels.common.vectors import widen

RUN = 16
TURNED = 64  # the last channels of a row. A row of the table has a cosine for each pair of them, and then a sine
_ONE = 0x3F800000


class Norm(NamedTuple):
    """`eps` is 0 for no norm. `weight_bytes` is 2 for bf16, 4 for fp32, and 0 for no weight."""

    eps: Float32
    weight: Int64
    weight_bytes: Int32


class Rope(NamedTuple):
    """`length` is 0 for no turn."""

    table: Int64
    length: Int32
    positions: Int64
    position_bytes: Int32


class Angles(NamedTuple):
    """Of a lane's pairs of channels, which `turn` leaves alone unless `active`."""

    cosines: list[Float32]
    sines: list[Float32]
    active: Boolean


def norm_argument() -> tuple[Any, ...]:
    return Float32(0), Int64(0), Int32(0)


def rope_argument() -> tuple[Any, ...]:
    return Int64(0), Int32(0), *indices_argument()


def request_position(rope: Rope, token: Any, valid: Any = True) -> list[Int32]:
    return request_index(Indices(rope.positions, rope.position_bytes), token, valid, 0)


def settle_position(rope: Rope, words: list[Int32]) -> Int32:
    return settle_index(Indices(rope.positions, rope.position_bytes), words)


def load_angles(rope: Rope, position: Int32, first: Int32, channels: int = RUN, valid: Any = True) -> Angles:
    """For `channels` channels from `first`, which counts from the first turned one and is negative before it."""
    active = (rope.length > 0) & (first >= 0) & Boolean(valid)
    row = cutlass.max(cutlass.min(position, rope.length - 1), 0)
    cosines = rope.table + Int64(row) * (4 * TURNED) + Int64(first * 2)
    pairs = channels // 2
    return Angles(load_floats(cosines, pairs, active), load_floats(cosines + 2 * TURNED, pairs, active), active)


def turn(values: Sequence[Float32], angles: Angles, back: bool = False) -> list[Float32]:
    turned = []
    for a, b, cosine, sine in zip(values[::2], values[1::2], angles.cosines, angles.sines, strict=True):
        sine = -sine if back else sine
        turned += [multiply_add(a, cosine, -multiply(b, sine)), multiply_add(b, cosine, multiply(a, sine))]
    return [Float32(select_(angles.active, new, old)) for new, old in zip(turned, values, strict=True)]


def request_weights(norm: Norm, first: Int32, valid: Any = True) -> tuple[list[Int32], list[Int32]]:
    """The weights of RUN channels from `first`, as bf16 pairs and as fp32. What the norm does not have is zeros."""
    pointer = words_at(norm.weight + Int64(first * norm.weight_bytes))
    narrow = load_words(pointer, RUN // 2, (norm.weight_bytes == 2) & Boolean(valid))
    return narrow, load_words(pointer, RUN, (norm.weight_bytes == 4) & Boolean(valid))


def lanes_sum(value: Float32, lanes: int = 32) -> Float32:
    """The sum over each aligned group of `lanes` lanes, with the same bits in all of them."""
    for bit in range(lanes.bit_length() - 1):
        value += cute.arch.shuffle_sync_bfly(value, 1 << bit)
    return value


def sum_of_squares(values: Sequence[Float32], lanes: int = 32) -> Float32:
    squares = [multiply_add(a, a, multiply(b, b)) for a, b in zip(values[::2], values[1::2], strict=True)]
    return lanes_sum(fold(lambda a, b: a + b, squares), lanes)


def inverse_root(value: Float32) -> Float32:
    return pure("rsqrt.approx.ftz.f32 $0, $1;", Float32, value)


def normalize(values: Sequence[Float32], mean_square: Float32, norm: Norm, requested: Any) -> list[Float32]:
    """`requested` is from `request_weights`."""
    absent = Int32(select_(norm.weight_bytes == 0, Int32(_ONE), Int32(0)))
    # Two of the three are zero, so `|` picks the one that applies.
    both = zip(widen(requested[0], BFloat16), requested[1], strict=True)
    weights = [(narrow.bitcast(Int32) | wide | absent).bitcast(Float32) for narrow, wide in both]
    factor = Float32(select_(norm.eps > 0, inverse_root(mean_square + norm.eps), Float32(1)))
    return [multiply(multiply(value, factor), weight) for value, weight in zip(values, weights, strict=True)]
