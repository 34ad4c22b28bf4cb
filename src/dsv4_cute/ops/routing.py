"""Planning and launching the kernels on either side of an expert layer's two GEMMs."""

import functools

import torch

from dsv4_cute import jit
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.ops.dispatch import dense

ROW_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16"}
WEIGHT_TYPES = {torch.float32: "fp32", **ROW_TYPES}
MAX_TOP_K = 256  # a block of the sort has a thread for each slot of a token

# Up to here the time is all latency, so the work is spread as thinly as it can be. Beyond, it is all bandwidth.
_FEW_TOKENS = 128
_ROUTE_THREADS = {True: 256, False: 1024}
_ROUTE_VECTORS = {True: 1, False: 4}
_SUM_VECTORS = {True: 1, False: 2}
_SUM_IN_FLIGHT = {True: 8, False: 2}
_COLUMNS_A_VECTOR = 256  # 16 bytes in each lane of a warp


def launch_route(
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
    few = tokens <= _FEW_TOKENS
    threads = _ROUTE_THREADS[few]
    if few:
        run, shares = 1, _ceil_div(hidden, _ROUTE_VECTORS[few] * _COLUMNS_A_VECTOR * threads // 32)
    else:  # whole waves of one block an SM, and as few as can be, since each block counts all the ids
        sms = jit.gpu_of(x.device).sms
        waves = _ceil_div(tokens, threads // top_k * sms)
        run, shares = _ceil_div(tokens, waves * sms), 1
    ids = _words(topk_ids)
    mapping = (ids[0], 0) if expert_map is None else _words(expert_map)
    spec = _route_spec(x.dtype, row_scales is not None, ends.shape[0], few)
    x = x if _has_aligned_rows(x) else dense(x)
    jit.launch(spec, x.device, x, *ids, *mapping, top_k, places, ends, rows, row_scales, run, shares)


def launch_sum(rows: torch.Tensor, places: torch.Tensor, topk_weights: torch.Tensor, out: torch.Tensor) -> None:
    """out[t] is the sum of topk_weights[t, j] x rows[places[t x top_k + j]] over the slots j that have a place.

    `places` and the contiguous `topk_weights` are read early: they must be older than the previous launch, and that
    one must wait for its own predecessor before it lets this one start, as the GEMMs do.
    """
    result = out if _has_aligned_rows(out) else out.new_empty(out.shape)
    spec = _sum_spec(out.dtype, topk_weights.dtype, out.shape[0] <= _FEW_TOKENS)
    jit.launch(spec, out.device, rows, places, topk_weights, result)
    if not _has_aligned_rows(out):
        out.copy_(result)


def routing_kernels(experts: int, fp8: bool, max_tokens: int) -> set[KernelSpec]:
    sizes = {True, max_tokens <= _FEW_TOKENS}
    routes = {_route_spec(dtype, fp8, experts, few) for dtype in ROW_TYPES for few in sizes}
    return routes | {_sum_spec(dtype, weights, few) for dtype in ROW_TYPES for weights in WEIGHT_TYPES for few in sizes}


@functools.cache
def _route_spec(dtype: torch.dtype, fp8: bool, experts: int, few: bool) -> KernelSpec:
    threads = _ROUTE_THREADS[few]
    return kernel_spec(
        "portable.moe_route.Route",
        dtype=ROW_TYPES[dtype],
        fp8=fp8,
        capacity=max(512, threads, 1 << (experts - 1).bit_length()),
        threads=threads,
        vectors=_ROUTE_VECTORS[few],
    )


@functools.cache
def _sum_spec(dtype: torch.dtype, weight_dtype: torch.dtype, few: bool) -> KernelSpec:
    return kernel_spec(
        "portable.moe_sum.WeightedSum",
        dtype=ROW_TYPES[dtype],
        weight_dtype=WEIGHT_TYPES[weight_dtype],
        vectors=_SUM_VECTORS[few],
        in_flight=_SUM_IN_FLIGHT[few],
    )


def _words(indices: torch.Tensor) -> tuple[torch.Tensor, int]:
    """int32 or int64 values as flat 32-bit words, and how many make one value."""
    return dense(indices, 4).view(-1).view(torch.int32), indices.itemsize // 4


def _has_aligned_rows(matrix: torch.Tensor) -> bool:
    between_rows, between_columns = matrix.stride()
    return between_columns == 1 and between_rows >= matrix.shape[1] and (2 * between_rows | matrix.data_ptr()) % 16 == 0


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
