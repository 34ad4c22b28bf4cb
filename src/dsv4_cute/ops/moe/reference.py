"""The expert layer in plain torch, in the same steps and with the same roundings as the kernels."""

import torch

from dsv4_cute.formats.experts import Experts
from dsv4_cute.ops.common.rows import Rows, row_parts, rows_from_parts
from dsv4_cute.ops.grouped_gemm.reference import grouped_gemm


def moe(
    x: Rows,
    experts: Experts,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    expert_map: torch.Tensor | None = None,
    add: torch.Tensor | None = None,
) -> torch.Tensor:
    top_k, dtype = topk_ids.shape[1], x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    slots, ends = sort_slots(topk_ids, expert_map, experts.num_experts)
    if experts.compute == "fp4" and isinstance(x, torch.Tensor):
        x = x.bfloat16()  # sorted as bf16, and only then quantized
    results = _through_experts(_take(x, slots // top_k), experts, ends)
    total = results.new_zeros(x.shape, dtype=torch.float32) if add is None else add.to(torch.float32, copy=True)
    for choice in range(top_k):
        chosen = slots % top_k == choice
        tokens = slots[chosen] // top_k
        total[tokens] += topk_weights[tokens, choice, None].float() * results[chosen].float()
    return total.to(dtype)


def moe_masked(x: Rows, experts: Experts, counts: torch.Tensor, out: torch.Tensor) -> None:
    """Only the live rows of `out` are written."""
    live = torch.arange(out.shape[1], device=out.device) < counts[:, None]
    out[live] = _through_experts(_take(x, live), experts, live.sum(1).cumsum(0))


def _through_experts(rows: Rows, experts: Experts, ends: torch.Tensor) -> torch.Tensor:
    activations = grouped_gemm(rows, experts.gate_up, ends, experts.swiglu, torch.bfloat16)
    return grouped_gemm(activations, experts.down, ends)


def _take(x: Rows, index: torch.Tensor) -> Rows:
    """`x[index]`, for quantized rows too."""
    tensors, format, group = row_parts(x)
    if format == "nvfp4":  # its global scale may be one for all rows
        tensors[2] = tensors[2].expand(*x.shape[:-1], 1)
    return rows_from_parts([tensor[index] for tensor in tensors], format, group)


def sort_slots(
    topk_ids: torch.Tensor, expert_map: torch.Tensor | None, experts: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The slots that a local expert serves, as indices into the flat ids, by expert; and each expert's end."""
    local = topk_ids.flatten().long()
    if expert_map is not None:
        known = (local >= 0) & (local < len(expert_map))
        local = torch.full_like(local, -1).masked_scatter(known, expert_map[local[known]].long())
    slots = ((local >= 0) & (local < experts)).nonzero()[:, 0]
    return slots[local[slots].argsort(stable=True)], local[slots].bincount(minlength=experts).cumsum(0)
