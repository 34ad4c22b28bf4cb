"""Planning and launching the kernels on either side of an expert layer's two GEMMs."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.formats.packed import FP8_MODES
from dsv4_cute.formats.tensors import FP8_GROUP, count_groups
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.grouped_gemm.tiling import MAX_EXPERTS
from dsv4_cute.kernels.moe.geometry import WEIGHT_TYPES
from dsv4_cute.ops.common.rows import TYPE_NAMES
from dsv4_cute.ops.common.views import dense, flat, has_aligned_rows
from dsv4_cute.ops.grouped_gemm.rows import ROW_TYPES

WEIGHT_DTYPES = tuple(dtype for dtype, name in TYPE_NAMES.items() if name in WEIGHT_TYPES)
FEW_TOKENS = 128  # up to here these kernels' time is latency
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
    return _THIN if tokens <= FEW_TOKENS else _WIDE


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

    `places` gets each slot's row, or -1 for a dropped slot, and `ends` each expert's end row. `row_scales` has a
    column for each 128 of x or, past FEW_TOKENS, may have one for the whole row.
    """
    (tokens, hidden), top_k = x.shape, topk_ids.shape[1]
    plan = _plan_for(tokens)
    if plan is _THIN:
        run, shares = 1, _ceil_div(hidden, plan.permute_vectors * _COLUMNS_A_VECTOR * plan.permute_threads // 32)
    else:
        run, shares = _wide_run(tokens, top_k, x.device), 1
    row_scale = row_scales is not None and row_scales.shape[1] < count_groups(hidden, FP8_GROUP)
    spec = _permute_spec(plan, x.dtype, row_scales is not None, row_scale)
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


def launch_sort(
    topk_ids: torch.Tensor,
    expert_map: torch.Tensor | None,
    places: torch.Tensor,
    ends: torch.Tensor,
    sources: torch.Tensor,
) -> None:
    """`launch_permute` without the copy: `sources` gets each sorted row's token instead."""
    (tokens, top_k), plan = topk_ids.shape, _plan_for(len(topk_ids))
    run = 1 if plan is _THIN else _wide_run(tokens, top_k, ends.device)
    ids = expert_ids(topk_ids, expert_map)
    jit.launch(
        _sort_spec(plan),
        ends.device,
        **ids,
        places=places,
        sources=sources,
        ends=ends,
        run=run,
        blocks=_ceil_div(tokens, run),
    )


def _wide_run(tokens: int, top_k: int, device: torch.device) -> int:
    """Tokens for each block: whole waves of one block an SM, and as few as can be, since each counts all the ids."""
    sms = jit.gpu_of(device).sms
    waves = _ceil_div(tokens, _WIDE.permute_threads // top_k * sms)
    return _ceil_div(tokens, waves * sms)


def launch_combine(
    rows: torch.Tensor,
    places: torch.Tensor,
    topk_weights: torch.Tensor,
    out: torch.Tensor,
    add: torch.Tensor | None = None,
) -> None:
    """out[t] is add[t] plus topk_weights[t, j] x rows[places[t x top_k + j]] over the slots j that have a place.

    `topk_weights` is contiguous, and `add` has aligned rows.
    """
    result = out if has_aligned_rows(out) else out.new_empty(out.shape)
    jit.launch(
        _combine_spec(_plan_for(out.shape[0]), out.dtype, topk_weights.dtype),
        out.device,
        Overlap(reads_early=[places, topk_weights]),
        rows=rows,
        places=places,
        weights=topk_weights,
        out=result,
        add=result if add is None else add,
        has_add=int(add is not None),
    )
    if result is not out:
        out.copy_(result)


def permute_kernels(compute: str, hidden: int, max_tokens: int) -> set[KernelSpec]:
    row_scale = compute == "fp8_fast" and hidden > FP8_GROUP
    plans = _THIN, _plan_for(max_tokens)
    return {
        _permute_spec(plan, dtype, compute in FP8_MODES, row_scale and plan is _WIDE)
        for plan in plans
        for dtype in ROW_TYPES
    }


def sort_and_combine_kernels(max_tokens: int) -> set[KernelSpec]:
    plans = _THIN, _plan_for(max_tokens)
    return {
        *map(_sort_spec, plans),
        *itertools.starmap(_combine_spec, itertools.product(plans, ROW_TYPES, WEIGHT_DTYPES)),
    }


@functools.cache
def _sort_spec(plan: _Plan) -> KernelSpec:
    sizes = {"capacity": MAX_EXPERTS, "threads": plan.permute_threads, "in_flight": 2 * plan.permute_vectors}
    return kernel_spec("moe.sort.Sort", **sizes)


@functools.cache
def _permute_spec(plan: _Plan, dtype: torch.dtype, fp8: bool, row_scale: bool) -> KernelSpec:
    sizes = {"capacity": MAX_EXPERTS, "threads": plan.permute_threads, "vectors": plan.permute_vectors}
    if row_scale:  # left out otherwise, so that the other kernels keep their released settings
        sizes["row_scale"] = True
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
