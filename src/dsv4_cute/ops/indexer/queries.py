"""The indexer's queries, from their projection to the form that the score kernels take."""

import torch

from dsv4_cute import jit
from dsv4_cute.checks import check_tensor
from dsv4_cute.jit import kernel_spec
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.rows import TYPE_NAMES, check_matrix_size, check_number
from dsv4_cute.ops.common.transform import Transform, check_rope
from dsv4_cute.ops.common.views import dense
from dsv4_cute.ops.indexer import reference

QUERY_KERNELS = {
    dtype: kernel_spec("indexer.queries.IndexerQueries", weight_type=TYPE_NAMES[dtype])
    for dtype in (torch.float32, torch.bfloat16)
}


def indexer_queries(
    q: torch.Tensor,
    weights: torch.Tensor,
    *,
    rope: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    hadamard: bool = False,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """bf16 queries (T, heads, 128) as E4M3, and their weights (T, heads) as fp32, for the indexer's other operations.

    A head is turned as by `norm_rope`, with `hadamard` transformed as by `store_indexer_keys`, and quantized as by
    `quantize_fp8`. Its weight is multiplied by its FP8 scale, and by `scale`.
    """
    check_tensor("q", q, (torch.bfloat16,), ("T", "heads", HEAD_DIM))
    check_matrix_size("q", q.shape)
    check_tensor("weights", weights, tuple(QUERY_KERNELS), q.shape[:2], q.device)
    check_rope(q, rope, positions)
    codes, folded = q.new_empty(q.shape, dtype=torch.uint8), q.new_empty(q.shape[:2], dtype=torch.float32)
    _indexer_queries(q, weights, rope, positions, hadamard, check_number("scale", scale), codes, folded)
    return codes.view(torch.float8_e4m3fn), folded


@opaque("indexer_queries", mutates=("codes", "folded"))
def _indexer_queries(
    q: torch.Tensor,
    weights: torch.Tensor,
    rope: torch.Tensor | None,
    positions: torch.Tensor | None,
    hadamard: bool,
    scale: float,
    codes: torch.Tensor,
    folded: torch.Tensor,
) -> None:
    if q.numel() == 0:
        return
    transform = Transform(0.0, None, rope, positions)
    if q.is_cpu:
        reference.indexer_queries(transform.apply(q), weights, hadamard, scale, codes, folded)
        return
    transform = transform.for_kernel()
    jit.launch(
        QUERY_KERNELS[weights.dtype],
        q.device,
        q=dense(q).view(-1, HEAD_DIM),
        weights=dense(weights, weights.itemsize).view(-1),
        codes=codes.view(-1, HEAD_DIM),
        folded=folded.view(-1),
        rope=transform.rope_argument(),
        heads=q.shape[1],
        hadamard=int(hadamard),
        scale=scale,
    )
