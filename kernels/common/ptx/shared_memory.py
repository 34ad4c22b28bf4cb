"""Moving 32-bit words through shared memory. Addresses are integers."""

from collections.abc import Sequence
from typing import Any

from cutlass import Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure
from dsv4_cute.kernels.common.ptx.words import vector_operands


def load_shared(address: Any, count: int, kind: Any = Int32) -> list[Any]:
    suffix, words = vector_operands(0, count)
    loaded = effect(f"ld.shared{suffix} {words}, [${count}];", address, results=[kind] * count)
    return loaded if count > 1 else [loaded]


def store_shared(address: Any, values: Sequence[Any]) -> None:
    suffix, words = vector_operands(1, len(values))
    effect(f"st.shared{suffix} [$0], {words};", address, *values)


def store_global(address: Any, values: Sequence[Any]) -> None:
    suffix, words = vector_operands(1, len(values))
    effect(f"st.global{suffix} [$0], {words};", address, *values)


def load_matrices(address: Any) -> list[Any]:
    """Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i // 8."""
    return effect("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", address, results=[Int32] * 4)


def store_matrices_transposed(address: Any, matrices: Sequence[Any]) -> None:
    """Four 8 x 8 matrices of 16-bit values. Lane i gives the address for column i % 8 of matrix i // 8."""
    effect("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};", address, *matrices)


def load_past_l1(address: Any) -> Any:
    """A word of global memory. L1 neither serves nor keeps it, so an early read cannot make a later one stale."""
    return effect("ld.relaxed.gpu.global.b32 $0, [$1];", address, results=[Int32])


def cache_policy(keep: Any) -> Any:
    """L2's usual policy, or where `keep` is 0, the one that evicts these lines first."""
    text = (
        "{.reg .pred p; .reg .b64 usual, first; createpolicy.fractional.L2::evict_normal.b64 usual; "
        "createpolicy.fractional.L2::evict_first.b64 first; setp.ne.s32 p, $1, 0; selp.b64 $0, usual, first, p;}"
    )
    return pure(text, Int64, keep)


def copy_bulk(to: Any, source: Any, count: Any, barrier: Any, policy: Any) -> None:
    """For a whole warp: copy `count` bytes from global memory, once, and count them on `barrier`."""
    copy = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$1], $2, [$3], $4;"
    effect(f"{{.reg .pred p; elect.sync _|p, -1; @p {copy}}}", to, source, count, barrier, policy)


def copy_word(to: Any, source: Any) -> None:
    """Start this lane's copy of 4 bytes from global memory."""
    effect("cp.async.ca.shared.global [$0], [$1], 4;", to, source)


def hold_until_words_arrive(barrier: Any) -> None:
    """Keep the barrier's phase open until this lane's earlier copies of words are done. It is no arrival itself."""
    effect("cp.async.mbarrier.arrive.shared.b64 [$0];", barrier)


def prefetch_bulk(source: Any, count: Any) -> None:
    """For a whole warp: have L2 fetch `count` bytes."""
    effect("{.reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$0], $1;}", source, count)


def arrive_once(barrier: Any) -> None:
    """One lane arrives. It has no branch, which between wgmmas makes ptxas serialize them."""
    effect("{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$0];}", barrier)


def arrive_once_expecting(barrier: Any, count: Any) -> None:
    """One lane arrives, and has the barrier wait for `count` more bytes."""
    effect("{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;}", barrier, count)


def send_word(address: Any, value: Any, barrier: Any, block: Any) -> None:
    """Store an fp32 in another block of the cluster, and count its 4 bytes on that block's `barrier`."""
    text = (
        "{.reg .b32 to, barrier, bits; mapa.shared::cluster.u32 to, $0, $3; mapa.shared::cluster.u32 barrier, $2, $3; "
        "mov.b32 bits, $1; st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], bits, [barrier];}"
    )
    effect(text, address, value, barrier, block)


def fence_before_async_copy() -> None:
    """Order this thread's stores to shared memory before the copy engine's later use of those bytes."""
    effect("fence.proxy.async.shared::cta;")
