"""The indexer on the paged key cache of vLLM and SGLang, for decode."""

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.jit import KernelSpec, kernel_spec
from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, MAX_KEYS, PAGE_BYTES, PAGE_KEYS
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.operands import aligned_rows, result, write_back
from dsv4_cute.ops.common.transform import Transform, check_norm, check_rope
from dsv4_cute.ops.common.views import dense, is_dense
from dsv4_cute.ops.indexer import reference
from dsv4_cute.ops.indexer.launch import (
    Keys,
    as_int32,
    bytes_if_fp8,
    check_queries,
    launch_scores,
    plan_scores,
    shared_kernels,
)
from dsv4_cute.ops.topk.api import check_k, launch_topk

_CACHE_SHAPE = ("pages", PAGE_KEYS, 1, PAGE_BYTES // PAGE_KEYS)


def paged_indexer_topk(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    k: int,
    *,
    physical: bool = False,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """The k best keys for each of the queries q (B, n, heads, 128), as (B x n, k) int32, with -1 in unfilled slots.

    Query (b, i) sees the first `lengths[b, i]` keys of the pages `block_table[b]`; a page number out of range holds no
    keys. An index counts from the sequence's first key, or with `physical` is page x 64 + position.
    """
    rows = check_queries(q, weights, ("B", "n"))
    batch, queries = q.shape[:2]
    check_tensor("cache", cache, (torch.uint8,), _CACHE_SHAPE, q.device)
    flat = queries == 1 and isinstance(lengths, torch.Tensor) and lengths.dim() == 1
    check_tensor("lengths", lengths, INDEX_TYPES, (batch,) if flat else (batch, queries), q.device)
    check_tensor("block_table", block_table, INDEX_TYPES, (batch, "pages"), q.device)
    if block_table.shape[1] > MAX_KEYS // PAGE_KEYS:
        raise ValueError(
            f"block_table may have at most {MAX_KEYS // PAGE_KEYS} columns, but has {block_table.shape[1]}"
        )
    check_k(k)
    out = result(out, (rows, k), torch.int32, q.device)
    _paged_indexer_topk(bytes_if_fp8(q), cache, weights, lengths, block_table, physical, out)
    return out


def store_indexer_keys(
    cache: torch.Tensor,
    keys: torch.Tensor,
    slots: torch.Tensor,
    *,
    power_of_two: bool = True,
    eps: float | None = None,
    weight: torch.Tensor | None = None,
    rope: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    hadamard: bool = False,
) -> None:
    """Write `quantize_fp8` of bf16 keys (T, 128) to the cache, key t at slots[t] = page x 64 + position.

    A slot that is negative or past the cache is skipped. The other slots must differ from each other.
    The keys are first normed and turned as by `norm_rope`, and then with `hadamard` multiplied by Sylvester's Hadamard
    matrix over sqrt(128), all in fp32.
    """
    check_tensor("cache", cache, (torch.uint8,), _CACHE_SHAPE)
    check_tensor("keys", keys, (torch.bfloat16,), ("T", HEAD_DIM), cache.device)
    check_tensor("slots", slots, INDEX_TYPES, (keys.shape[0],), cache.device)
    eps = check_norm(keys, eps, weight)
    check_rope(keys, rope, positions)
    _store_indexer_keys(cache, keys, slots, power_of_two, eps, weight, rope, positions, hadamard)


def paged_indexer_kernels(arch: str, heads: int) -> set[KernelSpec]:
    """Every kernel that `paged_indexer_topk` and `store_indexer_keys` may launch, at any token count."""
    scores = {plan_scores(jit.uses_wgmma(arch), heads, columns // heads).spec for columns in (64, 128, 256, 512)}
    stores = {_store_spec(slots) for slots in INDEX_TYPES}
    return scores | stores | shared_kernels(arch)


@opaque("paged_indexer_topk", mutates=("out",))
def _paged_indexer_topk(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    physical: bool,
    out: torch.Tensor,
) -> None:
    rows, k = out.shape
    if rows * k == 0 or cache.shape[0] == 0 or block_table.shape[1] == 0:
        out.fill_(-1)
        return
    if q.device.type == "cpu":
        out.copy_(reference.paged_indexer_topk(q, cache, weights, lengths, block_table, k, physical))
        return
    table = as_int32(block_table)
    table = table if table.stride(1) == 1 else table.contiguous()
    ends = as_int32(lengths).contiguous().view(-1)
    scores = torch.empty(rows, table.shape[1] * PAGE_KEYS, dtype=torch.float32, device=q.device)
    picks = out if is_dense(out, 4) else out.new_empty(out.shape)
    launch_scores(q.flatten(0, 1), Keys(_pages(cache), block_table=table), weights, scores, None, ends)
    launch_topk(scores, picks, ends=ends, block_table=table if physical else None, settled_bounds=True)
    if picks is not out:
        out.copy_(picks)


@opaque("store_indexer_keys", mutates=("cache",))
def _store_indexer_keys(
    cache: torch.Tensor,
    keys: torch.Tensor,
    slots: torch.Tensor,
    power_of_two: bool,
    eps: float,
    weight: torch.Tensor | None,
    rope: torch.Tensor | None,
    positions: torch.Tensor | None,
    hadamard: bool,
) -> None:
    if keys.shape[0] == 0 or cache.shape[0] == 0:
        return
    pages, transform = _pages(cache), Transform(eps, weight, rope, positions)
    if cache.device.type == "cpu":
        reference.store_indexer_keys(pages, transform.apply(keys), slots, power_of_two, hadamard)
    else:
        transform = transform.for_kernel()
        jit.launch(
            _store_spec(slots.dtype),
            cache.device,
            pages=pages,
            keys=dense(keys),
            slots=dense(slots, slots.element_size()),
            norm=transform.norm_argument(),
            rope=transform.rope_argument(),
            hadamard=int(hadamard),
            power_of_two=int(power_of_two),
        )
    write_back(cache, pages)


def _pages(cache: torch.Tensor) -> torch.Tensor:
    """The cache as (pages, bytes of a page). A copy only if a page is scattered, or off a multiple of 16 bytes."""
    return aligned_rows(cache.flatten(1))


def _store_spec(slots: torch.dtype) -> KernelSpec:
    return kernel_spec("indexer.store.StoreKeys", wide_slots=slots == torch.int64)
