"""Oracles in float64 that read no value on the host. They compute for every expert, and then select."""

import torch

from dsv4_cute.ops.quantize.reference import quantize_fp8
from testkit.gemm import activate, exact_values
from testkit.indexer import best_by_sorting


def exact_grouped(rows, matrices, ends, bias=None, swiglu=None):
    """Bad `ends` are clamped to rise, as the GPU does."""
    row, experts = torch.arange(len(rows), device=rows.device), len(matrices)
    expert = (ends.long().cummax(0).values <= row[:, None]).sum(1)
    sums = (rows @ matrices.flatten(0, 1).T).unflatten(1, (experts, -1))
    sums = (sums if bias is None else sums + bias)[row, expert.clamp(max=experts - 1)]
    return (activate(sums, swiglu) if swiglu else sums).masked_fill((expert == experts)[:, None], 0)


def exact_moe(x, gate_up, down, experts, ids, weights, expert_map=None):
    """The layer's result, and which slots an expert serves."""

    def rounded(rows):
        fp8 = "fp8" in experts.compute
        return exact_values(quantize_fp8(rows.bfloat16(), power_of_two=True)) if fp8 else rows.double()

    if expert_map is not None:
        known = (ids >= 0) & (ids < len(expert_map))
        ids = expert_map[ids.clamp(0, len(expert_map) - 1)].masked_fill(~known, -1)
    chosen = ids[..., None] == torch.arange(len(down), device=x.device)
    shares = (chosen * weights[..., None].double()).sum(1)
    results = rounded(activate(rounded(x) @ gate_up.mT, experts.swiglu)) @ down.mT
    return (shares.T[..., None] * results).sum(0), chosen.any(2)


def best_columns(scores, k, starts=None, ends=None):
    column = torch.arange(scores.shape[1], device=scores.device)
    if starts is not None:
        scores = scores.masked_fill(column < starts[:, None], -torch.inf)
    if ends is not None:
        scores = scores.masked_fill(column >= ends[:, None], -torch.inf)
    return best_by_sorting(scores, k, starts)


def paged_picks(scores, lengths, table, k, physical):
    """From each query's `scores` for all keys of the cache."""
    pages = table.long().repeat_interleave(len(scores) // len(table), 0)[..., None]
    exists = ((pages >= 0) & (pages < scores.shape[1] // 64)).expand(-1, -1, 64).flatten(1)
    positions = (pages * 64 + torch.arange(64, device=scores.device)).flatten(1).masked_fill(~exists, 0)
    picks = best_columns(scores.gather(1, positions).masked_fill(~exists, -torch.inf), k, ends=lengths.flatten())
    return torch.where(picks >= 0, positions.gather(1, picks.long().clamp(min=0)), -1).int() if physical else picks
