"""The warp-level matrix instruction, on fragments held as plain words."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.inline import effect


def mma_sync(
    accumulators: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32], fp8: bool = False
) -> list[Float32]:
    """accumulators + a b, for 16 rows, 8 columns and 32 bytes of K, in bf16 or E4M3. The whole warp calls it.

    With g = lane // 4, `a` alternates rows g and g + 8, and `b` is column g.
    The accumulators are rows g, g, g + 8, g + 8 of columns 2 (lane % 4) and the next.
    """
    return _mma("m16n8k32", "e4m3", accumulators, a, b) if fp8 else _mma("m16n8k16", "bf16", accumulators, a, b)


def mma_sync_fp16(accumulators: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32]) -> list[Float32]:
    return _mma("m16n8k16", "f16", accumulators, a, b)


def _mma(
    shape: str, kind: str, accumulators: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32]
) -> list[Float32]:
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13}"
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {operands};"
    return effect(
        text, *a, *b, *accumulators, results=[Float32] * 4
    )  # not pure: it must not sink into a divergent branch
