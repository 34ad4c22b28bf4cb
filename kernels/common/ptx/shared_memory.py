"""Moving 32-bit words through shared memory. Addresses are integers."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Int32

from dsv4_cute.kernels.common.ptx.inline import effect, vector_operands


def load_shared(address: Any, count: int, kind: Any = Int32) -> list[Any]:
    suffix, words = vector_operands(0, count)
    loaded = effect(f"ld.shared{suffix} {words}, [${count}];", address, results=[kind] * count)
    return loaded if count > 1 else [loaded]


def store_shared(address: Any, values: Sequence[Any]) -> None:
    suffix, words = vector_operands(1, len(values))
    effect(f"st.shared{suffix} [$0], {words};", address, *values)


def load_matrices(address: Any) -> list[Any]:
    """Four 8 x 8 matrices of 16-bit values. Lane i gives the address of row i % 8 of matrix i // 8."""
    return effect("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", address, results=[Int32] * 4)


def store_matrices_transposed(address: Any, matrices: Sequence[Any]) -> None:
    """Four 8 x 8 matrices of 16-bit values. Lane i gives the address for column i % 8 of matrix i // 8."""
    effect("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0], {$1, $2, $3, $4};", address, *matrices)


def count_in_shared(counter: cute.Pointer) -> None:
    """Add one. With this constant, the hardware serves all the lanes that name one counter in a single step."""
    effect("red.shared.add.u32 [$0], 1;", Int32(counter.toint()))
