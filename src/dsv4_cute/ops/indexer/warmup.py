"""The indexer's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, PAGE_KEYS
from dsv4_cute.ops.common.model import INDEXER_HEADS, Manifest
from dsv4_cute.ops.common.warmup import FP32, Inputs, Target, Workload, forms
from dsv4_cute.ops.indexer.dense import indexer_kernels, indexer_scores, indexer_topk
from dsv4_cute.ops.indexer.paged import paged_indexer_kernels, paged_indexer_topk, store_indexer_keys
from dsv4_cute.ops.indexer.queries import QUERY_KERNELS, indexer_queries
from dsv4_cute.ops.topk.warmup import KEYS


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    specs: set[KernelSpec] = set()
    if model.indexer:
        # Hosts either repeat the indexer on each rank or share out its heads.
        for heads in {model.indexer.heads, model.indexer.heads // target.tp}.intersection(INDEXER_HEADS):
            specs |= indexer_kernels(target.arch, heads) | paged_indexer_kernels(target.arch, heads)
        specs.update(QUERY_KERNELS.values())
    return specs


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    if model.indexer:
        yield from forms(model, _indexer_scores, 4e-3)
        yield from forms(model, _indexer_topk, 2e-2, workspace_mib=(64, 1))
        yield from forms(model, _paged_indexer_topk, 2e-2, queries=(1, 2, 3, 4, 8))
        yield from forms(model, _store_indexer_keys, 0, slots=(torch.int32, torch.int64))
        yield from forms(model, _indexer_queries, 0, weights=tuple(QUERY_KERNELS))


def _indexer_operands(model: Manifest, inputs: Inputs, tokens: int, keys: int = KEYS) -> tuple[Any, Any, Any]:
    assert model.indexer
    q = inputs.normal(tokens, model.indexer.heads, HEAD_DIM)
    return q, inputs.rows("fp8", keys, HEAD_DIM), inputs.normal(tokens, model.indexer.heads, dtype=FP32)


def _indexer_scores(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    ends = inputs.integers(KEYS // 2, KEYS, tokens, dtype=torch.int32)
    return indexer_scores(*_indexer_operands(model, inputs, tokens), ends=ends)


def _indexer_topk(model: Manifest, inputs: Inputs, tokens: int, workspace_mib: int) -> Any:
    assert model.indexer
    # One query whose scores exceed the workspace must take its keys in several runs.
    operands = _indexer_operands(model, inputs, tokens, 2**18 + 1 if tokens == 1 else KEYS)
    return indexer_topk(*operands, model.indexer.top_k, max_workspace_bytes=workspace_mib << 20)


def _key_cache(inputs: Inputs, keys: int, slots: torch.dtype) -> torch.Tensor:
    cache = torch.zeros(-(-keys // PAGE_KEYS), PAGE_KEYS, 1, HEAD_DIM + 4, dtype=torch.uint8, device=inputs.device)
    store_indexer_keys(cache, inputs.normal(keys, HEAD_DIM), torch.arange(keys, dtype=slots, device=inputs.device))
    return cache


def _store_indexer_keys(model: Manifest, inputs: Inputs, tokens: int, slots: torch.dtype) -> Any:
    return _key_cache(inputs, tokens, slots)


def _indexer_queries(model: Manifest, inputs: Inputs, tokens: int, weights: torch.dtype) -> Any:
    assert model.indexer
    q = inputs.normal(tokens, model.indexer.heads, HEAD_DIM)
    return indexer_queries(q, inputs.normal(tokens, model.indexer.heads, dtype=weights), hadamard=True, scale=0.25)


def _paged_indexer_topk(model: Manifest, inputs: Inputs, tokens: int, queries: int) -> Any:
    assert model.indexer
    sequences, pages = max(1, tokens // queries), KEYS // PAGE_KEYS
    q, _, weights = _indexer_operands(model, inputs, sequences * queries, keys=1)
    lengths = inputs.integers(KEYS - 256, KEYS, sequences, queries, dtype=torch.int32)
    table = torch.arange(pages, dtype=torch.int32, device=inputs.device).flip(0).repeat(sequences, 1)
    cache = _key_cache(inputs, KEYS, torch.int32)
    return paged_indexer_topk(q.unflatten(0, (-1, queries)), cache, weights, lengths, table, model.indexer.top_k)
