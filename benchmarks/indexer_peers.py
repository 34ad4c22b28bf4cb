"""DeepGEMM's indexer scores (sgl-deep-gemm 0.1.4.post1) and SGLang's top-k (sglang 0.5.16).

Their planning calls are made here, outside what is timed: a server makes them once for all layers.
"""

from collections.abc import Callable
from types import ModuleType

import torch

from benchmarks.sglang_kernels import sglang_kernels
from dsv4_cute import Fp8Tensor

Call = Callable[[], torch.Tensor]


def _deep_gemm() -> ModuleType:
    import deep_gemm

    deep_gemm.set_pdl(True)  # dependent launch is off by default
    return deep_gemm


def paged_scores(
    q: torch.Tensor, cache: torch.Tensor, weights: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor
) -> Call:
    deep_gemm = _deep_gemm()
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    width = table.shape[1] * 64
    return lambda: torch.from_dlpack(deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths, table, plan, width))


def dense_scores(q: torch.Tensor, keys: Fp8Tensor, weights: torch.Tensor, ends: torch.Tensor) -> Call:
    deep_gemm = _deep_gemm()
    starts = torch.zeros_like(ends)
    return lambda: torch.from_dlpack(
        deep_gemm.fp8_mqa_logits(q, (keys.values, keys.scales[:, 0]), weights, starts, ends)
    )


def then_top_k(scores: Call, lengths: torch.Tensor, table: torch.Tensor, k: int) -> Call:
    """`table` has a row for each row of scores."""
    sglang = sglang_kernels("dsv4.topk")
    plan, out = sglang.plan_topk_v2(lengths), lengths.new_empty(len(lengths), k)

    def call() -> torch.Tensor:
        sglang.topk_transform_512_v2(scores(), lengths, table, out, 64, plan)
        return out

    return call


def then_first_top_k(scores: Call, lengths: torch.Tensor, table: torch.Tensor, k: int) -> Call:
    """The same with SGLang's older kernel, which needs no plan."""
    sglang, out = sglang_kernels("dsv4.topk"), lengths.new_empty(len(lengths), k)
    return lambda: sglang.topk_transform_512(scores(), lengths, table, out, 64) or out


def check_picks(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The share of our picks that are theirs too. Scores near the k-th may swap by rounding."""
    same = (ours[:, :, None] == theirs[:, None, :]).any(2).float().mean(1)
    assert same.min() >= 0.99, f"only {float(same.min()):.2%} of a query's picks are SGLang's"
    return float(same.mean())
