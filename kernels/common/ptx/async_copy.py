"""Copies from global to shared memory that bypass the registers: `cp.async` by each lane, and bulk copies by TMA."""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure


def copy_16_bytes(to: Int32, source: Int64) -> None:
    """For streaming along a row: skips L1, and has L2 fetch the 256 bytes around the source."""
    effect("cp.async.cg.shared.global.L2::256B [$0], [$1], 16;", to, source)


def copy_4_bytes(to: Int32, source: Int64) -> None:
    effect("cp.async.ca.shared.global [$0], [$1], 4;", to, source)


def copy_or_clear(to: Int32, source: cute.Pointer, valid: Any) -> None:
    """Start copying 16 bytes to shared memory, through L1; zeros if not `valid`, and then nothing is read."""
    text = "{.reg .pred p; setp.eq.b32 p, $2, 0; cp.async.ca.shared.global [$0], [$1], 16, p;}"
    effect(text, to, source.toint(), Int32(valid))


def copy_or_clear_if(to: Int32, source: Int64, valid: Any, row: Int32) -> None:
    """`copy_or_clear` that skips L1, and does nothing at all for a negative `row`."""
    predicates = ".reg .pred clear, exists; setp.eq.b32 clear, $2, 0; setp.ge.s32 exists, $3, 0;"
    effect(f"{{{predicates} @exists cp.async.cg.shared.global [$0], [$1], 16, clear;}}", to, source, Int32(valid), row)


def wait_for_copies() -> None:
    effect("cp.async.wait_all;")


def cache_policy(keep: Any) -> Any:
    """L2's usual policy, or where `keep` is 0, the one that evicts these lines first."""
    text = (
        "{.reg .pred p; .reg .b64 usual, first; createpolicy.fractional.L2::evict_normal.b64 usual; "
        "createpolicy.fractional.L2::evict_first.b64 first; setp.ne.s32 p, $1, 0; selp.b64 $0, usual, first, p;}"
    )
    return pure(text, Int64, keep)


def copy_bulk(to: Any, source: Any, count: Any, barrier: Any, policy: Any) -> None:
    """For a whole warp: copy `count` bytes from global memory, once, and count them on `barrier`."""
    # Not `shared::cluster`: on sm_120a that becomes a system call, for which the driver gives every thread a stack.
    copy = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$1], $2, [$3], $4;"
    effect(f"{{.reg .pred p; elect.sync _|p, -1; @p {copy}}}", to, source, count, barrier, policy)


def hold_until_copies_arrive(barrier: Any) -> None:
    """Keep the barrier's phase open until this lane's earlier `cp.async` copies are done. It is no arrival itself."""
    effect("cp.async.mbarrier.arrive.shared.b64 [$0];", barrier)


def prefetch_bulk(source: Any, count: Any) -> None:
    """For a whole warp: have L2 fetch `count` bytes."""
    effect("{.reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$0], $1;}", source, count)


def fence_before_async_copy() -> None:
    """Order this thread's loads and stores in shared memory before TMA's later use of those bytes."""
    effect("fence.proxy.async.shared::cta;")


def prefetch_bytes(pointer: cute.Pointer, count: int, policy: Int64) -> None:
    """Each lane has TMA fetch its own `count` bytes into L2. Address and count are multiples of 16."""
    effect(f"cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], {count}, $1;", pointer.toint(), policy)
