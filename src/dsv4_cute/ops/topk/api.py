"""Exact top-k over rows of scores."""

import functools
from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.jit import Gpu, KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.topk.geometry import CHUNK, FIXED_SHARED_BYTES, KEPT_CHUNK_BYTES, MAX_CLUSTER, MAX_COLUMNS, MAX_K
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.views import dense, is_dense
from dsv4_cute.ops.topk import reference

__all__ = ["MAX_COLUMNS", "MAX_K", "check_k", "launch_topk", "topk_indices", "topk_kernels"]

_SELECT = kernel_spec("topk.select.TopK")
_SORT = kernel_spec("topk.sort.SortPicks")
_MAX_KEPT = 4  # chunks a warp: two blocks of 512 threads then fit on one of Hopper's SMs, and one on any
_CHUNKS_OF_512_THREADS = 16 * _MAX_KEPT


def topk_indices(
    scores: torch.Tensor,
    k: int,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    sorted: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The k best columns of each row of fp32 `scores` (T, S), exactly, as (T, k) int32.

    Row t takes part with columns [starts[t], ends[t]), by default all, and an index is the column minus `starts[t]`.
    Ties go to the lower index, and -0 equals 0. NaN and -inf are never picked. Unfilled slots come last and hold -1.
    `sorted=True` orders a row by falling score; otherwise its order is unspecified, but the same on every run.
    """
    check_tensor("scores", scores, (torch.float32,), ("T", "S"))
    check_k(k)
    rows, columns = scores.shape
    if columns > MAX_COLUMNS:
        raise ValueError(f"scores must have at most {MAX_COLUMNS} columns, but has {columns}")
    if starts is not None:
        check_tensor("starts", starts, INDEX_TYPES, (rows,), scores.device)
    if ends is not None:
        check_tensor("ends", ends, INDEX_TYPES, (rows,), scores.device)
    if out is None:
        out = torch.empty((rows, k), dtype=torch.int32, device=scores.device)
    else:
        check_tensor("out", out, (torch.int32,), (rows, k), scores.device)
    _topk_indices(scores, starts, ends, bool(sorted), out)
    return out


def check_k(k: int) -> None:
    if isinstance(k, bool) or not isinstance(k, int):
        raise TypeError(f"k must be an int, but is a {type(k).__name__}")
    if not 0 <= k <= MAX_K:
        raise ValueError(f"k must be from 0 to {MAX_K}, but is {k}")


@opaque("topk_indices", mutates=("out",))
def _topk_indices(
    scores: torch.Tensor, starts: torch.Tensor | None, ends: torch.Tensor | None, sorted: bool, out: torch.Tensor
) -> None:
    if scores.device.type == "cpu":
        out.copy_(reference.topk_indices(scores, out.shape[1], starts=starts, ends=ends, sorted=sorted))
        return
    if scores.stride(1) != 1:
        scores = scores.clone(memory_format=torch.contiguous_format)
    picks = out if is_dense(out, align=4) else out.new_empty(out.shape)
    starts, ends = (None if bound is None else dense(bound, align=bound.element_size()) for bound in (starts, ends))
    launch_topk(scores, picks, starts=starts, ends=ends, sorted=sorted)
    if picks is not out:
        out.copy_(picks)


def launch_topk(
    scores: torch.Tensor,
    out: torch.Tensor,
    *,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
    sorted: bool = False,
    block_table: torch.Tensor | None = None,
    settled_bounds: bool = False,
) -> None:
    """Select into contiguous `out` (R, k) on the GPU, without checks or a workspace.

    The columns of `scores` have stride 1, and those outside a row's range are never read. `starts` and `ends` are
    contiguous. With an int32 `block_table` (B, pages), each of whose rows serves R / B rows, indices are turned into
    positions in the paged cache; that goes with neither `starts` nor `sorted`. With `settled_bounds` the kernel reads
    `starts` and `ends` before its wait.
    """
    (rows, columns), k, device = scores.shape, out.shape[1], scores.device
    if rows == 0 or k == 0:
        return
    plan = _plan(jit.gpu_of(device), rows, columns)
    if is_batch_invariant():
        # The selection's own order follows its plan, and where a row starts. Positions in a cache cannot be sorted by
        # score, but their rows all start at 0.
        sorted, plan = (True, plan) if block_table is None else (False, _invariant_plan(columns))
    (starts_at, starts_width), (ends_at, ends_width) = _address_and_width(starts), _address_and_width(ends)
    jit.launch(
        _SELECT,
        device,
        Overlap(reads_early=[starts, ends]) if settled_bounds else None,
        scores=scores,
        out=out,
        starts=starts_at,
        starts_width=starts_width,
        ends=ends_at,
        ends_width=ends_width,
        settled_bounds=int(settled_bounds),
        block_table=0 if block_table is None else block_table.data_ptr(),
        table_stride=0 if block_table is None else 4 * block_table.stride(0),
        rows_per_table_row=1 if block_table is None else rows // len(block_table),
        **plan._asdict(),
    )
    if sorted:
        threads = max(32, _power_of_two_above(k) // 8)
        jit.launch(
            _SORT, device, scores=scores, picks=out, starts=starts_at, starts_width=starts_width, threads=threads
        )


def topk_kernels(arch: str) -> set[KernelSpec]:
    """Every kernel that top-k may launch. All sizes are run-time values, so the same two serve every shape."""
    return {_SELECT, _SORT}


def _address_and_width(bound: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if bound is None else (bound.data_ptr(), bound.element_size())


def _power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


class _Plan(NamedTuple):
    """The last arguments of the selection kernel, which explains them."""

    threads: int
    cluster: int
    kept_chunks: int
    solo_chunks: int
    share_log2: int


def _invariant_plan(columns: int) -> _Plan:
    """The order of a row's picks depends on the numbers of warps and blocks, and not on what the warps keep."""
    return _Plan(512, 1, min(max(1, -(-columns // (16 * CHUNK))), _MAX_KEPT), 0, 0)


@functools.lru_cache(maxsize=4096)
def _plan(gpu: Gpu, rows: int, columns: int) -> _Plan:
    """`columns` is only a capacity: ranges may be far shorter, and are known on the GPU alone."""
    chunks = max(1, -(-columns // CHUNK))
    # A cluster of 16 needs a GPC of 16 SMs. A Hopper has at most 8 GPCs, so one of over 112 SMs has such a GPC.
    largest_cluster = MAX_CLUSTER if gpu.arch == "sm_90a" and gpu.sms > 112 else 8
    cluster = 1
    while cluster < largest_cluster and chunks > 4 * cluster and 2 * rows * cluster <= gpu.sms:
        cluster *= 2

    if cluster == 1 and chunks > _CHUNKS_OF_512_THREADS:  # long rows must not be read twice for want of room
        if rows > gpu.sms and gpu.shared_bytes >= FIXED_SHARED_BYTES + 32 * _MAX_KEPT * KEPT_CHUNK_BYTES:
            return _Plan(1024, 1, _MAX_KEPT, 0, 0)
        cluster = 2
    if rows * cluster <= 2 * gpu.sms:  # one wave, so latency counts: give each warp as few chunks as may be
        threads, solo_chunks, share_log2 = 512 if chunks > 8 * cluster else 256, 8, 2
    else:  # small blocks, so that one's loads overlap another's ranking
        threads, solo_chunks, share_log2 = 512 if chunks > 8 * _MAX_KEPT else 256, _CHUNKS_OF_512_THREADS, 6
    longest_share = max(min(chunks, solo_chunks), -(-chunks // cluster))
    kept_chunks = min(-(-longest_share // (threads // 32)), _MAX_KEPT)
    return _Plan(threads, cluster, kept_chunks, solo_chunks, share_log2)
