"""Planning and launching the kernels on either side of an expert layer's two GEMMs."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.grouped_gemm.tiling import MAX_EXPERTS
from dsv4_cute.kernels.moe.geometry import WEIGHT_TYPES
from dsv4_cute.ops.common.rows import TYPE_NAMES
from dsv4_cute.ops.common.views import dense, flat, has_aligned_rows

ROW_TYPES = (torch.bfloat16, torch.float16)
WEIGHT_DTYPES = tuple(dtype for dtype, name in TYPE_NAMES.items() if name in WEIGHT_TYPES)
MAX_TOP_K = 256  # a block of the sort has a thread for each slot of a token
_COLUMNS_A_VECTOR = 256  # 16 bytes in each lane of a warp


class _Plan(NamedTuple):
    permute_threads: int
    permute_vectors: int
    combine_vectors: int
    combine_in_flight: int


_THIN = _Plan(256, 1, 1, 8)  # with few tokens the time is all latency, so each warp gets as little work as can be
_WIDE = _Plan(1024, 4, 2, 2)  # with many it is all bandwidth


def _plan_for(tokens: int) -> _Plan:
    return _THIN if tokens <= 128 else _WIDE


def launch_permute(
    x: torch.Tensor,
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    places: torch.Tensor,
    ends: torch.Tensor,
    rows: torch.Tensor,
    row_scales: torch.Tensor | None,
) -> None:
    """Sort the slots by local expert, stably, and copy their tokens' rows in that order: as FP8 given `row_scales`.

    `places` gets each slot's row, or -1 for a dropped slot, and `ends` each expert's end row.
    """
    (tokens, hidden), top_k = x.shape, topk_ids.shape[1]
    plan = _plan_for(tokens)
    if plan is _THIN:
        run, shares = 1, _ceil_div(hidden, plan.permute_vectors * _COLUMNS_A_VECTOR * plan.permute_threads // 32)
    else:  # whole waves of one block an SM, and as few as can be, since each block counts all the ids
        sms = jit.gpu_of(x.device).sms
        waves = _ceil_div(tokens, plan.permute_threads // top_k * sms)
        run, shares = _ceil_div(tokens, waves * sms), 1
    spec = _permute_spec(plan, x.dtype, row_scales is not None)
    x = x if has_aligned_rows(x) else dense(x)
    jit.launch(
        spec,
        x.device,
        x=x,
        **expert_ids(topk_ids, expert_map),
        places=places,
        ends=ends,
        rows=rows,
        row_scales=row_scales,
        run=run,
        shares=shares,
    )


def launch_combine(rows: torch.Tensor, places: torch.Tensor, topk_weights: torch.Tensor, out: torch.Tensor) -> None:
    """out[t] is the sum of topk_weights[t, j] x rows[places[t x top_k + j]] over the slots j that have a place.

    `topk_weights` is contiguous.
    """
    result = out if has_aligned_rows(out) else out.new_empty(out.shape)
    spec = _combine_spec(_plan_for(out.shape[0]), out.dtype, topk_weights.dtype)
    jit.launch(
        spec,
        out.device,
        Overlap(reads_early=[places, topk_weights]),
        rows=rows,
        places=places,
        weights=topk_weights,
        out=result,
    )
    if result is not out:
        out.copy_(result)


def permute_kernels(fp8: bool, max_tokens: int) -> set[KernelSpec]:
    cases = list(itertools.product({_THIN, _plan_for(max_tokens)}, ROW_TYPES))
    return {_permute_spec(*case, fp8) for case in cases} | {
        _combine_spec(*case, w) for case in cases for w in WEIGHT_DTYPES
    }


@functools.cache
def _permute_spec(plan: _Plan, dtype: torch.dtype, fp8: bool) -> KernelSpec:
    sizes = {"capacity": MAX_EXPERTS, "threads": plan.permute_threads, "vectors": plan.permute_vectors}
    return kernel_spec("moe.permute.Permute", dtype=TYPE_NAMES[dtype], fp8=fp8, **sizes)


@functools.cache
def _combine_spec(plan: _Plan, dtype: torch.dtype, weight_dtype: torch.dtype) -> KernelSpec:
    types = {"dtype": TYPE_NAMES[dtype], "weight_dtype": TYPE_NAMES[weight_dtype]}
    return kernel_spec("moe.combine.Combine", **types, vectors=plan.combine_vectors, in_flight=plan.combine_in_flight)


def expert_ids(topk_ids: torch.Tensor, expert_map: torch.Tensor | None) -> dict[str, Any]:
    """The fields of a kernel's `ExpertIds`."""
    ids, id_words = _words(topk_ids)
    table, map_words = (ids, 0) if expert_map is None else _words(expert_map)
    return {"ids": ids, "id_words": id_words, "expert_map": table, "map_words": map_words, "top_k": topk_ids.shape[1]}


def _words(indices: torch.Tensor) -> tuple[torch.Tensor, int]:
    """int32 or int64 values as flat 32-bit words, and how many make one value."""
    return flat(dense(indices, 4)).view(torch.int32), indices.itemsize // 4


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
