"""The indexer in plain torch. Keys come as E4M3 values (S, 128) and fp32 scales (S,)."""

import torch

from dsv4_cute.kernels.indexer.geometry import HEAD_DIM, PAGE_KEYS, PAGE_VALUE_BYTES
from dsv4_cute.ops.quantize.reference import quantize_fp8
from dsv4_cute.ops.topk.reference import topk_indices

_KEYS_AT_ONCE = 4096


def indexer_scores(
    q: torch.Tensor,
    keys: torch.Tensor,
    key_scales: torch.Tensor,
    weights: torch.Tensor,
    starts: torch.Tensor | None = None,
    ends: torch.Tensor | None = None,
) -> torch.Tensor:
    """Products of E4M3 values add up exactly in float64, so a score does not depend on what is computed beside it."""
    weights = weights.float()
    if q.dtype == torch.bfloat16:
        quantized = quantize_fp8(q)
        q, weights = quantized.values, weights * quantized.scales[..., 0]
    scores = torch.empty(len(q), len(keys), dtype=torch.float32, device=q.device)
    for first in range(0, len(keys), _KEYS_AT_ONCE):
        part = slice(first, first + _KEYS_AT_ONCE)
        values = keys[part].view(torch.float8_e4m3fn).double()
        for row, heads in enumerate(q.view(torch.float8_e4m3fn)):
            scores[row, part] = ((values @ heads.double().T).relu() * weights[row]).sum(-1) * key_scales[part]
    columns = torch.arange(len(keys), device=q.device)
    if starts is not None:
        scores.masked_fill_(columns < starts[:, None], -torch.inf)
    if ends is not None:
        scores.masked_fill_(columns >= ends[:, None], -torch.inf)
    return scores


def paged_indexer_topk(
    q: torch.Tensor,
    cache: torch.Tensor,
    weights: torch.Tensor,
    lengths: torch.Tensor,
    block_table: torch.Tensor,
    k: int,
    physical: bool = False,
) -> torch.Tensor:
    batch, queries = q.shape[:2]
    picks = torch.empty(batch, queries, k, dtype=torch.int32, device=q.device)
    for sequence, (ends, table) in enumerate(zip(lengths.reshape(batch, queries), block_table, strict=True)):
        table = table[: max(-(-int(ends.max()) // PAGE_KEYS), 1)]
        exists = (table >= 0) & (table < len(cache))
        pages = cache[table[exists]].flatten(1)
        keys = pages[:, :PAGE_VALUE_BYTES].reshape(-1, HEAD_DIM)
        key_scales = pages[:, PAGE_VALUE_BYTES:].flatten().view(torch.float32)
        own_weights = weights[sequence * queries : (sequence + 1) * queries]
        scores = torch.full((queries, len(table) * PAGE_KEYS), -torch.inf, dtype=torch.float32, device=q.device)
        scores[:, exists.repeat_interleave(PAGE_KEYS)] = indexer_scores(q[sequence], keys, key_scales, own_weights)
        found = topk_indices(scores, k, ends=ends)
        if physical:
            found = torch.where(found >= 0, table[found // PAGE_KEYS] * PAGE_KEYS + found % PAGE_KEYS, -1)
        picks[sequence] = found
    return picks.flatten(0, 1)


def _hadamard(x: torch.Tensor) -> torch.Tensor:
    """A butterfly for each bit of the channel's number, from the lowest, as in the kernels."""
    for bit in range(HEAD_DIM.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        x = torch.stack([low + high, low - high], dim=-2).flatten(-3)
    return x * HEAD_DIM**-0.5


def indexer_queries(
    q: torch.Tensor, weights: torch.Tensor, hadamard: bool, scale: float, codes: torch.Tensor, folded: torch.Tensor
) -> None:
    quantized = quantize_fp8(_hadamard(q) if hadamard else q)
    codes.copy_(quantized.values.view(torch.uint8))
    folded.copy_(weights.float() * quantized.scales[..., 0] * scale)


def store_indexer_keys(
    pages: torch.Tensor, keys: torch.Tensor, slots: torch.Tensor, power_of_two: bool = True, hadamard: bool = False
) -> None:
    """`pages` is the cache as (pages, bytes of a page)."""
    kept = (slots >= 0) & (slots < len(pages) * PAGE_KEYS)
    quantized = quantize_fp8((_hadamard(keys) if hadamard else keys)[kept], power_of_two=power_of_two)
    page, position = slots[kept] // PAGE_KEYS, slots[kept] % PAGE_KEYS
    pages[:, :PAGE_VALUE_BYTES].unflatten(1, (PAGE_KEYS, -1))[page, position] = quantized.values.view(torch.uint8)
    scales = quantized.scales.clone(memory_format=torch.contiguous_format)  # an axis of length 1 may have any stride
    pages[:, PAGE_VALUE_BYTES:].unflatten(1, (PAGE_KEYS, -1))[page, position] = scales.view(torch.uint8)
