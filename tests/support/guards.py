"""Tensors between guard bytes, which show a write out of bounds and, being NaN, a read too."""

import math

import torch

GUARD = 0xFF  # NaN in every float type that the kernels read, and -1 in every signed integer


class Guards:
    """Hands out tensors inside larger buffers; `check` asserts that nothing around them changed."""

    def __init__(self, device, margin=4096):
        self.device, self.margin = device, margin
        self._buffers = []

    def empty(self, shape, dtype, *, offset=0, row_padding=0):
        """A tensor that is itself filled with guard bytes.

        `offset` moves it that many elements off its aligned address; `row_padding` puts guard elements after each row.
        """
        *outer, columns = shape
        rows, size = math.prod(outer), dtype.itemsize
        start, row_bytes, stride = self.margin + offset * size, columns * size, (columns + row_padding) * size
        buffer = torch.full((start + rows * stride + self.margin,), GUARD, dtype=torch.uint8, device=self.device)
        body = buffer[start : start + rows * stride]
        guards = buffer[:start], body.view(rows, stride)[:, row_bytes:], buffer[start + rows * stride :]
        self._buffers.append((f"{dtype} {tuple(shape)}", guards))
        return body.view(dtype).view(*outer, columns + row_padding)[..., :columns]

    def copy(self, tensor, **placement):
        """A guarded copy of `tensor`, placed as by `empty`."""
        return self.empty(tensor.shape, tensor.dtype, **placement).copy_(tensor)

    def count_changed(self):
        """How many guard bytes have changed, as a tensor: unlike `check`, this does not wait for the GPU."""
        return (torch.cat([guard.flatten() for _, guards in self._buffers for guard in guards]) != GUARD).sum()

    def check(self):
        for name, guards in self._buffers:
            for place, guard in zip(("before", "between the rows of", "after"), guards, strict=True):
                assert (guard == GUARD).all(), f"{int((guard != GUARD).sum())} guard bytes changed {place} {name}"
