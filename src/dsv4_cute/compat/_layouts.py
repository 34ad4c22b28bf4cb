"""The layouts in which the GEMM adapters take weights and scales."""

from collections.abc import Callable, Sequence

import torch

from dsv4_cute.checks import check_tensor
from dsv4_cute.formats.swizzle import padded_shape
from dsv4_cute.ops.quantize.swizzle import swizzle_scales

CODE_TYPES = (torch.float4_e2m1fn_x2, torch.uint8, torch.int8)
SCALE_TYPES = (torch.float8_e4m3fn, torch.uint8, torch.int8)
_RUN = 8  # gate and up columns alternate in runs of this many


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def interleave_l1_weights(w: torch.Tensor) -> torch.Tensor:
    """Reorder the last axis from [gate, up] to alternating runs of 8, gate first. Codes and scales both need it."""
    return _swap_runs(w, (2, -1))


def deinterleave_l1_weights(w: torch.Tensor) -> torch.Tensor:
    """The inverse of `interleave_l1_weights`."""
    return _swap_runs(w, (-1, 2))


def make_b_k_major(b: torch.Tensor) -> torch.Tensor:
    """The same values (E, K/2, N), stored with K contiguous."""
    check_tensor("b", b, CODE_TYPES, ("E", "K/2", "N"))
    return b.view(torch.uint8).mT.contiguous().mT.view(b.dtype)


def pad_and_swizzle_single(s: torch.Tensor) -> torch.Tensor:
    """`swizzle_scales`: (R, C) to flat tiles."""
    return swizzle_scales(s)


def assemble_scales_2d_side(scales: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each expert's row scales (rows, K/16) swizzled alone, then joined: (sum of padded rows, padded K/16)."""
    _check_alike(scales, lambda first: ("rows", first.shape[1]))
    joined = torch.cat([swizzle_scales(each.view(torch.uint8)) for each in scales])
    return joined.view(-1, padded_shape(*scales[0].shape)[1]).view(scales[0].dtype)


def assemble_scales_3d_side(scales: Sequence[torch.Tensor] | torch.Tensor) -> torch.Tensor:
    """Each expert's weight scales (K/16, N) transposed and swizzled: (E, padded N x padded K/16)."""
    _check_alike(scales, lambda first: first.shape)
    return torch.stack([swizzle_scales(each.view(torch.uint8).T) for each in scales]).view(scales[0].dtype)


def _check_alike(
    scales: Sequence[torch.Tensor] | torch.Tensor, shape_from: Callable[[torch.Tensor], Sequence[int | str]]
) -> None:
    if len(scales) == 0:
        raise ValueError("scales must hold a matrix for each expert, but is empty")
    first = scales[0]
    check_tensor("scales[0]", first, SCALE_TYPES, ("R", "C"))
    for expert, each in enumerate(scales):
        check_tensor(f"scales[{expert}]", each, (first.dtype,), shape_from(first), first.device)


def _swap_runs(w: torch.Tensor, grid: tuple[int, int]) -> torch.Tensor:
    """See the last axis as a `grid` of runs, and transpose the grid."""
    if not isinstance(w, torch.Tensor):
        raise TypeError(f"w must be a tensor, but is a {type(w).__name__}")
    if w.dim() == 0 or w.shape[-1] % (2 * _RUN):
        raise ValueError(f"w must have shape (..., N) with N a multiple of {2 * _RUN}, but has {tuple(w.shape)}")
    plain = w.view(torch.uint8) if w.dtype.itemsize == 1 else w  # torch cannot copy every 8-bit type
    swapped = plain.unflatten(-1, (*grid, _RUN)).transpose(-3, -2)
    return swapped.clone(memory_format=torch.contiguous_format).flatten(-3).view(w.dtype)
