"""Sparse attention over one or two caches, for decode and prefill."""

import functools
from typing import NamedTuple

import torch

from dsv4_cute import jit
from dsv4_cute.checks import INDEX_TYPES, check_tensor
from dsv4_cute.jit import Gpu, KernelSpec, kernel_spec
from dsv4_cute.kernels.attention.geometry import HEAD_DIM, MAX_SPLITS, TILE
from dsv4_cute.ops.attention import reference
from dsv4_cute.ops.attention.cache import MAX_SLOTS, check_paged_cache, pages_of
from dsv4_cute.ops.attention.reference import Source
from dsv4_cute.ops.common.custom_op import opaque
from dsv4_cute.ops.common.invariance import is_batch_invariant
from dsv4_cute.ops.common.model import MAX_ATTENTION_HEADS
from dsv4_cute.ops.common.operands import (
    address,
    aligned_rows,
    dense_vector,
    index_rows,
    result,
    rows_to_write,
    typed_address,
    write_back,
)
from dsv4_cute.ops.common.rows import check_number
from dsv4_cute.ops.common.transform import Transform, check_norm, check_rope

MAX_WIDTH = 16384
MAX_QUERIES = 2**24
_NO_SOURCE = (0,) * 10
_WGMMA_HEADS = 64
_PERSISTENT_HEADS = 16, 32, 64
_MAX_TILES_PER_SM = {8: 1.5, 16: 4}  # for blocks of so many heads, where larger ones would serve too


def sparse_attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    lengths: torch.Tensor | None = None,
    extra_cache: torch.Tensor | None = None,
    extra_slots: torch.Tensor | None = None,
    extra_lengths: torch.Tensor | None = None,
    sink: torch.Tensor | None = None,
    scale: float = HEAD_DIM**-0.5,
    eps: float | None = None,
    rope: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention of bf16 queries (T, heads, 512) to the entries at `slots` (T, W), each both key and value.

    A cache is one that `store_kv` writes, or a bf16 matrix (S, 512). One softmax covers both caches and the heads'
    fp32 `sink` logits. A slot out of range, or at or past `lengths[t]`, is absent; with no entries the result is zero.
    `eps` norms each head of q. `rope` turns q by `positions`, and the result back.
    """
    check_tensor("q", q, (torch.bfloat16,), ("T", "heads", HEAD_DIM))
    tokens, heads, _ = q.shape
    if heads % 8 or not 8 <= heads <= MAX_ATTENTION_HEADS:
        raise ValueError(f"q must have a multiple of 8 heads, up to {MAX_ATTENTION_HEADS}, but has {heads}")
    if tokens > MAX_QUERIES:
        raise ValueError(f"q may have at most {MAX_QUERIES} queries, but has {tokens}")
    _check_source("", q, cache, slots, lengths)
    if extra_cache is not None and extra_slots is not None:
        _check_source("extra_", q, extra_cache, extra_slots, extra_lengths)
    elif extra_cache is not None or extra_slots is not None or extra_lengths is not None:
        missing = "extra_cache" if extra_cache is None else "extra_slots"
        raise ValueError(f"a second cache needs both extra_cache and extra_slots, but {missing} is None")
    if sink is not None:
        check_tensor("sink", sink, (torch.float32,), (heads,), q.device)
    scale, eps = check_number("scale", scale, allow_zero=True), check_norm(q, eps, None)
    check_rope(q, rope, positions)
    out = result(out, (tokens, heads, HEAD_DIM), torch.bfloat16, q.device)
    _sparse_attention(
        q, cache, slots, lengths, extra_cache, extra_slots, extra_lengths, sink, scale, eps, rope, positions, out
    )
    return out


def _check_source(
    prefix: str, q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, lengths: torch.Tensor | None
) -> None:
    check_tensor(f"{prefix}cache", cache, (torch.uint8, torch.bfloat16))
    if cache.dtype == torch.uint8:
        check_paged_cache(f"{prefix}cache", cache, q.device)
    else:
        check_tensor(f"{prefix}cache", cache, (torch.bfloat16,), ("S", HEAD_DIM), q.device)
        if cache.shape[0] > MAX_SLOTS:
            raise ValueError(f"{prefix}cache may have at most {MAX_SLOTS} rows, but has {cache.shape[0]}")
    check_tensor(f"{prefix}slots", slots, INDEX_TYPES, (q.shape[0], "W"), q.device)
    if slots.shape[1] > MAX_WIDTH:
        raise ValueError(f"{prefix}slots may have at most {MAX_WIDTH} columns, but has {slots.shape[1]}")
    if lengths is not None:
        check_tensor(f"{prefix}lengths", lengths, INDEX_TYPES, (q.shape[0],), q.device)


@opaque("sparse_attention", mutates=("out",))
def _sparse_attention(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    lengths: torch.Tensor | None,
    extra_cache: torch.Tensor | None,
    extra_slots: torch.Tensor | None,
    extra_lengths: torch.Tensor | None,
    sink: torch.Tensor | None,
    scale: float,
    eps: float,
    rope: torch.Tensor | None,
    positions: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    tokens, heads, _ = q.shape
    if tokens == 0:
        return
    sources = _sources(cache, slots, lengths) + _sources(extra_cache, extra_slots, extra_lengths)
    transform = Transform(eps, None, rope, positions)
    if q.is_cpu:
        reference.sparse_attention(q, sources, sink, scale, transform, out)
        return
    gpu = jit.gpu_of(q.device)
    if is_batch_invariant():
        # An empty cache or list has no source, but must not change the kernel.
        matrices = any(each is not None and each.dtype == torch.bfloat16 for each in (cache, extra_cache))
        plan = plan_invariant_attention(gpu.wgmma, heads, matrices)
        sources = _starting_at_rank_0(sources, plan.splits)
    else:
        tiles = sum([-(-source.slots.shape[1] // TILE) for source in sources])
        plan = plan_attention(gpu, gpu.wgmma, tokens, heads, tiles, any(not s.page_entries for s in sources))
    first, extra, *_ = *map(_source_argument, sources), _NO_SOURCE, _NO_SOURCE
    transform, sink, written = transform.for_kernel(), dense_vector(sink), rows_to_write(out, heads * HEAD_DIM)
    jit.launch(
        plan.spec,
        q.device,
        first=first,
        extra=extra,
        rope=transform.rope_argument(),
        q=aligned_rows(q.flatten(1)),
        out=written,
        sink=address(sink),
        scale=scale,
        eps=eps,
        **{"blocks": plan.persistent_blocks} if plan.persistent_blocks else {"splits": plan.splits},
    )
    write_back(out, written)


def _sources(cache: torch.Tensor | None, slots: torch.Tensor | None, lengths: torch.Tensor | None) -> list[Source]:
    """One that a kernel can read in place, or none if it cannot hold an entry."""
    if cache is None or slots is None or cache.numel() == 0 or slots.numel() == 0:
        return []
    rows = pages_of(cache) if cache.dtype == torch.uint8 else aligned_rows(cache)
    return [Source(rows, index_rows(slots), dense_vector(lengths))]


def _starting_at_rank_0(sources: list[Source], splits: int) -> list[Source]:
    """Blocks take the tiles of both lists in turn, so the first list's width would decide which gets an extra tile."""
    if len(sources) < 2 or not (missing := -sources[0].slots.shape[1] // TILE % splits):
        return sources
    first, extra = sources
    return [first._replace(slots=torch.nn.functional.pad(first.slots, (0, missing * TILE), value=-1)), extra]


def _source_argument(source: Source) -> tuple[int, ...]:
    """As `Source` in kernels/attention/gather.py."""
    cache, slots, lengths = source
    return (
        *(cache.data_ptr(), cache.stride(0) * cache.itemsize, source.page_entries, source.entries),
        *(slots.data_ptr(), slots.stride(0) * slots.itemsize, slots.itemsize, slots.shape[1]),
        *typed_address(lengths),
    )


class Plan(NamedTuple):
    """`splits` blocks share a query's tiles. With the same plan, a query gets the same bits in any batch."""

    spec: KernelSpec
    splits: int
    persistent_blocks: int = 0  # if they take the queries in turn


def _spec(block_heads: int, matrices: bool) -> KernelSpec:
    if block_heads == _WGMMA_HEADS:
        return kernel_spec("attention.sparse_sm90.SparseAttention")
    return kernel_spec("attention.sparse.SparseAttention", heads=block_heads, widened=matrices)


def _block_heads(wgmma: bool, heads: int, matrices: bool) -> list[int]:
    """The numbers of heads that a block may take, from the fewest."""
    fewest = [16] if matrices else [8] if heads == 8 else [8, 16]
    return [*fewest, _WGMMA_HEADS] if wgmma and heads > 32 else fewest


@functools.lru_cache(maxsize=4096)
def plan_attention(gpu: Gpu, wgmma: bool, tokens: int, heads: int, tiles: int, matrices: bool) -> Plan:
    """`matrices`: whether either cache is a bf16 one.

    A block with more heads reads the entries less often, but takes longer to start and to end. So blocks take few heads
    while that leaves each SM little to do.
    """
    # Blocks persist from where the other kernels no longer split a query.
    is_full = tokens * -(-heads // _WGMMA_HEADS) > gpu.sms // 2
    if is_full and wgmma and not matrices and heads >= min(_PERSISTENT_HEADS):
        return plan_persistent(tokens, heads, gpu.sms)
    *smaller, largest = _block_heads(wgmma, heads, matrices)
    fitting = [each for each in smaller if tokens * -(-heads // each) * tiles <= _MAX_TILES_PER_SM[each] * gpu.sms]
    return plan_with(min(fitting, default=largest), gpu, tokens, heads, tiles, matrices)


@functools.cache
def plan_invariant_attention(wgmma: bool, heads: int, matrices: bool) -> Plan:
    """One plan for every load and width. Two blocks halve a lone query's time, and cost prefill little if small."""
    block_heads = _block_heads(wgmma, heads, matrices)[-1]
    return Plan(_spec(block_heads, matrices), 1 if block_heads == _WGMMA_HEADS else 2)


def plan_with(block_heads: int, gpu: Gpu, tokens: int, heads: int, tiles: int, matrices: bool) -> Plan:
    """Split the queries as far as the GPU holds all blocks at once."""
    blocks_per_sm = 2 if block_heads < _WGMMA_HEADS and gpu.shared_bytes > 200 * 1024 else 1
    clusters, room = tokens * -(-heads // block_heads), gpu.sms * blocks_per_sm
    # A cluster lies within one GPC, so those of more than 2 blocks cannot fill every SM. Only a large Hopper is sure
    # to hold one of more than 8.
    largest = MAX_SPLITS if gpu.arch == "sm_90a" and gpu.sms > 112 else 8
    most = max(1, min(room // clusters, 2), min(room * 3 // 4 // clusters, largest))
    rounds = max(1, -(-tiles // most))
    return Plan(_spec(block_heads, matrices), max(1, -(-tiles // rounds)))


def plan_persistent(tokens: int, heads: int, sms: int) -> Plan:
    block_heads = min((each for each in _PERSISTENT_HEADS if each >= heads), default=max(_PERSISTENT_HEADS))
    spec = kernel_spec("attention.persistent_sm90.SparseAttention", heads=block_heads)
    return Plan(spec, 1, min(sms, tokens * -(-heads // block_heads)))


def attention_kernels(arch: str, heads: int) -> set[KernelSpec]:
    wgmma = jit.uses_wgmma(arch)
    specs = {_spec(each, matrices) for matrices in (False, True) for each in _block_heads(wgmma, heads, matrices)}
    # Also those for fewer heads, which a host gets by sharing them out.
    shares = [min(heads, each) for each in _PERSISTENT_HEADS if wgmma and heads >= min(_PERSISTENT_HEADS)]
    return specs | {plan_persistent(1, share, 1).spec for share in shares}
