"""Attention's kernels for warm-up, and their cases for `dsv4-cute check`."""

from collections.abc import Iterator
from typing import Any

import torch

from dsv4_cute.jit import KernelSpec
from dsv4_cute.kernels.attention.geometry import ENTRY_BYTES, HEAD_DIM
from dsv4_cute.ops.attention.api import attention_kernels, sparse_attention
from dsv4_cute.ops.attention.cache import STORE_KV, store_kv
from dsv4_cute.ops.attention.rope import NORM_ROPE, norm_rope, rope_table
from dsv4_cute.ops.common.model import Manifest
from dsv4_cute.ops.common.warmup import BOTH, FP32, Inputs, Target, Workload, forms

_PAGE, _ENTRIES, _POSITIONS = 64, 512, 256


def kernels(model: Manifest, target: Target) -> set[KernelSpec]:
    if not model.attention_heads:
        return set()
    # Hosts either share out the heads, or give each rank all heads of its own requests.
    head_counts = model.attention_heads, max(8, model.attention_heads // target.tp)
    return {NORM_ROPE, STORE_KV}.union(*(attention_kernels(target.arch, heads) for heads in head_counts))


def workloads(model: Manifest, compute: str | None) -> Iterator[Workload]:
    if model.attention_heads:
        yield from forms(model, _rope_table, 1e-6)
        yield from forms(model, _norm_rope, 4e-3)
        yield from forms(model, _store_kv, 0)
        head_counts = sorted({min(most, model.attention_heads) for most in (16, 32, model.attention_heads)})
        yield from forms(model, _sparse_attention, 8e-3, heads=head_counts, matrix=BOTH)


def _rope_table(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    return rope_table(tokens, 160_000, yarn_factor=16, device=inputs.device)


def _turn(inputs: Inputs, tokens: int) -> dict[str, Any]:
    positions = inputs.integers(0, _POSITIONS, tokens, dtype=torch.int64)
    return {"rope": rope_table(_POSITIONS, 10_000, device=inputs.device), "positions": positions}


def _norm_rope(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    return norm_rope(inputs.normal(tokens, 1536), eps=1e-6, weight=inputs.normal(1536), **_turn(inputs, tokens))


def _store_kv(model: Manifest, inputs: Inputs, tokens: int) -> Any:
    """With no norm or turn, so that the bytes are the same on every device."""
    cache = torch.zeros(-(-tokens // _PAGE), _PAGE, 1, ENTRY_BYTES, dtype=torch.uint8, device=inputs.device)
    store_kv(cache, inputs.normal(tokens, HEAD_DIM), torch.arange(tokens, device=inputs.device))
    return cache


def _sparse_attention(model: Manifest, inputs: Inputs, tokens: int, heads: int, matrix: bool) -> Any:
    cache = _store_kv(model, inputs, _ENTRIES)
    return sparse_attention(
        inputs.normal(tokens, heads, HEAD_DIM),
        cache,
        inputs.integers(-8, _ENTRIES, tokens, 70, dtype=torch.int32),
        extra_cache=inputs.normal(_ENTRIES, HEAD_DIM) if matrix else cache,
        extra_slots=inputs.integers(0, _ENTRIES, tokens, 130, dtype=torch.int32),
        extra_lengths=inputs.integers(0, 150, tokens, dtype=torch.int32),
        sink=inputs.normal(heads, dtype=FP32),
        eps=1e-6,
        **_turn(inputs, tokens),
    )
