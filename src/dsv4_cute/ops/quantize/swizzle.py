"""Block scales to and from the layout that Blackwell's tensor cores read."""

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.formats import swizzle as reference
from dsv4_cute.formats.swizzle import TILE_COLUMNS, TILE_ROWS, padded_shape
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import check_matrix_size
from dsv4_cute.ops.common.views import dense
from dsv4_cute.torch_state import detached

_BYTE_TYPES = (torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8, torch.int8)
_SCALE_TYPES = (*_BYTE_TYPES, torch.bfloat16, torch.float16, torch.int16, torch.float32, torch.int32)
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def swizzle_scales(s: torch.Tensor) -> torch.Tensor:
    """(R, C) to a flat tensor of 128 x 4 tiles, padded with zero bytes."""
    check_tensor("s", s, _SCALE_TYPES, ("R", "C"))
    check_matrix_size("s", s.shape)
    rows, columns = padded_shape(*s.shape)
    flat = s.new_empty(rows * columns, dtype=_BITS[s.dtype.itemsize])
    _swizzle(detached(s).view(flat.dtype), flat)
    return flat.view(s.dtype)


def unswizzle_scales(flat: torch.Tensor, R: int, C: int) -> torch.Tensor:
    """The inverse of `swizzle_scales`, for a matrix that was (R, C)."""
    for name, length in ("R", R), ("C", C):
        if isinstance(length, bool) or not isinstance(length, int | torch.SymInt):
            raise TypeError(f"{name} must be an int, but is a {type(length).__name__}")
        if length < 0:
            raise ValueError(f"{name} must not be negative, but is {length}")
    check_matrix_size("the result", (R, C))
    rows, columns = padded_shape(R, C)
    check_tensor("flat", flat, _SCALE_TYPES, (rows * columns,))
    plain = flat.new_empty((R, C), dtype=_BITS[flat.dtype.itemsize])
    _unswizzle(detached(flat).view(plain.dtype), plain)
    return plain.view(flat.dtype)


@opaque("swizzle_scales", mutates=("flat",))
def _swizzle(plain: torch.Tensor, flat: torch.Tensor) -> None:
    if plain.device.type == "cpu":
        flat.copy_(reference.swizzle(plain))
    else:
        _launch(plain, flat, inverse=False)


@opaque("unswizzle_scales", mutates=("plain",))
def _unswizzle(flat: torch.Tensor, plain: torch.Tensor) -> None:
    if plain.device.type == "cpu":
        plain.copy_(reference.unswizzle(flat, *plain.shape))
    else:
        _launch(plain, flat, inverse=True)


def _launch(plain: torch.Tensor, flat: torch.Tensor, inverse: bool) -> None:
    if plain.numel():
        size = plain.element_size()
        tiles = dense(flat).view(-1, TILE_ROWS * TILE_COLUMNS)
        jit.launch(_spec(size, inverse), plain.device, plain=dense(plain, align=size), tiles=tiles)


def _spec(scale_bytes: int, inverse: bool) -> KernelSpec:
    return kernel_spec("quantize.swizzle.Swizzle", scale_bytes=scale_bytes, inverse=inverse)


def swizzle_kernels(arch: str, scale_bytes: int = 1) -> set[KernelSpec]:
    return {_spec(scale_bytes, inverse) for inverse in (False, True)}
