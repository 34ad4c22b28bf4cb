"""Instructions of the dense kernels."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4_cute.kernels.common.ptx.inline import effect, pure, vector_operands


def row_address(first: Int64, row: Int32, last_row: Int32, stride: Int32) -> Int64:
    """The address of a row, or of the last if it lies beyond. As one statement, no part of it is kept in registers."""
    text = "{.reg .s32 row; min.s32 row, $2, $3; mad.wide.s32 $0, row, $4, $1;}"
    return pure(text, Int64, first, row, last_row, stride)


def pin(values: Sequence[Any]) -> None:
    """Have the values computed here, before the next access to memory, and not where they are first used."""
    effect("", *values)


def send_words(address: Int32, values: Sequence[Any], barrier: Int32, block: Int32) -> None:
    """Store 2 or 4 words in another block of the cluster, and count their bytes on that block's `barrier`."""
    suffix, words = vector_operands(3, len(values))
    store = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{suffix} [to], {words}, [barrier];"
    mapped = "mapa.shared::cluster.u32 to, $0, $2; mapa.shared::cluster.u32 barrier, $1, $2;"
    effect(f"{{.reg .b32 to, barrier; {mapped} {store}}}", address, barrier, block, *(v.bitcast(Int32) for v in values))


def arrive_in_cluster(barrier: Int32, blocks: int) -> None:
    """For a whole warp: one arrival on `barrier` in each of the first `blocks` blocks, without a branch."""
    text = (
        f"{{.reg .pred p; .reg .b32 remote; setp.lt.u32 p, $1, {blocks}; @p mapa.shared::cluster.u32 remote, $0, $1; "
        "@p mbarrier.arrive.shared::cluster.b64 _, [remote];}"
    )
    effect(text, barrier, cute.arch.lane_idx())


def copy_word_if(to: Int32, source: cute.Pointer, wanted: Any) -> None:
    """Start copying 4 bytes to shared memory, without a branch."""
    text = "{.reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.ca.shared.global [$0], [$1], 4;}"
    effect(text, to, source.toint(), Int32(wanted))


def store_matrices(address: Int32, matrices: Sequence[Int32]) -> None:
    """Four 8 x 8 matrices of 16-bit values. Lane i gives the address for row i % 8 of matrix i // 8."""
    effect("stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {$1, $2, $3, $4};", address, *matrices)


def store_bf16(address: Int64, value: Any, valid: Any) -> None:
    text = (
        "{.reg .pred p; .reg .b16 half; setp.ne.b32 p, $2, 0; cvt.rn.bf16.f32 half, $1; @p st.global.b16 [$0], half;}"
    )
    effect(text, address, value, Int32(valid))
