"""Scans across a warp. All its lanes must call them."""

import functools
import operator
from collections.abc import Callable

from cutlass import Int32

from dsv4_cute.kernels.common.ptx.inline import effect


def from_lane_below(value: Int32, distance: int = 1) -> Int32:
    """The value of the lane `distance` below this one, or 0 where there is none."""
    text = f"{{.reg .pred exists; shfl.sync.up.b32 $0|exists, $1, {distance}, 0, -1; selp.b32 $0, $0, 0, exists;}}"
    return effect(text, value, results=[Int32])


def warp_scan(value: Int32, combine: Callable[[Int32, Int32], Int32] = operator.add) -> Int32:
    """`combine` over this lane and all lower lanes. Combining with 0 must change nothing."""
    for distances in (1, 2, 3), (4, 8, 12), (16,):  # three rounds of independent shuffles are quicker than five of one
        value = functools.reduce(combine, (from_lane_below(value, distance) for distance in distances), value)
    return value
