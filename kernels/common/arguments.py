"""Stand-ins for a kernel's run-time arguments, which `cute.compile` traces it with."""

from typing import Any

import cutlass.cute as cute
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_tensor


def size(multiple_of: int = 1) -> Any:
    """A run-time size. Tensors that share one are checked to agree at each launch."""
    return cute.sym_int32(divisibility=multiple_of)


def tensor(dtype: Any, *shape: Any, align: int = 16) -> cute.Tensor:
    """A contiguous row-major tensor whose address is a multiple of `align` bytes."""
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, shape, stride_order=order, assumed_align=align)


def strided_rows(dtype: Any, rows: Any, columns: Any, align: int = 16) -> cute.Tensor:
    """A matrix whose rows start at multiples of `align` bytes. The stride is 64-bit, as are offsets made from it."""
    stride = cute.sym_int64(divisibility=max(1, align * 8 // dtype.width))
    return make_fake_tensor(dtype, (rows, columns), (stride, 1), assumed_align=align)
