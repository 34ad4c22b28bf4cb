"""Tensor memory and block-scaled MMA on sm_100a and sm_103a. Every function is for a whole, converged warp.

Tensor memory is 128 lanes by 512 columns of 32 bits, and an address in it is lane << 16 | column.
Where one thread must issue an instruction, `elect.sync` picks it. It picks the same one each time, as `commit` needs.
"""

from typing import Any

from cutlass import Float32, Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure

COLUMNS = 512

# The instruction descriptor. Its zero fields mean: dense, K = 64, both operands K-major, UE4M3 scales from byte 0.
_E2M1, _M, _N = 1, 128, 128
INSTRUCTION = _E2M1 << 7 | _E2M1 << 10 | _N // 8 << 17 | _M // 16 << 24

# The high words of shared-memory descriptors: the bytes from 8 rows to the next 8, the version, and the swizzle.
_VERSION, _SWIZZLE_128_BYTES = 1 << 14, 2 << 29
CODES_DESCRIPTOR = 1024 // 16 | _VERSION | _SWIZZLE_128_BYTES
SCALES_DESCRIPTOR = 128 // 16 | _VERSION
# Neither uses the low word's leading offset: a swizzled row holds all of K, and a row of scales is 16 bytes.
_LEADING_OFFSET = 1 << 16


def _descriptor(address: Any, high: int) -> Any:
    return pure("mov.b64 $0, {$1, $2};", Int64, (address & 0x3FFFF) >> 4 | _LEADING_OFFSET, high)


def _once(instruction: str, *inputs: Any) -> None:
    effect(f"{{.reg .pred chosen; elect.sync _|chosen, -1; @chosen {instruction}}}", *inputs)


def allocate(slot: Any) -> None:
    """Take all of the SM's tensor memory, and store its address in shared memory at `slot`."""
    effect(f"tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [$0], {COLUMNS};", slot)
    effect("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;")


def free(address: Any) -> None:
    effect(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {COLUMNS};", address)


def fence_before_sync() -> None:
    effect("tcgen05.fence::before_thread_sync;")


def fence_after_sync() -> None:
    effect("tcgen05.fence::after_thread_sync;")


def copy_scales(to: Any, atom: Any) -> None:
    """An atom of scales, as 32 rows of 16 bytes, from shared memory to 4 columns of each quarter of the lanes."""
    _once("tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], $1;", to, _descriptor(atom, SCALES_DESCRIPTOR))


def multiply(accumulators: Any, a: Any, b: Any, a_scales: Any, b_scales: Any, accumulate: Any) -> None:
    """The accumulators (128 lanes, 128 columns) get a b^T over 64 of K, plus their old values unless `accumulate` is 0.

    `a` and `b` are codes in shared memory. The MMA starts after the `copy_scales` that this warp issued before it.
    """
    text = (
        "{.reg .pred chosen, add; setp.ne.b32 add, $6, 0; elect.sync _|chosen, -1; "
        "@chosen tcgen05.mma.cta_group::1.kind::mxf4nvf4.block_scale.block16 [$0], $1, $2, $3, [$4], [$5], add;}"
    )
    a, b = _descriptor(a, CODES_DESCRIPTOR), _descriptor(b, CODES_DESCRIPTOR)
    effect(text, accumulators, a, b, INSTRUCTION, a_scales, b_scales, Int32(accumulate))


def commit(barrier: Any) -> None:
    """Arrive once on `barrier`, when all copies and MMAs that this warp has issued are complete."""
    _once("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [$0];", barrier)


def load_accumulators(address: Any) -> list[Any]:
    """16 columns, each thread from its own lane. Warp w of a warpgroup can reach only the lanes from 32 w on.

    The wait is in the same statement, so that the compiler cannot move a use of the registers above it.
    """
    registers = ", ".join(f"${i}" for i in range(16))
    text = f"tcgen05.ld.sync.aligned.32x32b.x16.b32 {{{registers}}}, [$16]; tcgen05.wait::ld.sync.aligned;"
    return effect(text, address, results=[Float32] * 16)
