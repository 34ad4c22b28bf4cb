"""Results, and operands that reach a kernel as addresses. Keep such a tensor in a variable until its launch."""

import torch

from dsv4_cute.checks import check_tensor
from dsv4_cute.ops.common.views import dense, has_aligned_rows


def result(out: torch.Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The caller's `out`, checked, or a new tensor."""
    if out is None:
        return torch.empty(shape, dtype=dtype, device=device)
    check_tensor("out", out, (dtype,), shape, device)
    return out


def address(tensor: torch.Tensor | None) -> int:
    """How an optional tensor reaches a kernel, so that one kernel serves with and without it."""
    return 0 if tensor is None else tensor.data_ptr()


def typed_address(tensor: torch.Tensor | None) -> tuple[int, int]:
    """The address and the bytes of an item, for a kernel that takes several types; zeros for None."""
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.itemsize)


def dense_vector(vector: torch.Tensor | None) -> torch.Tensor | None:
    """For a kernel that reads single items."""
    return None if vector is None else dense(vector, vector.itemsize)


def index_rows(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix, or a copy of it, with each row contiguous."""
    return matrix if matrix.stride(1) == 1 else matrix.clone(memory_format=torch.contiguous_format)


def aligned_rows(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix, or a copy of it, with each row contiguous and at a multiple of 16 bytes."""
    if has_aligned_rows(matrix):
        return matrix
    rows, columns = matrix.shape
    return matrix.new_empty(rows, columns + -columns % 16)[:, :columns].copy_(matrix)


def rows_to_write(out: torch.Tensor, columns: int) -> torch.Tensor:
    """`out` as aligned rows of `columns` items, or else a new matrix, which `write_back` then copies to it."""
    rows = out.reshape(-1, columns)
    return rows if has_aligned_rows(rows) else out.new_empty(rows.shape)


def write_back(target: torch.Tensor, written: torch.Tensor) -> None:
    """After a kernel wrote to a view of `target`, nothing is left to do; after it wrote to a copy, this."""
    if written.data_ptr() != target.data_ptr():
        target.copy_(written.reshape(target.shape))
