"""The indexer for a single query."""

import torch

from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.formats.tensors import Fp8Tensor
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.indexer.dense import indexer_topk


def indexer_fp8_score_topk(
    q: torch.Tensor,
    k_fp8: torch.Tensor,
    k_scale: torch.Tensor,
    w_h: torch.Tensor,
    topk_indices: torch.Tensor,
    n_ih: int,
    ihd: int,
    top_k: int,
) -> None:
    """Fill `topk_indices` (top_k,) with the best keys by falling score, and then -1 if there are too few.

    q is (n_ih, ihd), `k_fp8` (S, ihd), `k_scale` (S,), and the heads' weights `w_h` (n_ih,). `k_scale` and
    `topk_indices` may be longer; the rest of each is left alone.
    """
    check_tensor("q", q, (torch.bfloat16, torch.float8_e4m3fn), (n_ih, ihd))
    check_tensor("k_fp8", k_fp8, (torch.float8_e4m3fn, torch.uint8, torch.int8), ("S", ihd), q.device)
    if isinstance(k_scale, torch.Tensor) and k_scale.dim() == 2:
        k_scale = k_scale.squeeze(1)
    k_scale, topk_indices = _start_of(k_scale, len(k_fp8)), _start_of(topk_indices, top_k)
    check_tensor("k_scale", k_scale, (torch.float32,), k_fp8.shape[:1], q.device)
    check_tensor("w_h", w_h, (torch.bfloat16, torch.float32), (n_ih,), q.device)
    check_tensor("topk_indices", topk_indices, INDEX_TYPES, (top_k,), q.device)
    keys = Fp8Tensor(k_fp8, k_scale[:, None])
    if topk_indices.dtype == torch.int32:
        indexer_topk(q[None], keys, w_h[None], top_k, sorted=True, out=topk_indices[None])
    else:
        _widen(indexer_topk(q[None], keys, w_h[None], top_k, sorted=True)[0], topk_indices)


@opaque("compat_widen_indices", mutates=("out",))  # so that `out` may be an inference tensor, as in any operation
def _widen(indices: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(indices)


def _start_of(buffer: torch.Tensor, length: int) -> torch.Tensor:
    """What is no vector passes unchanged, to be refused by name."""
    return buffer[:length] if isinstance(buffer, torch.Tensor) and buffer.dim() == 1 else buffer
