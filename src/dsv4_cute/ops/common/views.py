"""What lies between an operation's checks and its launch."""

import torch


def is_dense(tensor: torch.Tensor, align: int = 16) -> bool:
    """Whether a kernel can use the tensor in place: contiguous, at a multiple of `align` bytes."""
    return tensor.is_contiguous() and tensor.data_ptr() % align == 0


def dense(tensor: torch.Tensor, align: int = 16) -> torch.Tensor:
    """The tensor, or a contiguous and aligned copy of it."""
    # A last axis of length 1 counts as contiguous with any stride, but then cannot be viewed as a narrower type.
    if is_dense(tensor, align) and (not tensor.dim() or tensor.stride(-1) == 1):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def has_aligned_rows(matrix: torch.Tensor) -> bool:
    """Whether a kernel that takes a row stride can use the matrix in place: whole rows, at multiples of 16 bytes."""
    stride, step = matrix.stride()
    return step == 1 and stride >= matrix.shape[1] and (stride * matrix.itemsize | matrix.data_ptr()) % 16 == 0


def flat(contiguous: torch.Tensor) -> torch.Tensor:
    """Unlike `view`, this resets the stride of an axis of length 1, which may be anything and would bar retyping."""
    return contiguous.as_strided((contiguous.numel(),), (1,))


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two contiguous tensors share any bytes."""
    return -b.nbytes < b.data_ptr() - a.data_ptr() < a.nbytes
