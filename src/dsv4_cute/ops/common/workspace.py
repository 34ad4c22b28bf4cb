"""Scratch buffers for one call, cut from a single allocation."""

import math
from collections.abc import Sequence

import torch

ALIGN = 256  # of each buffer
Buffer = tuple[torch.dtype, tuple[int, ...]]  # a type and a shape


def workspace_bytes(buffers: Sequence[Buffer]) -> int:
    """What `carve` needs of a workspace that starts at a multiple of ALIGN. One that may not needs ALIGN more."""
    return sum(map(_padded_bytes, buffers))


def carve(buffers: Sequence[Buffer], workspace: torch.Tensor | None, device: torch.device) -> list[torch.Tensor]:
    """A dense tensor for each buffer, in the bytes of `workspace` or else of a new allocation.

    Nothing is kept between calls: inside a graph capture the allocator gives memory that the graph then owns.
    """
    sizes = list(map(_padded_bytes, buffers))
    if workspace is None or not workspace.is_contiguous():
        memory = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    else:
        memory = workspace.narrow(0, -workspace.data_ptr() % ALIGN, sum(sizes))
    # One view for each type and one `as_strided` for each buffer: slicing and reshaping take twice the host time.
    typed = {dtype: memory.view(dtype) for dtype in {dtype for dtype, _ in buffers}}
    start, tensors = int(memory.storage_offset()), []
    for (dtype, shape), size in zip(buffers, sizes, strict=True):
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        tensors.append(typed[dtype].as_strided(shape, strides, start // dtype.itemsize))
        start += size
    return tensors


def _padded_bytes(buffer: Buffer) -> int:
    dtype, shape = buffer
    return (math.prod(shape) * dtype.itemsize + ALIGN - 1) // ALIGN * ALIGN
