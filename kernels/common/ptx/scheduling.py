"""Instructions that compute nothing, and only steer how ptxas orders code and keeps registers."""

import cutlass.cute as cute
from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.inline import effect


def end_basic_block(not_negative: Int32, site: int) -> None:
    """A branch that is never taken, different at each `site`. Without it ptxas interleaves the MMAs on either side
    with the arithmetic on their results, and then spills.
    """
    effect("{.reg .pred p; setp.eq.s32 p, $0, $1; @p trap;}", not_negative, -1 - site)


def late_zero() -> Float32:
    """A zero that is not set early, so that its register is free until here."""
    return effect("mov.b32 $0, 0;", results=[Float32])


def uniform(value: Int32) -> Int32:
    """A value that all lanes share, computed once and kept in a uniform register.

    Loops and wgmma descriptors cost far less there. `make_warp_uniform` will not do: ptxas drops it for a value that it
    knows to be shared, and then leaves that in a lane's register, or derives it again in each pass of a loop.
    """
    return cute.arch.shuffle_sync(value + cute.arch.lane_idx(), 0)
