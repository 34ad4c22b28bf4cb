"""What the dense and the paged indexer share: checks of the queries, and launching the score kernel."""

import functools
from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.jit import KernelSpec, Overlap, kernel_spec
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, MAX_GROUPS
from dsv4_cute.ops.common.model import INDEXER_HEADS
from dsv4_cute.ops.common.operands import address
from dsv4_cute.ops.common.views import dense, is_dense
from dsv4_cute.ops.quantize.api import quantize_fp8, quantize_fp8_kernels
from dsv4_cute.ops.topk.api import topk_kernels
from dsv4_cute.torch_state import as_bytes

_WARPGROUPS = 2


class Keys(NamedTuple):
    """Dense: values (S, 128) and scales (S,). Paged: pages (pages, bytes) and a block table. All ready for a kernel."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    block_table: torch.Tensor | None = None


class ScorePlan(NamedTuple):
    spec: KernelSpec
    group_rows: int  # the queries that share one read of the keys


def check_queries(q: torch.Tensor, weights: torch.Tensor, leading: tuple[str, ...]) -> int:
    """Returns the number of queries. `leading` names the sizes of q that count them."""
    check_tensor("q", q, (torch.bfloat16, torch.float8_e4m3fn, torch.uint8), (*leading, "heads", HEAD_DIM))
    if q.shape[-2] not in INDEXER_HEADS:
        raise ValueError(f"q must have 32 or 64 heads, but has {q.shape[-2]}")
    rows = q.shape[0] * q.shape[1] if len(leading) == 2 else q.shape[0]
    check_tensor("weights", weights, (torch.float32, torch.bfloat16, torch.float16), (rows, q.shape[-2]), q.device)
    return rows


def bytes_if_fp8(q: torch.Tensor) -> torch.Tensor:
    return as_bytes(q) if q.dtype == torch.float8_e4m3fn else q


def as_int32(indices: torch.Tensor) -> torch.Tensor:
    """int64 values saturate, so that a wild one stays out of range."""
    return indices if indices.dtype == torch.int32 else indices.clamp(-(2**30), 2**30).int()


@functools.cache
def plan_scores(wgmma: bool, heads: int, paged_queries: int | None) -> ScorePlan:
    """The narrowest kernel that serves a sequence's queries with one read of its keys. Dense keys get the widest."""
    widths = (64, 128, 256) if wgmma else (64, 128)
    fitting = [width for width in widths if paged_queries is not None and paged_queries * heads <= width]
    columns, share_keys = min(fitting, default=widths[-1]), not fitting
    name = "indexer.scores_sm90.IndexerScores" if wgmma else "indexer.scores.IndexerScores"
    spec = kernel_spec(name, heads=heads, paged=paged_queries is not None, columns=columns, share_keys=share_keys)
    return ScorePlan(spec, columns // heads * (_WARPGROUPS if share_keys else 1))


def shared_kernels(arch: str) -> set[KernelSpec]:
    """The kernels that run before and after any score kernel."""
    return quantize_fp8_kernels(arch, HEAD_DIM) | topk_kernels(arch)


def staging_bytes(q: torch.Tensor, weights: torch.Tensor) -> int:
    """The most that `launch_scores` allocates for each query."""
    heads = q.shape[1]
    quantized = heads * (HEAD_DIM + 4) if q.dtype == torch.bfloat16 else 0
    copied = 0 if is_dense(q) else heads * HEAD_DIM * q.element_size()
    return quantized + copied + (0 if weights.dtype == torch.float32 and is_dense(weights) else 8 * heads)


def launch_scores(
    q: torch.Tensor,
    keys: Keys,
    weights: torch.Tensor,
    scores: torch.Tensor,
    starts: torch.Tensor | None,
    ends: torch.Tensor | None,
    first_key: int = 0,
) -> None:
    """Score q (T, heads, 128) into `scores`, whose column 0 is `first_key`. Bounds are contiguous int32.

    Columns outside a query's range hold anything afterwards.
    """
    q_scales = None
    if q.dtype == torch.bfloat16:
        quantized = quantize_fp8(q)
        q, q_scales = quantized.values.view(torch.uint8), quantized.scales
    rows, heads, _ = q.shape
    gpu = jit.gpu_of(q.device)
    sequences = 1 if keys.block_table is None else keys.block_table.shape[0]
    sequence_rows = rows // sequences
    plan = plan_scores(gpu.wgmma, heads, None if keys.block_table is None else sequence_rows)
    groups = sequences * -(-sequence_rows // plan.group_rows)
    q, weights = dense(q), dense(weights.float())
    for first in range(0, groups, MAX_GROUPS):
        jit.launch(
            plan.spec,
            q.device,
            Overlap(writes=[scores]),
            q=q,
            q_scales=address(q_scales),
            weights=weights,
            keys=keys.values,
            key_scales=keys.scales,
            block_table=keys.block_table,
            scores=scores,
            starts=address(starts),
            ends=address(ends),
            first_key=first_key,
            first_group=first,
            group_count=min(groups - first, MAX_GROUPS),
            sequence_rows=sequence_rows,
            blocks=gpu.sms,
        )
