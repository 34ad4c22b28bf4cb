"""DeepGEMM's indexer scores (sgl-deep-gemm 0.1.4.post1) and SGLang's top-k (sglang 0.5.16).

Their planning calls are made here, outside what is timed: a server makes them once for all layers.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from unittest import mock

import torch

from dsv4_cute import Fp8Tensor

Call = Callable[[], torch.Tensor]


@functools.cache
def sglang_top_k() -> ModuleType:
    """The top-k module alone: importing its packages would pull in the whole server."""
    for name in "sglang", "sglang.jit_kernel", "sglang.jit_kernel.dsv4":
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    for name in "sglang.utils", "sglang.srt.environ", "sglang.srt.utils.common":
        sys.modules[name] = mock.Mock(get_cuda_version=lambda: (13, 0))
    return importlib.import_module("sglang.jit_kernel.dsv4.topk")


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
    sglang = sglang_top_k()
    plan, out = sglang.plan_topk_v2(lengths), lengths.new_empty(len(lengths), k)

    def call() -> torch.Tensor:
        sglang.topk_transform_512_v2(scores(), lengths, table, out, 64, plan)
        return out

    return call
