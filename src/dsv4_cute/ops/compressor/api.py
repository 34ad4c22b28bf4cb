"""The compressor: pools each group of 4 or 128 tokens into one entry."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.kernels.compressor.geometry import OVERLAPS, WARPS, WIDTHS, slice_channels, team_warps
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.operands import (
    aligned_rows,
    dense_vector,
    index_rows,
    result,
    rows_to_write,
    typed_address,
    write_back,
)
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.compressor import reference

MAX_TOKENS = 2**24
_MAX_AXIS = 2**31 - 1
_MAX_KEEPING_ROWS = 6  # for a warp. In prefill few are kept, and most warps would start and end for nothing
_POOLING_BLOCKS_PER_SM = 3


def compress_kv(
    projected: torch.Tensor,
    ape: torch.Tensor,
    state: torch.Tensor,
    block_table: torch.Tensor,
    requests: torch.Tensor,
    positions: torch.Tensor,
    *,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Pool the groups of r tokens that close in this call, to (T, d) bf16. Only the rows that close one are written.

    `projected` (T, 2 w d) is values and then gates, to which `ape` (r, w d) is added by position: r is 4 with w = 2,
    or 128 with w = 1. Position p of request b is kept for later calls at `state[block_table[b, p // P], p % P]`, unless
    that page is out of range. A request's tokens are adjacent rows with consecutive positions. A request out of range
    is padding.
    """
    check_tensor("ape", ape, (torch.float32,), ("r", "w x d"))
    (ratio, channels), device = ape.shape, ape.device
    shapes = [(r, overlap * d) for r, overlap in OVERLAPS.items() for d in WIDTHS]
    if (ratio, channels) not in shapes:
        raise ValueError(f"ape must have one of the shapes {', '.join(map(str, shapes))}, but has {(ratio, channels)}")
    check_tensor("projected", projected, (torch.float32,), ("T", 2 * channels), device)
    check_tensor("state", state, (torch.float32,), ("pages", "P", 2 * channels), device)
    check_tensor("block_table", block_table, INDEX_TYPES, ("B", "columns"), device)
    tokens = projected.shape[0]
    check_tensor("requests", requests, INDEX_TYPES, (tokens,), device)
    check_tensor("positions", positions, INDEX_TYPES, (tokens,), device)
    if tokens > MAX_TOKENS:
        raise ValueError(f"projected may have at most {MAX_TOKENS} rows, but has {tokens}")
    if state.shape[1] == 0:
        raise ValueError(f"state's pages must hold at least one position, but its shape is {tuple(state.shape)}")
    for name, tensor in ("state", state), ("block_table", block_table):
        if max(tensor.shape) > _MAX_AXIS:
            raise ValueError(f"{name} may have at most {_MAX_AXIS} along an axis, but has shape {tuple(tensor.shape)}")
    out = result(out, (tokens, channels // OVERLAPS[int(ratio)]), torch.bfloat16, device)
    _compress_kv(projected, ape, state, block_table, requests, positions, out)
    return out


@opaque("compress_kv", mutates=("state", "out"))
def _compress_kv(
    projected: torch.Tensor,
    ape: torch.Tensor,
    state: torch.Tensor,
    block_table: torch.Tensor,
    requests: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor,
) -> None:
    (tokens, width), ratio = out.shape, len(ape)
    if tokens == 0:
        return
    if projected.is_cpu:
        reference.compress_kv(projected, ape, state, block_table, requests, positions, out)
        return
    in_place = state.stride(2) == 1 and (4 * state.stride(0) | 4 * state.stride(1) | state.data_ptr()) % 16 == 0
    kept = state if in_place else state.clone(memory_format=torch.contiguous_format)
    table, dense_requests, dense_positions = index_rows(block_table), dense_vector(requests), dense_vector(positions)
    written, gpu = rows_to_write(out, width), jit.gpu_of(projected.device)
    jit.launch(
        compressor_kernel(gpu.arch, ratio),
        projected.device,
        projected=aligned_rows(projected),
        ape=dense(ape),
        out=written,
        state=(  # as `State` in the kernel's module
            *(kept.data_ptr(), 4 * kept.stride(0), 4 * kept.stride(1), *kept.shape[:2]),
            *(table.data_ptr(), table.stride(0) * table.itemsize, table.itemsize, *table.shape),
        ),
        requests=typed_address(dense_requests),
        positions=typed_address(dense_positions),
        span=_span(tokens, ratio, width, gpu.sms),
        keeping_rows=min(_MAX_KEEPING_ROWS, -(-tokens // (2 * gpu.sms))),
    )
    write_back(out, written)
    write_back(state, kept)


@functools.cache
def compressor_kernel(arch: str, ratio: int) -> KernelSpec:
    """On sm_120, four blocks in an SM leave too few registers."""
    return kernel_spec("compressor.compress.CompressKv", ratio=ratio, blocks_per_sm=3 if "sm_12" in arch else 4)


def _span(tokens: int, ratio: int, width: int, sms: int) -> int:
    """The rows that a team searches: few enough to fill the GPU if all close an entry, as in decode they may.

    In prefill one row in `ratio` does, and a team for each row would mostly start and end for nothing.
    """
    warps = tokens * (width // slice_channels(ratio)) * team_warps(ratio)
    return min(ratio, -(-warps // (WARPS * _POOLING_BLOCKS_PER_SM * sms)))
