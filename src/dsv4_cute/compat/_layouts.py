"""The layouts in which the GEMM adapters take weights and scales."""

import itertools
from collections.abc import Callable, Sequence

import torch

from dsv4_cute.checks import check_tensor
from dsv4_cute.compat._keywords import also_named
from dsv4_cute.formats.swizzle import padded_shape
from dsv4_cute.ops.quantize.swizzle import swizzle_scales
from dsv4_cute.torch_state import as_bytes, detached

CODE_TYPES = (torch.float4_e2m1fn_x2, torch.uint8, torch.int8)
SCALE_TYPES = (torch.float8_e4m3fn, torch.uint8, torch.int8)
_RUN = 8  # the fused GEMM takes gate and up columns that alternate in runs of this many


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def compute_expert_offsets(
    tokens_per_expert: Sequence[int], num_experts: int, device: torch.device | str | int = "cuda"
) -> torch.Tensor:
    """Each expert's end row, as int32."""
    if len(tokens_per_expert) != num_experts:
        raise ValueError(f"tokens_per_expert must hold {num_experts} counts, but has {len(tokens_per_expert)}")
    return torch.tensor(list(itertools.accumulate(tokens_per_expert)), dtype=torch.int32, device=device)


@also_named("w", "w_ekn")
def interleave_l1_weights(w: torch.Tensor, granularity_bf16: int = _RUN) -> torch.Tensor:
    """Reorder the last axis from [gate, up] to alternating runs, gate first. Codes and scales both need it."""
    return _swap_runs(w, (2, -1), granularity_bf16)


@also_named("w", "w_ekn")
def deinterleave_l1_weights(w: torch.Tensor, granularity_bf16: int = _RUN) -> torch.Tensor:
    """The inverse of `interleave_l1_weights`."""
    return _swap_runs(w, (-1, 2), granularity_bf16)


@also_named("b", "b_tensor")
def make_b_k_major(b: torch.Tensor) -> torch.Tensor:
    """The same values (E, K/2, N), stored with K contiguous."""
    check_tensor("b", b, CODE_TYPES, ("E", "K/2", "N"))
    return b.view(torch.uint8).mT.contiguous().mT.view(b.dtype)


@also_named("s", "raw_scale_2d")
def pad_and_swizzle_single(s: torch.Tensor) -> torch.Tensor:
    """`swizzle_scales`: (R, C) to flat tiles."""
    return swizzle_scales(s)


@also_named("scales", "raw_scales")
def assemble_scales_2d_side(scales: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each expert's row scales (rows, K/16) swizzled alone, then joined: (sum of padded rows, padded K/16)."""
    _check_alike(scales, lambda first: ("rows", first.shape[1]))
    joined = torch.cat([swizzle_scales(each.view(torch.uint8)) for each in scales])
    return joined.view(-1, padded_shape(*scales[0].shape)[1]).view(scales[0].dtype)


@also_named("scales", "raw_scales")
def assemble_scales_3d_side(scales: Sequence[torch.Tensor] | torch.Tensor) -> torch.Tensor:
    """Each expert's weight scales (K/16, N) transposed and swizzled: (E, padded N x padded K/16)."""
    _check_alike(scales, lambda first: first.shape)
    return torch.stack([swizzle_scales(each.view(torch.uint8).T) for each in scales]).view(scales[0].dtype)


def assemble_raw_scales_2d3d_3d_side(raw_scales: Sequence[torch.Tensor] | torch.Tensor) -> torch.Tensor:
    """`assemble_scales_3d_side` for scales that are (N, K/16), as a checkpoint has them."""
    _check_alike(raw_scales, lambda first: first.shape)
    return assemble_scales_3d_side([each.T for each in raw_scales])


def _check_alike(
    scales: Sequence[torch.Tensor] | torch.Tensor, shape_from: Callable[[torch.Tensor], Sequence[int | str]]
) -> None:
    if len(scales) == 0:
        raise ValueError("scales must hold a matrix for each expert, but is empty")
    first = scales[0]
    check_tensor("scales[0]", first, SCALE_TYPES, ("R", "C"))
    for expert, each in enumerate(scales):
        check_tensor(f"scales[{expert}]", each, (first.dtype,), shape_from(first), first.device)


def _swap_runs(w: torch.Tensor, grid: tuple[int, int], run: int) -> torch.Tensor:
    """See the last axis as a `grid` of runs, and transpose the grid."""
    if not isinstance(w, torch.Tensor):
        raise TypeError(f"w must be a tensor, but is a {type(w).__name__}")
    if not isinstance(run, int) or run < 1:
        raise ValueError(f"granularity_bf16 must be a positive integer, but is {run!r}")
    if w.dim() == 0 or w.shape[-1] % (2 * run):
        raise ValueError(f"w must have shape (..., N) with N a multiple of {2 * run}, but has {tuple(w.shape)}")
    plain = as_bytes(w) if w.dtype.itemsize == 1 else detached(w)  # torch cannot copy every 8-bit type
    swapped = plain.unflatten(-1, (*grid, run)).transpose(-3, -2)
    return swapped.clone(memory_format=torch.contiguous_format).flatten(-3).view(w.dtype)
