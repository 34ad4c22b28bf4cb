"""Copies from global to shared memory that bypass the registers. `cp_async_commit_group` closes a batch."""

import cutlass.cute as cute

from dsv4_cute.kernels.common.ptx.inline import effect


def copy_16_bytes(shared: cute.Pointer, source: cute.Pointer) -> None:
    """For streaming along a row: skips L1, and has L2 fetch the 256 bytes around the source."""
    effect("cp.async.cg.shared.global.L2::256B [$0], [$1], 16;", shared.toint(), source.toint())


def copy_4_bytes(shared: cute.Pointer, source: cute.Pointer) -> None:
    effect("cp.async.ca.shared.global [$0], [$1], 4;", shared.toint(), source.toint())
