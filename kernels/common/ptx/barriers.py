"""Barriers of a block, mbarriers, and stores to another block of the cluster that count on its mbarrier."""

from typing import Any

from cutlass import Boolean, Int32

from dsv4_cute.kernels.common.ptx.inline import effect


def arrive_once(barrier: Any) -> None:
    """One lane arrives. It has no branch, which between wgmmas makes ptxas serialize them."""
    effect("{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$0];}", barrier)


def arrive_once_expecting(barrier: Any, count: Any) -> None:
    """One lane arrives, and has the barrier wait for `count` more bytes."""
    effect("{.reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;}", barrier, count)


def send_word(address: Any, value: Any, barrier: Any, block: Any) -> None:
    """Store a word in another block of the cluster, and count its 4 bytes on that block's `barrier`."""
    text = (
        "{.reg .b32 to, barrier, bits; mapa.shared::cluster.u32 to, $0, $3; mapa.shared::cluster.u32 barrier, $2, $3; "
        "mov.b32 bits, $1; st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [to], bits, [barrier];}"
    )
    effect(text, address, value, barrier, block)


def any_in_block(flag: Boolean) -> Boolean:
    """A barrier for the whole block, which tells whether any thread's flag is set."""
    text = "{.reg .pred flag; setp.ne.s32 flag, $1, 0; bar.red.or.pred flag, 0, flag; selp.b32 $0, 1, 0, flag;}"
    return effect(text, Int32(flag), results=[Int32]) != 0
