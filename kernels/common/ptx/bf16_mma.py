"""The warp-level bf16 matrix instruction, on fragments held as plain words."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from dsv4_cute.kernels.common.ptx.inline import effect


def mma_16x8x16(a: Sequence[Int32], b: Sequence[Int32], sums: Sequence[Float32]) -> list[Float32]:
    """sums + a b. With g = lane // 4, `a` alternates rows g and g + 8, and `b` is column g.

    The sums are rows g, g, g + 8, g + 8 of columns 2 (lane % 4) and the next.
    """
    text = (
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
        " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    )
    return effect(text, *a, *b, *sums, results=[Float32] * 4)
